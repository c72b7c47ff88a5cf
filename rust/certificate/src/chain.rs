//! Decodes the certificates of a PEM text, and orders them from the leaf to the root.

use itertools::Itertools;
use x509_parser::certificate::X509Certificate;
use x509_parser::error::X509Error;
use x509_parser::extensions::ParsedExtension;
use x509_parser::oid_registry::{OID_PKCS1_MD5WITHRSAENC, OID_PKCS1_SHA1WITHRSA};
use x509_parser::parse_x509_certificate;
use x509_parser::public_key::PublicKey;

use super::pem_block::{PemBlock, PemError};

/// TLS clients limit a handshake message, some to 64 KiB.
const CHAIN_BYTES_MAX: usize = 60 << 10;
const RSA_BITS_MIN: usize = 2048;

pub struct ChainEntry {
    pub line_number: usize,
    pub der: Vec<u8>,
}

impl ChainEntry {
    fn decode(block: &PemBlock<'_>) -> Result<Self, PemError> {
        let mut der = block.decode()?;
        let trailing_length = parse_x509_certificate(&der)
            .map(|(trailing_bytes, _)| trailing_bytes.len())
            .ok()
            // OpenSSL appends trust settings under this label, which a server does not send.
            .filter(|&length| length == 0 || block.label == "TRUSTED CERTIFICATE")
            .ok_or_else(|| block.make_error("the PEM block is not one valid X.509 certificate"))?;
        der.truncate(der.len() - trailing_length);
        Ok(Self {
            line_number: block.line_number,
            der,
        })
    }

    pub fn parse(&self) -> X509Certificate<'_> {
        let parsed = parse_x509_certificate(&self.der);
        parsed.expect("decode has parsed these bytes").1
    }

    fn make_error(&self, cause: &'static str) -> PemError {
        PemError {
            line_number: self.line_number,
            cause,
        }
    }

    /// OpenSSL refuses to send a chain that holds such a certificate, so every handshake would fail.
    pub fn check_strength(&self) -> Result<(), PemError> {
        let certificate = self.parse();
        if let Ok(PublicKey::RSA(key)) = certificate.public_key().parsed()
            && key.key_size() < RSA_BITS_MIN
        {
            return Err(self.make_error("the certificate's RSA key has fewer than 2048 bits"));
        }
        let algorithm = &certificate.signature_algorithm.algorithm;
        if [OID_PKCS1_SHA1WITHRSA, OID_PKCS1_MD5WITHRSAENC].contains(algorithm)
            && !is_named_issuer(&certificate, &certificate)
        {
            return Err(self.make_error("the certificate is signed with SHA-1 or MD5"));
        }
        Ok(())
    }
}

/// Returns each distinct certificate, in the order of `blocks`.
pub fn decode_certificates(blocks: &[PemBlock<'_>]) -> Result<Vec<ChainEntry>, PemError> {
    let (mut entries, mut byte_count) = (Vec::<ChainEntry>::new(), 0);
    for block in blocks {
        let entry = ChainEntry::decode(block)?;
        if entries.iter().all(|earlier| earlier.der != entry.der) {
            byte_count += entry.der.len();
            if byte_count > CHAIN_BYTES_MAX {
                return Err(entry.make_error("the chain exceeds 60 KiB, which clients refuse"));
            }
            entries.push(entry);
        }
    }
    Ok(entries)
}

/// Whether `child` names `issuer`, by subject and, where both have one, by key identifier.
fn is_named_issuer(issuer: &X509Certificate<'_>, child: &X509Certificate<'_>) -> bool {
    let subject_key_id =
        issuer
            .iter_extensions()
            .find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => Some(id),
                _ => None,
            });
    let authority_key_id =
        child
            .iter_extensions()
            .find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::AuthorityKeyIdentifier(id) => id.key_identifier.as_ref(),
                _ => None,
            });
    subject_key_id
        .zip(authority_key_id)
        .is_none_or(|(subject, authority)| subject == authority)
        // As text, since one name may be encoded with different string types.
        && (issuer.subject.to_string()).eq_ignore_ascii_case(&child.issuer.to_string())
}

/// A signature whose algorithm is not supported counts as valid.
fn has_signed(issuer: &X509Certificate<'_>, child: &X509Certificate<'_>) -> bool {
    child.verify_signature(Some(issuer.public_key())) != Err(X509Error::SignatureVerificationError)
}

fn is_self_signed(certificate: &X509Certificate<'_>) -> bool {
    is_named_issuer(certificate, certificate) && has_signed(certificate, certificate)
}

/// Returns the leaf, then each issuer in turn, then all other entries in their original order.
pub fn order_chain(
    entries: &[ChainEntry],
    leaf_index: usize,
) -> Result<Vec<&ChainEntry>, PemError> {
    let certificates = entries.iter().map(ChainEntry::parse).collect_vec();
    let mut remaining = (0..entries.len()).collect_vec();
    let (mut ordered, mut child_index) = (Vec::new(), leaf_index);
    loop {
        remaining.retain(|&index| index != child_index);
        ordered.push(child_index);
        let child = &certificates[child_index];
        let named_issuers = (remaining.iter().copied())
            .filter(|&index| is_named_issuer(&certificates[index], child))
            .collect_vec();
        if named_issuers.is_empty() || is_self_signed(child) {
            break;
        }
        child_index = (named_issuers.into_iter())
            .filter(|&index| has_signed(&certificates[index], child))
            // A cross-signed copy of a root leads on to a further root.
            .min_by_key(|&index| is_self_signed(&certificates[index]))
            .ok_or_else(|| {
                entries[child_index].make_error(
                    "the certificate's signature does not match its issuer's key, so one of the two is corrupt",
                )
            })?;
    }
    ordered.extend(remaining);
    Ok(ordered.into_iter().map(|index| &entries[index]).collect())
}
