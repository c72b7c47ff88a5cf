//! Why a credential was not accepted.

/// The text is for the error log, not for the caller. It never holds the credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthError {
    #[error("the request has no bearer credential")]
    NoCredential,
    #[error("the credential is longer than 16 KiB")]
    TooLong,
    #[error("the password is wrong")]
    WrongPassword,
    /// The credential was not verified. A retry raises its priority in the queue.
    #[error("too many passwords are waiting to be checked")]
    Busy,
    #[error("tokens are not accepted, since no key set is configured")]
    NoKeySet,
    #[error("the token is malformed, or its algorithm is not EdDSA")]
    Malformed,
    #[error("the token's key id {0:?} belongs to no configured issuer")]
    UnknownIssuer(String),
    #[error("the token's key id {0:?} is not in the key set")]
    UnknownKey(String),
    #[error("no key set has been fetched in the last 24 hours")]
    KeySetUnavailable,
    #[error("the token's signature is wrong")]
    WrongSignature,
    #[error("the token's {claim} claim must be {expected}")]
    Claim {
        claim: &'static str,
        expected: &'static str,
    },
    #[error("the token has expired")]
    Expired,
    #[error("the token's iat or nbf is in the future")]
    NotYetValid,
}
