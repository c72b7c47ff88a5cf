//! Decodes the route table in shared memory into a state, as a fallback when a node's files are
//! corrupt.

use waypost_model::command::{Command, Operation};
use waypost_model::name::{MapKind, Name};
use waypost_model::resource::{Collection, Resource};
use waypost_model::routes::{PackedRoutes, RoutePacker};
use waypost_model::state::State;
use waypost_model::target::Target;
use waypost_shm::{Document, Route, View};

use waypost_shm::entries::{build_resource_key, build_route_key};

fn decode_target(kind: MapKind, value: &[u8]) -> Option<Target> {
    let text = |bytes| str::from_utf8(bytes).ok().map(str::to_owned);
    Some(match Route::decode(value)? {
        Route::Address { host, port } => {
            let port = port.map(|port| format!(":{port}")).unwrap_or_default();
            Target::parse(kind, &(text(host)? + &port)).ok()?
        }
        Route::Unavailable => Target::Unavailable,
        Route::Connector(name) => Target::Connector(text(name)?),
        Route::Application { name, .. } => Target::Application(text(name)?),
    })
}

/// Returns `None` unless the result has the digest that was published with it.
pub fn decode_state(view: View<'_>) -> Option<State> {
    let mut operations = Vec::new();
    for collection in Collection::DEPENDENCY_ORDER {
        for (key, value) in view
            .entries()
            .filter(|(key, _)| key.space == build_resource_key(collection, b"").space)
        {
            let resource =
                Resource::decode(collection, &Document::decode(value)?.bytes.to_vec().into())?;
            operations.push(Operation::set_resource(
                str::from_utf8(key.name).ok()?,
                &resource,
            ));
        }
    }
    for kind in MapKind::ALL {
        let mut packer = RoutePacker::default();
        for (key, value) in view
            .entries()
            .filter(|(key, _)| key.space == build_route_key(kind, b"").space)
        {
            packer.push(
                &Name::parse(kind, str::from_utf8(key.name).ok()?).ok()?,
                &decode_target(kind, value)?,
            );
        }
        operations.push(Operation::replace_routes(
            kind,
            &packer.finish().ok()?,
            Vec::new(),
        ));
    }
    let version = view.version();
    let mut state = State::new(
        version.generation.saturating_sub(1),
        PackedRoutes::default(),
        PackedRoutes::default(),
    );
    state
        .apply(Command {
            operations,
            ..Command::default()
        })
        .ok()?;
    state.clear_history();
    (state.digest() == version.digest).then_some(state)
}
