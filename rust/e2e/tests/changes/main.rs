//! Conditions, batches, dry runs, history, revert, rollback, watch and paging, through real nginx nodes.

mod batches;
mod conditions;
mod history;
mod paging;
mod revert;
mod scopes;
mod support;
mod watch;

#[allow(dead_code)]
#[path = "../credentials/support.rs"]
mod credentials;
#[allow(dead_code)]
#[path = "../../../auth/tests/authenticator/signer.rs"]
mod signer;
