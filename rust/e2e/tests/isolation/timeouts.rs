//! A tenant with a short timeout and a slow URL, on an origin that it shares with another.

use serde_json::json;

use crate::fixture::Tenants;
use crate::support::*;

#[test]
fn a_short_timeout_marks_a_shared_origin_down_only_for_its_own_connector() {
    let tenants = Tenants::start();
    let (edge, shared, standby) = (
        &tenants.edge,
        start_flaky_origin("shared"),
        start_flaky_origin("standby"),
    );
    // With this health check, the origin stays down for the rest of the test.
    let settings = json!({ "read_write_timeout": 0.5, "health_check": { "interval": 3600 } });
    edge.route_to_connector("bad", [build_primary(shared.address)], settings);
    edge.route_to_connector(
        "neighbour",
        build_failover_pair(&shared, &standby),
        json!({}),
    );
    for _ in 0..2 {
        edge.fetch_site("bad", "/stall").expect(504);
        tenants.assert_good_tenant_is_served();
    }
    assert_eq!(edge.get_states("bad"), ["down"]);
    assert_eq!(edge.get_states("neighbour"), ["up", "up"]);
    assert_eq!(edge.get_serving_origin("neighbour"), "shared");
}
