//! Classifies the errors of HTTP requests that got no response.

use std::error::Error;
use std::io;

#[derive(Debug, PartialEq)]
pub enum TransportErrorKind {
    /// The server's certificate failed verification.
    Certificate,
    Dns,
    /// Any other failure to connect, so the request was not sent.
    Connect,
    /// The request may have been sent.
    Other,
}

impl From<&reqwest::Error> for TransportErrorKind {
    fn from(error: &reqwest::Error) -> Self {
        if is_certificate_error(error) {
            Self::Certificate
        } else if error.is_dns() {
            Self::Dns
        } else if error.is_connect() {
            Self::Connect
        } else {
            Self::Other
        }
    }
}

fn is_certificate_error(error: &(dyn Error + 'static)) -> bool {
    // `io::Error::source` skips the error that it wraps.
    if let Some(inner) = error.downcast_ref().and_then(io::Error::get_ref) {
        return is_certificate_error(inner);
    }
    match error.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented) => true,
        _ => error.source().is_some_and(is_certificate_error),
    }
}
