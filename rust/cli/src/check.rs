//! `waypost check`. It changes nothing.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use time::{Duration, OffsetDateTime};
use waypost_api_types::certificates::CertificateInfo;
use waypost_api_types::status::ClusterStatus;
use waypost_atlas_migration as import;
use waypost_certificate::{format_rfc3339, summarize_chain};
use waypost_config::Config;
use waypost_node::{Setup, bootstrap};

use crate::client::Client;
use crate::diagnose;
use crate::exit::ExitStatus;
use crate::instance::{Instance, get_applied_config_path};
use crate::local::{Options, Readiness, check_readiness};
use crate::output::{self, format_count, print_line};
use crate::{certificate, files};

const EXPIRY_WARNING_PERIOD: Duration = Duration::days(14);
const OK: &str = "ok";
const WARNING: &str = "warning";
/// The level of a failed check, as `--json` names it.
const FAULT: &str = "fault";

#[derive(Serialize)]
struct CheckResult {
    level: &'static str,
    subject: String,
    message: String,
}

#[derive(Default)]
struct Report(Vec<CheckResult>);

/// Returns the level and message for the expiry of `chain`. Unless the level is OK, the message
/// ends with `hint`.
fn check_expiry(chain: &str, hint: &str) -> (&'static str, String) {
    let Some(expires_at) = summarize_chain(chain).map(|summary| summary.not_after) else {
        return (FAULT, format!("it cannot be read; {hint}"));
    };
    match (
        expires_at - OffsetDateTime::now_utc(),
        format_rfc3339(expires_at),
    ) {
        (remaining, expires_at) if remaining.is_negative() => {
            (FAULT, format!("it expired at {expires_at}; {hint}"))
        }
        (remaining, expires_at) if remaining < EXPIRY_WARNING_PERIOD => {
            (WARNING, format!("it expires at {expires_at}; {hint}"))
        }
        (_, expires_at) => (OK, format!("valid until {expires_at}")),
    }
}

impl Report {
    fn add(&mut self, level: &'static str, subject: impl Display, message: impl Display) {
        let (subject, message) = (subject.to_string(), format!("{message:#}"));
        self.0.push(CheckResult {
            level,
            subject,
            message,
        });
    }

    fn add_result(&mut self, subject: impl Display, result: Result<impl Display>) {
        match result {
            Ok(message) => self.add(OK, subject, message),
            Err(error) => self.add(FAULT, subject, error),
        }
    }

    fn count_level(&self, level: &str) -> usize {
        self.0.iter().filter(|result| result.level == level).count()
    }

    fn check_files(&mut self, path: &Path, config: &Config) {
        self.add(OK, "config", path.display());
        config
            .warnings
            .iter()
            .for_each(|warning| self.add(WARNING, "config", warning));
        if files::is_accessible_to_others(path) {
            self.add(
                WARNING,
                "config",
                "others can read its secrets; chmod 600 it",
            );
        }
        if fs::read(get_applied_config_path(&config.local.include_dir))
            .is_ok_and(|applied| fs::read(path).ok() != Some(applied))
        {
            self.add(
                WARNING,
                "config",
                "it is not the applied config; run `waypost configure`",
            );
        }
        self.add_result(
            "nginx",
            Instance::new(config).map(|instance| instance.runtime.nginx.display().to_string()),
        );
        let hint = "put a new one in [tls], and run `waypost configure`";
        let (level, message) = match certificate::check_zone_certificate(config) {
            Ok(certificate) => match fs::read_to_string(config.cert_dir.join("fullchain.pem")) {
                // nginx serves this copy, which a renewal of `tls.fullchain_file` does not change.
                Ok(installed) if installed != certificate.fullchain_pem => {
                    let hint = "[tls] has another one; run `waypost configure` to serve it";
                    match check_expiry(&installed, hint) {
                        (OK, message) => (WARNING, format!("{message}; {hint}")),
                        result => result,
                    }
                }
                _ => check_expiry(&certificate.fullchain_pem, hint),
            },
            Err(error) => (FAULT, format!("{error:#}; {hint}")),
        };
        self.add(level, "zone certificate", message);
    }

