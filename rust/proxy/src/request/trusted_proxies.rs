//! Finds the client behind the load balancers and CDNs in `waypost.trusted_proxies`.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use waypost_config::Local;

use super::Request;
use super::headers::split_list;
use super::variables::{CONNECTION_SCHEME, FORWARDED_FOR, SCHEME};

pub struct TrustedProxies {
    /// Sorted and disjoint.
    networks: Vec<IpNet>,
    /// In lower case.
    client_ip_header: Vec<u8>,
}

impl TrustedProxies {
    pub fn new(config: &Local) -> Self {
        Self {
            networks: IpNet::aggregate(&config.trusted_proxies),
            client_ip_header: config.client_ip_header.to_ascii_lowercase().into(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.networks.is_empty()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        let index = (self.networks).partition_point(|network| network.broadcast() < address);
        self.networks
            .get(index)
            .is_some_and(|network| network.contains(&address))
    }

    /// For a request whose `peer` is trusted: sets the scheme and `X-Forwarded-For` that the origin
    /// gets, and returns the client's address.
    pub fn resolve_client(&self, request: &impl Request, peer: IpAddr) -> IpAddr {
        let get_elements = |name| -> Vec<_> {
            request
                .request_header_values(name)
                .flat_map(split_list)
                .collect()
        };
        let is_rfc_7239 = self.client_ip_header == b"forwarded";
        let elements = get_elements(&self.client_ip_header);
        let (addresses, schemes) = if is_rfc_7239 {
            let get_all = |key| {
                elements
                    .iter()
                    .map(|element| get_parameter(element, key))
                    .collect()
            };
            (get_all("for"), get_all("proto"))
        } else {
            (elements, get_elements(b"x-forwarded-proto"))
        };
        let (client, proxy_count) = self.find_client(&addresses, peer);
        // A proxy that appends to the scheme leaves its client's claim in front of its own value.
        let scheme_index = schemes.len().saturating_sub(proxy_count);
        if let Some(scheme) = schemes
            .get(scheme_index)
            .and_then(|text| parse_scheme(text))
        {
            request.set(CONNECTION_SCHEME, request.get(SCHEME));
            request.set(SCHEME, scheme);
        }

        let (client_text, peer_text) = (client.to_string(), peer.to_string());
        let mut chain = get_elements(b"x-forwarded-for");
        if client != peer && !chain.iter().any(|text| parse_address(text) == Some(client)) {
            chain.push(client_text.as_bytes());
        }
        chain.push(peer_text.as_bytes());
        request.set(FORWARDED_FOR, &chain.join(&b", "[..]));
        client
    }

    /// The last address that is not a trusted proxy's, and the number of proxies after it, which
    /// is at least 1. Whatever precedes that address came from the client.
    fn find_client(&self, addresses: &[&[u8]], peer: IpAddr) -> (IpAddr, usize) {
        let mut found = (peer, 1);
        let addresses = addresses.iter().rev().map_while(|text| parse_address(text));
        for (address, proxy_count) in addresses.zip(1..) {
            found = (address, proxy_count);
            if !self.contains(address) {
                break;
            }
        }
        found
    }
}

/// The unquoted value of `key` in one element of `Forwarded`, or an empty one.
fn get_parameter<'a>(element: &'a [u8], key: &str) -> &'a [u8] {
    let mut pairs = str::from_utf8(element).unwrap_or_default().split(';');
    let value = pairs.find_map(|pair| {
        let (name, value) = pair.split_once('=')?;
        name.trim().eq_ignore_ascii_case(key).then_some(value)
    });
    value
        .unwrap_or_default()
        .trim()
        .trim_matches('"')
        .as_bytes()
}

/// Some proxies add brackets or the client's port.
fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?;
    let parse_with_port = |_| text.parse().map(|address: SocketAddr| address.ip());
    let address = text
        .trim_matches(['[', ']'])
        .parse()
        .or_else(parse_with_port);
    address.ok().map(|address| address.to_canonical())
}

fn parse_scheme(text: &[u8]) -> Option<&'static [u8]> {
    match &*text.to_ascii_lowercase() {
        b"https" | b"wss" => Some(b"https"),
        b"http" | b"ws" => Some(b"http"),
        _ => None,
    }
}
