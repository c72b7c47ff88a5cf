//! The `waypost` command, against real nginx nodes.

mod backup;
mod basic;
mod check;
mod desired_state;
mod explain;
mod input_files;
mod old_exports;
mod scopes;
mod support;
mod timeouts;
mod undo;

#[allow(dead_code)]
#[path = "../credentials/support.rs"]
mod credentials;
#[allow(dead_code)]
#[path = "../../../auth/tests/authenticator/signer.rs"]
mod signer;
