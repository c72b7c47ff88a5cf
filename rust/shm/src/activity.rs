//! When connectors were used and their origins responded. Workers write it, and the owner decides
//! from it which origins to check.

use std::io;

use rapidhash::v3::rapidhash_v3;
use waypost_model::resource::{Address, Connector};

use crate::{ControlBlock, TimestampTable};

/// How long after its last request a connector's port counts as in use.
const IN_USE_MS: u64 = 3_600_000;

const CHECKED: usize = 0;
const RESPONDED: usize = 1;
/// In both tables. The connectors' other columns are the last use of each scheme.
const STALLED: usize = 2;

pub struct Activity {
    connectors: TimestampTable,
    endpoints: TimestampTable,
}

/// Identifies a connector by its name.
#[derive(Clone, Copy)]
pub struct ConnectorKey(pub u64);

/// Each time is on the monotonic clock, or 0 for never.
#[derive(Clone, Copy)]
pub struct ConnectorActivity {
    /// For plain HTTP, and for TLS.
    used_ms: [u64; 2],
    pub stalled_ms: u64,
}

#[derive(Clone, Copy)]
pub struct EndpointActivity {
    /// When a check or a failed request last ended.
    pub checked_ms: u64,
    pub responded_ms: u64,
    /// When a worker last found a request that had long been waiting for it.
    pub stalled_ms: u64,
}

impl ConnectorKey {
    pub fn new(name: &str) -> Self {
        Self(rapidhash_v3(name.as_bytes()))
    }
}

impl ConnectorActivity {
    /// Whether it has had traffic in the last hour, on the port for plain HTTP and on that for TLS.
    pub fn list_used_schemes(&self, now_ms: u64) -> [bool; 2] {
        (self.used_ms).map(|used_ms| used_ms != 0 && now_ms < used_ms + IN_USE_MS)
    }

    /// Whether each port of `address` matters to its health: the one for plain HTTP, and the one for
    /// TLS. Many origins listen on only one, so a default port counts only once it has had traffic.
    pub fn list_ports_in_use(
        &self,
        connector: &Connector,
        address: &Address,
        now_ms: u64,
    ) -> [bool; 2] {
        let mut in_use = self.list_used_schemes(now_ms);
        for tls in [false, true].map(|client_uses_tls| connector.uses_tls(client_uses_tls)) {
            in_use[usize::from(tls)] |=
                !address.has_default_port(tls) && address.http_port != address.https_port;
        }
        let has_one_scheme = connector.uses_tls(false) == connector.uses_tls(true);
        if has_one_scheme || in_use == [false; 2] {
            in_use[usize::from(connector.uses_tls(false))] = true;
        }
        in_use
    }
}

impl Activity {
    pub fn open(control_block: &ControlBlock) -> io::Result<Self> {
        Ok(Self {
            connectors: TimestampTable::open(control_block, "connector-activity", 1 << 15)?,
            endpoints: TimestampTable::open(control_block, "endpoint-activity", 1 << 16)?,
        })
    }

    pub fn get_connector(&self, connector: ConnectorKey) -> ConnectorActivity {
        let [plain_ms, tls_ms, stalled_ms] = self.connectors.get(connector.0);
        ConnectorActivity {
            used_ms: [plain_ms, tls_ms],
            stalled_ms,
        }
    }

    pub fn get_endpoint(&self, key: u64) -> EndpointActivity {
        let [checked_ms, responded_ms, stalled_ms] = self.endpoints.get(key);
        EndpointActivity {
            checked_ms,
            responded_ms,
            stalled_ms,
        }
    }

    pub fn record_use(&self, connector: ConnectorKey, uses_tls: bool, now_ms: u64) {
        self.connectors.set(connector.0, uses_tls.into(), now_ms);
    }

    pub fn record_check(&self, key: u64, now_ms: u64) {
        self.endpoints.set(key, CHECKED, now_ms);
    }

    pub fn record_response(&self, key: u64, now_ms: u64) {
        self.endpoints.set(key, RESPONDED, now_ms);
    }

    pub fn record_stall(&self, connector: ConnectorKey, key: u64, now_ms: u64) {
        self.endpoints.set(key, STALLED, now_ms);
        self.connectors.set(connector.0, STALLED, now_ms);
    }
}
