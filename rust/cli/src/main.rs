//! The `waypost` command.
#![forbid(unsafe_code)]

mod api_error;
mod backup;
mod certificate;
mod check;
mod client;
mod configure;
mod desired;
mod dev;
mod diagnose;
mod exit;
mod files;
mod includes;
mod init;
mod instance;
mod local;
mod operate;
mod output;
mod pki;
mod recover;
mod retire;
mod runtime;
mod serve;
mod transport_error;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use waypost_model::name::MapKind;

use self::exit::ExitStatus;

/// A replicated edge router inside OpenResty.
///
/// Commands that call the API read ATLAS_PROXY_CONTROL_URL and ATLAS_PROXY_CONTROL_TOKEN. As root
/// on a node they need neither.
#[derive(Parser)]
#[command(name = "waypost", version, after_help = exit::HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the members, the leader, each node's lag, and origins that are down
    #[command(after_help = "Examples:
  waypost status
  waypost status --json | jq .generation")]
    Status(operate::CommonOptions),
    /// List, set or delete the routes of subdomains of the zone
    #[command(after_help = "Examples:
  waypost sites list --prefix erp
  waypost sites set erp 10.0.0.5:8080
  waypost sites delete erp --dry-run")]
    Sites(operate::routes::Options),
    /// List, set or delete the routes of customers' domains
    #[command(after_help = "Examples:
  waypost domains list --json
  waypost domains set www.example.com application:shop")]
    Domains(operate::routes::Options),
    /// List pools of origins, and drain or undrain an address
    #[command(after_help = "Examples:
  waypost connectors list
  waypost connectors drain shop 10.0.0.5
  waypost connectors undrain shop 10.0.0.5")]
    Connectors(operate::connectors::Options),
    /// Remove entries from every node's cache
    #[command(after_help = "Examples:
  waypost purge www.example.com
  waypost purge https://www.example.com/static/app.css")]
    Purge(operate::purge::Options),
    /// Show which route, rule, connector, origin and cache setting a request would get, and why
    #[command(after_help = "Examples:
  waypost explain https://www.example.com/static/app.css")]
    Explain(operate::explain::Options),
    /// Print every route and resource as TOML or JSON, without private keys
    #[command(after_help = "Examples:
  waypost export -o routes.toml
  waypost export --json | jq .sites")]
    Export(desired::export::Options),
    /// Show what `apply` would change; exits with 3 if anything would
    #[command(after_help = "Examples:
  waypost diff routes.toml --prune")]
    Diff(desired::DiffOptions),
    /// Apply the routes and resources in a file, atomically
    #[command(after_help = "Examples:
  waypost apply routes.toml            # adds and overwrites
  waypost apply routes.toml --prune    # also deletes")]
    Apply(desired::ApplyOptions),
    /// List recent changes, newest first
    #[command(after_help = "Examples:
  waypost history
  waypost history sites/erp --limit 5")]
    History(operate::history::Options),
    /// Undo one write and keep every other; fails if a later write conflicts
    #[command(after_help = "Examples:
  waypost revert 1040 --dry-run
  waypost revert 1040")]
    Revert(operate::history::RevertOptions),
    /// Undo the last change, or return to an earlier generation and undo every write since
    #[command(after_help = "Examples:
  waypost rollback                  # the last change
  waypost rollback 1040 --dry-run   # everything after generation 1040")]
    Rollback(operate::history::RollbackOptions),
    /// Print changes as they happen, with no gap across reloads and restarts
    #[command(after_help = "Examples:
  waypost watch
  waypost watch --since 1040 --json")]
    Watch(operate::watch::Options),
    /// Test this node's config, and if it runs also its peers, certificates and key set
    #[command(after_help = "Examples:
  sudo waypost check
  waypost check --config new.toml")]
    Check(local::Options),
    /// Write this node's entire state, including private keys, to one private file
    #[command(after_help = "Examples:
  sudo waypost backup /var/backups/waypost.backup")]
    Backup(backup::Options),
    /// Initialize a new cluster from a backup; run it on any one node, started or not
    #[command(after_help = "Examples:
  sudo waypost restore waypost.backup --dry-run
  sudo waypost restore waypost.backup")]
    Restore(backup::RestoreOptions),
    /// Run a cluster of real nginx nodes on loopback, until interrupted
    Dev(dev::Options),
    /// Write the config of a new node, and set the node up from it
    Init(init::Options),
    /// Check the config, write nginx's files and reload it; on failure the old files are restored
    #[command(after_help = "Exits with 2 for an invalid config, and 1 for any other failure.")]
    Configure(configure::Options),
    /// Run nginx in the foreground, as `configure` last set it up
    Serve(serve::Options),
    /// Print the path of the installed nginx that Waypost would run on
    Runtime,
    /// Move a stopped node's state to a backup directory, so that it imports the old daemon's routes again
    #[command(hide = true)]
    Retire(retire::Options),
    /// Manage the cluster
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Print a shell's completion script
    #[command(after_help = "Examples:
  waypost completions bash > /etc/bash_completion.d/waypost")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum ClusterCommand {
    /// Continue with this node alone after a permanent loss of quorum; lists the risks and prompts first
    Recover(recover::Options),
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Status(options) => operate::status::run(options),
        Command::Sites(options) => operate::routes::run(MapKind::Sites, options),
        Command::Domains(options) => operate::routes::run(MapKind::Domains, options),
        Command::Connectors(options) => operate::connectors::run(options),
        Command::Purge(options) => operate::purge::run(options),
        Command::Explain(options) => operate::explain::run(options),
        Command::Export(options) => desired::export::run(options),
        Command::Diff(options) => desired::diff_file(options),
        Command::Apply(options) => desired::apply_file(options),
        Command::History(options) => operate::history::run(options),
        Command::Revert(options) => operate::history::revert_write(options),
        Command::Rollback(options) => operate::history::roll_back(options),
        Command::Watch(options) => operate::watch::run(options),
        Command::Check(options) => check::run(options),
        Command::Backup(options) => backup::create_backup(options),
        Command::Restore(options) => backup::restore_backup(options),
        Command::Completions { shell } => {
            // The generator panics when it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "waypost", &mut script);
            output::write_stdout(|out| out.write_all(&script))
        }
        Command::Dev(options) => dev::run(options),
        Command::Init(options) => init::run(options),
        Command::Configure(options) => configure::run(options),
        Command::Serve(options) => serve::run(options),
        Command::Cluster(ClusterCommand::Recover(options)) => recover::run(options),
        Command::Retire(options) => retire::run(options),
        Command::Runtime => runtime::Runtime::find()
            .and_then(|runtime| output::print_line!("{}", runtime.nginx.display())),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let message = format!("{error:#}");
            if !message.is_empty() {
                output::print_diagnostic(&message);
            }
            ExitStatus::from_error(&error).into()
        }
    }
}
