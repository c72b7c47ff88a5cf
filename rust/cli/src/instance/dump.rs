//! Checks an operator's nginx.conf, from the output of `nginx -T`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Result, bail};
use waypost_config::{Local, Socket};

/// Returns each directive's name and arguments. A block is returned like a directive.
fn parse_directives(conf: &str) -> impl Iterator<Item = (&str, &str)> {
    let code = conf.lines().filter_map(|line| line.split('#').next());
    code.flat_map(|line| line.split([';', '{', '}']))
        .map(str::trim)
        .map(|text| text.split_once(char::is_whitespace).unwrap_or((text, "")))
        .map(|(name, arguments)| (name, arguments.trim()))
}

fn strip_quotes(word: &str) -> &str {
    word.trim_matches(['"', '\''])
}

pub fn find_pid_directive(conf: &str) -> Option<&str> {
    parse_directives(conf)
        .find_map(|(name, arguments)| (name == "pid").then(|| strip_quotes(arguments)))
}

/// Whether a `listen` directive's `address` overlaps one on which Waypost accepts TLS.
fn overlaps_https_listener(address: &str, local: &Local) -> bool {
    let port = address.trim_start_matches("*:").parse();
    let address = port
        .map(|port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)))
        .or(address.parse::<SocketAddr>());
    address.is_ok_and(|address| {
        let server_ip = address.ip();
        let overlaps = |waypost_ip: &IpAddr| {
            waypost_ip.is_ipv4() == server_ip.is_ipv4()
                && (*waypost_ip == server_ip
                    || waypost_ip.is_unspecified()
                    || server_ip.is_unspecified())
        };
        address.port() == local.https_port.get() && local.listen.iter().any(overlaps)
    })
}

/// Whether stream.conf would not route the `server_name` to its server. Patterns and IP addresses
/// are not checked.
fn is_unreachable_name(name: &str, local: &Local) -> bool {
    let is_tls_name = name.contains('.')
        && !name.starts_with(['~', '$'])
        && !name.ends_with('*')
        && name.parse::<IpAddr>().is_err();
    is_tls_name && !local.is_external_tls_name(name.as_bytes())
}

/// Rejects mistakes that `nginx -t` accepts. They would make nginx's next start fail, serve the
/// placeholder certificate for the operator's names, or leave `$server_port` empty.
pub fn check_tls_servers(dump: &str, local: &Local) -> Result<()> {
    dump.split("# configuration file")
        .try_for_each(|conf| check_file(conf, local))
}

fn check_file(conf: &str, local: &Local) -> Result<()> {
    let socket = format!(
        "unix:{}",
        local.get_socket_path(Socket::ExternalTls).display()
    );
    let directives: Vec<_> = parse_directives(conf).collect();
    for server in directives.split(|directive| *directive == ("server", "")) {
        let find_arguments = |expected| {
            let found = server.iter().filter(move |(name, _)| *name == expected);
            found.map(|(_, arguments)| *arguments)
        };
        let mut uses_socket = false;
        for listen in find_arguments("listen") {
            let mut words = listen.split_whitespace().map(strip_quotes);
            let address = words.next().unwrap_or_default();
            let has_flag = |flag| words.clone().any(|word| word == flag);
            if has_flag("ssl") && overlaps_https_listener(address, local) {
                let http2 = if has_flag("http2") { " http2" } else { "" };
                bail!(
                    "Waypost uses that port, so change `listen {listen}` to `listen {socket} ssl{http2}`"
                );
            }
            uses_socket |= address == socket;
        }
        let mut names = find_arguments("server_name")
            .flat_map(str::split_whitespace)
            .map(|name| strip_quotes(name).to_lowercase())
            .flat_map(|name| match name.strip_prefix('.') {
                Some(base) => vec![base.to_owned(), format!("*{name}")],
                None => vec![name],
            });
        if uses_socket && let Some(name) = names.find(|name| is_unreachable_name(name, local)) {
            bail!(
                "add {name} to waypost.own_tls_names, or its server on {socket} gets no requests"
            );
        }
        let mut uses = server.iter().filter(|(name, _)| *name != "log_format");
        if uses_socket
            && let Some((name, arguments)) =
                uses.find(|(_, arguments)| arguments.contains("$server_port"))
        {
            bail!(
                "$server_port is empty on {socket}, so use $waypost_port in `{name} {arguments}`"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pid_directive_is_found_in_any_layout() {
        let conf = "#pid logs/old.pid;\nuser www;\tpid  \"/run/my nginx.pid\" ; # here\n";
        assert_eq!(find_pid_directive(conf), Some("/run/my nginx.pid"));
        assert_eq!(find_pid_directive("# pid a;\nlog_format x $pid;"), None);
    }

    #[test]
    fn only_unreachable_tls_servers_are_rejected() {
        let local = Local {
            listen: vec!["192.0.2.1".parse().unwrap(), "::".parse().unwrap()],
            external_tls_names: vec!["a.test".into(), "*.b.test".into()],
            ..Local::default()
        };
        let socket_server = "listen unix:/run/waypost/tls.sock ssl; server_name";
        for (server, is_rejected) in [
            ("listen 443 ssl http2".into(), true),
            ("listen *:443 default_server ssl".into(), true),
            ("listen 192.0.2.1:443 ssl".into(), true),
            ("listen [2001:db8::1]:443 ssl".into(), true),
            ("listen 192.0.2.2:443 ssl".into(), false),
            ("listen 8443 ssl; listen 443 quic".into(), false),
            ("# listen 443 ssl".into(), false),
            (format!("{socket_server} A.test x.y.b.test *.b.test"), false),
            (
                format!("{socket_server} _ 192.0.2.1 ~^c.test$ www.c.*"),
                false,
            ),
            (format!("{socket_server} a.test www.a.test"), true),
            (format!("{socket_server} b.test"), true),
            (format!("{socket_server} .a.test"), true),
            (
                format!("{socket_server} a.test; return 301 $server_port"),
                true,
            ),
            ("listen 80; return 301 $server_port".into(), false),
            (format!("{socket_server} .x.b.test"), false),
        ] {
            let conf = format!("server {{\n{server};\n}}\nserver {{ server_name plain.test; }}");
            let result = check_tls_servers(&conf, &local);
            assert_eq!(result.is_err(), is_rejected, "{server}");
        }
    }
}
