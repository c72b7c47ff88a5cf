//! TLS clients on the OpenSSL that nginx has loaded, configured as in `nginx/connectors.conf.in`.
//!
//! Every symbol and constant here is the same from OpenSSL 1.1.1 on, so no headers are needed.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::{io, ptr};

use nix::errno::Errno;
use rustls::{CertificateError, OtherError};
use waypost_outbound::origin_tls::{
    ROOTS_DIRECTORY, SessionError, TlsContext, TlsSession, list_root_files,
};

/// `proxy_ssl_verify_depth`.
const VERIFY_DEPTH: c_int = 5;
/// The first nginx that matches a certificate's IP address entries.
const IP_ENTRY_NGINX_VERSION: usize = 1_031_007;
const TLS1_2_VERSION: c_long = 0x0303;
const SSL_CTRL_MODE: c_int = 33;
const SSL_CTRL_SET_TLSEXT_HOSTNAME: c_int = 55;
const SSL_CTRL_SET_MIN_PROTO_VERSION: c_int = 123;
const SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER: c_long = 2;
const SSL_OP_IGNORE_UNEXPECTED_EOF: u64 = 1 << 7;
const SSL_ERROR_WANT_READ: c_int = 2;
const SSL_ERROR_WANT_WRITE: c_int = 3;
const SSL_ERROR_SYSCALL: c_int = 5;
const SSL_ERROR_ZERO_RETURN: c_int = 6;
const X509_V_OK: c_long = 0;
const X509_V_ERR_CERT_NOT_YET_VALID: c_long = 9;
const X509_V_ERR_CERT_HAS_EXPIRED: c_long = 10;
/// The `X509_V_ERR_*` codes of a chain that does not end at a trusted root.
const UNKNOWN_ISSUER_CODES: [c_long; 5] = [2, 18, 19, 20, 21];

unsafe extern "C" {
    safe fn TLS_client_method() -> *const c_void;
    fn SSL_CTX_new(method: *const c_void) -> *mut c_void;
    fn SSL_CTX_free(context: *mut c_void);
    fn SSL_CTX_ctrl(context: *mut c_void, key: c_int, value: c_long, data: *mut c_void) -> c_long;
    fn SSL_CTX_set_options(context: *mut c_void, options: u64) -> u64;
    fn SSL_CTX_set_cipher_list(context: *mut c_void, ciphers: *const c_char) -> c_int;
    fn SSL_CTX_set_verify_depth(context: *mut c_void, depth: c_int);
    fn SSL_CTX_load_verify_locations(
        context: *mut c_void,
        file: *const c_char,
        directory: *const c_char,
    ) -> c_int;
    fn SSL_new(context: *mut c_void) -> *mut c_void;
    fn SSL_free(ssl: *mut c_void);
    fn SSL_ctrl(ssl: *mut c_void, key: c_int, value: c_long, data: *mut c_void) -> c_long;
    fn SSL_set_fd(ssl: *mut c_void, descriptor: c_int) -> c_int;
    fn SSL_connect(ssl: *mut c_void) -> c_int;
    fn SSL_read(ssl: *mut c_void, buffer: *mut u8, length: c_int) -> c_int;
    fn SSL_write(ssl: *mut c_void, bytes: *const u8, length: c_int) -> c_int;
    fn SSL_get_error(ssl: *const c_void, result: c_int) -> c_int;
    fn SSL_get_verify_result(ssl: *const c_void) -> c_long;
    fn SSL_get_peer_cert_chain(ssl: *const c_void) -> *const c_void;
    fn OPENSSL_sk_value(stack: *const c_void, index: c_int) -> *mut c_void;
    fn X509_check_host(
        certificate: *mut c_void,
        name: *const c_char,
        length: usize,
        flags: c_uint,
        matched_name: *mut *mut c_char,
    ) -> c_int;
    fn X509_check_ip_asc(certificate: *mut c_void, ip: *const c_char, flags: c_uint) -> c_int;
    safe fn X509_verify_cert_error_string(code: c_long) -> *const c_char;
    safe fn ERR_get_error() -> c_ulong;
    safe fn ERR_reason_error_string(code: c_ulong) -> *const c_char;
    safe fn ERR_clear_error();
}

