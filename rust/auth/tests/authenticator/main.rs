//! The authenticator's public interface, against a key server on loopback.

mod key_set;
mod passwords;
mod signer;
mod support;
mod tokens;
