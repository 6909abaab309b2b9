//! Times on their way from one store to another.
//!
//! Append times mean nothing outside their store, so they travel as wall times, with the sender's
//! clock beside them. Where the two clocks agree, the receiver takes them as they are. Otherwise it
//! takes only the ages, and so neither clock can harm the other's store.

use super::{Now, Trust};
use crate::format::retime::{Retimed, SenderClock};

/// Clocks agree if they differ by no more than this, the time in transit included.
const AGREEMENT: u64 = 10 * 60_000;

impl Now {
    pub(crate) fn sender_clock(&self) -> SenderClock {
        let unproven = (self.wall() - self.trusted_wall(Trust::Confirmed)) as u64;
        SenderClock { wall: self.wall() as u64, unconfirmed: unproven }
    }

    /// What an append time of this store is sent as.
    pub(crate) fn export(&self, stamp: u64) -> Retimed {
        Retimed {
            time: self.wall_at(stamp).max(0) as u64,
            deadline_shift: self.wall() - self.wall_since(stamp, Trust::Reported),
        }
    }

    /// The append time in this store, from `floor` on, of what was sent as `time`.
    pub(crate) fn import(&self, time: u64, sender: Option<SenderClock>, floor: u64) -> Retimed {
        let own = self.wall() as u64;
        let (age, wall_since, floor) = match sender.filter(|it| it.wall.abs_diff(own) > AGREEMENT) {
            None => (own.saturating_sub(time), own, floor),
            // It may be this clock that is wrong, and then its jumps are too.
            Some(SenderClock { wall, unconfirmed: unproven }) => {
                let doubted = wall.saturating_sub(time).min(unproven);
                let wall = wall - doubted;
                (wall.saturating_sub(time), wall, floor.max(self.period_start()))
            }
        };
        let stamp = self.aged_before(age.saturating_add(1), Trust::Reported).max(floor);
        let deadline_shift =
            self.wall_since(stamp, Trust::Reported).saturating_sub_unsigned(wall_since);
        Retimed { time: stamp, deadline_shift }
    }
}
