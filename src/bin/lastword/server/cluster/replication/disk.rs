//! Whether this node's disk is fit for leading: it may hang, or be full.

use std::time::Duration;

use lastword::Store;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::COMMIT_TIME;

/// A disk that has refused a write counts as full until it has gained this much room.
const ROOM_BYTES: u64 = 16 << 20;
/// Or for this long, since a quota does not show in what is free.
const FULL_TIME: Duration = Duration::from_secs(600);
/// The longest that a wait for room excuses a sync, since the disk may hang while room is made.
const ROOM_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct DiskHealth {
    /// When each sync that is under way began.
    syncs: Mutex<Vec<Instant>>,
    room: Mutex<Room>,
}

#[derive(Default)]
struct Room {
    writes_refused: u64,
    /// At the last check.
    writable: Option<u64>,
    /// When a write was last seen to wait for compaction to make room.
    awaited: Option<Instant>,
    /// When the last write was refused, and how many bytes could be written then.
    refusal: Option<(Instant, u64)>,
}

impl DiskHealth {
    pub(super) async fn timed<T>(&self, sync: impl Future<Output = T>) -> T {
        let began = Instant::now();
        self.syncs.lock().push(began);
        scopeguard::defer! { self.syncs.lock().extract_if(.., |it| *it == began).next(); }
        sync.await
    }

    /// Whether it has held a sync for longer than a write waits, or longer still if that waits for room.
    pub fn is_hanging(&self) -> bool {
        let awaits_room = self.room.lock().awaited.is_some_and(|it| it.elapsed() < COMMIT_TIME);
        let limit = if awaits_room { ROOM_TIME } else { COMMIT_TIME };
        self.syncs.lock().iter().any(|began| began.elapsed() >= limit)
    }

    /// It blocks.
    pub(super) fn check_room(&self, store: &Store) {
        let (counters, mut room) = (store.counters(), self.room.lock());
        let writable = counters.writable_bytes.unwrap_or(0);
        // Room may have been made since the refusal.
        let least = room.writable.replace(writable).map_or(writable, |before| before.min(writable));
        if counters.writes_waiting > 0 {
            room.awaited = Some(Instant::now());
        }
        if counters.writes_refused > room.writes_refused {
            room.writes_refused = counters.writes_refused;
            room.refusal = Some((Instant::now(), least));
        }
        room.refusal
            .take_if(|(time, then)| writable >= *then + ROOM_BYTES || time.elapsed() >= FULL_TIME);
    }

    pub fn is_full(&self) -> bool {
        self.room.lock().refusal.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::sleep;

    use super::*;

    /// How long a sync that never ends takes to count as hanging, if a write waits for room at first.
    async fn time_to_hang(wait_for_room: Duration) -> Duration {
        let (disk, began) = (DiskHealth::default(), Instant::now());
        let supervise = async {
            while !disk.is_hanging() {
                sleep(Duration::from_secs(1)).await;
                if began.elapsed() <= wait_for_room {
                    disk.room.lock().awaited = Some(Instant::now());
                }
            }
        };
        tokio::select! {
            biased;
            () = disk.timed(pending()) => unreachable!(),
            () = supervise => began.elapsed(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_for_room_is_no_hanging_disk_unless_it_never_ends() {
        let a_while = Duration::from_secs(10);
        assert_eq!(time_to_hang(Duration::ZERO).await, COMMIT_TIME);
        assert_eq!(time_to_hang(a_while).await, a_while + COMMIT_TIME);
        assert_eq!(time_to_hang(Duration::MAX).await, ROOM_TIME);
    }
}
