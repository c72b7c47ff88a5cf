//! Names of sites and domains, in canonical form.

use std::borrow::Cow;
use std::fmt;
use std::net::Ipv4Addr;

const LABEL_BYTES_MAX: usize = 63;
pub const NAME_BYTES_MAX: usize = 253;

/// The two route maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Enumeration)]
#[repr(i32)]
pub enum MapKind {
    Sites = 0,
    Domains = 1,
}

impl MapKind {
    pub const ALL: [Self; 2] = [Self::Sites, Self::Domains];

    /// The singular noun for an entry, used in messages.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Sites => "site",
            Self::Domains => "domain",
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("the name is empty")]
    Empty,
    #[error("wildcards are not supported: give the exact name")]
    Wildcard,
    #[error("this name is a single label, so it has no dot")]
    DottedSite,
    #[error("{0:?} is not allowed: use letters, digits, '-' and '_'")]
    Character(char),
    #[error("each label of a name has 1 to {LABEL_BYTES_MAX} characters")]
    LabelLength,
    #[error("a name has at most {NAME_BYTES_MAX} characters")]
    Length,
    #[error("this is an IP address, not a DNS name")]
    Address,
    #[error("this is not a valid international domain name")]
    Idna,
}

/// A validated, canonical name: trimmed, lower case, IDNA ASCII, with no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name<'a>(Cow<'a, str>);

impl<'a> Name<'a> {
    pub fn parse(kind: MapKind, text: &'a str) -> Result<Self, NameError> {
        let name = canonicalize(text.trim())?;
        validate_name(&name)?;
        match kind {
            MapKind::Sites if name.contains('.') => Err(NameError::DottedSite),
            MapKind::Domains if name.parse::<Ipv4Addr>().is_ok() => Err(NameError::Address),
            _ => Ok(Self(name)),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn into_string(self) -> String {
        self.0.into_owned()
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn canonicalize(text: &str) -> Result<Cow<'_, str>, NameError> {
    // IDNA conversion is quadratic in the length, and a character has at most four bytes.
    if text.len() > 4 * NAME_BYTES_MAX {
        return Err(NameError::Length);
    }
    let mut name = if !text.is_ascii() {
        idna::domain_to_ascii_cow(text.as_bytes(), idna::AsciiDenyList::EMPTY)
            .map_err(|_| NameError::Idna)?
    } else if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        Cow::Owned(text.to_ascii_lowercase())
    } else {
        Cow::Borrowed(text)
    };
    if name.ends_with('.') {
        name.to_mut().pop();
    }
    Ok(name)
}

pub(crate) fn is_label_byte(byte: u8) -> bool {
    matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_')
}

fn validate_name(name: &str) -> Result<(), NameError> {
    if name.is_empty() {
        return Err(NameError::Empty);
    }
    match name
        .bytes()
        .find(|&byte| !is_label_byte(byte) && byte != b'.')
    {
        Some(b'*') => Err(NameError::Wildcard),
        Some(byte) => Err(NameError::Character(byte.into())),
        None if name.len() > NAME_BYTES_MAX => Err(NameError::Length),
        None if name
            .split('.')
            .all(|label| (1..=LABEL_BYTES_MAX).contains(&label.len())) =>
        {
            Ok(())
        }
        None => Err(NameError::LabelLength),
    }
}

/// Returns the canonical name in a Host header or TLS server name, without any port.
pub fn parse_client_host(host: &[u8]) -> Option<Name<'_>> {
    let host = str::from_utf8(host).ok()?;
    let name = match host.rsplit_once(':') {
        Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => name,
        _ => host,
    };
    Name::parse(MapKind::Domains, name).ok()
}

/// Whether RFC 6761 reserves `host` for the loopback address.
pub fn is_localhost(host: &str) -> bool {
    host.trim_end_matches('.').rsplit('.').next() == Some("localhost")
}

#[cfg(test)]
mod tests {
    use super::MapKind::{Domains, Sites};
    use super::*;

    #[test]
    fn names_are_canonicalized() {
        for (kind, input, canonical) in [
            (Sites, " ERP.\t", "erp"),
            (Sites, "a_b-9", "a_b-9"),
            (Sites, "Bücher", "xn--bcher-kva"),
            (Domains, "WWW.Example.COM.", "www.example.com"),
            (Domains, "\u{a0}münchen。de。", "xn--mnchen-3ya.de"),
        ] {
            assert_eq!(Name::parse(kind, input).unwrap().as_str(), canonical);
        }
    }

    #[test]
    fn invalid_names_are_rejected_with_their_cause() {
        for (kind, input, error) in [
            (Sites, " ", NameError::Empty),
            (Sites, "a.b", NameError::DottedSite),
            (Sites, "a b", NameError::Character(' ')),
            (Sites, &"a".repeat(64), NameError::LabelLength),
            (Domains, "*.example.com", NameError::Wildcard),
            (Domains, "a..com", NameError::LabelLength),
            (Domains, "https://a.com", NameError::Character(':')),
            (Domains, &"\u{ffff}".repeat(400), NameError::Length),
            (Domains, "10.0.0.1", NameError::Address),
            (Domains, &"a.".repeat(128), NameError::Length),
        ] {
            assert_eq!(Name::parse(kind, input), Err(error), "{input}");
        }
    }

    #[test]
    fn parsing_a_client_host_strips_its_port() {
        assert_eq!(
            parse_client_host(b"A.Example.com.:8080").unwrap().as_str(),
            "a.example.com"
        );
        assert_eq!(parse_client_host(b"[::1]:80"), None);
    }

    proptest::proptest! {
        #[test]
        fn canonicalization_is_idempotent(input in "[ a-zA-Z0-9ßÜ。._-]{0,12}") {
            if let Ok(name) = Name::parse(Domains, &input) {
                assert_eq!(Name::parse(Domains, name.as_str()).as_ref(), Ok(&name));
            }
        }
    }
}
