//! A store's time, kept so that a wall clock that is wrong for a while does no lasting harm.
//!
//! Messages get an *append time* that runs with the wall clock but never goes back. The store's
//! [`Timeline`] divides append times into periods, within which a monotonic timer confirms the wall
//! clock. Between two periods lies a *jump*, at a restart of the machine or a step of the clock,
//! which only the wall clock measured. A message's age is the sum of the periods and jumps since
//! its append. So correcting the clock only changes jumps, and never a stored message.
//!
//! [`timeline`] has the rules for steps and restarts, [`now`] computes ages and deadlines, and
//! [`transfer`] converts times between stores.

mod now;
mod timeline;
mod transfer;

use std::sync::Arc;

use crossbeam_utils::atomic::AtomicCell;
use parking_lot::RwLock;

pub(crate) use now::{Now, Trust};
pub(crate) use timeline::TimelineOrigin;

use crate::clock::{Clock, ClockReading};
use crate::format::timeline::Timeline;
use timeline::Anchor;

/// The time of an append, in milliseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AppendTime {
    /// The append time to store in its batch.
    pub time: u64,
    /// The wall clock, for its timestamps and deadlines.
    pub wall: i64,
}

/// Reads the clock, and keeps the timeline in step with it.
pub(crate) struct StoreClock {
    clock: Arc<dyn Clock>,
    state: RwLock<ClockState>,
    /// A lock-free copy of what appends need. It is `None` while the timeline must be saved.
    anchor: AtomicCell<Option<Anchor>>,
}

struct ClockState {
    timeline: Arc<Timeline>,
    /// The timeline that is on disk.
    saved: Option<Timeline>,
    /// Whether the last period may still be moved, because nothing was appended in it.
    provisional: bool,
    origin: TimelineOrigin,
}

impl StoreClock {
    /// A clock for a store with no timeline.
    pub(crate) fn new(clock: Arc<dyn Clock>, origin: TimelineOrigin) -> Self {
        let timeline = Arc::new(Timeline::begin(clock.read(), clock.timer_id(), origin));
        let state = ClockState { timeline, saved: None, provisional: true, origin };
        Self { clock, state: RwLock::new(state), anchor: AtomicCell::new(None) }
    }

    /// An independent clock that starts from this one's timeline.
    pub(crate) fn fork(&self) -> Self {
        let fork = Self::new(self.clock.clone(), TimelineOrigin::NewStore);
        fork.resume(self.timeline());
        fork
    }

    /// Starts a new timeline, for a store that has none stored.
    pub(crate) fn reset(&self, origin: TimelineOrigin) {
        *self.state.write() = Self::new(self.clock.clone(), origin).state.into_inner();
        self.anchor.store(None);
    }

    /// Continues from a stored timeline. It does nothing if that is the one that it last saw.
    pub(crate) fn resume(&self, saved: Timeline) {
        let mut state = self.state.write();
        if state.saved.as_ref() == Some(&saved) {
            return;
        }
        let mut timeline = saved.clone();
        let provisional = timeline.resume(self.clock.read(), self.clock.timer_id());
        let (timeline, saved) = (Arc::new(timeline), Some(saved));
        *state = ClockState { timeline, saved, provisional, origin: TimelineOrigin::NewStore };
        self.anchor.store(state.anchor());
    }

    /// Makes a step that [`resume`](Self::resume) detected visible to reads. A read-only process
    /// saves nothing, so it cannot leave it to a later process to confirm the step.
    pub(crate) fn expose_unsaved_step(&self) {
        let mut state = self.state.write();
        if state.provisional {
            Arc::make_mut(&mut state.timeline).expose_last_step();
        }
    }

    /// Makes sure that future append times are above one that was found in the store's files.
    pub(crate) fn observe_append_time(&self, time: u64) {
        let mut state = self.state.write();
        let (reading, provisional, origin) =
            (self.advance(&mut state), state.provisional, state.origin);
        let timeline = Arc::make_mut(&mut state.timeline);
        if origin != TimelineOrigin::NewStore {
            timeline.confirm_earlier(time);
        }
        state.provisional |= timeline.rise_above(time, reading, provisional);
        self.anchor.store(state.anchor());
    }

    pub(crate) fn now(&self) -> Now {
        let state = self.state.read();
        if let Some(time) = state.timeline.anchor().time(self.clock.read()) {
            return Now::new(time.time, state.timeline.clone());
        }
        drop(state);
        let mut state = self.state.write();
        let reading = self.advance(&mut state);
        Now::new(state.timeline.append_time(reading) as u64, state.timeline.clone())
    }

    /// The time for an append, unless the timeline has to be changed or saved first.
    #[inline]
    pub(crate) fn append_time(&self) -> Option<AppendTime> {
        self.anchor.load()?.time(self.clock.read())
    }

    /// The append time that a message would get now.
    #[inline]
    pub(crate) fn current(&self) -> u64 {
        self.append_time().map_or_else(|| self.now().append_time(), |now| now.time)
    }

    /// The timeline as it is now.
    pub(crate) fn timeline(&self) -> Timeline {
        let mut state = self.state.write();
        let reading = self.advance(&mut state);
        let mut timeline = Timeline::clone(&state.timeline);
        timeline.measure(reading);
        timeline
    }

    /// The timeline, if the next append needs it saved, or a power cut would lose much time.
    pub(crate) fn timeline_to_save(&self) -> Option<Timeline> {
        let (timeline, state) = (self.timeline(), self.state.read());
        let at_risk = state.saved.as_ref().is_some_and(|saved| timeline.has_time_at_risk(saved));
        (state.anchor().is_none() || at_risk).then_some(timeline)
    }

    /// The timeline, if it has changed enough since it was saved to matter after a restart.
    pub(crate) fn timeline_worth_saving(&self) -> Option<Timeline> {
        let (timeline, state) = (self.timeline(), self.state.read());
        state.saved.as_ref().is_none_or(|saved| timeline.has_outgrown(saved)).then_some(timeline)
    }

    pub(crate) fn mark_saved(&self, saved: Timeline) {
        let mut state = self.state.write();
        (state.saved, state.provisional, state.origin) =
            (Some(saved), false, TimelineOrigin::NewStore);
        self.anchor.store(state.anchor());
    }

    /// Reads the clock, and makes the timeline agree with it.
    fn advance(&self, state: &mut ClockState) -> ClockReading {
        let reading = self.clock.read();
        if state.timeline.anchor().time(reading).is_none() {
            Arc::make_mut(&mut state.timeline).advance(reading);
            self.anchor.store(state.anchor());
        }
        reading
    }
}

impl ClockState {
    /// `None` until the last period is on disk. A deadline is interpreted with its period's wall
    /// offset, so that must be durable before any message of the period is.
    fn anchor(&self) -> Option<Anchor> {
        let is_saved = |saved: &Timeline| saved.last().start == self.timeline.last().start;
        self.saved.as_ref().is_some_and(is_saved).then(|| self.timeline.anchor())
    }
}
