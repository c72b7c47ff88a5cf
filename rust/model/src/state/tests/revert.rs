use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;

use super::history::{generate_operation, reload_state};
use super::*;
use crate::resource::Collection::{Applications, Connectors, Objects, PageSets};

const STORAGE: &str = r#"{"type": "storage"}"#;
const POOL: &str = r#"{"addresses": [{"address": "::1"}]}"#;
const PAGE: &str = "text/plain\nhello";

fn revert_write(state: &mut State, generation: u64) -> Result<(), ApplyError> {
    apply(state, vec![Action::Revert(generation).into()])
}

fn build_state(writes: impl IntoIterator<Item = Vec<Operation>>) -> State {
    let mut state = State::default();
    for write in writes {
        apply(&mut state, write).unwrap();
    }
    state
}

/// Every route and resource, by noun and name.
fn list_contents(state: &State) -> BTreeMap<(&'static str, String), Vec<u8>> {
    let routes = MapKind::ALL.into_iter().flat_map(|kind| {
        let routes = state.routes(kind).iter();
        routes.map(move |(name, target)| ((kind.noun(), name.into()), target.into()))
    });
    let resources = Collection::ALL.into_iter().flat_map(|collection| {
        let resources = state.resources.iter(collection);
        resources.map(move |(name, it)| ((collection.noun(), name.into()), it.bytes.to_vec()))
    });
    routes.chain(resources).collect()
}

fn has_dangling_reference(contents: &BTreeMap<(&'static str, String), Vec<u8>>) -> bool {
    contents.iter().any(|((noun, name), value)| {
        let connector = match *noun {
            "object" => name.split('/').next(),
            _ => str::from_utf8(value).unwrap().strip_prefix("connector:"),
        };
        connector.is_some_and(|name| !contents.contains_key(&("connector", name.into())))
    })
}

proptest! {
    #[test]
    fn a_revert_undoes_exactly_its_write_unless_that_conflicts(
        steps in prop::collection::vec(
            (prop::collection::vec(generate_operation(), 1..4), any::<Option<prop::sample::Index>>()),
            0..40,
        ),
    ) {
        // With this many other domains they are restored one by one, and the sites all at once.
        let mut state = build_state([(0..100).map(|n| set_route(Domains, &format!("n{n}"), "::1")).collect()]);
        let mut snapshots = vec![BTreeMap::new(), list_contents(&state)];
        for (write, revert_index) in steps {
            if apply(&mut state, write).is_ok() {
                snapshots.push(list_contents(&state));
            }
            let Some(index) = revert_index else { continue };
            let generation = 1 + index.index(snapshots.len() - 1);
            let (before, after) = (&snapshots[generation - 1], &snapshots[generation]);
            let current = list_contents(&state);
            let (mut expected, mut has_conflict) = (current.clone(), false);
            let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
            for key in keys.into_iter().filter(|key| before.get(key) != after.get(key)) {
                has_conflict |= current.get(key) != after.get(key);
                expected.remove(key);
                expected.extend(before.get(key).map(|value| (key.clone(), value.clone())));
            }
            has_conflict |= has_dangling_reference(&expected);

            let result = revert_write(&mut state, generation as u64);
            assert_eq!(result.is_err(), has_conflict, "{result:?}");
            assert_eq!(list_contents(&state), if has_conflict { current } else { expected });
            if !has_conflict {
                snapshots.push(list_contents(&state));
            }
            let reloaded = reload_state(state.clone());
            assert_eq!((state.digest(), &state.reference_counts), (reloaded.digest(), &reloaded.reference_counts));
            state = reloaded;
        }
    }
}

#[test]
fn a_revert_never_breaks_a_rule_between_resources() {
    let connector = |json| put_resource(Connectors, "pool", json);
    let delete = Operation::delete_resource;
    let object = || put_resource(Objects, "pool/page", PAGE);
    let pages = r#"{"pages": [{"code": 502, "connector": "pool", "uri": "/"}]}"#;
    let paged = r#"{"rules": [{"path_prefix": "/", "connector": "pool"}], "page_set": "down"}"#;
    let route = |target| set_route(Sites, "a", target);
    for (writes, generation, reason) in [
        (
            vec![connector(POOL), route("connector:pool")],
            1,
            r#"in use by the site "a""#,
        ),
        (
            vec![connector(POOL), put_shop(ROOT)],
            1,
            r#"in use by the application "shop""#,
        ),
        (
            vec![connector(STORAGE), object()],
            1,
            r#"holds later objects, such as "pool/page""#,
        ),
        (
            vec![connector(POOL), connector(STORAGE), object()],
            2,
            "still holds objects",
        ),
        (
            vec![
                connector(POOL),
                route("connector:pool"),
                route("-"),
                delete(Connectors, "pool"),
            ],
            3,
            "names connector:pool, which does not exist",
        ),
        (
            vec![
                connector(POOL),
                put_shop(ROOT),
                delete(Applications, "shop"),
                delete(Connectors, "pool"),
            ],
            3,
            r#"names the connector "pool", which does not exist"#,
        ),
        (
            vec![
                connector(STORAGE),
                object(),
                delete(Objects, "pool/page"),
                connector(POOL),
            ],
            3,
            r#"there is no storage connector "pool""#,
        ),
        (
            vec![
                connector(POOL),
                connector(STORAGE),
                put_resource(PageSets, "down", pages),
                put_shop(paged),
            ],
            2,
            "whose failures it covers",
        ),
    ] {
        let mut state = build_state(writes.into_iter().map(|write| vec![write]));
        let original = (state.generation(), state.digest());
        let Err(ApplyError::Rejected(error)) = revert_write(&mut state, generation) else {
            panic!("expected an error with {reason:?}");
        };
        assert_eq!(error.kind(), CommandErrorKind::Conflict);
        assert!(error.reason.contains(reason), "{}", error.reason);
        assert_eq!((state.generation(), state.digest()), original);
    }
}

#[test]
fn related_resources_are_reverted_together_with_a_new_cache_version() {
    let mut state = build_shop_state();
    let digest = state.digest();
    revert_write(&mut state, 1).unwrap();
    assert_eq!(state.digest(), State::default().digest());
    revert_write(&mut state, 2).unwrap();
    assert_eq!(state.digest(), digest);
    let get_cache_version =
        |collection, name| state.resources.get(collection, name).unwrap().cache_version;
    assert_eq!(
        [
            get_cache_version(Connectors, "pool"),
            get_cache_version(Applications, "shop"),
            state.cache_versions.get_route_version(Sites, "a")
        ],
        [3; 3]
    );
}

#[test]
fn a_revert_respects_the_limit_of_a_collection() {
    let create = |number: usize| put_resource(Connectors, &number.to_string(), STORAGE);
    let mut state = build_state([
        (0..RESOURCES_MAX).map(create).collect(),
        vec![Operation::delete_resource(Connectors, "0")],
        vec![create(RESOURCES_MAX)],
    ]);
    let reason = "cannot revert generation 2: the limit is 10000 connectors";
    assert_eq!(
        revert_write(&mut state, 2),
        build_first_operation_error(CommandErrorKind::LimitExceeded, reason.into())
    );
}

#[test]
fn a_revert_requires_feature_level_1() {
    let command = Command {
        operations: vec![Action::Revert(1).into()],
        ..Command::default()
    };
    assert_eq!(command.required_feature_level(), 1);
}
