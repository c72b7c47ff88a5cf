//! The nginx that serves a node: where its files are, and how it is run and tested.

mod dump;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid};
use waypost_config::Config;

use self::dump::find_pid_directive;
use crate::files::File;
use crate::includes::Standalone;
use crate::runtime::{self, Runtime};

const WORKERS_USER: &str = "waypost";

pub struct Instance<'a> {
    pub config: &'a Config,
    pub runtime: Runtime,
}

/// nginx reads this copy of the config, so that a rejected edit cannot break its next start.
pub fn get_applied_config_path(include_dir: &Path) -> PathBuf {
    include_dir.join("applied.toml")
}

impl<'a> Instance<'a> {
    pub fn new(config: &'a Config) -> Result<Self> {
        let runtime = Runtime::for_command(&config.local.nginx_command)?;
        Ok(Self { config, runtime })
    }

    /// Whether the nginx.conf is Waypost's, and not the operator's.
    pub fn is_standalone(&self) -> bool {
        self.config.local.external_nginx_conf.is_none()
    }

    pub fn conf_file(&self) -> PathBuf {
        let local = &self.config.local;
        let operator_conf = local.external_nginx_conf.clone();
        operator_conf.unwrap_or_else(|| local.include_dir.join("nginx.conf"))
    }

    fn extra_arguments(&self) -> &[String] {
        self.config.local.nginx_command.get(1..).unwrap_or_default()
    }

    pub fn build_command(&self) -> Command {
        let mut command = runtime::build_command(&self.runtime.nginx);
        command
            .args(self.extra_arguments())
            .args(["-e", "stderr", "-c"]);
        command.arg(self.conf_file());
        command
    }

    /// A sibling of the state directory, which must contain only state.
    pub fn temp_dir(&self) -> PathBuf {
        self.config.local.state_dir.with_added_extension("temp")
    }

    pub fn render_standalone_conf(&self) -> Result<File> {
        let local = &self.config.local;
        let user = geteuid().is_root().then_some(WORKERS_USER);
        ensure!(
            user.is_none() || User::from_name(WORKERS_USER)?.is_some(),
            "the workers' user is missing: run `useradd --system --user-group {WORKERS_USER}`"
        );
        let standalone = Standalone {
            config_file: &get_applied_config_path(&local.include_dir),
            // Root signals the pid in this file, so it is outside the directory that workers can
            // write.
            pid_file: &local.run_dir.with_added_extension("pid"),
            error_log: &local.access_log.with_file_name("error.log"),
            temp_dir: &self.temp_dir(),
            workers: "auto",
            user,
        };
        let text = standalone.render(self.config, &self.runtime)?;
        let notice = "# Written by `waypost configure`, which will overwrite it.";
        Ok(File::public(self.conf_file(), format!("{notice}\n{text}")))
    }

    /// The lines that an operator's nginx.conf needs.
    pub fn render_required_directives(&self) -> String {
        let (runtime, dir) = (&self.runtime, &self.config.local.include_dir);
        // Uses the installer's symlink, so that a reload picks up each new release.
        let current = runtime
            .library_dir
            .parent()
            .map(|releases| releases.with_file_name("current"));
        let (lua, library) = match current.filter(|link| link.is_symlink()) {
            Some(link) => (link.join("lua"), link),
            None => (runtime.lua_dir.clone(), runtime.library_dir.clone()),
        };
        let applied = get_applied_config_path(dir);
        let [lua, library, applied, dir] =
            [&lua, &library, &applied, dir].map(|path| path.display());
        format!(
            r#"http {{
    lua_package_path "{lua}/?.lua;{lua_path};";
    lua_package_cpath "{library}/?.so;;";
    init_by_lua_block {{ require("resty.waypost").init({{ config = "{applied}" }}) }}
    init_worker_by_lua_block {{ require("resty.waypost").init_worker() }}
    include "{dir}/servers.conf";
}}
stream {{
    include "{dir}/stream.conf";
}}"#,
            lua_path = runtime.lua_path
        )
    }

    /// Runs `nginx -T`, and returns the path of the config's pid file.
    pub fn test_config(&self) -> Result<PathBuf> {
        let output = self.build_command().args(["-T", "-q"]).output();
        let output =
            output.with_context(|| format!("cannot run {}", self.runtime.nginx.display()))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "nginx rejects its config:\n{}",
            stderr.trim_end()
        );
        let dump = String::from_utf8_lossy(&output.stdout);
        let is_included = |name: &str| {
            let path = self.config.local.include_dir.join(name);
            let mut included = dump.lines().filter_map(|line| {
                let path = line.strip_prefix("# configuration file ")?;
                Path::new(path.strip_suffix(':')?).canonicalize().ok()
            });
            path.canonicalize()
                .is_ok_and(|path| included.any(|other| other == path))
        };
        let required_includes = ["servers.conf", "stream.conf"];
        // The operator has composed custom servers from the partial includes.
        if is_included("api.conf") && !required_includes.into_iter().any(is_included) {
            return Ok(self.find_pid_file(&dump));
        }
        for name in required_includes {
            ensure!(
                is_included(name),
                "{} does not include Waypost's {name}. It needs these lines:\n{}",
                self.conf_file().display(),
                self.render_required_directives()
            );
        }
        dump::check_tls_servers(&dump, &self.config.local)?;
        Ok(self.find_pid_file(&dump))
    }

    fn find_pid_file(&self, dump: &str) -> PathBuf {
        let get_option = |flag: &str| {
            let mut after = self
                .extra_arguments()
                .iter()
                .skip_while(|word| *word != flag);
            after.nth(1).map(String::as_str)
        };
        let prefix = get_option("-p").map_or(self.runtime.prefix(), Path::new);
        let configured = get_option("-g")
            .and_then(find_pid_directive)
            .or_else(|| find_pid_directive(dump));
        let built_in = self.runtime.get_build_option("pid-path");
        prefix.join(configured.or(built_in).unwrap_or("logs/nginx.pid"))
    }
}