/// Owns an `SSL_CTX`.
pub struct OpenSslContext {
    context: *mut c_void,
    nginx_version: usize,
}

// SAFETY: the context is not modified after `new`, and OpenSSL locks its reference count and caches.
unsafe impl Send for OpenSslContext {}
// SAFETY: as for `Send`.
unsafe impl Sync for OpenSslContext {}

/// Owns an `SSL`, which holds a reference to its context.
struct OpenSslSession {
    ssl: *mut c_void,
    server_name: CString,
    nginx_matches_ip_entries: bool,
    /// Keeps the descriptor in `ssl` open.
    socket: Arc<dyn AsFd>,
}

/// Returns the first error in this thread's queue, and clears the queue.
fn take_error() -> io::Error {
    let reason = ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    if reason.is_null() {
        return io::Error::other("OpenSSL reported no reason");
    }
    // SAFETY: a reason is a static string.
    io::Error::other(unsafe { CStr::from_ptr(reason) }.to_string_lossy())
}

fn check_success(is_success: bool) -> io::Result<()> {
    is_success.then_some(()).ok_or_else(take_error)
}

fn clamp_length(length: usize) -> c_int {
    length.try_into().unwrap_or(c_int::MAX)
}

impl OpenSslContext {
    /// For the master, since workers may lack the permission to read `extra_ca_file`.
    pub fn new(extra_ca_file: Option<&Path>, nginx_version: usize) -> io::Result<Self> {
        let directory = CString::new(ROOTS_DIRECTORY)?;
        // SAFETY: the context is used only if it is not null, and OpenSSL copies the strings.
        unsafe {
            let context = Self {
                context: SSL_CTX_new(TLS_client_method()),
                nginx_version,
            };
            let pointer = context.context;
            check_success(!pointer.is_null())?;
            for (key, value) in [
                (SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_2_VERSION),
                (SSL_CTRL_MODE, SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER),
            ] {
                check_success(SSL_CTX_ctrl(pointer, key, value, ptr::null_mut()) != 0)?;
            }
            SSL_CTX_set_options(pointer, SSL_OP_IGNORE_UNEXPECTED_EOF);
            SSL_CTX_set_verify_depth(pointer, VERIFY_DEPTH);
            check_success(SSL_CTX_set_cipher_list(pointer, c"DEFAULT".as_ptr()) == 1)?;
            let load_roots = |file, directory| {
                check_success(SSL_CTX_load_verify_locations(pointer, file, directory) == 1)
            };
            load_roots(ptr::null(), directory.as_ptr())?;
            for path in list_root_files(extra_ca_file) {
                let file = CString::new(path.as_os_str().as_bytes())?;
                // Not fatal, since a node without connectors.conf needs no roots for origins.
                if let Err(error) = load_roots(file.as_ptr(), ptr::null()) {
                    log::warn!("OpenSSL cannot load the CAs in {}: {error}", path.display());
                }
            }
            Ok(context)
        }
    }
}

impl Drop for OpenSslContext {
    fn drop(&mut self) {
        // SAFETY: the pointer is null, or a reference that this value owns.
        unsafe { SSL_CTX_free(self.context) }
    }
}

impl TlsContext for OpenSslContext {
    fn create_session(
        &self,
        socket: Arc<dyn AsFd>,
        server_name: &str,
    ) -> io::Result<Box<dyn TlsSession>> {
        // SAFETY: `ssl` is used only if it is not null, and OpenSSL copies the name.
        unsafe {
            let session = OpenSslSession {
                server_name: CString::new(server_name)?,
                nginx_matches_ip_entries: self.nginx_version >= IP_ENTRY_NGINX_VERSION,
                ssl: SSL_new(self.context),
                socket,
            };
            check_success(!session.ssl.is_null())?;
            let descriptor = session.socket.as_fd().as_raw_fd();
            check_success(SSL_set_fd(session.ssl, descriptor) == 1)?;
            // SNI does not permit IP addresses.
            if server_name.parse::<IpAddr>().is_err() {
                let name = session.server_name.as_ptr().cast_mut().cast();
                check_success(SSL_ctrl(session.ssl, SSL_CTRL_SET_TLSEXT_HOSTNAME, 0, name) == 1)?;
            }
            Ok(Box::new(session))
        }
    }
}

