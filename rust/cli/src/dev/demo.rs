//! Two demo origins, so that a new user has something to route to.

use anyhow::Result;
use reqwest::Method;
use serde_json::json;
use waypost_config::PATH_VARIABLE;

use super::layout::{Layout, ZONE};
use super::nginx::Nginx;
use crate::client::{TOKEN_VARIABLE, URL_VARIABLE};
use crate::files::File;
use crate::runtime::Runtime;

const FIRST_PORT_OFFSET: u16 = 90;

pub struct Origin {
    pub nginx: Nginx,
    pub port: u16,
}

pub fn create_origins(layout: &Layout, base_port: u16, runtime: &Runtime) -> Result<Vec<Origin>> {
    let origin = |(name, port): (&str, u16)| {
        let nginx = Nginx::new(runtime, layout.dir.join(name))?;
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"));
        let conf = format!(
            "pid nginx.pid; error_log logs/error.log; events {{}}\n\
             http {{ access_log off; {}\n\
             server {{ listen 127.0.0.1:{port}; return 200 \"Hello from the {name}, for $host\\n\"; }} }}\n",
            temp_paths.join(" "),
        );
        File::public(nginx.conf_file(), conf).write()?;
        Ok(Origin { nginx, port })
    };
    ["primary", "standby"]
        .into_iter()
        .zip(base_port + FIRST_PORT_OFFSET..)
        .map(origin)
        .collect()
}

/// Routes the site `demo` to the primary, with the standby behind it.
pub async fn create_route(
    client: &reqwest::Client,
    layout: &Layout,
    origins: &[Origin],
) -> Result<()> {
    let address = |(origin, role): (&Origin, _)| json!({ "address": "127.0.0.1", "http_port": origin.port, "server_role": role });
    let addresses: Vec<_> = origins
        .iter()
        .zip(["primary", "backup"])
        .map(address)
        .collect();
    let connector = json!({ "addresses": addresses, "transport_policy": "force_http" });
    for (method, path, body) in [
        (Method::PUT, "connectors/demo", connector),
        (
            Method::PATCH,
            "sites/demo",
            json!({ "address": "connector:demo" }),
        ),
    ] {
        let url = format!(
            "http://127.0.0.1:{}/v1/{path}",
            layout.nodes[0].control_port
        );
        client
            .request(method, url)
            .bearer_auth(layout.password())
            .json(&body)
            .send()
            .await?
            .error_for_status()?;
    }
    Ok(())
}

pub fn print_examples(layout: &Layout, origins: &[Origin]) {
    let (first, last) = (&layout.nodes[0], &layout.nodes[layout.nodes.len() - 1]);
    let format_curl = |method: &str, path: &str| {
        format!(
            "curl{method} http://127.0.0.1:{}{path} -H 'Authorization: Bearer {}'",
            first.control_port,
            layout.password()
        )
    };
    let port = origins.last().map_or(8000, |origin| origin.port);
    let target = if origins.is_empty() {
        "a server of yours"
    } else {
        "the demo's standby"
    };
    println!("\nRoute the site erp to {target}, through one node:");
    println!(
        "  {} -d '{{\"address\": \"127.0.0.1:{port}\"}}'",
        format_curl(" -X PATCH", "/v1/sites/erp")
    );
    println!("\nRequest it through any node:");
    println!("  curl http://erp.{ZONE}:{}/", last.http_port);
    println!(
        "  curl https://erp.{ZONE}:{}/ --cacert '{}'",
        last.https_port,
        layout.ca_file().display()
    );
    if let Some(Origin { nginx, .. }) = origins.first() {
        println!(
            "\nThe site demo has a primary and a standby. Request it, stop the primary, request it again,"
        );
        println!("then start the primary, which gets its traffic back within two seconds:");
        println!("  curl http://demo.{ZONE}:{}/", first.http_port);
        println!("  kill $(cat '{}')", nginx.pid_file().display());
        println!("  '{}'", nginx.command_line().join("' '"));
    }
    println!(
        "\nWatch it at http://127.0.0.1:{}/dashboard with the password {}",
        first.control_port,
        layout.password()
    );
    println!(
        "\nSee the cluster, and the API's reference at http://127.0.0.1:{}/docs",
        first.control_port
    );
    println!("  {}", format_curl("", "/v1/cluster/status"));
    let command = std::env::current_exe().unwrap_or("waypost".into());
    println!("\nOr use the command, in another terminal:");
    println!(
        "  export {URL_VARIABLE}=http://127.0.0.1:{}",
        first.control_port
    );
    println!("  export {TOKEN_VARIABLE}='{}'", layout.password());
    println!(
        "  export {PATH_VARIABLE}='{}'",
        first.path("proxy-control.toml").display()
    );
    if let Some(dir) = command.parent() {
        println!("  export PATH='{}':\"$PATH\"", dir.display());
    }
    println!("  waypost status");
}
