//! `waypost configure`: applies a config to a node, and rolls back on failure.

mod master;
mod service;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use reqwest::Method;
use waypost_atlas_migration as import;
use waypost_config::{Config, DEFAULT_PATH, PATH_VARIABLE};
use waypost_node::Setup;

use self::master::{Master, ReloadRejected};
use self::service::Service;
use crate::client::Client;
use crate::exit::ExitStatus;
use crate::files::{self, Backup, File};
use crate::instance::{Instance, get_applied_config_path};
use crate::output::{self, print_line};
use crate::{certificate, includes};

/// A new worker may wait 10 s for the routes to load before it handles a request.
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// The node's config file
    #[arg(long, env = PATH_VARIABLE, default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// Write and test the files, but neither reload nor start nginx
    #[arg(long)]
    no_reload: bool,
}

/// The last step of applying a config.
#[derive(Clone, Copy, PartialEq)]
pub enum ApplyMode {
    Write,
    Test,
    Serve,
}

/// A config that passed the checks of nginx's master, which `nginx -t` does not run.
pub struct CheckedConfig {
    text: String,
    setup: Setup,
}

pub fn run(options: Options) -> Result<()> {
    let path = &options.config;
    let text = fs::read_to_string(path).context(ExitStatus::invalid_file(path))?;
    if files::is_accessible_to_others(path) {
        output::print_diagnostic(&format!(
            "warning: others can read the secrets in {}: chmod 600 it",
            path.display()
        ));
    }
    let mode = if options.no_reload {
        ApplyMode::Test
    } else {
        ApplyMode::Serve
    };
    output::print_text(&CheckedConfig::new(path, text)?.apply(mode)?)
}

impl CheckedConfig {
    /// Validates `text` without writing any file.
    pub fn new(path: &Path, text: String) -> Result<Self> {
        let file_context = || ExitStatus::invalid_file(path);
        let config = Config::parse(&text).with_context(file_context)?;
        for warning in &config.warnings {
            output::print_diagnostic(&format!("warning: {}: {warning}", path.display()));
        }
        for pem in [&config.fullchain, &config.private_key] {
            certificate::read_pem(pem).with_context(file_context)?;
        }
        certificate::check_zone_certificate(&config)?;
        let setup = Setup::new(config).with_context(file_context)?;
        if let Some(import) = import::plan_import(&setup.locate_state())? {
            print_line!(
                "Found the old daemon's routes: {}.",
                import.format_summary()
            )?;
            output::print_lines(
                import
                    .skipped_entries()
                    .iter()
                    .map(|entry| format!("  {entry}")),
            )?;
        }
        Ok(Self { text, setup })
    }

    pub fn to_instance(&self) -> Result<Instance<'_>> {
        Instance::new(&self.setup.config)
    }

    /// Returns the message for the operator.
    pub fn apply(&self, mode: ApplyMode) -> Result<String> {
        let (instance, local) = (self.to_instance()?, &self.setup.config.local);
        // The workers need search permission on the directories that are created here.
        umask(Mode::from_bits_truncate(0o022));
        create_directory(&local.include_dir)?;
        let lock = fs::File::open(&local.include_dir)?;
        lock.lock()?;
        // A dropped SSH connection must not leave half of the files changed.
        SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]).thread_block()?;

        let mut files = includes::render_files(instance.config)?;
        files.push(File::private(
            get_applied_config_path(&local.include_dir),
            &self.text,
        ));
        if instance.is_standalone() {
            files.push(instance.render_standalone_conf()?);
            create_directory(&instance.temp_dir())?;
        }
        local.access_log.parent().map_or(Ok(()), create_directory)?;
        self.setup.create_directories()?;

        let (backup, mut reloaded_master) = (Backup::capture(&files)?, None);
        let written = files.iter().try_for_each(File::write);
        let error =
            match written.and_then(|()| activate_config(&instance, mode, &mut reloaded_master)) {
                Ok(message) => return Ok(message),
                Err(error) => error,
            };
        let rollback_result = backup
            .restore()
            .and_then(|()| reloaded_master.map_or(Ok(()), |master| master.reload()));
        Err(match rollback_result {
            Ok(()) => anyhow!("{error:#}\nThe old files were restored."),
            Err(rollback_error) => {
                anyhow!("{error:#}\nRestoring the old files failed too: {rollback_error:#}")
            }
        })
    }
}

