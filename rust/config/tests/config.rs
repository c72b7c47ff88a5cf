use waypost_config::Config;
use waypost_model::name::{MapKind, Name};

const ATLAS: &str = r#"[control]
domain = "edge.blr.example.net"
node_domain = "node-2.blr.example.net"

[auto_proxy]
address_prefix = "fdaa:2a"
host_prefixes = ["site-", "*-vm-"]

[auth]
password_hash = "$2b$12$aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
previous_password_hash = ""
previous_password_valid_until = 0
jwks_url = "https://atlas.example.net/api/atlas/jwks.json"
jwks_audience_id = "atlas-proxy:42"
jwks_issuers = ["central", "atlas:42"]

[cluster]
node_id = "two"
password = "hunter2"
previous_password = ""
previous_password_valid_until = 0
peers = [{ node_id = "one", address = "https://node-1.blr.example.net" }, { node_id = "two", address = "https://node-2.blr.example.net" }]

[tls]
wildcard_domain = "*.blr.example.net"
fullchain_pem = '''-----BEGIN CERTIFICATE-----'''
private_key_pem = '''-----BEGIN PRIVATE KEY----- hunter2'''
"#;

fn edit_config(from: &str, to: &str) -> String {
    assert!(ATLAS.contains(from), "{from}");
    ATLAS.replacen(from, to, 1)
}

#[test]
fn the_file_that_atlas_writes_needs_nothing_more() {
    let config = Config::parse(ATLAS).unwrap();
    assert_eq!(config.warnings, []);
    assert_eq!(
        (config.zone.name(), config.node_id.as_str()),
        ("blr.example.net", "two")
    );
    assert_eq!(config.local.control_port.get(), 9000);
    assert_eq!(config.cluster.unwrap().peers.len(), 2);
}

#[test]
fn a_non_canonical_file_is_normalized() {
    let non_canonical = edit_config("\"edge.blr.example.net", "\" EDGE.blr.example.net.")
        .replace(
            "https://node-1.blr.example.net",
            " HTTPS://Node-1.blr.example.net.:443/",
        )
        .replace("[cluster]\nnode_id", "[Cluster]\nNODE_ID")
        .replace("\"central\"", "\"central \"")
        .replace("proxy:42", "proxy:42\u{a0}")
        .replace(
            "[tls]",
            "[waypost]\nstate_dir = '/state '\nlisten = ['::1', ' ::1']\nresolvers = ['::1', '[::1]:54']\n[tls]",
        )
        .replace('\n', "\r\n");
    let config = Config::parse(&format!("\u{feff}{non_canonical}")).unwrap();
    assert_eq!(config.warnings, []);
    assert_eq!(config.control_names[0], "edge.blr.example.net");
    assert_eq!(config.auth.jwks_issuers[0], "central");
    assert_eq!(config.auth.jwks_audience_id, "atlas-proxy:42");
    assert_eq!(config.local.state_dir.to_str(), Some("/state"));
    assert_eq!(config.local.listen.len(), 1);
    assert_eq!(
        format!("{:?}", config.local.resolvers),
        "[[::1]:53, [::1]:54]"
    );
    assert_eq!(
        config.cluster.unwrap().peers[0].address,
        "https://node-1.blr.example.net"
    );
}

#[test]
fn a_confusable_character_is_reported() {
    for (input, cause) in [
        ("node_id\u{a0}= \"two\"", "non-breaking"),
        ("\u{200b}node_id = \"two\"", "invisible"),
        ("node_id = “two”", "curly quotes"),
    ] {
        let error = Config::parse(&edit_config("node_id = \"two\"", input)).err();
        let error = error.unwrap().to_string();
        assert!(
            error.starts_with("line 18") && error.contains(cause),
            "{error}"
        );
    }
}

