//! Detects nginx, and locates Waypost's Lua files and library. Scripts use it through `waypost
//! runtime`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};

const MIN_NGINX_VERSION: [u32; 3] = [1, 25, 5];
const MIN_OPENRESTY_VERSION: [u32; 3] = [1, 27, 1];
const REQUIREMENTS: &str = "Waypost needs OpenResty 1.27.1 or later, or nginx 1.25.5 or later with \
                         ngx_lua 0.10.28 or later and the stream module";
/// In order of preference. `PATH` may lack the directories of the absolute ones.
const PROGRAMS: [&str; 4] = [
    "openresty",
    "/usr/local/openresty/bin/openresty",
    "nginx",
    "/usr/sbin/nginx",
];
const MODULES: [&str; 3] = [
    "ndk_http_module",
    "ngx_http_lua_module",
    "ngx_stream_module",
];

/// Packages include these, but a source build needs a `./configure` option for each.
const OPTIONAL_MODULES: [&str; 4] = [
    "http_ssl_module",
    "http_v2_module",
    "http_realip_module",
    "stream_ssl_preread_module",
];

pub struct Runtime {
    pub nginx: PathBuf,
    /// The `load_module` lines that this nginx needs.
    pub modules: String,
    /// The entries that it needs in `lua_package_path`, each ending in `;`.
    pub lua_path: String,
    pub lua_dir: PathBuf,
    pub library_dir: PathBuf,
    /// The output of `nginx -V`.
    build_info: String,
}

fn find_in_path(program: &str) -> Option<PathBuf> {
    // Joining an absolute path gives that path.
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
}

/// Removes `NGINX` from the environment, since nginx reads it as a list of inherited sockets.
pub fn build_command(nginx: impl AsRef<Path>) -> Command {
    let mut command = Command::new(nginx.as_ref());
    command.env_remove("NGINX");
    command
}

/// The directory of this executable, which also contains the release's library and Lua files.
fn find_release_dir() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(program
        .parent()
        .context("this program has no parent directory")?
        .into())
}

impl Runtime {
    /// Uses the runtime that `make` prepared if there is one, and otherwise an installed nginx.
    pub fn find() -> Result<Self> {
        let prepared = env::var_os("WAYPOST_RUNTIME")
            .map_or(find_release_dir()?.with_file_name("runtime"), PathBuf::from);
        if prepared.join("nginx").is_file() {
            let read = |name| fs::read_to_string(prepared.join(name)).unwrap_or_default();
            return Ok(Self {
                modules: read("modules.conf").trim().into(),
                lua_path: read("lua-path").trim().into(),
                ..Self::inspect(prepared.join("nginx"))?
            });
        }
        let mut first_error = None;
        for program in PROGRAMS.into_iter().filter_map(find_in_path) {
            match Self::inspect(program).and_then(Self::require_lua_and_stream) {
                Ok(runtime) => return Ok(runtime),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("no nginx is installed. {REQUIREMENTS}")))
    }

    /// Uses the program that `waypost.nginx_command` starts with, unless `arguments` is empty.
    pub fn for_command(arguments: &[String]) -> Result<Self> {
        let Some(program) = arguments.first() else {
            return Self::find();
        };
        let missing = || format!("waypost.nginx_command: there is no program {program}");
        Self::inspect(find_in_path(program).with_context(missing)?)
    }

