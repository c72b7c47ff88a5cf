//! Deleted directories, which the unprivileged workers cannot recreate.

use serde_json::json;
use waypost_e2e::{Response, wait_until};

use crate::atlas;
use crate::clients::{build_api_request, fetch_http, fetch_https, start_origin};
use crate::machine::{self, run_checked, run_script};
use crate::private_keys::{DOMAIN, start_with_certificate};

const CACHED_DOMAIN: &str = "cached.customer.test";
const CACHE_DIR: &str = "/var/lib/waypost/cache";

#[test]
fn configure_repairs_the_directories_that_check_reports() {
    machine::run_test(|| {
        let ((certificate, password), origin) = (start_with_certificate(), start_origin());
        let address = json!({"address": "127.0.0.1", "http_port": origin.address.port()});
        let cache = json!({"behavior": "override", "max_age": 600});
        let rule = json!({"path_prefix": "/", "connector": "origin", "cache": cache});
        let domains = json!({DOMAIN: "connector:files", CACHED_DOMAIN: "application:shop"});
        for (path, body) in [
            ("connectors/origin", json!({"addresses": [address]})),
            ("applications/shop", json!({"rules": [rule]})),
            ("domains", domains),
        ] {
            let request = build_api_request("PUT", &format!("/v1/{path}"));
            Response::fetch(request.bearer_auth(&password).json(&body)).expect(200);
        }

        let replace_cache = format!("rm -r {CACHE_DIR}; mkdir -m 755 {CACHE_DIR}");
        let cases = [
            ("rm -r /run/waypost", "run directory"),
            ("find /run/waypost -type s -delete", "run directory"),
            (&format!("rm -r {CACHE_DIR}"), "cache directory"),
            (&replace_cache, "not writable"),
        ];
        for (index, (command, problem)) in cases.into_iter().enumerate() {
            run_checked(command);
            wait_until(&format!("/healthz to report {command}"), || {
                let response = Response::fetch(build_api_request("GET", "/healthz"));
                response.status == 503 && response.text.contains(problem)
            });
            wait_until(&format!("`waypost check` to report {command}"), || {
                let output = run_script("waypost check").text;
                output.contains(problem) && output.contains("run `waypost configure`")
            });
            let path = format!("/{index}");
            if command.contains(CACHE_DIR) {
                fetch_http(CACHED_DOMAIN, &path).expect(200);
            }

            run_checked("waypost configure");
            Response::fetch(build_api_request("GET", "/healthz")).expect(204);
            atlas::wait_until_ready();
            fetch_https(DOMAIN, &certificate.pem).expect(200);
            wait_until("a cache hit", || {
                let response = fetch_http(CACHED_DOMAIN, &path).expect(200);
                response.header("X-Cache-Status") == "HIT"
            });
        }
    });
}
