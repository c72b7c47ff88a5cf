//! Property tests of `HelloReader`.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use rustls::version::{TLS12, TLS13};
use waypost_tls_passthrough::hello::{Hello, HelloError, HelloReader, MAX_WIRE_BYTES};

use crate::hellos::{build_handshake_message, build_rustls_hello, encode_records};

const NAME_PATTERN: &str = "[a-z][a-z0-9]{0,30}(\\.[a-z]{1,20}){0,4}";

fn read_incrementally(bytes: &[u8], step: usize) -> Result<Option<Hello>, HelloError> {
    let mut reader = HelloReader::default();
    let ends = (0..bytes.len()).step_by(step).chain([bytes.len()]);
    ends.map(|end| reader.read(&bytes[..end]))
        .find(|result| *result != Ok(None))
        .unwrap_or(Ok(None))
}

fn parse_server_name(bytes: &[u8]) -> Result<Option<String>, HelloError> {
    Ok(HelloReader::default()
        .read(bytes)?
        .map(|hello| hello.server_name))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(443),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn parses_the_server_name_from_a_rustls_hello(
        name in NAME_PATTERN,
        version in select(vec![&TLS12, &TLS13]),
        fragment in proptest::option::of(32..2000usize),
    ) {
        prop_assert_eq!(parse_server_name(&build_rustls_hello(&name, version, fragment)), Ok(Some(name)));
    }

    #[test]
    fn result_is_independent_of_fragmentation_and_trailing_bytes(
        name in NAME_PATTERN,
        padding in 0..3000usize,
        record_bytes in prop_oneof![1..8usize, 8..4000usize],
        step in 1..600usize,
        later in vec(any::<u8>(), 0..40),
    ) {
        let bytes = encode_records(&build_handshake_message(Some(&name), padding), record_bytes);
        prop_assert_eq!(parse_server_name(&bytes[..bytes.len() - 1]), Ok(None));
        let expected = Hello { server_name: name, random: [7; 32] };
        prop_assert_eq!(read_incrementally(&[bytes, later].concat(), step), Ok(Some(expected)));
    }

    #[test]
    fn result_for_a_corrupt_hello_is_independent_of_fragmentation(
        record_bytes in 1..100usize,
        corruptions in vec(any::<(Index, u8)>(), 1..5),
        step in 1..50usize,
    ) {
        let mut bytes = encode_records(&build_handshake_message(Some("a.example"), 3), record_bytes);
        for (index, byte) in corruptions {
            *index.get_mut(&mut bytes) = byte;
        }
        prop_assert_eq!(read_incrementally(&bytes, step), HelloReader::default().read(&bytes));
    }

    #[test]
    fn complete_message_never_requires_more_input(body in vec(prop_oneof![0..4u8, any::<u8>()], 0..250)) {
        let message = [vec![1, 0, 0, body.len() as u8], body].concat();
        prop_assert_ne!(parse_server_name(&encode_records(&message, 64)), Ok(None));
    }
}

#[test]
fn input_without_a_server_name_is_rejected_immediately() {
    for (bytes, expected) in [
        (b"G".to_vec(), HelloError::NotTls),
        (b"\r".to_vec(), HelloError::NotTls),
        (vec![22, 9], HelloError::NotTls),
        (encode_records(&[2], 1), HelloError::NotTls),
        (encode_records(&[1, 0, 0, 1, 3], 9), HelloError::Malformed),
        (encode_records(&[1, 255, 0, 0], 9), HelloError::TooLarge),
        (
            [22, 3, 1, 0, 0].repeat(MAX_WIRE_BYTES / 4),
            HelloError::TooLarge,
        ),
        (
            encode_records(&build_handshake_message(None, 0), 99),
            HelloError::NoServerName,
        ),
        (
            encode_records(&build_handshake_message(Some(""), 0), 99),
            HelloError::NoServerName,
        ),
        (
            build_rustls_hello("127.0.0.1", &TLS13, None),
            HelloError::NoServerName,
        ),
    ] {
        assert_eq!(
            parse_server_name(&bytes),
            Err(expected),
            "{:?}",
            &bytes[..bytes.len().min(20)]
        );
    }
}