    fn check_bootstrap_state(&mut self, config: &Config) {
        match import::plan_import(config) {
            Ok(None) => {}
            Ok(Some(import)) => {
                let summary = import.format_summary();
                self.add(OK, "import", format!("the next start imports {summary}"));
                for entry in import.skipped_entries() {
                    self.add(WARNING, "import", format!("not imported: {entry}"));
                }
            }
            Err(error) => self.add(FAULT, "import", error),
        }
        match bootstrap::read_staged_state(config) {
            Ok(None) => {}
            Ok(Some(staged)) => {
                let subject = if staged.is_backup() {
                    "restore"
                } else {
                    "import"
                };
                self.add(WARNING, subject, "it waits for a cluster with a leader; start every listed node, and block writes from controllers until then");
            }
            Err(error) => self.add(FAULT, "restore", error),
        }
        let rejection_path = bootstrap::get_rejection_path(config);
        if let Ok(reason) = fs::read_to_string(&rejection_path) {
            let hint = "to restore it anyway, stop every node and empty each state directory; or else delete";
            self.add(
                FAULT,
                "restore",
                format!(
                    "{reason}, so the backup was not restored; {hint} {}",
                    rejection_path.display()
                ),
            );
        }
    }

    fn check_remote_services(&mut self, setup: &Setup) -> Result<()> {
        for (peer, generation) in diagnose::query_peers(setup)? {
            let message = |generation: Option<u64>| {
                format!(
                    "{} responds, at generation {}",
                    peer.address,
                    generation.unwrap_or(0)
                )
            };
            self.add_result(format!("peer {}", peer.node_id), generation.map(message));
        }
        if !setup.config.auth.jwks_url.is_empty() {
            self.add_result(
                "key set",
                diagnose::count_usable_keys(setup).map(|keys| format_count(keys, "usable key")),
            );
        }
        Ok(())
    }

    /// The checks that need a credential.
    fn check_cluster_state(&mut self, config: &Config) -> Result<()> {
        let client =
            Client::for_local_node(config, std::env::var(crate::client::TOKEN_VARIABLE).ok())?;
        let status: ClusterStatus = client.get_json("/v1/cluster/status")?;
        if status.ready && !status.problem.is_empty() {
            self.add(FAULT, "cluster", status.problem);
        }
        let stored: BTreeMap<String, CertificateInfo> = client.get_json("/v1/certificates")?;
        let mut valid_count = 0;
        for (name, certificate) in stored {
            match check_expiry(
                &certificate.fullchain_pem,
                &format!("PUT a new one to /v1/certificates/{name}"),
            ) {
                (OK, _) => valid_count += 1,
                (level, message) => self.add(level, format!("certificate {name}"), message),
            }
        }
        if valid_count > 0 {
            self.add(
                OK,
                "certificates",
                format!(
                    "{valid_count} valid for {} days or more",
                    EXPIRY_WARNING_PERIOD.whole_days()
                ),
            );
        }
        Ok(())
    }

    fn run_checks(&mut self, options: &Options) -> Result<()> {
        let setup = Setup::new(options.read_config()?)
            .map_err(|error| ExitStatus::BadInput.with_message(format!("{error:#}")))?;
        let config = &setup.config;
        self.check_files(&options.config, config);
        self.check_bootstrap_state(config);
        match check_readiness(config) {
            Readiness::Stopped => {
                let port = config.local.control_port;
                self.add(
                    WARNING,
                    "node",
                    format!("nothing listens on port {port}, so only its files were checked"),
                );
                return Ok(());
            }
            Readiness::Ready => self.add(OK, "node", format!("{} is ready", config.node_id)),
            Readiness::Bootstrapping(problem) | Readiness::Unready(problem) => {
                self.add(FAULT, "node", problem)
            }
        }
        self.check_remote_services(&setup)?;
        if let Err(error) = self.check_cluster_state(config) {
            self.add(
                WARNING,
                "certificates",
                format!("stored ones were not checked: {error:#}"),
            );
        }
        Ok(())
    }
}

pub fn run(options: Options) -> Result<()> {
    let mut report = Report::default();
    let fatal_error = output::with_spinner("Checking", || report.run_checks(&options)).err();
    fatal_error
        .iter()
        .for_each(|error| report.add(FAULT, "config", error));
    let (fault_count, warning_count) = (report.count_level(FAULT), report.count_level(WARNING));
    if options.json {
        output::print_json(&report.0)?;
    } else {
        let rows: Vec<_> = report
            .0
            .iter()
            .map(|it| [it.level, &it.subject, &it.message])
            .collect();
        output::print_table(["RESULT", "CHECK", "DETAIL"], &rows)?;
        print_line!("")?;
        print_line!(
            "{}, {}.",
            format_count(fault_count, "fault"),
            format_count(warning_count, "warning")
        )?;
    }
    fatal_error
        .map_or(ExitStatus::Failed, |error| ExitStatus::from_error(&error))
        .fail_if(fault_count > 0)
}
