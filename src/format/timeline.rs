//! A store's `timeline`: how the append times of its messages relate to the wall clock.
//!
//! ```text
//! [timer id 8] | timer at the last period's start v | replaced a lost one v | periods
//! period: start v | wall offset v | length v | after a restart v | jump
//! jump: reported v | visible v | confirmed v | max trusted v | confirm after v
//! ```
//!
//! The varints are signed. In a store with no such file, append times equal wall times.
//! [`crate::time`] explains the numbers.

use super::wire::{Fixed, Put, require, wire_struct, wire_value};
use super::{DecodeResult, envelope};

const MAGIC: [u8; 4] = *b"LWtl";
pub(crate) const FILE_NAME: &str = "timeline";
pub(crate) const MAX_PERIODS: usize = 64;
/// No stored time reaches this, so sums of them cannot overflow.
pub(crate) const TIME_LIMIT: i64 = 1 << 54;

/// All times are in milliseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Timeline {
    /// Identifies the monotonic timer that measures the last period, if it has a unique id.
    pub timer_id: Option<u64>,
    /// That timer's reading at the last period's start.
    pub timer_at_start: i64,
    /// Whether it replaced a damaged timeline, so that the wall offset before it is unknown.
    pub replaced: bool,
    /// Oldest first, and never empty.
    pub periods: Vec<Period>,
}

/// An interval during which the wall clock kept pace with one monotonic timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Period {
    /// Its first append time, which is above all earlier ones.
    pub start: i64,
    /// How far its append times are ahead of the wall clock.
    pub wall_offset: i64,
    /// How long it is known to have lasted.
    pub len: i64,
    /// Whether it uses a different timer from the period before.
    pub after_restart: bool,
    /// The time between the period before and this one. For the first period, the time since 1970.
    pub jump: Jump,
}

/// Time that passed according to the wall clock, but that no monotonic timer measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Jump {
    /// Its length if the wall clock is right now.
    pub reported: i64,
    /// The most of it that reads count.
    pub visible: i64,
    /// The most of it that counts towards removing data.
    pub confirmed: i64,
    /// The highest that `visible` has been, up to which a step ahead restores it.
    pub max_trusted: i64,
    /// How long the last period must last before `reported` is confirmed.
    pub confirm_after: i64,
}

impl Timeline {
    /// What the wall clock showed at an append time.
    pub(crate) fn wall_clock_at(&self, time: i64) -> i64 {
        let period = self.periods.iter().rfind(|period| period.start <= time);
        time - period.map_or(0, |period| period.wall_offset)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode(MAGIC, |out| out.put(self))
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        envelope::decode(MAGIC, bytes)?.get()
    }
}

/// Stores a flag as a signed number, like every other field of this file.
struct Signed;
wire_value!(bool as Signed, |out, flag| out.put(&i64::from(*flag)), |reader| reader.flag());

wire_struct!(Jump { reported, visible, confirmed, max_trusted, confirm_after } check |it| {
    check_times(&[it.reported, it.visible, it.confirmed, it.max_trusted, it.confirm_after])
});
wire_struct!(Period { start, wall_offset, len, after_restart as Signed, jump } check |period| {
    check_times(&[period.start, period.wall_offset, period.len])
});
wire_struct!(Timeline {
    timer_id as Fixed, timer_at_start, replaced as Signed, periods,
} check |it| {
    check_times(&[it.timer_at_start])?;
    let valid = (1..=MAX_PERIODS).contains(&it.periods.len())
        && it.periods.iter().all(|period| period.start.min(period.wall_offset).min(period.len) >= 0)
        && it.periods.is_sorted_by(|a, b| a.start + a.len < b.start);
    require(valid, "the timeline's periods are out of order")
});

fn check_times(times: &[i64]) -> DecodeResult<()> {
    let in_range = times.iter().all(|time| (-TIME_LIMIT..TIME_LIMIT).contains(time));
    require(in_range, "a time is too large")
}
