//! The stored form of a store's or a topic's settings: two lists, by name.
//!
//! ```text
//! base:   count v | (name | value)...
//! chosen: count v | (name | value | was set 1)...
//! ```
//!
//! The first release treats an unknown name as damage, so the base list holds only that release's
//! settings. The chosen list is an ignorable feature, and has every setting that was set or
//! inherited. Without it, a setting counts as set if it differs from its default.

use super::DecodeResult;
use super::wire::{Put, Reader, require};
use crate::config::{SettingSource, Settings};

pub(super) const STORE_BASE: &[&str] = &[
    "compaction.memory.bytes",
    "compaction.threads",
    "compaction.bytes.per.second",
    "unsynced.max.bytes",
    "group.auto.create",
    "group.auto.create.on.commit",
    "group.auto.create.max",
    "group.offsets.retention.ms",
    "group.grace.ms",
];

pub(super) const TOPIC_BASE: &[&str] = &[
    "cleanup.policy",
    "routing",
    "durability",
    "flush.ms",
    "segment.bytes",
    "segment.ms",
    "min.cleanable.dirty.ratio",
    "min.compaction.lag.ms",
    "max.compaction.lag.ms",
    "delete.retention.ms",
    "retention.ms",
    "retention.bytes",
    "max.message.bytes",
    "compression.type",
    "producer.id.expiration.ms",
];

const NOT_UNDERSTOOD: &str = "a stored setting is not understood";

pub(super) fn put_base(out: &mut Vec<u8>, config: &impl Settings, base: &[&str]) {
    let mut entries = config.entries();
    entries.retain(|(name, ..)| base.contains(name));
    out.put_list(entries, |out, (name, value, _)| out.put(&(name.to_owned(), value)));
}

pub(super) fn read_base(reader: &mut Reader<'_>, config: &mut impl Settings) -> DecodeResult<()> {
    reader.list(|reader| {
        let restored = config.restore(reader.text()?, reader.text()?, SettingSource::Default);
        require(restored.is_ok(), NOT_UNDERSTOOD)
    })
}

pub(super) fn put_chosen(out: &mut Vec<u8>, config: &impl Settings) {
    let mut entries = config.entries();
    entries.retain(|(.., source)| *source != SettingSource::Default);
    out.put_list(entries, |out, (name, value, source)| {
        out.put(&(name.to_owned(), value));
        out.push((source == SettingSource::Set).into());
    });
}

/// Skips the settings of a later release. One that must not be skipped needs a required flag.
pub(super) fn read_chosen(reader: &mut Reader<'_>, config: &mut impl Settings) -> DecodeResult<()> {
    let known: Vec<_> = config.entries().into_iter().map(|(name, ..)| name).collect();
    reader.list(|reader| {
        let (name, value) = (reader.text()?, reader.text()?);
        let source = if reader.flag()? { SettingSource::Set } else { SettingSource::Inherited };
        let understood = !known.contains(&name) || config.restore(name, value, source).is_ok();
        require(understood, NOT_UNDERSTOOD)
    })
}
