//! Passwords and tokens, presented to real nginx nodes.

mod key_set;
mod passwords;
mod permissions;
#[path = "../../../auth/tests/authenticator/signer.rs"]
mod signer;
mod support;
mod tokens;
