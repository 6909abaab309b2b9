//! How far one follower has come, and what its leader sends it next.

use lastword::{EpochEnd, ErrorKind, Replica, Result, Shipment};

use super::follower::{Answer, Step};

/// The most of one queue in one request, so that no queue holds up the others.
const SHIPMENT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Position {
    /// It must be asked how its log ends.
    #[default]
    Unknown,
    /// Its log ends so, which may or may not be part of the leader's.
    Reported(EpochEnd),
    /// Its log is the leader's up to this offset, where it ends.
    Matched(u64),
    /// It needs a fresh copy.
    Lost,
    /// It has staged a fresh copy up to this offset.
    Installing(u64),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub position: Position,
    /// It has synced the leader's log up to here.
    pub synced: Option<u64>,
    /// The high watermark that it was last sent.
    pub high_watermark: Option<u64>,
    /// A replica that is being copied is sound once it has reached this.
    pub goal: Option<u64>,
    /// Whether its last shipment reached the leader's end.
    pub is_near: bool,
    pub is_in_flight: bool,
    /// The leader's end when the step in flight was read.
    pub written: u64,
    /// The number of the last step that it was sent.
    pub steps: u64,
}

impl Progress {
    /// Whether there is anything to send, for a leader with these ends.
    pub(super) fn is_behind(&self, written: u64, committed: u64) -> bool {
        self.lacks_messages(written) || self.high_watermark < Some(committed)
    }

    pub(super) fn lacks_messages(&self, written: u64) -> bool {
        !matches!(self.position, Position::Matched(end) if end >= written)
    }

    /// It reads the leader's log.
    pub(super) fn next_step(position: Position, leader: &Replica) -> Result<Step> {
        let bytes = |shipment: Shipment| shipment.to_bytes().into();
        let export = || leader.export(SHIPMENT_BYTES).map(bytes).map(Step::BeginInstall);
        let step = match position {
            Position::Unknown => Ok(Step::Probe),
            Position::Reported(theirs) => match leader.end_of_epoch(theirs.epoch)? {
                ours if ours.epoch == theirs.epoch && ours.end >= theirs.end => {
                    leader.fetch(theirs.end, SHIPMENT_BYTES).map(bytes).map(Step::Append)
                }
                ours => Ok(Step::Truncate(ours)),
            },
            Position::Matched(end) => {
                leader.fetch(end, SHIPMENT_BYTES).map(bytes).map(Step::Append)
            }
            Position::Lost => export(),
            Position::Installing(end) => {
                leader.fetch(end, SHIPMENT_BYTES).map(bytes).map(Step::Install)
            }
        };
        match step {
            Err(error) if error.kind() == ErrorKind::PositionLost => export(),
            step => step,
        }
    }

    pub(super) fn apply(&mut self, answer: Answer) {
        self.is_near = matches!(answer, Answer::Synced { end, .. } if end >= self.written);
        self.position = match answer {
            Answer::NotReady => Position::Unknown,
            Answer::Ends(end) => Position::Reported(end),
            Answer::Synced { end, high_watermark } => {
                (self.synced, self.high_watermark) = (Some(end), Some(high_watermark));
                Position::Matched(end)
            }
            Answer::Lost => Position::Lost,
            Answer::Staged(end) => Position::Installing(end),
        };
    }
}
