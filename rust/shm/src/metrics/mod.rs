//! The node's metrics in shared memory: totals since boot, and the last hour in time buckets.

mod event;
mod origin;

use std::io;
use std::time::Duration;

use crate::{ControlBlock, CounterTable, Timeline, Totals};
use nix::time::{ClockId, clock_gettime};

pub use self::event::{CacheResult, Event, HostKey, Outcome};
pub use self::origin::{AttemptError, OriginCounts, OriginMetrics, OriginName};

pub const TIME_BUCKET_SECONDS: u64 = 10;
pub const TIME_BUCKET_COUNT: u32 = 360;
pub const STATUS_COUNT: u16 = 1000;
/// nginx's status for a client that closed the connection before the response.
pub const CLIENT_CLOSED_REQUEST: u16 = 499;
/// The upper bounds of each histogram's buckets. One more bucket takes the rest.
pub const HISTOGRAM_BOUNDS_US: [u64; 12] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    10_000_000,
];
const HISTOGRAM_BUCKET_COUNT: usize = HISTOGRAM_BOUNDS_US.len() + 1;

/// A counter for the whole node.
#[derive(Clone, Copy)]
pub enum Total {
    Requests(u16),
    Cache(CacheResult),
    ErrorPages,
    PassthroughConnections,
    BytesFromClients,
    BytesToClients,
    Unauthorized,
    Forbidden,
    WrongClusterPassword,
    /// An owner that was killed because it was frozen.
    ReplacedOwners,
    /// An attempt whose origin got no page in the counter table.
    DroppedOrigins,
    /// An event that found no cell in a timeline.
    DroppedEvents,
    WriteMicroseconds,
    WriteBucket(usize),
    TruncatedResponses,
    /// A request or a passthrough connection of a route that held too many of a worker's connections.
    RejectedForConnections,
    /// One whose connector's addresses were all at `max_open_requests`.
    RejectedForLimit,
    /// A word of a task's delay histogram: the sum, and then each bucket.
    TaskDelay(TaskQueue, usize),
}

/// A kind of the owner's background tasks.
#[derive(Clone, Copy)]
pub enum TaskKind {
    Probe,
    Lookup,
    Page,
    Check,
}

#[derive(Clone, Copy)]
pub struct TaskQueue {
    pub kind: TaskKind,
    /// Whether it holds the tasks whose targets are slow or time out.
    pub is_slow: bool,
}

impl TaskKind {
    pub const ALL: [Self; 4] = [Self::Probe, Self::Lookup, Self::Page, Self::Check];

    pub fn name(self) -> &'static str {
        ["probe", "lookup", "page", "check"][self as usize]
    }
}

impl Total {
    /// The counters survive an upgrade, so an index must never change its meaning.
    #[inline]
    fn index(self) -> usize {
        match self {
            Self::Requests(status) => status.into(),
            Self::ErrorPages => 1000,
            Self::PassthroughConnections => 1001,
            Self::BytesFromClients => 1002,
            Self::BytesToClients => 1003,
            Self::Unauthorized => 1004,
            Self::Forbidden => 1005,
            Self::WrongClusterPassword => 1006,
            Self::ReplacedOwners => 1020,
            Self::DroppedOrigins => 1007,
            Self::DroppedEvents => 1008,
            Self::WriteMicroseconds => 1009,
            Self::TruncatedResponses => 1010,
            Self::RejectedForConnections => 1011,
            Self::RejectedForLimit => 1012,
            Self::Cache(result) => 1100 + result as usize,
            Self::WriteBucket(bucket) => 1200 + bucket,
            Self::TaskDelay(queue, word) => {
                1300 + (2 * queue.kind as usize + usize::from(queue.is_slow)) * 16 + word
            }
        }
    }
}

pub struct Histogram {
    pub sum_us: u64,
    pub buckets: [u64; HISTOGRAM_BUCKET_COUNT],
}

pub struct SharedMetrics {
    totals: Totals,
    counter_table: CounterTable,
    /// Timelines are separate so that many busy hosts or origins cannot evict the node's statuses.
    node: Timeline,
    origins: Timeline,
    hosts: Timeline,
}

