//! A store's `timeline`: how the append times of its messages relate to the wall clock.
//!
//! ```text
//! [timer id 8] | timer at the last period's start v | whether an earlier timeline was lost v | periods
//! period: start v | wall offset v | length v | after a restart v | jump
//! jump: reported v | visible v | confirmed v | max trusted v | confirm after v
//! ```
//!
//! The varints are signed. In a store with no such file, append times equal wall times.
//! [`crate::time`] explains the numbers.

use super::DecodeError;
use super::envelope::{self, Magic};
use super::wire::{Put, Reader, require};

const MAGIC: Magic = Magic(*b"LWtl");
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
    pub(crate) fn wall_clock_at(&self, stamp: i64) -> i64 {
        let period = self.periods.iter().rfind(|period| period.start <= stamp);
        stamp - period.map_or(0, |period| period.wall_offset)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode(MAGIC, |out| {
            out.put_option(self.timer_id, Put::put_u64);
            out.put_signed(self.timer_at_start);
            out.put_signed(self.replaced.into());
            out.put_list(&self.periods, |out, period| {
                let Period { start, wall_offset: lead, len, after_restart, jump } = *period;
                let Jump {
                    reported: claimed,
                    visible: shown,
                    confirmed: proven,
                    max_trusted: greatest,
                    confirm_after: probation,
                } = jump;
                [
                    start,
                    lead,
                    len,
                    after_restart.into(),
                    claimed,
                    shown,
                    proven,
                    greatest,
                    probation,
                ]
                .into_iter()
                .for_each(|field| out.put_signed(field));
            });
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let reader = &mut envelope::decode(MAGIC, bytes)?;
        let timeline = Self {
            timer_id: reader.option(Reader::u64)?,
            timer_at_start: time(reader)?,
            replaced: reader.flag()?,
            periods: reader.list(Period::decode)?,
        };
        let periods = &timeline.periods;
        let sound = (1..=MAX_PERIODS).contains(&periods.len())
            && periods
                .iter()
                .all(|period| period.start.min(period.wall_offset).min(period.len) >= 0)
            && periods.is_sorted_by(|a, b| a.start + a.len < b.start);
        require(sound, "the timeline's periods are out of order")?;
        Ok(timeline)
    }
}

impl Period {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self {
            start: time(reader)?,
            wall_offset: time(reader)?,
            len: time(reader)?,
            after_restart: reader.flag()?,
            jump: Jump {
                reported: time(reader)?,
                visible: time(reader)?,
                confirmed: time(reader)?,
                max_trusted: time(reader)?,
                confirm_after: time(reader)?,
            },
        })
    }
}

fn time(reader: &mut Reader<'_>) -> Result<i64, DecodeError> {
    let time = reader.signed()?;
    require((-TIME_LIMIT..TIME_LIMIT).contains(&time), "a time is too large").map(|()| time)
}
