//! `waypost init`: the config of a first node outside Atlas.

use std::fmt::Write;
use std::net::{Ipv6Addr, UdpSocket};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use waypost_config::{DEFAULT_PATH, PATH_VARIABLE};
use waypost_model::name::{MapKind, Name};

use crate::configure::{ApplyMode, CheckedConfig};
use crate::files::File;
use crate::{output, pki};

const BCRYPT_COST: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// The domain of which sites are subdomains, such as example.net
    #[arg(long, value_parser = parse_zone)]
    zone: String,
    /// A PEM certificate chain for *.ZONE [default: one from a generated CA]
    #[arg(long, value_name = "FILE", requires = "key")]
    certificate: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "certificate")]
    key: Option<PathBuf>,
    /// This node's name, and the first label of its address
    #[arg(long, default_value = "proxy-001", value_parser = parse_label)]
    node_id: String,
    /// Join the nginx that runs this nginx.conf, which is not modified
    #[arg(long, value_name = "FILE")]
    nginx_conf: Option<PathBuf>,
    /// A name that one of that nginx's TLS servers serves; may be repeated
    #[arg(long, value_name = "NAME", requires = "nginx_conf")]
    own_tls_name: Vec<String>,
    /// Where to write the config
    #[arg(long, value_name = "FILE", env = PATH_VARIABLE, default_value = DEFAULT_PATH)]
    config: PathBuf,
}

fn parse_zone(text: &str) -> Result<String> {
    Ok(Name::parse(MapKind::Domains, text.trim_start_matches("*."))?.into_string())
}

fn parse_label(text: &str) -> Result<String> {
    Ok(Name::parse(MapKind::Sites, text)?.into_string())
}

fn to_toml_path(path: &Path) -> Result<toml::Value> {
    Ok(path::absolute(path)?.display().to_string().into())
}

pub fn run(options: Options) -> Result<()> {
    let path = &options.config;
    ensure!(
        !path.exists(),
        "{} exists already: edit it and run `waypost configure`",
        path.display()
    );
    let (password, (tls, ca_file)) = (pki::generate_password()?, render_tls_keys(&options)?);
    let text = render_config(&options, &password, &tls)?;
    // Nothing is written until the options are validated.
    CheckedConfig::new(path, text.clone())?.to_instance()?;
    let text = match ca_file {
        Some(ca_file) => {
            ca_file.write()?;
            output::print_text(&format!(
                "Clients must trust {}, which signed the certificate.",
                ca_file.path.display()
            ))?;
            format!("{text}extra_ca_file = {}\n", to_toml_path(&ca_file.path)?)
        }
        None => text,
    };
    File::private(path.clone(), &text).write()?;
    let checked = CheckedConfig::new(path, text)?;
    let instance = checked.to_instance()?;
    output::print_text(&format!(
        "Wrote {}. The API's password is:\n\n  {password}\n",
        path.display()
    ))?;

    let mode = if instance.is_standalone() {
        ApplyMode::Serve
    } else {
        ApplyMode::Write
    };
    let hint = "the config is written, but not applied: fix the error, and run `waypost configure`";
    output::print_text(&checked.apply(mode).context(hint)?)?;
    if instance.is_standalone() {
        output::print_text(&format!(
            "\nRoute a site with:\n\n  curl -X PATCH -H 'Authorization: Bearer {password}' \\\n    \
             -d '{{\"address\": \"127.0.0.1:8080\"}}' http://127.0.0.1:9000/v1/sites/hello"
        ))?;
    } else {
        let (conf, lines) = (instance.conf_file(), instance.render_required_directives());
        output::print_text(&format!(
            "Merge these lines into {}, and run `waypost configure`:\n\n{lines}",
            conf.display()
        ))?;
    }
    Ok(())
}

/// Returns the certificate's keys for `[tls]`, and the CA's file if a CA was generated.
fn render_tls_keys(options: &Options) -> Result<(String, Option<File>)> {
    if let (Some(certificate), Some(key)) = (&options.certificate, &options.key) {
        let (certificate, key) = (to_toml_path(certificate)?, to_toml_path(key)?);
        return Ok((
            format!("fullchain_file = {certificate}\nprivate_key_file = {key}"),
            None,
        ));
    }
    let generated = pki::generate_wildcard(&options.zone)?;
    let keys = format!(
        "fullchain_pem = '''\n{}'''\nprivate_key_pem = '''\n{}'''",
        generated.fullchain_pem, generated.private_key_pem
    );
    let path = options.config.with_file_name("waypost-ca.pem");
    Ok((keys, Some(File::public(path, generated.ca_pem))))
}

/// The text ends inside the `[waypost]` table, so that the caller can append keys to it.
fn render_config(options: &Options, password: &str, tls: &str) -> Result<String> {
    let Options { zone, node_id, .. } = options;
    let mut text = format!(
        r#"# After a change, run `waypost configure`.

[control]
domain = "proxy.{zone}"
node_domain = "{node_id}.{zone}"

[auth]
password_hash = "{hash}"

# To add a node, give it this file with its own node_id and node_domain, and list it on every node.
[cluster]
node_id = "{node_id}"
password = "{password}"
peers = [{{ node_id = "{node_id}", address = "https://{node_id}.{zone}" }}]

[tls]
wildcard_domain = "*.{zone}"
{tls}

[waypost]
"#,
        hash = bcrypt::hash(password, BCRYPT_COST)?,
    );
    if UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_err() {
        writeln!(text, "# This machine has no IPv6.\nlisten = [\"0.0.0.0\"]")?;
    }
    if let Some(conf) = &options.nginx_conf {
        ensure!(
            conf.is_file(),
            "--nginx-conf: there is no file {}",
            conf.display()
        );
        write!(
            text,
            r#"own_nginx_conf = {conf}
own_tls_names = {names}
access_log = "/var/log/nginx/waypost.log"
# Idle connections to origins count against nginx's worker_connections.
origin_pool = 256
"#,
            conf = to_toml_path(conf)?,
            names = toml::Value::from(options.own_tls_name.clone()),
        )?;
    }
    Ok(text)
}
