//! `waypost dev`: real nginx nodes on loopback, from the shipped configuration.

mod cleanup;
mod demo;
mod layout;
mod nginx;
mod overlay;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::value_parser;
use nix::sys::signal::{Signal, raise};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};
use waypost_api_types::status::ClusterStatus;
use waypost_config::PEERS_MAX;

use self::cleanup::{CleanupProcess, CleanupTargets};
use self::demo::Origin;
use self::layout::{Layout, Node};
use self::nginx::Nginx;
use crate::files::File;
use crate::output;
use crate::runtime::Runtime;

const READY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// How many nodes to run
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..=PEERS_MAX as i64))]
    nodes: u16,
    /// How many nginx workers each node has
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=64))]
    workers: u16,
    /// Keep the cluster's files and routes here [default: a temporary directory, with demo origins]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The first of the 100 ports that it may use
    #[arg(long, default_value_t = 9400, value_parser = value_parser!(u16).range(1..=65_436))]
    base_port: u16,
    /// Merge the settings in this TOML file into each node's config
    #[arg(long, value_name = "FILE")]
    overlay: Option<PathBuf>,
    /// Also stop when standard input closes, as a pipe does when its writer exits
    #[arg(long)]
    until_stdin_ends: bool,
    #[command(flatten)]
    cleanup_targets: CleanupTargets,
}

pub fn run(options: Options) -> Result<()> {
    if !options.cleanup_targets.server_dirs.is_empty() {
        cleanup::wait_for_end_of_input();
        options.cleanup_targets.clean_up();
        return Ok(());
    }
    let runtime = Runtime::find()?;
    let temporary;
    let dir = match &options.dir {
        Some(dir) => dir.as_path(),
        None => {
            temporary = tempfile::Builder::new().prefix("waypost-").tempdir()?;
            temporary.path()
        }
    };
    let dir = fs::create_dir_all(dir)
        .and_then(|()| dir.canonicalize())
        .with_context(|| format!("cannot use {}", dir.display()))?;
    let lock = fs::File::open(&dir)?;
    lock.try_lock()
        .with_context(|| format!("another `waypost dev` is using {}", dir.display()))?;
    fs::remove_file(dir.join("cluster.json")).ok();
    let cleanup_lock = cleanup::acquire_lock(&dir)?;

    let layout = Layout::new(dir, &options, &runtime)?;
    let origins = if options.dir.is_none() {
        demo::create_origins(&layout, options.base_port, &runtime)?
    } else {
        Vec::new()
    };
    let mut cleanup_targets = CleanupTargets {
        server_dirs: list_servers(&layout, &origins)
            .map(|nginx| nginx.dir.clone())
            .collect(),
        temporary_dirs: vec![layout.run_dir.clone()],
    };
    if options.dir.is_none() {
        cleanup_targets.temporary_dirs.push(layout.dir.clone());
    }
    // Someone may have started a node manually since the last run.
    nginx::stop_all(&cleanup_targets.server_dirs);
    let _cleanup_process = CleanupProcess::start(cleanup_targets, cleanup_lock)?;
    layout.write(&options, &runtime)?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(run_cluster(&layout, &origins, options.until_stdin_ends))
}

fn list_servers<'a>(layout: &'a Layout, origins: &'a [Origin]) -> impl Iterator<Item = &'a Nginx> {
    origins
        .iter()
        .map(|origin| &origin.nginx)
        .chain(layout.nodes.iter().map(|node| &node.nginx))
}

async fn run_cluster(layout: &Layout, origins: &[Origin], until_stdin_ends: bool) -> Result<()> {
    let [interrupt, terminate, hangup] = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ]
    .map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    if until_stdin_ends {
        std::thread::spawn(|| {
            cleanup::wait_for_end_of_input();
            raise(Signal::SIGHUP)
        });
    }
    let run = async {
        list_servers(layout, origins).try_for_each(Nginx::start)?;
        let client = reqwest::Client::builder()
            .tls_certs_only([])
            .no_proxy()
            .timeout(Duration::from_secs(5))
            .build()?;
        for node in &layout.nodes {
            wait_until_ready(&client, layout, node).await?;
        }
        if !origins.is_empty() {
            demo::create_route(&client, layout, origins).await?;
        }
        File::private(
            layout.dir.join("cluster.json"),
            format!("{:#}\n", layout.build_manifest()),
        )
        .write()?;
        print_banner(layout, origins)?;
        std::future::pending().await
    };
    tokio::select! {
        result = run => result,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    }
}

async fn wait_until_ready(client: &reqwest::Client, layout: &Layout, node: &Node) -> Result<()> {
    let (url, deadline) = (
        format!("http://127.0.0.1:{}/v1/cluster/status", node.control_port),
        Instant::now() + READY_TIMEOUT,
    );
    loop {
        let status = async {
            client
                .get(&url)
                .bearer_auth(layout.password())
                .send()
                .await?
                .json::<ClusterStatus>()
                .await
        };
        let problem = match status.await {
            Ok(status) if status.ready => return Ok(()),
            status => status.ok().map(|status| status.problem),
        };
        if Instant::now() > deadline {
            let log = fs::read_to_string(node.nginx.error_log()).unwrap_or_default();
            let problem = problem
                .as_deref()
                .or(log.lines().last())
                .unwrap_or("it does not respond");
            bail!("{} is not ready: {problem}", node.node_id);
        }
        sleep(Duration::from_millis(20)).await;
    }
}

fn print_banner(layout: &Layout, origins: &[Origin]) -> Result<()> {
    println!(
        "Waypost is running. Its files are in {}\n",
        layout.dir.display()
    );
    let to_row = |node: &Node| {
        let [api, http, https] =
            [node.control_port, node.http_port, node.https_port].map(|port| port.to_string());
        [format!("  {}", node.node_id), api, http, https]
    };
    let rows: Vec<_> = layout.nodes.iter().map(to_row).collect();
    output::print_table(["  node", "API", "HTTP", "HTTPS"], &rows)?;
    demo::print_examples(layout, origins);
    println!("\nCtrl-C stops it.");
    Ok(())
}
