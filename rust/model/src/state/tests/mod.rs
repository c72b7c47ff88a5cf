mod history;
mod revert;

use super::*;
use crate::command::Operation;
use crate::name::MapKind::{Domains, Sites};
use crate::name::Name;
use crate::resource::Resource;
use crate::routes::RoutePacker;
use crate::target::Target;

fn set_route(kind: MapKind, name: &str, target: &str) -> Operation {
    let target = Target::parse(kind, target).unwrap();
    Operation::set_route(kind, &Name::parse(kind, name).unwrap(), Some(&target))
}

fn replace_sites(routes: &[(&str, &str)], unchanged: &[&str]) -> Operation {
    let mut packer = RoutePacker::default();
    for (name, target) in routes {
        packer.push(
            &Name::parse(Sites, name).unwrap(),
            &Target::parse(Sites, target).unwrap(),
        );
    }
    let unchanged = unchanged.iter().map(|name| name.to_string()).collect();
    Operation::replace_routes(Sites, &packer.finish().unwrap(), unchanged)
}

fn apply(state: &mut State, operations: Vec<Operation>) -> Result<(), ApplyError> {
    state
        .apply(Command {
            operations,
            ..Command::default()
        })
        .map(drop)
}

fn build_first_operation_error(kind: CommandErrorKind, reason: String) -> Result<(), ApplyError> {
    Err(ApplyError::Rejected(CommandError {
        operation_index: Some(0),
        ..CommandError::new(kind, reason)
    }))
}

#[test]
fn a_write_that_changes_nothing_still_takes_a_generation() {
    let mut state = State::default();
    apply(&mut state, vec![set_route(Sites, "a", "::1")]).unwrap();
    apply(&mut state, vec![set_route(Sites, "a", "::1")]).unwrap();
    assert_eq!((state.generation(), state.route_count()), (2, 1));
}

#[test]
fn a_rejected_command_changes_nothing() {
    let mut state = State::default();
    let operations = vec![
        set_route(Sites, "a", "::1"),
        set_route(Sites, "b", "connector:none"),
    ];
    assert!(matches!(
        apply(&mut state, operations),
        Err(ApplyError::Rejected(_))
    ));
    assert_eq!((state.generation(), state.route_count()), (0, 0));
}

#[test]
fn an_operation_from_a_newer_version_is_not_skipped() {
    let unknown = vec![Operation { action: None }];
    assert_eq!(
        apply(&mut State::default(), unknown),
        Err(ApplyError::Unreadable)
    );
}

#[test]
fn a_replace_may_repeat_a_protected_route_but_not_set_it() {
    let mut state = State::default();
    let conditional = || vec![replace_sites(&[("a", "::1"), ("b", "-")], &["a"])];
    assert!(apply(&mut state, conditional()).is_err());
    apply(&mut state, vec![set_route(Sites, "a", "::1")]).unwrap();
    apply(&mut state, conditional()).unwrap();
    assert_eq!(state.routes(Sites).get("b"), Some("-"));
}

#[test]
fn the_digest_depends_only_on_the_contents() {
    let (mut one, mut other, mut domains) = <(State, State, State)>::default();
    apply(
        &mut one,
        vec![set_route(Sites, "b", "::2"), set_route(Sites, "a", "::1")],
    )
    .unwrap();
    apply(
        &mut other,
        vec![replace_sites(&[("a", "::1"), ("b", "::2")], &[])],
    )
    .unwrap();
    apply(
        &mut domains,
        vec![
            set_route(Domains, "b", "::2"),
            set_route(Domains, "a", "::1"),
        ],
    )
    .unwrap();
    assert_eq!(one.digest(), other.digest());
    assert_eq!(
        one.digest(),
        State::from_snapshot(one.build_snapshot()).unwrap().digest()
    );
    assert_ne!(one.digest(), domains.digest());
    apply(
        &mut other,
        vec![replace_sites(&[("a", "::2"), ("b", "::1")], &[])],
    )
    .unwrap();
    assert_ne!(one.digest(), other.digest());
}

fn put_resource(collection: Collection, name: &str, json: &'static str) -> Operation {
    Operation::set_resource(name, &Resource::decode(collection, &json.into()).unwrap())
}

fn put_shop(rules: &'static str) -> Operation {
    put_resource(Collection::Applications, "shop", rules)
}

const ROOT: &str = r#"{"rules": [{"path_prefix": "/", "connector": "pool"}]}"#;

fn build_shop_state() -> State {
    let mut state = State::default();
    let pool = put_resource(
        Collection::Connectors,
        "pool",
        r#"{"addresses": [{"address": "::1"}]}"#,
    );
    apply(
        &mut state,
        vec![
            pool,
            put_shop(ROOT),
            set_route(Sites, "a", "application:shop"),
        ],
    )
    .unwrap();
    state
}