fn create_directory(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))
}

/// Sets `reloaded_master` once a running nginx may have loaded the new files, so that a rollback
/// must reload it.
fn activate_config(
    instance: &Instance<'_>,
    mode: ApplyMode,
    reloaded_master: &mut Option<Master>,
) -> Result<String> {
    let dir = instance.config.local.include_dir.display();
    if mode == ApplyMode::Write {
        return Ok(format!("Wrote nginx's files to {dir}."));
    }
    let pid_file = instance.test_config()?;
    if mode == ApplyMode::Test {
        return Ok(format!(
            "Wrote nginx's files to {dir}, and nginx accepts them."
        ));
    }
    let service = Service::find(instance);
    let running = service.as_ref().and_then(Service::find_master);
    match (
        running.or_else(|| Master::from_pid_file(&pid_file)),
        service,
    ) {
        (Some(master), service) => {
            let started = master.wait_until_started();
            started.map_err(|error| {
                service
                    .into_iter()
                    .fold(error, |error, unit| unit.append_journal(error))
            })?;
            ensure!(
                !instance.is_standalone() || master.uses_conf_file(&instance.conf_file()),
                "nginx was started from another waypost.include_dir than {dir}: stop it first"
            );
            let reloaded = master.reload();
            let is_rejected = reloaded
                .as_ref()
                .is_err_and(|error| error.is::<ReloadRejected>());
            *reloaded_master = (!is_rejected).then_some(master);
            reloaded?;
            check_worker_health(instance.config)?;
            Ok("Reloaded nginx. It is serving the new config.".into())
        }
        (None, Some(service)) => {
            service.start(|| check_worker_health(instance.config))?;
            Ok("Started nginx. It is serving the new config.".into())
        }
        (None, None) if instance.is_standalone() => Ok(format!(
            "nginx is not running. Start it with: waypost serve --include-dir {dir}"
        )),
        (None, None) => Ok(format!(
            "No running nginx is named in {}. It loads the new config when it starts.",
            pid_file.display()
        )),
    }
}

/// Checks that Waypost runs in the workers. A node that still waits for its peers returns 503.
fn check_worker_health(config: &Config) -> Result<()> {
    let request = Client::without_credential(config)?.build_request(Method::GET, "/healthz");
    let response = request.timeout(HEALTH_CHECK_TIMEOUT).send();
    match response
        .context("nginx's new workers do not respond; see its error log")?
        .status()
        .as_u16()
    {
        204 | 503 => Ok(()),
        status => bail!(
            "nginx's new workers respond to /healthz with {status}: see its error log, and check that \
             nginx.conf calls waypost.init() and waypost.init_worker()"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki;

    #[test]
    fn indented_pem_with_both_chain_and_key_is_split_and_normalized() {
        let generated = pki::generate_wildcard("example.net").unwrap();
        let both = format!(
            "\u{feff}{}{}",
            generated.private_key_pem, generated.fullchain_pem
        );
        let both = both.replace('\n', "\r\n    ");
        let text = format!(
            "[tls]\nwildcard_domain = '*.example.net'\n\
             fullchain_pem = '''{both}'''\nprivate_key_pem = '''{both}'''"
        );
        let files = includes::render_files(&Config::parse(&text).unwrap()).unwrap();
        assert_eq!(files[0].contents, generated.fullchain_pem);
        assert_eq!(files[1].contents, generated.private_key_pem);
    }
}
