//! Converts times that are sent from one store to another.
//!
//! Append times mean nothing outside their store, so they travel as wall times, along with the
//! sender's clock. If the two clocks agree, the receiver takes the times as they are. Otherwise it
//! takes only the ages, so neither clock can harm the other's store.

use super::{Now, Trust};
use crate::format::retime::{Retimed, SenderClock};

/// Clocks agree if they differ by no more than this, the time in transit included.
const MAX_SKEW_MS: u64 = 10 * 60_000;

impl Now {
    pub(crate) fn sender_clock(&self) -> SenderClock {
        let unconfirmed = (self.wall() - self.trusted_wall(Trust::Confirmed)) as u64;
        SenderClock { wall: self.wall() as u64, unconfirmed }
    }

    /// Converts an append time of this store to the wall time that is sent.
    pub(crate) fn export(&self, time: u64) -> Retimed {
        Retimed {
            time: self.wall_at(time).max(0) as u64,
            deadline_shift: self.wall() - self.wall_since(time, Trust::Reported),
        }
    }

    /// Converts a received wall time to an append time of this store that is at least `floor`.
    pub(crate) fn import(&self, time: u64, sender: Option<SenderClock>, floor: u64) -> Retimed {
        let own = self.wall() as u64;
        let (age, wall_since, floor) = match sender.filter(|it| it.wall.abs_diff(own) > MAX_SKEW_MS)
        {
            None => (own.saturating_sub(time), own, floor),
            // This store's clock may be the wrong one, so no age may reach back over its jumps.
            Some(SenderClock { wall, unconfirmed }) => {
                let untrusted = wall.saturating_sub(time).min(unconfirmed);
                let wall = wall - untrusted;
                (wall.saturating_sub(time), wall, floor.max(self.period_start()))
            }
        };
        let local = self.aged_before(age.saturating_add(1), Trust::Reported).max(floor);
        let deadline_shift =
            self.wall_since(local, Trust::Reported).saturating_sub_unsigned(wall_since);
        Retimed { time: local, deadline_shift }
    }
}
