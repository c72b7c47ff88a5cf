//! Site labels that encode their origin's address, and so need no route.

use std::net::Ipv6Addr;

use crate::name::is_label_byte;

const TOKEN_LIMIT: u64 = 1 << 48;

#[derive(Clone, Debug, Default)]
pub struct AutoProxy {
    groups: Vec<u16>,
    prefixes: Vec<Prefix>,
}

#[derive(Clone, Debug)]
pub enum Prefix {
    Exact(String),
    /// Written `*X`.
    EndsWith(String),
}

impl Prefix {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let literal = text.strip_prefix('*').unwrap_or(&text);
        // The token consumes every trailing letter and digit, so no other suffix could match.
        if !literal.ends_with(['-', '_']) || !literal.bytes().all(is_label_byte) {
            return None;
        }
        let make = if text.starts_with('*') {
            Self::EndsWith
        } else {
            Self::Exact
        };
        Some(make(literal.to_owned()))
    }

    fn matches(&self, prefix: &[u8]) -> bool {
        match self {
            Self::Exact(text) => prefix == text.as_bytes(),
            Self::EndsWith(text) => prefix.len() > text.len() && prefix.ends_with(text.as_bytes()),
        }
    }
}

impl AutoProxy {
    /// `None` unless `address_prefix` is one to four groups of an IPv6 address.
    pub fn new(address_prefix: &str, prefixes: Vec<Prefix>) -> Option<Self> {
        let address_prefix = address_prefix.trim().trim_end_matches(':');
        let address: Ipv6Addr = format!("{address_prefix}:0:0::0").parse().ok()?;
        let groups = address.segments()[..address_prefix.split(':').count()].to_vec();
        (groups.len() <= 4).then_some(Self { groups, prefixes })
    }

    pub fn is_reserved(&self, label: &str) -> bool {
        self.prefixes.iter().any(|prefix| match prefix {
            Prefix::Exact(text) => label.starts_with(text),
            Prefix::EndsWith(text) => label.contains(text),
        })
    }

    #[inline]
    pub fn decode(&self, label: &[u8]) -> Option<Ipv6Addr> {
        if self.prefixes.is_empty() {
            return None;
        }
        let end = label
            .iter()
            .rposition(|byte| !matches!(byte, b'0'..=b'9' | b'a'..=b'z'))?;
        let (prefix, token) = label.split_at(end + 1);
        if !self.prefixes.iter().any(|known| known.matches(prefix))
            || !prefix.iter().copied().all(is_label_byte)
            || (token.len() > 1 && token[0] == b'0')
        {
            return None;
        }
        let value = u64::from_str_radix(str::from_utf8(token).ok()?, 36).ok()?;
        if value >= TOKEN_LIMIT {
            return None;
        }
        let mut segments = [0; 8];
        let tenant_index = self.groups.len();
        segments[..tenant_index].copy_from_slice(&self.groups);
        segments[tenant_index] = (value >> 16) as u16;
        segments[tenant_index + 1] = value as u16;
        segments[7] = (value >> 32) as u16;
        Some(segments.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_auto_proxy() -> AutoProxy {
        let prefixes = ["site-", "*-vm-"].map(|text| Prefix::parse(text).unwrap());
        AutoProxy::new("fdaa:1", prefixes.into()).unwrap()
    }

    #[test]
    fn labels_decode_to_addresses() {
        for (label, address) in [
            ("site-lpc8lqa", "fdaa:1:0:2::b"),
            ("admin-vm-dt7sduy", "fdaa:1:0:2a::7"),
            ("site-2rrvthnxtr", "fdaa:1:ffff:ffff::ffff"),
            ("site-0", "fdaa:1::"),
        ] {
            assert_eq!(
                build_auto_proxy().decode(label.as_bytes()),
                address.parse().ok(),
                "{label}"
            );
        }
    }

    #[test]
    fn other_labels_do_not_decode() {
        for label in [
            "site-2rrvthnxts",
            "site-0lpc8lqa",
            "shop-lpc8lqa",
            "-vm-lpc8lqa",
            "site-a-lpc8lqa",
            "site-",
            "a.b-vm-1",
            "site-zzzzzzzzzzzzzzzzzzzz",
        ] {
            assert_eq!(build_auto_proxy().decode(label.as_bytes()), None, "{label}");
        }
    }
}
