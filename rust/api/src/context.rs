//! The state that handlers receive.

use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use waypost_auth::{Authenticator, Permissions};
use waypost_metrics::PublishedState;
use waypost_metrics::query::{ClusterQuery, MetricsSource};
use waypost_model::name::{MapKind, Name};
use waypost_model::state::State;
use waypost_model::version::Condition;
use waypost_node::setup::Setup;
use waypost_shm::ControlBlock;
use waypost_shm::origins::Origins;

use crate::control_plane::ControlPlane;
use crate::error::ApiError;
use crate::message::ApiRequest;
use crate::query::Query;

/// Processing more bytes than this on the thread that runs Raft would delay Raft.
const NON_BLOCKING_BYTES_MAX: usize = 32 << 10;

pub struct Api {
    pub setup: Arc<Setup>,
    pub control_block: Arc<ControlBlock>,
    pub origins: Arc<Origins>,
    pub authenticator: Authenticator,
    pub cluster: Arc<dyn ControlPlane>,
}

/// The values of a path template's parameters.
#[derive(Default)]
pub struct PathParams {
    /// `{name}`, percent-decoded.
    pub name: String,
    /// `{path}`, still percent-encoded and with a leading slash.
    pub path: Vec<u8>,
}

/// An authenticated request, or one operation of a batch.
pub struct RequestContext<'a> {
    pub api: &'a Arc<Api>,
    pub request: &'a ApiRequest,
    pub params: PathParams,
    pub query: Query,
    pub permissions: Arc<Permissions>,
    pub deadline: Instant,
    /// Conditions on the stored values that planning has copied into the write.
    pub preconditions: &'a Mutex<Vec<Condition>>,
}

/// Runs `work` on this thread, after moving its other tasks to another if `byte_count` is large.
pub fn block_if_large<T>(byte_count: usize, work: impl FnOnce() -> T) -> T {
    if byte_count > NON_BLOCKING_BYTES_MAX {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}

impl RequestContext<'_> {
    /// Fails with 403 unless `is_granted`. `permission` names what is missing, for the log.
    pub fn require_permission(
        &self,
        is_granted: bool,
        permission: impl Display,
    ) -> Result<(), ApiError> {
        if is_granted {
            return Ok(());
        }
        let subject = self.permissions.subject();
        Err(ApiError::Forbidden(format!(
            "{subject:?} lacks {permission}"
        )))
    }

    pub fn get_state(&self) -> Result<State, ApiError> {
        self.get_published().map(|published| published.state)
    }

    /// Returns the state with which this node serves clients, and its cluster's id.
    pub fn get_published(&self) -> Result<PublishedState, ApiError> {
        let cluster = &self.api.cluster;
        cluster
            .get_published_state()
            .ok_or_else(|| match cluster.get_fatal_error() {
                Some(error) => ApiError::Internal(error),
                None => ApiError::unavailable("this node has no routes yet"),
            })
    }

    pub async fn read_body(&self) -> Result<Bytes, ApiError> {
        let Some(path) = &self.request.body_file else {
            return Ok(self.request.body.clone());
        };
        // A relative path is in the private directory, whose descriptor differs between reloads.
        let directory = self.api.setup.private_body_dir().unwrap_or("/".as_ref());
        let body = tokio::fs::read(directory.join(OsString::from_vec(path.clone()))).await;
        body.map(Bytes::from)
            .map_err(|error| ApiError::Internal(format!("cannot read the body back: {error}")))
    }

    /// Parses the path's `{name}` by the rules for names of `kind`, or fails with 422.
    pub fn parse_name(&self, kind: MapKind) -> Result<Name<'_>, ApiError> {
        Name::parse(kind, &self.params.name)
            .map_err(|error| ApiError::invalid("value_error", &["path", "name"], error))
    }

    /// Fails with 409 if the zone reserves `name`.
    pub fn check_not_reserved(&self, kind: MapKind, name: &Name<'_>) -> Result<(), ApiError> {
        let reservation = self
            .api
            .setup
            .config
            .zone
            .get_reservation_reason(kind, name);
        reservation.map_or(Ok(()), |reason| {
            let noun = kind.noun();
            Err(ApiError::ReservedName {
                name: name.to_string(),
                cause: format!("the {noun} \"{name}\" is reserved: {reason}"),
            })
        })
    }

    /// Appends the zone to a `host` without a dot, unless a domain has exactly that name.
    pub fn qualify_host(&self, state: &State, host: String) -> String {
        if host.contains(['.', ':']) || state.routes(MapKind::Domains).get(&host).is_some() {
            return host;
        }
        format!("{host}.{}", self.api.setup.config.zone.name())
    }

    pub fn create_metrics_source(&self) -> MetricsSource {
        MetricsSource {
            setup: self.api.setup.clone(),
            control_block: self.api.control_block.clone(),
            origins: self.api.origins.clone(),
            cluster: self.api.cluster.clone(),
        }
    }

    pub async fn start_cluster_query(&self) -> Result<ClusterQuery, ApiError> {
        let query = ClusterQuery::new(self.create_metrics_source()).await;
        query.map_err(|error| ApiError::Internal(format!("cannot query peers: {error:#}")))
    }
}
