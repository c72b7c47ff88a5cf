//! What the result of a probe or a liveness request says about an origin.

use rustls::CertificateError as Certificate;
use tokio::time::error::Elapsed;
use waypost_model::resource::Object;
use waypost_platform::is_resource_exhausted;
use waypost_shm::DownCause;

use super::http_client::FetchError;

fn classify_handshake_error(error: &std::io::Error) -> DownCause {
    let Some(rustls::Error::InvalidCertificate(error)) =
        error.get_ref().and_then(|error| error.downcast_ref())
    else {
        return DownCause::Handshake;
    };
    match error {
        Certificate::UnknownIssuer => DownCause::UntrustedCertificate,
        Certificate::Expired
        | Certificate::ExpiredContext { .. }
        | Certificate::NotValidYet
        | Certificate::NotValidYetContext { .. } => DownCause::ExpiredCertificate,
        Certificate::NotValidForName | Certificate::NotValidForNameContext { .. } => {
            DownCause::WrongCertificateName
        }
        _ => DownCause::InvalidCertificate,
    }
}

/// The response's status, or why there was none. `None` if this node had no socket for the request.
pub fn classify_result(
    result: Result<Result<(u16, Object), FetchError>, Elapsed>,
) -> Option<Result<u16, DownCause>> {
    Some(match result {
        Ok(Ok((status, _))) => Ok(status),
        Ok(Err(FetchError::Connect(error))) if is_resource_exhausted(&error) => return None,
        Ok(Err(FetchError::Connect(_))) => Err(DownCause::Unreachable),
        Ok(Err(FetchError::Handshake(error))) => Err(classify_handshake_error(&error)),
        Ok(Err(FetchError::Response(_))) => Err(DownCause::Reset),
        Err(_) => Err(DownCause::Timeout),
    })
}
