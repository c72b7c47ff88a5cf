use proptest::prelude::*;
use prost::Message;

use super::*;
use crate::version::EncodedPart;

#[derive(Clone, Debug)]
enum Step {
    Write(Vec<Operation>),
    RollBack(prop::sample::Index),
    Restart,
}

pub(super) fn generate_operation() -> impl Strategy<Value = Operation> {
    let target = || prop::sample::select(&["::1", "::2", "connector:a", "connector:b"][..]);
    let connector = || prop::sample::select(&["a", "b"][..]);
    let kinds = [
        r#"{"type": "storage"}"#,
        r#"{"type": "storage", "path_prefix": "/a"}"#,
    ];
    prop_oneof![
        ("[a-d]", target()).prop_map(|(name, target)| set_route(Sites, &name, target)),
        "[a-d]".prop_map(|name| Operation::set_route(
            Sites,
            &Name::parse(Sites, &name).unwrap(),
            None
        )),
        ("[a-d]", target()).prop_map(|(name, target)| set_route(Domains, &name, target)),
        prop::collection::btree_map("[a-d]", target(), 0..4).prop_map(|routes| {
            replace_sites(
                &routes
                    .iter()
                    .map(|(name, target)| (&**name, *target))
                    .collect::<Vec<_>>(),
                &[],
            )
        }),
        (connector(), prop::sample::select(kinds.to_vec())).prop_map(|(name, json)| put_resource(
            Collection::Connectors,
            name,
            json
        )),
        connector().prop_map(|name| Operation::delete_resource(Collection::Connectors, name)),
        connector().prop_map(|name| put_resource(
            Collection::Objects,
            &format!("{name}/page"),
            "text/plain\nhello"
        )),
    ]
}

fn generate_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => prop::collection::vec(generate_operation(), 1..4).prop_map(Step::Write),
        2 => any::<prop::sample::Index>().prop_map(Step::RollBack),
        1 => Just(Step::Restart),
    ]
}

pub(super) fn reload_state(mut state: State) -> State {
    State::from_snapshot(StateSnapshot::decode(&*state.build_snapshot().encode_to_vec()).unwrap())
        .unwrap()
}

fn roll_back(state: &mut State, to: u64) -> Result<(), ApplyError> {
    apply(state, vec![Action::RollBack(to).into()])
}

proptest! {
    #[test]
    fn a_rollback_gives_exactly_the_earlier_state(steps in prop::collection::vec(generate_step(), 0..40)) {
        // With this many other domains they are restored one by one, and the sites all at once.
        let mut state = State::default();
        apply(&mut state, (0..1000).map(|n| set_route(Domains, &format!("n{n}"), "::1")).collect()).unwrap();
        let (mut past, mut changed_at) = (vec![State::default(), state.clone()], 0);
        for step in steps {
            let before = state.clone();
            match step {
                Step::Write(operations) => drop(apply(&mut state, operations)),
                Step::Restart => state = reload_state(state),
                Step::RollBack(index) => {
                    let earlier = index.get(&past);
                    roll_back(&mut state, earlier.generation()).unwrap();
                    assert_eq!((state.digest(), &state.reference_counts), (earlier.digest(), &earlier.reference_counts));
                }
            }
            if state.generation() > before.generation() {
                past.push(state.clone());
            }
            if state.routes(Sites).get("a") != before.routes(Sites).get("a") {
                changed_at = state.generation();
            }
            let version = state.get_version(Part::Route(Sites, "a"));
            assert_eq!(version.map(|version| version.generation), state.routes(Sites).get("a").map(|_| changed_at));
        }
    }
}

#[test]
fn the_history_holds_ten_thousand_writes_and_a_version_outlives_its_record() {
    let mut state = State::default();
    apply(&mut state, vec![set_route(Sites, "quiet", "::1")]).unwrap();
    let part = Part::Route(Sites, "quiet");
    let versions = vec![state.get_version(part).unwrap()];
    for n in 0..=RECORDS_MAX {
        apply(
            &mut state,
            vec![set_route(Sites, "busy", &format!("::{n:x}"))],
        )
        .unwrap();
    }
    let mut state = reload_state(state);
    assert_eq!(
        (state.oldest_generation(), state.history().iter().count()),
        (2, RECORDS_MAX)
    );
    let get_error_kind = |error| match error {
        ApplyError::Rejected(error) => error.kind(),
        ApplyError::Unreadable => unreachable!(),
    };
    assert_eq!(
        roll_back(&mut state, 1).map_err(get_error_kind),
        Err(CommandErrorKind::Gone)
    );
    assert_eq!(
        apply(&mut state, vec![Action::Revert(2).into()]).map_err(get_error_kind),
        Err(CommandErrorKind::Gone)
    );
    assert!(state.build_unchanged_condition(part, 1).is_none());
    assert!(state.build_unchanged_condition(part, 2).is_some());
    roll_back(&mut state, 2).unwrap();
    assert_eq!(state.routes(Sites).get("busy"), Some("::"));

    let condition = Condition {
        part: EncodedPart::from(part),
        versions,
        ..Condition::default()
    };
    let conditional = vec![
        set_route(Sites, "quiet", "::1"),
        Action::Require(condition).into(),
    ];
    apply(&mut state, conditional.clone()).unwrap();
    assert_eq!(
        apply(&mut state, conditional).map_err(get_error_kind),
        Err(CommandErrorKind::PreconditionFailed)
    );
}

#[test]
fn an_unchanged_condition_fails_once_its_part_is_created_changed_or_deleted() {
    let (mut state, part) = (State::default(), Part::Route(Sites, "a"));
    for write in [
        set_route(Sites, "a", "::1"),
        set_route(Sites, "a", "::2"),
        replace_sites(&[], &[]),
    ] {
        let generation = state.generation();
        let condition = state.build_unchanged_condition(part, generation).unwrap();
        let conditional = vec![
            set_route(Domains, "b", "::1"),
            Action::Require(condition).into(),
        ];
        apply(&mut state, vec![set_route(Sites, "other", "::1")]).unwrap();
        apply(&mut state.clone(), conditional.clone()).unwrap();
        apply(&mut state, vec![write]).unwrap();
        assert!(apply(&mut state, conditional).is_err());
        assert!(state.build_unchanged_condition(part, generation).is_none());
    }
}
