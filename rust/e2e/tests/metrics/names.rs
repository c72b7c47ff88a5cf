//! Dashboards and alerts depend on metric names, types and label names, so `names.txt` pins them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use waypost_e2e::{Cluster, Origin, format_site_host};

use crate::support::assert_converges_to;

/// Returns one line for each family in `exposition`: its name, its type and its label names.
fn describe_families(exposition: &str) -> String {
    let mut families = BTreeMap::<&str, BTreeSet<&str>>::new();
    let mut family = "";
    for line in exposition.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            family = name_and_type;
            families.entry(family).or_default();
        } else if !line.starts_with('#')
            && let Some((_, labels)) = line.split_once('{')
        {
            let pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
            let label_names = families.entry(family).or_default();
            label_names.extend(pairs.map(|(name, _)| name));
        }
    }
    let format_family = |(family, label_names): (&str, BTreeSet<&str>)| {
        format!("{family} {{{}}}\n", Vec::from_iter(label_names).join(","))
    };
    families.into_iter().map(format_family).collect()
}

#[test]
fn metric_names_types_and_labels_match_the_snapshot() {
    let cluster = Cluster::start(1);
    let (node, origin) = (&cluster.nodes[0], Origin::start("origin"));
    let address = json!({"address": "127.0.0.1", "http_port": origin.address.port()});
    let connector = json!({"addresses": [address], "transport_policy": "force_http"});
    node.call_api("PUT", "/v1/connectors/shop", connector)
        .expect(200);
    node.set_site("shop", "connector:shop").expect(200);
    // Most of an origin's series exist only after its first attempt.
    node.fetch_http(&format_site_host("shop"), "/").expect(200);

    assert_converges_to(include_str!("names.txt").to_owned(), || {
        describe_families(&node.get("/metrics").expect(200).text)
    });
}
