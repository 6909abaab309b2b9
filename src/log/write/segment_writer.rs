//! Rolling: when the active segment ends, and how the next one begins.

use std::sync::Arc;
use std::time::Duration;

use super::SpaceNeeded;
use super::active_segment::ActiveSegment;
use crate::config::{Durability, TopicConfig, millis};
use crate::disk::PageSize;
use crate::error::Result;
use crate::format::segment::{HEADER_LEN, SegmentId, SegmentOrigin};
use crate::log::Log;
use crate::segment::Segment;

#[derive(Default)]
pub(super) struct SegmentWriter {
    pub active: Option<ActiveSegment>,
    /// Segments that were rolled. The next sync unmaps them, outside the append lock.
    pub rolled: Vec<ActiveSegment>,
    /// The length at which the last segment was rolled, and the page size that suited it.
    previous: Option<(u64, PageSize)>,
    /// A segment that a failed write ended, until the manifest has its length. The write may have
    /// landed whole, and till then a power cut could bring it back, even if it was truncated.
    pub torn: Option<Arc<Segment>>,
    /// Whether an append has rolled a segment since the last sync in place began.
    pub has_full: bool,
}

impl SegmentWriter {
    pub(super) fn resume(active: Option<Arc<Segment>>) -> Self {
        Self { active: active.map(ActiveSegment::resume), ..Self::default() }
    }

    pub(super) fn active(&self) -> Option<&Arc<Segment>> {
        self.active.as_ref().map(|active| &active.segment)
    }

    /// The segment for an append at time `now`, with room for it. A full or old one is rolled.
    #[inline(always)]
    pub(super) fn prepare(
        &mut self,
        log: &Log,
        space: SpaceNeeded,
        now: u64,
        config: &TopicConfig,
    ) -> Result<&mut ActiveSegment> {
        let limit = log.env().space.segment_limit(config.segment_bytes);
        let is_due = |active: &ActiveSegment| {
            let is_old = now.saturating_sub(active.first_time) >= millis(config.segment_age);
            active.len > HEADER_LEN && (active.len + space.bytes > limit || is_old)
        };
        if self.active.as_ref().is_some_and(is_due) {
            self.roll();
            self.has_full = true;
            if config.durability != Durability::Sync {
                log.sync_soon();
            }
        }
        let active = match &mut self.active {
            Some(active) => active,
            none => none.insert(start_segment(log, self.previous, space, now, config)?),
        };
        active.sync_interval = match config.durability {
            Durability::Sync => Duration::ZERO,
            Durability::Interval => config.flush_interval,
            Durability::Buffered => Duration::MAX,
        };
        let allocated = active.allocate(space, config.segment_bytes);
        allocated.map_err(|error| error.context(&log.dir.owner)).map(|()| active)
    }

    /// Ends the active segment. The next append starts a new one, and the next sync seals this.
    pub(super) fn roll(&mut self) {
        if let Some(mut active) = self.active.take() {
            active.update_write_rate();
            self.previous = Some((active.len, active.page_size));
            self.rolled.push(active);
        }
    }

    /// Rolls after a failed write, since nothing is ever written over what might be a batch.
    pub(super) fn roll_torn(&mut self) {
        self.torn = self.active().cloned();
        self.roll();
    }

    pub(super) fn unmap_active(&mut self) -> Option<Arc<Segment>> {
        self.active = self.active().cloned().map(ActiveSegment::resume);
        self.active().cloned()
    }
}

/// Starting a segment syncs and commits nothing. Its header has the length of the one before it, so
/// recovery finds it by following that chain, and the manifest lists it later.
#[cold]
fn start_segment(
    log: &Log,
    previous: Option<(u64, PageSize)>,
    space: SpaceNeeded,
    now: u64,
    config: &TopicConfig,
) -> Result<ActiveSegment> {
    let (previous_len, page_size) = previous.unzip();
    let id = SegmentId { sequence: log.current().next_sequence, rewrite: 0 };
    let header = log.new_header(id, log.ends.written(), SegmentOrigin::Appended { previous_len });
    let (capacity, page_size) = (config.segment_bytes, page_size.unwrap_or_default());
    let active = ActiveSegment::create(&log.dir, &header, capacity, space, now, page_size);
    let active = active.map_err(|error| error.context(&log.dir.owner))?;
    log.versions.publish(|version| {
        version.segments = version.segments.iter().chain([&active.segment]).cloned().collect();
        version.next_sequence += 1;
    });
    log.jobs.notify();
    tracing::debug!(queue = log.dir.owner, segment = %id, base = header.base, "began a segment");
    Ok(active)
}
