//! The counters of each address and port of each connector.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use crate::CounterTable;
use rapidhash::v3::rapidhash_v3;
use serde::{Deserialize, Serialize};
use waypost_model::resource::{Address, Role};

use super::{
    Event, HISTOGRAM_BUCKET_COUNT, Histogram, HostKey, SharedMetrics, TIME_BUCKET_COUNT, Total,
    find_histogram_bucket, get_current_time_bucket,
};

const ATTEMPTS: usize = 0;
const FAILOVERS: usize = 1;
const ERRORS: usize = 2;
const LATENCY_SUM: usize = ERRORS + AttemptError::ALL.len();
const LATENCY_BUCKETS: usize = LATENCY_SUM + 1;
const _: () = assert!(LATENCY_BUCKETS + HISTOGRAM_BUCKET_COUNT <= CounterTable::COUNTERS);

/// How an attempt failed.
#[derive(Clone, Copy)]
pub enum AttemptError {
    Connect,
    Timeout,
    Reset,
    ServerError,
}

impl AttemptError {
    pub const ALL: [Self; 4] = [Self::Connect, Self::Timeout, Self::Reset, Self::ServerError];

    pub fn name(self) -> &'static str {
        ["connect", "timeout", "reset", "5xx"][self as usize]
    }
}

/// Stored with the counters, so that the last hour's data still names a removed origin.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OriginName {
    pub connector: String,
    pub is_backup: bool,
    pub address: String,
    pub port: u16,
}

impl OriginName {
    pub fn new(name: &str, address: &Address, uses_tls: bool) -> Self {
        Self {
            connector: name.into(),
            address: address.address.clone(),
            port: address.port(uses_tls),
            is_backup: address.server_role == Role::Backup,
        }
    }

    pub fn role(&self) -> Role {
        match self.is_backup {
            true => Role::Backup,
            false => Role::Primary,
        }
    }

    /// A change of role keeps the counters.
    fn identity(&self) -> String {
        format!("{} {} {}", self.port, self.connector, self.address)
    }

    fn key(&self) -> u64 {
        rapidhash_v3(self.identity().as_bytes())
    }

    fn label(&self) -> String {
        format!("{} {}", self.is_backup, self.identity())
    }

    fn from_label(label: &str) -> Option<Self> {
        let mut fields = label.split(' ');
        Some(Self {
            is_backup: fields.next()?.parse().ok()?,
            port: fields.next()?.parse().ok()?,
            connector: fields.next()?.into(),
            address: fields.next()?.into(),
        })
    }
}

/// One thread's handle to an origin's counters.
pub struct OriginMetrics {
    key: u64,
    label: String,
    page: Cell<Option<u16>>,
}

pub struct OriginCounts {
    pub attempts: u64,
    pub failovers: u64,
    pub errors: [u64; AttemptError::ALL.len()],
    pub latency: Histogram,
}

impl OriginMetrics {
    pub fn new(name: &OriginName) -> Self {
        Self {
            key: name.key(),
            label: name.label(),
            page: Cell::default(),
        }
    }

    #[inline]
    fn acquire_page(&self, metrics: &SharedMetrics) -> Option<u16> {
        let (counter_table, time_bucket) = (&metrics.counter_table, get_current_time_bucket());
        let is_current = |&page: &u16| counter_table.touch(page, self.key, time_bucket);
        // The timelines refer to a page for an hour after its last use.
        let claim = || {
            counter_table.claim(
                self.key,
                &self.label,
                time_bucket,
                time_bucket.saturating_sub(TIME_BUCKET_COUNT + 1),
            )
        };
        self.page
            .set(self.page.get().filter(is_current).or_else(claim));
        self.page.get()
    }

    #[inline]
    fn add(&self, metrics: &SharedMetrics, amounts: &[(usize, u64)]) -> Option<u16> {
        let page = self.acquire_page(metrics)?;
        for &(counter, amount) in amounts {
            metrics.counter_table.get_counters(page)[counter].fetch_add(amount, Ordering::Relaxed);
        }
        Some(page)
    }

    #[inline]
    pub fn record_attempt(&self, metrics: &SharedMetrics) {
        if self.add(metrics, &[(ATTEMPTS, 1)]).is_none() {
            metrics.add(Total::DroppedOrigins, 1);
        }
    }

    pub fn record_failure(&self, metrics: &SharedMetrics, error: AttemptError) {
        self.add(metrics, &[(ERRORS + error as usize, 1)]);
    }

    /// Records that a request failed over from this origin to another.
    pub fn record_failover(&self, metrics: &SharedMetrics, host: HostKey, is_unexpected: bool) {
        self.add(metrics, &[(FAILOVERS, 1)]);
        metrics.record_event(host, Event::Failover { is_unexpected });
    }

    #[inline]
    pub fn record_response(&self, metrics: &SharedMetrics, host: HostKey, latency_us: u64) {
        let bucket = LATENCY_BUCKETS + find_histogram_bucket(latency_us);
        if let Some(page) = self.add(metrics, &[(LATENCY_SUM, latency_us), (bucket, 1)]) {
            metrics.record_event(host, Event::Origin(page));
        }
    }
}

impl SharedMetrics {
    /// `None` if it has had no attempt.
    pub fn get_origin_counts(&self, name: &OriginName) -> Option<OriginCounts> {
        let counters = self
            .counter_table
            .get_counters(self.counter_table.find(name.key())?);
        let get = |counter: usize| counters[counter].load(Ordering::Relaxed);
        Some(OriginCounts {
            attempts: get(ATTEMPTS),
            failovers: get(FAILOVERS),
            errors: std::array::from_fn(|error| get(ERRORS + error)),
            latency: Histogram {
                sum_us: get(LATENCY_SUM),
                buckets: std::array::from_fn(|bucket| get(LATENCY_BUCKETS + bucket)),
            },
        })
    }

    /// Returns the origin that an [`Event::Origin`] refers to.
    pub fn get_origin_name(&self, page: u16) -> Option<OriginName> {
        OriginName::from_label(&self.counter_table.read_label(page))
    }
}
