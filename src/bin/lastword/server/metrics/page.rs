//! Writes metrics whose values are at hand.

use std::fmt;

use prometheus_client::encoding::{
    DescriptorEncoder, EncodeCounterValue, EncodeLabelSet, NoLabelSet,
};
use prometheus_client::metrics::MetricType;

pub struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    /// A value that is not known is left out.
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<Option<u64>>) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        value.into().map_or(Ok(()), |value| metric.encode_gauge(&value))
    }

    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl EncodeLabelSet, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        // The encoder fails on what no i64 holds, and a client may commit any offset.
        let mut samples = samples.into_iter().map(|(labels, n)| (labels, n.min(i64::MAX as u64)));
        samples.try_for_each(|(labels, n)| family.encode_family(&labels)?.encode_gauge(&n))
    }

    pub fn counter(
        &mut self,
        name: &str,
        help: &str,
        value: impl EncodeCounterValue,
    ) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        metric.encode_counter::<NoLabelSet, _, u64>(&value, None)
    }
}
