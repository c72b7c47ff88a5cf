//! One node's traffic in time buckets, and the sum over several nodes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use rapidhash::RapidHashMap;
use serde::{Deserialize, Serialize};

pub use waypost_api_types::peer_query::TrafficWindow;
use waypost_shm::metrics::{Event, HostKey, OriginName, SharedMetrics, TIME_BUCKET_COUNT};

/// How many origins a node reports by name, starting with the busiest.
const ORIGINS_MAX: usize = 100;

/// A count for each time bucket. Trailing zeros are omitted.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series(Vec<u64>);

#[derive(Default, Serialize, Deserialize)]
pub struct TrafficCounts {
    pub statuses: BTreeMap<u16, Series>,
    /// After merging, an origin may be listed more than once.
    pub origins: Vec<(OriginName, Series)>,
    pub other_origins: Series,
    /// Requests whose target is an address, not a connector.
    #[serde(rename = "bare")]
    pub direct: Series,
    pub cache: BTreeMap<String, Series>,
    pub failovers: Series,
    /// Failovers from an origin that was considered up.
    #[serde(rename = "surprises")]
    pub unexpected_failovers: Series,
    pub error_pages: Series,
    /// Feature level 0 does not report it.
    #[serde(default)]
    pub truncated: Series,
    /// The first complete bucket. Earlier ones have been partly or wholly overwritten.
    #[serde(rename = "whole_from")]
    pub complete_from: u32,
}

impl Series {
    fn add_count(&mut self, bucket: usize, count: u64) {
        self.0.resize(self.0.len().max(bucket + 1), 0);
        self.0[bucket] += count;
    }

    pub fn merge(&mut self, other: &Self) {
        let counts = other.0.iter().enumerate().rev();
        counts.for_each(|(bucket, &count)| self.add_count(bucket, count));
    }

    pub fn get_count(&self, bucket: usize) -> u64 {
        self.0.get(bucket).copied().unwrap_or(0)
    }
}

pub fn count_window(window: &TrafficWindow, metrics: &SharedMetrics) -> TrafficCounts {
    let host = window.host.as_ref();
    let host = host.map_or(HostKey::NONE, |host| HostKey::new(host.as_bytes()));
    let (mut counts, mut responses) = (TrafficCounts::default(), Vec::new());
    let complete_from = metrics.read_events(host, window.first_bucket, |event, bucket, count| {
        let (bucket, count) = ((bucket - window.first_bucket) as usize, u64::from(count));
        if bucket >= window.bucket_count.min(2 * TIME_BUCKET_COUNT) as usize {
            return;
        }
        let add = |series: &mut Series| series.add_count(bucket, count);
        match event {
            Event::Request(outcome) => {
                add(counts.statuses.entry(outcome.status).or_default());
                if let Some(result) = outcome.cache {
                    add(counts.cache.entry(result.name().into()).or_default());
                }
                if outcome.is_error_page {
                    add(&mut counts.error_pages);
                }
                if outcome.is_direct_upstream {
                    add(&mut counts.direct);
                }
            }
            Event::Truncated => add(&mut counts.truncated),
            Event::Origin(page) => responses.push((page, bucket, count)),
            Event::Failover { is_unexpected } => {
                add(&mut counts.failovers);
                if is_unexpected {
                    add(&mut counts.unexpected_failovers);
                }
            }
        }
    });
    counts.complete_from = complete_from;
    counts.group_by_origin(metrics, &responses);
    counts
}

impl TrafficCounts {
    /// Each item of `responses` is an origin's page in the counter table, a bucket and a count.
    fn group_by_origin(&mut self, metrics: &SharedMetrics, responses: &[(u16, usize, u64)]) {
        let mut totals = RapidHashMap::<u16, u64>::default();
        for &(page, _, count) in responses {
            *totals.entry(page).or_default() += count;
        }
        let mut busiest: RapidHashMap<_, _> = totals
            .into_iter()
            .k_smallest_by_key(ORIGINS_MAX, |&(page, total)| (Reverse(total), page))
            .filter_map(|(page, _)| {
                Some((page, (metrics.get_origin_name(page)?, Series::default())))
            })
            .collect();
        for &(page, bucket, count) in responses {
            let series = busiest.get_mut(&page).map(|(_, series)| series);
            series
                .unwrap_or(&mut self.other_origins)
                .add_count(bucket, count);
        }
        self.origins = busiest.into_values().collect();
    }

    pub fn merge(mut self, other: Self) -> Self {
        for (status, series) in other.statuses {
            self.statuses.entry(status).or_default().merge(&series);
        }
        for (result, series) in other.cache {
            self.cache.entry(result).or_default().merge(&series);
        }
        self.origins.extend(other.origins);
        self.other_origins.merge(&other.other_origins);
        self.direct.merge(&other.direct);
        self.failovers.merge(&other.failovers);
        self.unexpected_failovers.merge(&other.unexpected_failovers);
        self.error_pages.merge(&other.error_pages);
        self.truncated.merge(&other.truncated);
        self.complete_from = self.complete_from.max(other.complete_from);
        self
    }
}