    fn inspect(nginx: PathBuf) -> Result<Self> {
        let library_dir = find_release_dir()?;
        let lua_dir = ["lua", "../../lua"]
            .iter()
            .find_map(|dir| library_dir.join(dir).canonicalize().ok())
            .with_context(|| format!("there is no lua directory in {}", library_dir.display()))?;
        let output = build_command(&nginx).arg("-V").output();
        let output = output.with_context(|| format!("cannot run {}", nginx.display()))?;
        let build_info = String::from_utf8_lossy(&output.stderr).into_owned();
        check_version(&build_info)
            .and_then(|_| check_modules(&build_info))
            .with_context(|| nginx.display().to_string())?;
        let mut runtime = Self {
            modules: String::new(),
            lua_path: String::new(),
            nginx,
            lua_dir,
            library_dir,
            build_info,
        };
        // A module without a file is built in, or else missing, which nginx's own test reports.
        let dir = runtime
            .get_build_option("modules-path")
            .unwrap_or("modules");
        let dir = runtime.prefix().join(dir);
        let files = MODULES.iter().map(|name| dir.join(format!("{name}.so")));
        runtime.modules = files
            .filter(|file| file.is_file())
            .map(|file| format!("load_module \"{}\";\n", file.display()))
            .collect();
        Ok(runtime)
    }

    fn require_lua_and_stream(self) -> Result<Self> {
        ensure!(
            self.build_info.contains("lua") || self.modules.contains("ngx_http_lua_module"),
            "{} has no Lua module. {REQUIREMENTS}",
            self.nginx.display()
        );
        ensure!(
            self.get_build_option("with-stream") != Some("dynamic")
                || self.modules.contains("ngx_stream_module"),
            "{} has no stream module, which Debian packages as libnginx-mod-stream. {REQUIREMENTS}",
            self.nginx.display()
        );
        Ok(self)
    }

    /// The value of an option to nginx's `./configure`.
    pub fn get_build_option(&self, option: &str) -> Option<&str> {
        let (_, rest) = self.build_info.split_once(&format!(" --{option}="))?;
        rest.split_whitespace().next()
    }

    pub fn prefix(&self) -> &Path {
        Path::new(
            self.get_build_option("prefix")
                .unwrap_or("/usr/local/nginx"),
        )
    }
}

fn check_version(build_info: &str) -> Result<[u32; 3]> {
    let banner = build_info
        .lines()
        .find_map(|line| line.strip_prefix("nginx version: "));
    let parsed = banner.and_then(|banner| {
        let (name, rest) = banner.split_once('/')?;
        let numbers = rest.split(|c: char| !c.is_ascii_digit());
        let numbers: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
        Some((banner, name, *numbers.first_chunk()?))
    });
    let (banner, name, version) =
        parsed.with_context(|| format!("cannot parse the version from {build_info:?}"))?;
    let min_version = if name == "openresty" {
        MIN_OPENRESTY_VERSION
    } else {
        MIN_NGINX_VERSION
    };
    ensure!(
        version >= min_version,
        "{banner} is too old. {REQUIREMENTS}"
    );
    Ok(version)
}

fn check_modules(build_info: &str) -> Result<()> {
    let options = OPTIONAL_MODULES.map(|module| format!("--with-{module}"));
    let missing: Vec<_> = options
        .into_iter()
        .filter(|option| !build_info.contains(option))
        .collect();
    ensure!(missing.is_empty(), "it must be built {}", missing.join(" "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{check_modules, check_version};

    #[test]
    fn check_modules_lists_the_missing_configure_options() {
        let build_info = "--with-stream --with-stream_ssl_preread_module --with-http_ssl_module";
        let missing = "--with-http_v2_module --with-http_realip_module";
        let error = check_modules(build_info).unwrap_err().to_string();
        assert_eq!(error, format!("it must be built {missing}"));
        check_modules(&format!("{build_info} {missing}")).unwrap();
    }

    #[test]
    fn openresty_and_nginx_have_separate_minimum_versions() {
        let read =
            |banner| check_version(&format!("nginx version: {banner}\nbuilt with OpenSSL 3.0"));
        assert_eq!(read("openresty/1.27.1.2").unwrap(), [1, 27, 1]);
        assert_eq!(read("nginx/1.26.3").unwrap(), [1, 26, 3]);
        for banner in ["openresty/1.25.5.1", "nginx/1.24.0 (Ubuntu)"] {
            assert!(read(banner).unwrap_err().to_string().contains("too old"));
        }
    }
}
