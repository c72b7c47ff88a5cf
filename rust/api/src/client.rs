//! A worker's side of an API request: what it responds to alone, and what it sends to the owner.
//! Nothing here blocks or grants access: the owner authorizes each request.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use waypost_cluster::{WriteId, compute_size_allowance_ms};
use waypost_node::setup::Setup;
use waypost_platform::generate_random_u64;
use waypost_shm::ControlBlock;

use crate::endpoint::{Endpoint, Handler};
use crate::endpoints::ROUTER;
use crate::error::ApiError;
pub use crate::message::ApiRequest;
use crate::response::Response;

/// Lets the owner's timeout response, which names the cause, arrive before the worker times out.
const GRACE_PERIOD: Duration = Duration::from_millis(300);
/// A body this small is read without preauthorization, if its credential was accepted before.
const TRUSTED_BODY_BYTES_MAX: u64 = 16 << 10;

pub struct ApiClient {
    setup: Arc<Setup>,
    control_block: Arc<ControlBlock>,
    session: u64,
    next_sequence: u64,
    /// The sequence numbers of unfinished writes, each with the time at which it expires.
    open_writes: BTreeMap<u64, Instant>,
    hasher: RandomState,
    /// Hashes of accepted credentials, indexed by their low byte.
    accepted_credentials: [u64; 256],
}

pub struct PendingRequest {
    endpoint: &'static Endpoint,
    message: ApiRequest,
    credential_hash: u64,
    deadline: Instant,
}

impl ApiClient {
    pub fn new(setup: Arc<Setup>, control_block: Arc<ControlBlock>) -> Self {
        let (open_writes, hasher) = (BTreeMap::new(), RandomState::new());
        Self {
            setup,
            control_block,
            session: generate_random_u64(),
            next_sequence: 0,
            open_writes,
            hasher,
            accepted_credentials: [0; 256],
        }
    }

    /// Takes the head of a request. Returns a request to send to the owner, or else the encoded
    /// response. `problem` is why the node cannot serve all of its traffic.
    pub fn begin_request(
        &self,
        mut message: ApiRequest,
        has_routes: bool,
        problem: Option<String>,
    ) -> Result<PendingRequest, (String, Bytes)> {
        let response = match ROUTER.find_endpoint(&message.method, &message.uri) {
            Err(error) => error.into(),
            Ok((endpoint, _)) if matches!(endpoint.handler, Handler::Liveness) => {
                if let Some(problem) = problem {
                    ApiError::unavailable(problem).into()
                } else if has_routes {
                    Response::no_content()
                } else {
                    ApiError::unavailable("no routes are loaded yet").into()
                }
            }
            Ok((endpoint, _)) => {
                let credential_hash = self.hasher.hash_one(&message.authorization);
                message.preauthorize_only = endpoint.body_bytes_max.is_some();
                return Ok(PendingRequest {
                    endpoint,
                    message,
                    credential_hash,
                    deadline: Instant::now() + endpoint.timeout,
                });
            }
        };
        Err(response.encode(message.method == "HEAD"))
    }

    /// Whether the owner must see the credential before the body is read.
    pub fn needs_preauthorization(&self, request: &PendingRequest) -> bool {
        request.needs_body()
            && (request
                .message
                .content_length
                .is_none_or(|length| length > TRUSTED_BODY_BYTES_MAX)
                || self.accepted_credentials[request.credential_hash as u8 as usize]
                    != request.credential_hash)
    }

    /// Attaches the body, which is in memory or in nginx's temporary `file`, restarts the timeout
    /// for it, and assigns a write its id.
    pub fn prepare_request(
        &mut self,
        request: &mut PendingRequest,
        body: Bytes,
        file: Option<PathBuf>,
    ) {
        let now = Instant::now();
        if request.needs_body() {
            self.accepted_credentials[request.credential_hash as u8 as usize] =
                request.credential_hash;
            let length = file
                .as_ref()
                .and_then(|path| path.metadata().ok())
                .map_or(body.len() as u64, |metadata| metadata.len());
            request.deadline = now
                + request.endpoint.timeout
                + Duration::from_millis(compute_size_allowance_ms(length as usize));
            request.message.content_length = Some(length);
            request.message.body = body;
            request.message.body_file = file.map(|path| {
                let name = self
                    .setup
                    .private_body_dir()
                    .and_then(|directory| path.strip_prefix(directory).ok());
                name.unwrap_or(&path)
                    .as_os_str()
                    .as_encoded_bytes()
                    .to_vec()
            });
            request.message.preauthorize_only = false;
        }
        if request.endpoint.method != "GET" {
            // A handler that nginx aborted never calls `finish_request`.
            while self
                .open_writes
                .first_key_value()
                .is_some_and(|(_, &expiry)| expiry < now)
            {
                self.open_writes.pop_first();
            }
            let sequence = self.next_sequence;
            self.next_sequence += 1;
            self.open_writes
                .insert(sequence, request.deadline + GRACE_PERIOD);
            let floor = self
                .open_writes
                .first_key_value()
                .map_or(sequence, |(&floor, _)| floor);
            let created_after_index = self.control_block.applied_index().load(Ordering::Acquire);
            request.message.id = WriteId {
                session: self.session,
                sequence,
                sequence_floor: floor,
                created_after_index,
            };
            request.message.unix_ms = SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |time| time.as_millis() as u64);
        }
    }

    /// Records that `request` ended with `status`.
    pub fn finish_request(&mut self, request: &PendingRequest, status: u16) {
        if request.message.id.session == self.session {
            self.open_writes.remove(&request.message.id.sequence);
        }
        if status == 401 {
            self.accepted_credentials[request.credential_hash as u8 as usize] = 0;
        }
    }

    /// nginx logs each refused connection as an error, so a worker waits during a handover instead.
    pub fn is_owner_listening(&self) -> bool {
        self.control_block.owner_pid().load(Ordering::Acquire) != 0
    }
}

impl PendingRequest {
    pub fn needs_body(&self) -> bool {
        self.message.preauthorize_only
    }

    /// Returns the bytes to send and the timeout for the response, or `None` after the deadline.
    pub fn encode_frame(&mut self) -> Option<(Vec<u8>, Duration)> {
        let remaining = self.deadline.checked_duration_since(Instant::now())?;
        self.message.timeout_ms = remaining.as_millis() as u64;
        Some((self.message.encode_frame(), remaining + GRACE_PERIOD))
    }

    /// Returns the head and body of the response for when no owner responded.
    pub fn encode_timeout_response(&self, problem: Option<String>) -> (String, Bytes) {
        let cause = problem.map_or_else(String::new, |problem| format!("; {problem}"));
        let error = ApiError::unavailable(format!(
            "this node's control plane did not respond in time{cause}"
        ));
        Response::from(error).encode(self.message.method == "HEAD")
    }
}
