//! Entries whose result depends on the stored value: a connector with an address that omits
//! `active`, and a certificate without a key. Drains and renewals happen outside the file, so an
//! old file must not undo them.

use serde::Deserialize;
use serde_json::Value;
use waypost_api_types::certificates::CertificateUpdate;
use waypost_certificate::{Summary, format_rfc3339, summarize_chain};
use waypost_model::resource::{Address, Collection, Connector, ResourceKind};

use super::section::Section;
use crate::operate::connectors::format_address;
use crate::operate::iter_elements;

const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";

pub struct Merged {
    /// The body to write, or `None` if the stored resource stays as it is.
    pub body: Option<Value>,
    /// One reason for each stored value that overrides the file.
    pub preserved: Vec<String>,
}

pub fn depends_on_stored(section: Section, entry: &Value) -> bool {
    match section {
        Section::Resources(Collection::Connectors) => {
            iter_elements(&entry["addresses"]).any(|it| it.get("active").is_none())
        }
        Section::Resources(Collection::Certificates) => entry["private_key_pem"].is_null(),
        _ => false,
    }
}

/// For an entry that [`depends_on_stored`]. An invalid entry is returned unchanged, so that the node
/// reports its error.
pub fn merge_entry(section: Section, entry: &Value, stored: Option<&Value>) -> Merged {
    let merged = stored.and_then(|stored| match section {
        Section::Resources(Collection::Connectors) => merge_connector(entry, stored),
        _ => merge_certificate(entry, stored),
    });
    merged.unwrap_or_else(|| Merged {
        body: Some(entry.clone()),
        preserved: Vec::new(),
    })
}

fn is_same_origin(a: &Address, b: &Address) -> bool {
    (&a.address, a.http_port, a.https_port) == (&b.address, b.http_port, b.https_port)
}

fn merge_connector(entry: &Value, stored: &Value) -> Option<Merged> {
    let stored = Connector::deserialize(stored).ok()?;
    let mut connector = Connector::deserialize(entry).ok()?;
    connector.normalize().ok()?;
    let (mut body, mut preserved) = (entry.clone(), Vec::new());
    let address_bodies = body["addresses"].as_array_mut()?;
    for (address, address_body) in connector.addresses.iter_mut().zip(address_bodies) {
        let address_fields = address_body.as_object_mut()?;
        let is_drained = |other: &Address| !other.active && is_same_origin(address, other);
        if !address_fields.contains_key("active") && stored.addresses.iter().any(is_drained) {
            address.active = false;
            address_fields.insert("active".into(), false.into());
            preserved.push(format!(
                "{} stays drained",
                format_address(&stored, address)
            ));
        }
    }
    let body = (connector != stored).then_some(body);
    Some(Merged { body, preserved })
}

/// The leaf's Base64 text and its summary. In a chain of any order, only the leaf has DNS names.
fn find_leaf(fullchain_pem: &str) -> Option<(String, Summary)> {
    // Splitting at the dashes accepts every label and layout that the node does.
    fullchain_pem.split("-----").find_map(|block| {
        let is_base64 = |c: &char| c.is_ascii_alphanumeric() || "+/=".contains(*c);
        let base64: String = block.chars().filter(is_base64).collect();
        let summary = summarize_chain(&format!("{PEM_BEGIN}\n{base64}\n{PEM_END}\n"))?;
        (!summary.names.is_empty()).then_some((base64, summary))
    })
}

fn merge_certificate(entry: &Value, stored: &Value) -> Option<Merged> {
    // An unknown field, such as a misspelled `private_key_pem`, is for the node to report.
    let chain = &CertificateUpdate::deserialize(entry).ok()?.fullchain_pem;
    let stored_chain = stored["fullchain_pem"].as_str()?;
    let ((leaf, summary), (stored_leaf, stored_summary)) =
        (find_leaf(chain)?, find_leaf(stored_chain)?);
    // The start of validity comes first, since a renewal may have a shorter lifetime.
    let get_validity = |summary: &Summary| (summary.not_before, summary.not_after);
    if leaf == stored_leaf || get_validity(&summary) > get_validity(&stored_summary) {
        return None;
    }
    let reason = format!(
        "left unchanged: the file's certificate has no key, and is not newer than the stored one, which is valid from {} to {}",
        format_rfc3339(stored_summary.not_before),
        format_rfc3339(stored_summary.not_after)
    );
    Some(Merged {
        body: None,
        preserved: vec![reason],
    })
}