#[test]
fn an_invalid_file_is_rejected_with_the_key_and_line_but_no_secret() {
    let eight = "peers = [{}, {}, {}, {}, {}, {}, {";
    for (from, to, expected) in [
        ("\"hunter2\"", "hunter2", "line 19: this is not valid TOML"),
        (
            "\"hunter2\"",
            "[\"hunter2\"]",
            "line 19: cluster.password: wrong type",
        ),
        (
            "until = 0",
            "until = \"hunter2\"",
            "line 12: auth.previous_password_valid_until: wrong type",
        ),
        (
            "\"$2b$12$a",
            "\"hunter2",
            "line 10: auth.password_hash: expected a bcrypt hash",
        ),
        (
            "\"edge.blr",
            "\"a.edge.blr",
            "line 2: control.domain: a.edge.blr.example.net is not one label",
        ),
        ("fullchain_pem", "#", "line 24: tls.fullchain_pem: missing"),
        (
            "\"*.blr",
            "\"blr",
            "line 25: tls.wildcard_domain: expected a name such as",
        ),
        (
            "password = \"hunter2\"",
            "",
            "line 17: cluster.password: missing",
        ),
        (
            "node_id = \"two\"",
            "node_id = \"six\"",
            "line 22: cluster.peers: must list this node",
        ),
        (
            "\"one\"",
            "\"two\"",
            "line 22: cluster.peers.1.node_id: two is listed twice",
        ),
        (
            "//node-1",
            "//node-2",
            "line 22: cluster.peers.1.address: https://node-2",
        ),
        (
            "https://node-1",
            "http://node-1",
            "line 22: cluster.peers.0.address: expected https://",
        ),
        (
            "https://node-1",
            "https://u:hunter2@node-1",
            "line 22: cluster.peers.0.address: expected",
        ),
        (
            "peers = [{",
            eight,
            "line 22: cluster.peers: a cluster has at most 7",
        ),
        (
            "\"central\"",
            "\"atlas\"",
            "line 15: auth.jwks_issuers: key ids of \"atlas:42\"",
        ),
        (
            "https://atlas",
            "http://atlas",
            "line 13: auth.jwks_url: expected an https://",
        ),
        (
            "[tls]",
            "[CLUSTER]\n[tls]",
            "line 17: cluster: is given twice",
        ),
        (
            "[tls]",
            "[waypost]\nhttp_port = '80'\n[tls]",
            "line 25: waypost.http_port: wrong type or value: expected a number",
        ),
        (
            "[tls]",
            "[waypost]\ncontrol_port = 80\n[tls]",
            "line 25: waypost.control_port: must differ from waypost.http_port",
        ),
        (
            "[tls]",
            "[waypost]\nresolvers = ['dns']\n[tls]",
            "line 25: waypost.resolvers: expected addresses such as",
        ),
        (
            "[tls]",
            "[waypost]\ncache_dir = '/var/lib/waypost/cache/..'\n[tls]",
            "line 25: waypost.cache_dir: expected a path without",
        ),
        (
            "[control]",
            "waypost.cache_dir = '/a'\n[control]\ncert_dir = '/a/tls'",
            "line 1: waypost.cache_dir: must be a directory that holds nothing else, but control.cert_dir",
        ),
        ("fdaa:2a", "fdaa::2a", "line 6: auto_proxy.address_prefix"),
        ("\"site-\"", "\"site\"", "line 7: auto_proxy.host_prefixes"),
        (
            "[tls]",
            "[waypost]\nstate_dir = \"/a$b\"\n[tls]",
            "line 25: waypost.state_dir: nginx cannot",
        ),
        (
            "[tls]",
            "[waypost]\nhttp_port = 0\n[tls]",
            "line 25: waypost.http_port: wrong type or value: expected a number from 1",
        ),
    ] {
        let error = Config::parse(&edit_config(from, to))
            .err()
            .expect(to)
            .to_string();
        assert!(error.starts_with(expected), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn an_unknown_key_is_a_warning_that_names_the_nearest() {
    let config = Config::parse(&edit_config("node_domain", "state_dir = 1\nnode_domian")).unwrap();
    let mut warnings: Vec<_> = config.warnings.iter().map(ToString::to_string).collect();
    warnings.sort();
    assert_eq!(
        warnings,
        [
            "line 3: control.state_dir: unknown key, ignored; the nearest is waypost.state_dir",
            "line 4: control.node_domian: unknown key, ignored; the nearest is control.node_domain",
        ]
    );
}

#[test]
fn an_empty_optional_path_is_absent() {
    let config = Config::parse(&edit_config(
        "[tls]",
        "[waypost]\npages_dir = ''\n[tls]\nfullchain_file = ''",
    ));
    assert_eq!(config.unwrap().local.pages_dir, None);
}

#[test]
fn a_peer_outside_the_zone_is_a_warning() {
    let warnings = Config::parse(&edit_config("node-1.blr", "node-1"))
        .unwrap()
        .warnings;
    assert!(
        warnings[0]
            .to_string()
            .starts_with("line 22: cluster.peers.0.address: https://node-1.example.net is not")
    );
}

#[test]
fn no_cluster_table_means_one_node() {
    let (head, tail) = (
        ATLAS.split("[cluster]").next().unwrap(),
        ATLAS.split("[tls]").last().unwrap(),
    );
    assert!(
        Config::parse(&format!("{head}[tls]{tail}"))
            .unwrap()
            .cluster
            .is_none()
    );
}

#[test]
fn the_zone_reserves_control_peer_and_auto_proxy_names() {
    let zone = Config::parse(ATLAS).unwrap().zone;
    let reserved = |kind, name| {
        zone.get_reservation_reason(kind, &Name::parse(kind, name).unwrap())
            .is_some()
    };
    for name in [
        "proxy",
        "proxy-9",
        "edge",
        "node-1",
        "node-2",
        "site-admin",
        "a-vm-b-c",
    ] {
        assert!(reserved(MapKind::Sites, name), "{name}");
    }
    for name in ["proxy9", "node-3", "my-site-a", "vm-a"] {
        assert!(!reserved(MapKind::Sites, name), "{name}");
    }
    assert!(reserved(MapKind::Domains, "blr.example.net"));
    assert!(reserved(MapKind::Domains, "a.b.blr.example.net"));
    assert!(!reserved(MapKind::Domains, "xblr.example.net"));
}
