//! Route targets.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::name::{MapKind, Name, NameError};
use crate::resource::Collection;

/// A validated target. `Display` gives its canonical form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Address {
        ip: IpAddr,
        port: Option<u16>,
    },
    /// Written `-`. Clients get status 503.
    Unavailable,
    Connector(String),
    Application(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    #[error(
        "expected an IP address with an optional port (10.0.0.5, 10.0.0.5:8080, fdaa::5, \
         [fdaa::5]:8080), \"-\", connector:NAME or application:NAME"
    )]
    Syntax,
    #[error("a port is a number from 1 to 65535")]
    Port,
    #[error("only a site may have the target \"-\"")]
    UnavailableDomain,
    #[error("bad connector or application name: {0}")]
    Name(#[from] NameError),
}

impl Target {
    pub fn parse(kind: MapKind, text: &str) -> Result<Self, TargetError> {
        let text = text.trim();
        let resource = |name| Name::parse(MapKind::Sites, name).map(Name::into_string);
        match StoredTarget::split(text) {
            StoredTarget::Unavailable if kind == MapKind::Sites => Ok(Self::Unavailable),
            StoredTarget::Unavailable => Err(TargetError::UnavailableDomain),
            StoredTarget::Connector(name) => Ok(Self::Connector(resource(name)?)),
            StoredTarget::Application(name) => Ok(Self::Application(resource(name)?)),
            StoredTarget::Address { ip, port } => Ok(Self::Address {
                ip: ip.parse().map_err(|_| TargetError::Syntax)?,
                port: port.map(parse_port).transpose()?,
            }),
        }
    }

    /// Whether this target could reach something that a tenant should not, such as the node itself.
    pub fn needs_full_permissions(&self, kind: MapKind) -> bool {
        match *self {
            Self::Unavailable => false,
            Self::Connector(_) | Self::Application(_) => true,
            Self::Address { ip, port } => {
                (kind == MapKind::Sites && port.is_some()) || is_local(ip)
            }
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address { ip, port: None } => ip.fmt(f),
            Self::Address {
                ip,
                port: Some(port),
            } => SocketAddr::new(*ip, *port).fmt(f),
            Self::Unavailable => f.write_str("-"),
            Self::Connector(name) => write!(f, "connector:{name}"),
            Self::Application(name) => write!(f, "application:{name}"),
        }
    }
}

/// The unvalidated parts of a target's text, for text that was validated before it was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredTarget<'a> {
    Address { ip: &'a str, port: Option<&'a str> },
    Unavailable,
    Connector(&'a str),
    Application(&'a str),
}

impl<'a> StoredTarget<'a> {
    /// Returns the resource that `text` references, if any. This is faster than `split`.
    pub fn parse_reference(text: &'a str) -> Option<(Collection, &'a str)> {
        let after = |prefix, collection| Some((collection, text.strip_prefix(prefix)?));
        after("connector:", Collection::Connectors)
            .or_else(|| after("application:", Collection::Applications))
    }

    pub fn split(text: &'a str) -> Self {
        match Self::parse_reference(text) {
            Some((Collection::Connectors, name)) => return Self::Connector(name),
            Some((_, name)) => return Self::Application(name),
            None => {}
        }
        if let Some((ip, rest)) = text.strip_prefix('[').and_then(|text| text.split_once(']'))
            && ip.contains(':')
            && (rest.is_empty() || rest.starts_with(':'))
        {
            return Self::Address {
                ip,
                port: rest.get(1..),
            };
        }
        match text.split_once(':') {
            None if text == "-" => Self::Unavailable,
            Some((ip, port)) if !port.contains(':') => Self::Address {
                ip,
                port: Some(port),
            },
            _ => Self::Address {
                ip: text,
                port: None,
            },
        }
    }
}

fn parse_port(text: &str) -> Result<u16, TargetError> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse()
        .ok()
        .filter(|&port| digits && port != 0)
        .ok_or(TargetError::Port)
}

fn is_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => {
            let this_network = ip.octets()[0] == 0;
            this_network
                || ip.is_loopback()
                || ip.is_link_local()
                || ip.is_multicast()
                || ip.is_broadcast()
        }
        IpAddr::V6(ip) => {
            ip.is_multicast()
                || ip.is_unicast_link_local()
                || extract_embedded_ipv4(ip).is_some_and(|ip| is_local(ip.into()))
        }
    }
}

/// `::` and `::1` map to addresses in 0.0.0.0/8.
fn extract_embedded_ipv4(ip: Ipv6Addr) -> Option<Ipv4Addr> {
    let join = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    match ip.segments() {
        // Compatible, mapped and translated addresses, then NAT64, then 6to4.
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low]
        | [0, 0, 0, 0, 0xffff, 0, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some(join(high, low)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::name::MapKind::{Domains, Sites};

    #[test]
    fn targets_are_stored_in_canonical_form() {
        for (input, stored) in [
            (" 10.0.0.5 ", "10.0.0.5"),
            ("10.0.0.5:08080", "10.0.0.5:8080"),
            ("FDAA:0001:0:0::0B", "fdaa:1::b"),
            ("[0::1]:8080", "[::1]:8080"),
            ("[::1]", "::1"),
            ("-", "-"),
            ("connector:Shop", "connector:shop"),
            ("application:shop", "application:shop"),
        ] {
            assert_eq!(Target::parse(Sites, input).unwrap().to_string(), stored);
        }
    }

    #[test]
    fn invalid_targets_are_rejected() {
        for input in [
            "",
            "example.com",
            "example.com:80",
            "http://10.0.0.5",
            "10.0.0.5:",
            "10.0.0.5:0",
            "10.0.0.5:+80",
            "10.0.0.5:65536",
            "010.0.0.5",
            "127.1",
            "[10.0.0.5]:80",
            "[::1]80",
            "fe80::1%eth0",
            "10.0.0.0/8",
            "connector:",
            "connector:a b",
        ] {
            assert!(Target::parse(Sites, input).is_err(), "{input}");
        }
        assert_eq!(
            Target::parse(Domains, "-"),
            Err(TargetError::UnavailableDomain)
        );
    }

    #[test]
    fn local_addresses_need_full_permissions_in_any_notation() {
        let needs = |kind, input| {
            Target::parse(kind, input)
                .unwrap()
                .needs_full_permissions(kind)
        };
        for input in [
            "127.9.9.9",
            "0.0.0.0",
            "169.254.1.1",
            "224.0.0.1",
            "255.255.255.255",
            "::",
            "::1",
            "fe80::1",
            "ff02::1",
            "::ffff:127.0.0.1",
            "::ffff:7f00:1",
            "::127.0.0.1",
            "64:ff9b::a9fe:101",
            "2002:7f00:1::",
            "connector:a",
            "application:a",
        ] {
            assert!(needs(Sites, input) && needs(Domains, input), "{input}");
        }
        assert!(needs(Sites, "10.0.0.5:80") && !needs(Domains, "10.0.0.5:8443"));
        for input in ["10.0.0.5", "fdaa:1::b", "::ffff:10.0.0.5", "-"] {
            assert!(!needs(Sites, input), "{input}");
        }
    }

    proptest::proptest! {
        #[test]
        fn the_canonical_form_round_trips(ip: IpAddr, port in proptest::option::of(1u16..)) {
            let target = Target::Address { ip, port };
            assert_eq!(Target::parse(Sites, &target.to_string()), Ok(target));
        }
    }
}
