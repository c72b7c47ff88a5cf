//! External input: the config, names and targets, resources, and the TLS ClientHello.

use waypost_config::Config;
use waypost_model::name::{MapKind, NAME_BYTES_MAX, Name, parse_client_host};
use waypost_model::resource::{Collection, Resource, ResourceKind, decode_path};
use waypost_model::target::Target as RouteTarget;
use waypost_tls_passthrough::hello::HelloReader;

use crate::Target;

fn to_byte_vectors(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

/// A diagnostic's line is within the file, and no accepted path can escape nginx's quoting.
pub const CONFIG: Target = Target {
    name: "config",
    samples: || to_byte_vectors(&[include_str!("sample.toml")]),
    check: |input| {
        let text = String::from_utf8_lossy(input);
        let config = Config::parse(&text);
        let diagnostics = match &config {
            Ok(config) => &config.warnings[..],
            Err(error) => std::slice::from_ref(error),
        };
        for diagnostic in diagnostics {
            assert!(
                diagnostic.line <= Some(text.split('\n').count()),
                "{diagnostic}"
            );
            assert!(
                !diagnostic.to_string().contains(char::is_control),
                "{diagnostic:?}"
            );
        }
        let Ok(config) = config else { return false };
        for path in [
            &config.cert_dir,
            &config.local.run_dir,
            &config.local.cache_dir,
        ] {
            assert!(!path.to_string_lossy().contains(['"', '$', '\\', '\n']));
        }
        config.get_local_peer_name();
        true
    },
};

/// A normalized name is lowercase ASCII within `NAME_BYTES_MAX`, and normalization is idempotent.
pub const NAMES: Target = Target {
    name: "names",
    samples: || {
        to_byte_vectors(&[
            " Bücher.Example. ",
            "erp",
            "10.0.0.5:8080",
            "[::ffff:10.0.0.5]:443",
            "connector:Shop",
            "application:ß",
        ])
    },
    check: |input| {
        parse_client_host(input);
        decode_path(input);
        let (text, mut accepted) = (String::from_utf8_lossy(input), false);
        let mut check_form = |stored: &str| {
            assert!((1..=NAME_BYTES_MAX).contains(&stored.len()), "{stored}");
            let is_canonical = |c: char| c.is_ascii_graphic() && !c.is_ascii_uppercase();
            assert!(stored.chars().all(is_canonical), "{stored:?}");
            accepted = true;
        };
        for kind in MapKind::ALL {
            if let Ok(name) = Name::parse(kind, &text) {
                check_form(name.as_str());
                assert_eq!(Name::parse(kind, name.as_str()).as_ref(), Ok(&name));
            }
            if let Ok(target) = RouteTarget::parse(kind, &text) {
                check_form(&target.to_string());
                assert_eq!(RouteTarget::parse(kind, &target.to_string()), Ok(target));
            }
        }
        accepted
    },
};

pub(crate) const RESOURCES: [(Collection, &str); 4] = [
    (
        Collection::Connectors,
        r#"{"addresses": [{"address": "A.example.com", "weight": 5}, {"address": "[::1]", "server_role": "backup"}],
            "host": "Shop.example:8080", "path_prefix": "/a b/", "connection_timeout": 0.25,
            "health_check": {"path": "/up?x=%20", "statuses": [204, "300-399"], "host": "[::1]:1"}}"#,
    ),
    (Collection::Connectors, r#"{"type": "storage"}"#),
    (
        Collection::PageSets,
        r#"{"pages": [{"code": 502, "connector": "r1", "uri": "/ü.html", "ttl": 1.5, "custom_status_code": 503}]}"#,
    ),
    (
        Collection::Applications,
        r#"{"rules": [{"path_prefix": "/", "connector": "r0"}, {"path_prefix": "/s/", "cache": {"max_age": 9}}],
            "page_set": "r2"}"#,
    ),
];

/// The resource as the API would store it.
pub(crate) fn normalize_resource(collection: Collection, json: &[u8]) -> Option<Resource> {
    let mut resource = Resource::decode(collection, &json.to_vec().into())?;
    match &mut resource {
        Resource::Connector(connector) => connector.normalize().ok()?,
        Resource::Application(application) => application.normalize().ok()?,
        Resource::PageSet(page_set) => page_set.normalize().ok()?,
        Resource::Certificate(_) | Resource::Object(_) => return None,
    }
    Some(resource)
}

/// A stored resource round-trips through encoding, and normalization is idempotent.
pub const RESOURCE: Target = Target {
    name: "resource",
    samples: || to_byte_vectors(&RESOURCES.map(|(_, json)| json)),
    check: |input| {
        let accepted = Collection::ALL.map(|collection| normalize_resource(collection, input));
        for resource in accepted.iter().flatten() {
            let (collection, stored) = (resource.collection(), resource.encode());
            assert_eq!(
                Resource::decode(collection, &stored).as_ref(),
                Some(resource)
            );
            assert_eq!(
                normalize_resource(collection, &stored).as_ref(),
                Some(resource)
            );
        }
        accepted.iter().any(Option::is_some)
    },
};

/// The result does not depend on how the input is fragmented.
pub const HELLO: Target = Target {
    name: "hello",
    samples: || {
        let start = b"\x16\x03\x01\x00\x41\x01\x00\x00\x3d\x03\x03";
        let rest = b"\0\0\x02\0\x2f\x01\0\0\x12\0\0\0\x0e\0\x0c\0\0\x09a.example";
        vec![[&start[..], &[7; 32], rest].concat()]
    },
    check: |wire| {
        let mut reader = HelloReader::default();
        let first_result = (0..=wire.len()).find_map(|end| reader.read(&wire[..end]).transpose());
        assert_eq!(first_result, HelloReader::default().read(wire).transpose());
        matches!(first_result, Some(Ok(_)))
    },
};