/// Time buckets count from the Unix epoch, so that nodes agree on them.
#[inline]
pub fn get_current_time_bucket() -> u32 {
    let now = clock_gettime(ClockId::CLOCK_REALTIME_COARSE).expect("Linux has this clock");
    (now.tv_sec() as u64 / TIME_BUCKET_SECONDS) as u32
}

#[inline]
fn find_histogram_bucket(duration_us: u64) -> usize {
    HISTOGRAM_BOUNDS_US
        .iter()
        .take_while(|&&bound| duration_us > bound)
        .count()
}

impl SharedMetrics {
    pub fn open(control_block: &ControlBlock) -> io::Result<Self> {
        Ok(Self {
            totals: Totals::open(control_block)?,
            counter_table: CounterTable::open(control_block)?,
            node: Timeline::open(control_block, "node-timeline", 1 << 17)?,
            origins: Timeline::open(control_block, "origin-timeline", 1 << 19)?,
            hosts: Timeline::open(control_block, "host-timeline", 1 << 20)?,
        })
    }

    #[inline]
    pub fn add(&self, total: Total, amount: u64) {
        self.totals.add(total.index(), amount);
    }

    pub fn get_total(&self, total: Total) -> u64 {
        self.totals.get(total.index())
    }

    #[inline]
    fn record_event(&self, host: HostKey, event: Event) {
        let time_bucket = get_current_time_bucket();
        let node_timeline = match event {
            Event::Origin(_) => &self.origins,
            _ => &self.node,
        };
        let for_node = node_timeline.increment(event.to_key(HostKey::NONE), time_bucket);
        let for_host =
            host == HostKey::NONE || self.hosts.increment(event.to_key(host), time_bucket);
        if !(for_node && for_host) {
            self.add(Total::DroppedEvents, 1);
        }
    }

    /// Counts a client request.
    #[inline]
    pub fn record_request(&self, host: HostKey, mut outcome: Outcome) {
        outcome.status = outcome.status.min(STATUS_COUNT - 1);
        self.add(Total::Requests(outcome.status), 1);
        if let Some(result) = outcome.cache {
            self.add(Total::Cache(result), 1);
        }
        if outcome.is_error_page {
            self.add(Total::ErrorPages, 1);
        }
        self.record_event(host, Event::Request(outcome));
    }

    pub fn record_truncated_response(&self, host: HostKey) {
        self.add(Total::TruncatedResponses, 1);
        self.record_event(host, Event::Truncated);
    }

    pub fn record_task_delay(&self, queue: TaskQueue, delay: Duration) {
        let delay_us = delay.as_micros() as u64;
        self.add(Total::TaskDelay(queue, 0), delay_us);
        self.add(
            Total::TaskDelay(queue, 1 + find_histogram_bucket(delay_us)),
            1,
        );
    }

    pub fn get_task_delay_histogram(&self, queue: TaskQueue) -> Histogram {
        Histogram {
            sum_us: self.get_total(Total::TaskDelay(queue, 0)),
            buckets: std::array::from_fn(|bucket| {
                self.get_total(Total::TaskDelay(queue, 1 + bucket))
            }),
        }
    }

    pub fn record_write_duration(&self, duration: Duration) {
        let duration_us = duration.as_micros() as u64;
        self.add(Total::WriteMicroseconds, duration_us);
        self.add(Total::WriteBucket(find_histogram_bucket(duration_us)), 1);
    }

    pub fn get_write_histogram(&self) -> Histogram {
        Histogram {
            sum_us: self.get_total(Total::WriteMicroseconds),
            buckets: std::array::from_fn(|bucket| self.get_total(Total::WriteBucket(bucket))),
        }
    }

    /// Calls `callback` with each event, time bucket and count of `host`, or of the node, from
    /// `first_bucket` on. Returns the first bucket of which nothing has been overwritten.
    pub fn read_events(
        &self,
        host: HostKey,
        first_bucket: u32,
        mut callback: impl FnMut(Event, u32, u32),
    ) -> u32 {
        let mut read = |timeline: &Timeline| {
            timeline.read(first_bucket, |key, time_bucket, count| {
                if let Some(event) = Event::from_key(key, host) {
                    callback(event, time_bucket, count);
                }
            })
        };
        match host {
            HostKey::NONE => read(&self.node).max(read(&self.origins)),
            _ => read(&self.hosts),
        }
    }
}
