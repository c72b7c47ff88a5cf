use waypost_shm::{ControlBlock, DownCause, Health, Load};

const KEY: u64 = 0x1234_5678_9abc_def0;
const T: u64 = 1_800_000_000_000;

fn open_health() -> (tempfile::TempDir, Health) {
    let dir = tempfile::tempdir().unwrap();
    let health = Health::open(&ControlBlock::open(dir.path()).unwrap()).unwrap();
    (dir, health)
}

#[test]
fn two_consecutive_inconclusive_failures_mark_an_origin_down_once() {
    let (_dir, health) = open_health();
    let fail = || health.record_failure(KEY, DownCause::Timeout, false, T, T);
    assert!(!fail() && !health.record_response(KEY, true, T, || T) && !fail());
    assert_eq!([fail(), fail()], [true, false]);
    assert_eq!(health.get_state(KEY).down, Some(DownCause::Timeout));
}

#[test]
fn a_request_from_before_a_change_does_not_undo_it() {
    let (_dir, health) = open_health();
    assert!(health.record_failure(KEY, DownCause::Unreachable, true, T, T + 10));
    assert!(!health.record_response(KEY, true, T + 9, || T + 20));
    assert!(!health.record_response(KEY, false, T + 15, || T + 20));
    assert!(health.record_response(KEY, true, T + 15, || T + 20));
    assert!(!health.record_failure(KEY, DownCause::Unreachable, true, T + 19, T + 30));
    assert_eq!(health.get_state(KEY).down, None);
}

#[test]
fn a_half_open_request_is_granted_every_two_seconds_and_prefers_a_retriable_one() {
    let (_dir, health) = open_health();
    health.record_failure(KEY, DownCause::Unreachable, true, T, T);
    for (after_ms, retriable, granted) in [
        (1999, true, false),
        (2000, true, true),
        (3999, true, false),
        (9000, false, false),
        (9001, true, true),
        (11_001, false, false),
        (13_000, false, false),
        (13_001, false, true),
        (13_002, true, false),
    ] {
        assert_eq!(
            health.claim_half_open_request(KEY, retriable, T + after_ms),
            granted,
            "{after_ms}"
        );
    }
}

#[test]
fn slots_of_recovered_origins_are_reused() {
    let (_dir, health) = open_health();
    for number in 0..100 {
        let (key, now) = (KEY + 2 * number, T + 10_000 * number);
        assert!(
            !health.record_failure(key, DownCause::Reset, false, now, now),
            "{number}"
        );
        assert!(
            health.record_failure(key, DownCause::Reset, false, now, now)
                && health.record_response(key, true, now, || now)
        );
    }
}

#[test]
fn open_requests_are_summed_over_all_shards() {
    let dir = tempfile::tempdir().unwrap();
    let control_block = ControlBlock::open(dir.path()).unwrap();
    let (one, other) = (
        Load::open(&control_block).unwrap(),
        Load::open(&control_block).unwrap(),
    );
    let (retained, ended, lost) = (
        one.begin_request(KEY),
        one.begin_request(KEY),
        other.begin_request(KEY),
    );
    drop(ended);
    one.clear_dead_shards();
    assert_eq!(
        (
            one.count_open_requests(KEY),
            other.count_open_requests(KEY),
            one.count_open_requests(!KEY)
        ),
        (2, 2, 0)
    );
    drop((retained, lost));
    assert_eq!(one.count_open_requests(KEY), 0);
}
