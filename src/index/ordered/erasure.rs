//! Getting deleted keys out of the runs that hold keys, by a topic's erasure deadline.
//!
//! Rebuilding a run reads all of its messages, so it is put off for as long as the deadline allows.
//! A run of latest messages leaves out the tombstones that have nothing left to hide. So it does not
//! matter when those are dropped, and each deleted key that it holds was deleted lately.

use std::time::Duration;

use crate::config::{TopicConfig, millis};
use crate::error::Result;
use crate::format::key_tree::Revisions;
use crate::index::run::RunTarget;
use crate::index::{IndexView, Run};
use crate::log::View;
use crate::time::Trust;

/// What the ordered part of a new run is to hold, and what that means for erasure.
#[derive(Clone, Copy)]
pub(in crate::index) struct OrderedPlan {
    pub revisions: Revisions,
    /// How many messages the run's offsets have.
    pub messages: u64,
    /// A key whose latest message is a tombstone below this offset is left out.
    pub omit_below: u64,
    /// No other key was deleted before this append time.
    pub deleted_since: u64,
}

impl OrderedPlan {
    pub(in crate::index) fn new(
        target: RunTarget<'_>,
        view: &IndexView,
        revisions: Revisions,
        messages: u64,
    ) -> Self {
        let (version, now) = (view.version.log.clone(), target.dir.env.time.current());
        if revisions == Revisions::All {
            return Self { revisions, messages, omit_below: 0, deleted_since: 0 };
        }
        let omit_below = version.watermarks.fully_compacted_to;
        // A parent's keys are deleted in its descendants.
        let since = View { version, end: view.end }
            .uncompacted_since()
            .ok()
            .filter(|_| !target.has_children);
        Self {
            revisions,
            messages,
            omit_below,
            deleted_since: since.map_or(0, |it| it.unwrap_or(now)),
        }
    }
}

/// How many messages have gone from the offsets of a run that holds their keys.
pub(in crate::index) fn messages_gone(view: &IndexView, run: &Run) -> Result<u64> {
    let Some(ordered) = &run.ordered else { return Ok(0) };
    Ok(ordered.messages.saturating_sub(view.slice().within(run.header.offsets.clone()).count()?))
}

/// How long until a run must be rebuilt, if it may hold a key that the log has lost and that an
/// erasure deadline covers. A quarter of the deadline is left for the work.
pub(in crate::index) fn time_until_erasure(
    view: &IndexView,
    run: &Run,
    config: &TopicConfig,
) -> Option<Duration> {
    let (lag, ordered) = config.erasure_lag().zip(run.ordered.as_ref())?;
    // Damage that keeps its messages from being counted keeps them from being erased too.
    messages_gone(view, run).ok().filter(|gone| *gone != 0)?;
    let left = match ordered.deleted_since {
        0 => 0,
        since => {
            (millis(lag) / 4 * 3).saturating_sub(run.file.dir.env.now().age(since, Trust::Visible))
        }
    };
    Some(Duration::from_millis(left))
}
