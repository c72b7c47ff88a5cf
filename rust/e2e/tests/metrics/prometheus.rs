//! Tests against real Prometheus and promtool binaries.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use waypost_e2e::process::assert_succeeds;
use waypost_e2e::{Cluster, Origin, Response, format_site_host, get_repository_root, wait_until};

use crate::applications::put_resource;
use crate::support::*;
use crate::traffic::SHOP_HOST;

/// The command downloads the tool if it is not installed.
fn build_tool_command(name: &str) -> Command {
    let mut command = Command::new(get_repository_root().join(".ci/prometheus"));
    command.arg(name);
    command
}

struct Prometheus(Child, u16);

impl Prometheus {
    fn start(cluster: &Cluster) -> Self {
        let (dir, port) = (cluster.dir(), cluster.allocate_port());
        let targets = cluster.nodes.iter();
        let targets = targets.map(|node| format!("127.0.0.1:{}", node.control_port));
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [get_repository_root().join("nginx/alerts.yml")],
            "scrape_configs": [{
                "job_name": "waypost",
                "authorization": {"credentials": cluster.nodes[0].password},
                "static_configs": [{"targets": Vec::from_iter(targets)}],
            }],
        });
        fs::write(dir.join("prometheus.yml"), config.to_string()).unwrap();
        assert_succeeds(build_tool_command("prometheus").arg("--version"));
        let child = build_tool_command("prometheus")
            .current_dir(dir)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"])
            .args([
                "--log.level=error",
                &format!("--web.listen-address=127.0.0.1:{port}"),
            ])
            .stdout(Stdio::null())
            .spawn();
        Self(child.unwrap(), port)
    }

    /// The values of an instant query.
    fn query(&self, cluster: &Cluster, query: &str) -> Vec<Value> {
        let mut url = reqwest::Url::parse("http://127.0.0.1/api/v1/query").unwrap();
        url.set_port(Some(self.1)).unwrap();
        url.query_pairs_mut().append_pair("query", query);
        let response = Response::fetch(cluster.nodes[0].client().get(url));
        let response: Value = serde_json::from_str(&response.text).unwrap_or_default();
        let results = response["data"]["result"].as_array().into_iter().flatten();
        results.map(|result| result["value"][1].clone()).collect()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[test]
fn prometheus_scrapes_request_counts_and_alerts_on_origin_and_node_failures() {
    let cluster = Cluster::start(3);
    cluster.expect_errors(&["upstream", "connect() failed"]);
    let prometheus = Prometheus::start(&cluster);
    let (first, standby) = (&cluster.nodes[0], Origin::start("standby"));
    put_resource(
        first,
        "connectors/shop",
        build_failover_connector(cluster.allocate_port(), standby.address.port()),
    );
    first.set_site("shop", "connector:shop").expect(200);
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        (0..20).for_each(|_| drop(node.fetch_http(SHOP_HOST, "/").expect(200)));
        node.fetch_http(&format_site_host("nobody"), "/")
            .expect(404);
    }

    let wait_for_value = |query: &str, value: &str| {
        wait_until(query, || prometheus.query(&cluster, query) == [value]);
    };
    wait_for_value("sum(up)", "3");
    wait_for_value(r#"sum(waypost_requests_total{status="200"})"#, "60");
    wait_for_value("sum(waypost_requests_total)", "63");
    wait_for_value("sum(waypost_error_pages_total)", "3");
    wait_for_value("sum(waypost_origin_response_seconds_count)", "60");
    wait_for_value(
        "sum(waypost_origin_attempts_total) - sum(waypost_failovers_total)",
        "60",
    );
    wait_for_value(r#"sum(waypost_raft_role{role="leader"})"#, "1");
    wait_for_value(
        r#"count(ALERTS{alertname="WaypostOriginDown",role="primary"})"#,
        "1",
    );

    // The rules name only metrics that exist.
    let rules = fs::read_to_string(get_repository_root().join("nginx/alerts.yml")).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in words.filter(|word| word.starts_with("waypost_")) {
        wait_for_value(&format!("count({name}) > bool 0"), "1");
    }

    // promtool reads only the older format, in which a counter's family is named with its suffix.
    let mut text = first.get("/metrics").expect(200).text;
    for line in text.clone().lines() {
        let family = line
            .strip_prefix("# TYPE")
            .and_then(|rest| rest.strip_suffix(" counter"));
        if let Some(family) = family {
            text = text.replace(&format!("{family} "), &format!("{family}_total "));
        }
    }
    let scraped = cluster.dir().join("scraped");
    fs::write(&scraped, text).unwrap();
    assert_succeeds(
        build_tool_command("promtool")
            .args(["check", "metrics"])
            .stdin(File::open(scraped).unwrap()),
    );

    cluster.nodes[2].kill();
    wait_for_value(r#"count(ALERTS{alertname="WaypostNodeDown"})"#, "1");
    wait_for_value("sum(waypost_raft_member_in_contact)", "4");
}

#[test]
fn each_alert_fires_on_its_condition_and_not_before() {
    let rules = get_repository_root().join("nginx/alerts.yml");
    assert_succeeds(
        build_tool_command("promtool")
            .args(["check", "rules", "--lint-fatal"])
            .arg(rules),
    );
    let cases = get_repository_root().join("rust/e2e/tests/metrics/alerts-test.yml");
    assert_succeeds(
        build_tool_command("promtool")
            .args(["test", "rules"])
            .arg(cases),
    );
}
