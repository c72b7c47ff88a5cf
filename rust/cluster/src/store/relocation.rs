//! The marker left in a directory whose state files have moved.

use super::envelope::{FileKind, encode_versioned_preamble};
pub use super::identity::FILE as IDENTITY_FILE;

/// An identity file in a format that no version reads. A version that knows only the old location
/// then stops with a newer-version error, where it would otherwise start as an empty node.
pub fn encode_relocation_marker() -> Vec<u8> {
    let explanation = b"\nThe state is in the subdirectory private/files.\n";
    [
        &encode_versioned_preamble(FileKind::Identity, u32::MAX),
        &explanation[..],
    ]
    .concat()
}
