//! Dispatches a bearer credential to the password verifier or the token verifier.

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::password::PasswordVerifier;
use crate::token::{self, TokenVerifier};
use crate::{AuthError, Clock, Permissions, Settings};

const MAX_CREDENTIAL_BYTES: usize = 16 * 1024;

/// Verifies credentials. Dropping it aborts its background tasks.
pub struct Authenticator {
    passwords: Arc<PasswordVerifier>,
    tokens: Option<TokenVerifier>,
    _tasks: JoinSet<()>,
}

impl Authenticator {
    /// Does not block. Must be called inside a tokio runtime.
    pub fn start(settings: Settings) -> Authenticator {
        Authenticator::start_with_clock(settings, Clock::default())
    }

    /// As [`Authenticator::start`], with a `clock` that the caller can advance.
    pub fn start_with_clock(settings: Settings, clock: Clock) -> Authenticator {
        let mut tasks = JoinSet::new();
        Authenticator {
            passwords: PasswordVerifier::start(&settings, clock.clone(), &mut tasks),
            tokens: (settings.key_set)
                .map(|key_set| TokenVerifier::start(key_set, clock, &mut tasks)),
            _tasks: tasks,
        }
    }

    /// `authorization_header` is empty if the request had no such header.
    pub async fn authenticate(
        &self,
        authorization_header: &[u8],
    ) -> Result<Arc<Permissions>, AuthError> {
        let credential =
            parse_bearer_credential(authorization_header).ok_or(AuthError::NoCredential)?;
        if credential.len() > MAX_CREDENTIAL_BYTES {
            return Err(AuthError::TooLong);
        }
        if !token::has_token_shape(credential) {
            return self.passwords.verify(credential).await;
        }
        let tokens = self.tokens.as_ref().ok_or(AuthError::NoKeySet)?;
        tokens.verify(credential).await
    }
}

fn parse_bearer_credential(header: &[u8]) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer ";
    let (scheme, credential) = header.trim_ascii().split_at_checked(SCHEME.len())?;
    scheme
        .eq_ignore_ascii_case(SCHEME)
        .then(|| credential.trim_ascii_start())
}
