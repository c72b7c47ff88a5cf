//! Commands, as every node applies them.

use prost::Message;
use waypost_model::command::{Command, Operation};
use waypost_model::name::{MapKind, Name};
use waypost_model::resource::{Collection, Object, Resource};
use waypost_model::routes::RoutePacker;
use waypost_model::state::State;
use waypost_model::target::Target as RouteTarget;

use crate::text::{RESOURCES, normalize_resource};
use crate::{Target, join_parts, split_parts};

/// One command for each kind of operation. Each is valid when applied in order.
pub(crate) fn build_sample_commands() -> Vec<Vec<u8>> {
    let sites = MapKind::Sites;
    let name = |text| Name::parse(sites, text).expect("a valid name");
    let target = |text| RouteTarget::parse(sites, text).expect("a valid target");
    let resources = RESOURCES
        .iter()
        .enumerate()
        .map(|(number, (collection, json))| {
            let resource =
                normalize_resource(*collection, json.as_bytes()).expect("a valid resource");
            Operation::set_resource(&format!("r{number}"), &resource)
        });
    let object = Resource::Object(Object {
        content_type: "text/html".into(),
        body: "Sorry".into(),
    });
    let mut map = RoutePacker::default();
    map.push(&name("a"), &target("application:r3"));
    map.push(&name("b"), &target("10.0.0.5"));
    let map = map.finish().expect("the names differ");
    let others = [
        Operation::set_resource("r1/a.html", &object),
        Operation::replace_routes(sites, &map, Vec::new()),
        Operation::set_route(sites, &name("c"), Some(&target("connector:r0"))),
        Operation::purge(vec![(sites, "a".into())], vec![7]),
        Operation::set_route(sites, &name("b"), None),
        Operation::delete_resource(Collection::Objects, "r1/a.html"),
    ];
    let command = |operation| Command {
        operations: vec![operation],
        subject: "password".into(),
        ..Command::default()
    };
    let commands = resources.chain(others).map(command);
    commands.map(|command| command.encode_to_vec()).collect()
}

/// A command applies atomically, and leaves a state that a snapshot can hold.
pub const COMMAND: Target = Target {
    name: "command",
    samples: || vec![join_parts(&build_sample_commands())],
    check: |input| {
        let (mut state, parts) = (State::default(), split_parts(input));
        for command in parts.iter().copied().flat_map(Command::decode) {
            let (generation, digest) = (state.generation(), state.digest());
            match state.apply(command) {
                Ok(_) => assert_eq!(state.generation(), generation + 1),
                Err(_) => assert_eq!((state.generation(), state.digest()), (generation, digest)),
            }
        }
        let restored =
            State::from_snapshot(state.build_snapshot()).expect("a snapshot can be read back");
        assert_eq!(restored.digest(), state.digest());
        state.generation() == parts.len() as u64
    },
};