impl OpenSslSession {
    /// Returns the positive result of `operation`, or 0 at the end of the stream.
    fn run_operation(
        &mut self,
        operation: impl FnOnce(*mut c_void) -> c_int,
    ) -> Result<usize, SessionError> {
        // `SSL_get_error` would report an error that another session left on this thread.
        ERR_clear_error();
        Errno::clear();
        let (result, errno) = (operation(self.ssl), Errno::last_raw());
        if result > 0 {
            return Ok(result as usize);
        }
        // SAFETY: `ssl` is live.
        Err(match unsafe { SSL_get_error(self.ssl, result) } {
            SSL_ERROR_WANT_READ => SessionError::WantRead,
            SSL_ERROR_WANT_WRITE => SessionError::WantWrite,
            SSL_ERROR_SYSCALL if errno != 0 => {
                SessionError::Failed(io::Error::from_raw_os_error(errno))
            }
            SSL_ERROR_SYSCALL | SSL_ERROR_ZERO_RETURN => return Ok(0),
            _ => SessionError::Failed(take_error()),
        })
    }

    fn matches_server_name(&self, accepts_ip_entry: bool) -> bool {
        let name = self.server_name.as_ptr();
        let accepts_ip_entry = accepts_ip_entry || self.nginx_matches_ip_entries;
        // SAFETY: `ssl` owns the chain. A null stack has no values, and a length of 0 means `strlen`.
        unsafe {
            let leaf = OPENSSL_sk_value(SSL_get_peer_cert_chain(self.ssl), 0);
            !leaf.is_null()
                && (X509_check_host(leaf, name, 0, 0, ptr::null_mut()) == 1
                    || (accepts_ip_entry && X509_check_ip_asc(leaf, name, 0) == 1))
        }
    }
}

impl TlsSession for OpenSslSession {
    fn handshake(&mut self) -> Result<(), SessionError> {
        // SAFETY: `ssl` is live.
        match self.run_operation(|ssl| unsafe { SSL_connect(ssl) })? {
            0 => Err(SessionError::Failed(io::ErrorKind::UnexpectedEof.into())),
            _ => Ok(()),
        }
    }

    fn verify_certificate(&self, accepts_ip_entry: bool) -> Result<(), CertificateError> {
        // SAFETY: `ssl` is live.
        Err(match unsafe { SSL_get_verify_result(self.ssl) } {
            X509_V_OK if self.matches_server_name(accepts_ip_entry) => return Ok(()),
            X509_V_OK => CertificateError::NotValidForName,
            X509_V_ERR_CERT_NOT_YET_VALID => CertificateError::NotValidYet,
            X509_V_ERR_CERT_HAS_EXPIRED => CertificateError::Expired,
            code if UNKNOWN_ISSUER_CODES.contains(&code) => CertificateError::UnknownIssuer,
            code => {
                // SAFETY: every code has a static string.
                let reason = unsafe { CStr::from_ptr(X509_verify_cert_error_string(code)) };
                let error = io::Error::other(reason.to_string_lossy());
                CertificateError::Other(OtherError(Arc::new(error)))
            }
        })
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, SessionError> {
        let length = clamp_length(buffer.len());
        // SAFETY: `ssl` is live, and `buffer` has at least `length` bytes.
        self.run_operation(|ssl| unsafe { SSL_read(ssl, buffer.as_mut_ptr(), length) })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<usize, SessionError> {
        let length = clamp_length(bytes.len());
        // SAFETY: `ssl` is live, and `bytes` has at least `length` bytes.
        self.run_operation(|ssl| unsafe { SSL_write(ssl, bytes.as_ptr(), length) })
    }
}

impl Drop for OpenSslSession {
    fn drop(&mut self) {
        // SAFETY: the pointer is null, or owned by this value.
        unsafe { SSL_free(self.ssl) }
    }
}
