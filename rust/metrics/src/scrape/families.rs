//! Encodes metric families from values that are stored outside the registry.

use std::fmt::Result;

use prometheus_client::encoding::{DescriptorEncoder, EncodeLabelSet, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

use waypost_shm::metrics::{HISTOGRAM_BOUNDS_US, Histogram};

pub struct FamilyEncoder<'a>(pub DescriptorEncoder<'a>);

/// The one sample of a family without labels.
pub fn unlabeled_sample<T>(value: T) -> [([(&'static str, u16); 0], T); 1] {
    [([], value)]
}

impl FamilyEncoder<'_> {
    fn encode_samples<L: EncodeLabelSet, T>(
        &mut self,
        (name, help, kind): (&str, &str, MetricType),
        samples: impl IntoIterator<Item = (L, T)>,
        encode: impl Fn(&mut MetricEncoder<'_>, T) -> Result,
    ) -> Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in samples {
            encode(&mut family.encode_family(&labels)?, value)?;
        }
        Ok(())
    }

    pub fn write_counter<L: EncodeLabelSet>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (L, u64)>,
    ) -> Result {
        self.encode_samples(
            (name, help, MetricType::Counter),
            samples,
            |encoder, value| encoder.encode_counter::<NoLabelSet, _, u64>(&value, None),
        )
    }

    pub fn write_gauge<L: EncodeLabelSet>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (L, u64)>,
    ) -> Result {
        self.encode_samples(
            (name, help, MetricType::Gauge),
            samples,
            |encoder, value| encoder.encode_gauge(&value),
        )
    }

    pub fn write_histogram<'h, L: EncodeLabelSet>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (L, &'h Histogram)>,
    ) -> Result {
        let seconds = |us: u64| us as f64 / 1e6;
        let bounds = || {
            HISTOGRAM_BOUNDS_US
                .map(seconds)
                .into_iter()
                .chain([f64::INFINITY])
        };
        self.encode_samples(
            (name, help, MetricType::Histogram),
            samples,
            |encoder, value| {
                let buckets: Vec<_> = bounds().zip(value.buckets).collect();
                let count = value.buckets.iter().sum();
                encoder.encode_histogram::<NoLabelSet>(seconds(value.sum_us), count, &buckets, None)
            },
        )
    }
}
