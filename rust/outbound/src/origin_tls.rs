//! The interface to the TLS library that nginx uses for origins, and the roots that it trusts.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustls::CertificateError;

pub const ROOTS_DIRECTORY: &str = "/etc/ssl/certs";

/// The files of CAs that are trusted for origins, besides those in [`ROOTS_DIRECTORY`]. OpenSSL finds
/// a CA in a directory only under the hash of its name, and some systems have only a bundle.
pub fn list_root_files(extra_ca_file: Option<&Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(ROOTS_DIRECTORY).into_iter().flatten();
    let is_hashed = (entries.flatten()).any(|entry| entry.path().extension() == Some("0".as_ref()));
    let bundle = openssl_probe::probe().cert_file.filter(|_| !is_hashed);
    (bundle.into_iter().chain(extra_ca_file.map(Path::to_owned))).collect()
}

/// The protocols, ciphers and roots with which nginx connects to origins.
pub trait TlsContext: Send + Sync {
    /// `socket` is connected and non-blocking. `server_name` is a DNS name or an IP address.
    fn create_session(
        &self,
        socket: Arc<dyn AsFd>,
        server_name: &str,
    ) -> io::Result<Box<dyn TlsSession>>;
}

/// The client's side of one connection.
pub trait TlsSession {
    /// Verifies the handshake's signature, but not the certificate.
    fn handshake(&mut self) -> Result<(), SessionError>;
    /// Checks the chain and the server name of a completed handshake. `accepts_ip_entry` matches the
    /// certificate's IP address entries even if this version of nginx does not.
    fn verify_certificate(&self, accepts_ip_entry: bool) -> Result<(), CertificateError>;
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, SessionError>;
    fn write(&mut self, bytes: &[u8]) -> Result<usize, SessionError>;
}

pub enum SessionError {
    /// Repeat the call once the socket is readable.
    WantRead,
    /// Repeat the call once the socket is writable.
    WantWrite,
    Failed(io::Error),
}