#[test]
fn a_resource_is_in_use_for_as_long_as_any_route_names_it() {
    let mut state = build_shop_state();
    let delete = || vec![Operation::delete_resource(Collection::Applications, "shop")];
    let both = [("a", "application:shop"), ("b", "application:shop")];
    apply(
        &mut state,
        vec![replace_sites(&both, &[]), set_route(Sites, "a", "-")],
    )
    .unwrap();
    state = State::from_snapshot(state.build_snapshot()).unwrap();
    let reason = "application \"shop\" is in use by the site \"b\"";
    assert_eq!(
        apply(&mut state, delete()),
        build_first_operation_error(CommandErrorKind::Conflict, reason.into())
    );
    apply(&mut state, vec![replace_sites(&[], &[])]).unwrap();
    apply(&mut state, delete()).unwrap();
}

#[test]
fn a_routes_cache_is_invalidated_only_when_it_is_retargeted_or_purged() {
    let mut state = build_shop_state();
    let purge = Operation::purge(vec![(Sites, "a".into())], Vec::new());
    for (operation, cache_version) in [
        (set_route(Sites, "a", "application:shop"), 1),
        (
            replace_sites(&[("a", "application:shop"), ("b", "-")], &[]),
            1,
        ),
        (purge, 4),
        (replace_sites(&[("a", "-")], &[]), 0),
        (replace_sites(&[("a", "application:shop")], &[]), 6),
        (set_route(Sites, "a", "::1"), 0),
        (set_route(Sites, "a", "application:shop"), 8),
    ] {
        apply(&mut state, vec![operation]).unwrap();
        state = State::from_snapshot(state.build_snapshot()).unwrap();
        assert_eq!(
            state.cache_versions().get_route_version(Sites, "a"),
            cache_version,
            "at {}",
            state.generation()
        );
    }
}

#[test]
fn an_applications_cache_is_invalidated_only_when_its_rules_change() {
    let mut state = build_shop_state();
    let digest = state.digest();
    let cached = r#"{"rules": [{"path_prefix": "/", "connector": "pool", "cache": false}]}"#;
    for (rules, cache_version) in [(ROOT, 1), (cached, 3), (ROOT, 4)] {
        apply(&mut state, vec![put_shop(rules)]).unwrap();
        state = State::from_snapshot(state.build_snapshot()).unwrap();
        assert_eq!(
            state
                .resources()
                .get(Collection::Applications, "shop")
                .unwrap()
                .cache_version,
            cache_version
        );
        assert_eq!(state.digest() == digest, rules == ROOT);
    }
}

#[test]
fn a_collection_is_limited_to_ten_thousand_and_a_full_one_accepts_updates() {
    let storage = |n: usize| {
        put_resource(
            Collection::Connectors,
            &n.to_string(),
            r#"{"type":"storage"}"#,
        )
    };
    let mut state = State::default();
    apply(&mut state, (0..10_000).map(storage).collect()).unwrap();
    apply(&mut state, vec![storage(0)]).unwrap();
    let error = build_first_operation_error(
        CommandErrorKind::LimitExceeded,
        "the limit is 10000 connectors".into(),
    );
    assert_eq!(apply(&mut state, vec![storage(10_000)]), error);
}

#[test]
fn a_connector_is_in_use_for_as_long_as_any_resource_names_it() {
    let mut state = build_shop_state();
    let delete = |name| vec![Operation::delete_resource(Collection::Connectors, name)];
    let in_use = |name, referrer| {
        let reason = format!("connector {name:?} is in use by the {referrer}");
        build_first_operation_error(CommandErrorKind::Conflict, reason)
    };
    let (spare, pages) = (
        r#"{"addresses": [{"address": "::2"}]}"#,
        r#"{"pages": [{"code": 502, "connector": "pool", "uri": "/"}]}"#,
    );
    let writes = vec![
        put_resource(Collection::Connectors, "spare", spare),
        put_resource(Collection::PageSets, "down", pages),
        put_shop(r#"{"rules": [{"path_prefix": "/", "connector": "spare"}]}"#),
    ];
    apply(&mut state, writes).unwrap();
    for mut state in [State::from_snapshot(state.build_snapshot()).unwrap(), state] {
        let shop = "application \"shop\"";
        assert_eq!(apply(&mut state, delete("spare")), in_use("spare", shop));
        let down = "page set \"down\"";
        assert_eq!(apply(&mut state, delete("pool")), in_use("pool", down));
        apply(&mut state, vec![Action::RollBack(1).into()]).unwrap();
        assert_eq!(apply(&mut state, delete("pool")), in_use("pool", shop));
    }
}

#[test]
fn a_route_that_the_api_could_not_have_made_is_unreadable() {
    let (mut state, long) = (build_shop_state(), "x".repeat(256));
    for (name, target) in [("", "-"), (&*long, "-"), ("a", ""), ("a", &long[..128])] {
        let set = Action::SetRoute(SetRoute {
            map: MapKind::Sites.into(),
            name: name.into(),
            target: Some(target.into()),
        });
        assert_eq!(
            apply(&mut state, vec![set.into()]),
            Err(ApplyError::Unreadable)
        );
    }
    let map = PackedRoutes::from_sorted([("a", &long[..128])].into_iter());
    let replace = Operation::replace_routes(MapKind::Sites, &map, Vec::new());
    assert_eq!(
        apply(&mut state, vec![replace]),
        Err(ApplyError::Unreadable)
    );
}
