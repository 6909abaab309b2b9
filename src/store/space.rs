//! Making room when the disk runs low, in the background or for a writer who is held back.
//!
//! A writer who is held back does the work itself unless someone else is at it, so that it is the
//! same with the store's threads and without them.

use super::StoreInner;
use crate::compaction::{self, Admission, Aim, CompactionReport, Effort};
use crate::config::TopicConfig;
use crate::env::{Purpose, Reclaimer, Shortage};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::Log;

impl StoreInner {
    /// Tells the environment how many bytes the store's segments hold, and returns that.
    pub(super) fn measure_space(&self) -> u64 {
        let (mut stored, mut largest) = (0, TopicConfig::default().segment_bytes);
        for core in self.topics() {
            stored += compaction::stored_bytes(&core.members());
            largest = core.config().segment_bytes.max(largest);
        }
        self.dir.env.update_allowance(stored, largest);
        stored
    }

    /// The background's share: while space is low, it frees what is cheap to free.
    pub(super) fn reclaim_if_due(&self) -> CompactionReport {
        let (space, mut report) = (&self.dir.env.space, CompactionReport::default());
        let is_done = || !space.is_reclaiming_due();
        if space.is_reclaiming_due()
            && let Admission::Granted { _claims } = self.control.enter_alone(&is_done)
        {
            let aim = Aim { effort: Effort::Profitable, room: (Purpose::Data, space.ample()) };
            // It is stopped only by a pause or a close.
            if self.reclaim(aim, &mut report).is_ok() {
                space.note_reclaimed();
            }
        }
        report
    }

    fn reclaim(&self, aim: Aim, report: &mut CompactionReport) -> Result<()> {
        let families: Vec<_> = self.topics().iter().flat_map(|core| core.families()).collect();
        let stopped = &mut || self.control.is_held();
        let done = compaction::reclaim(&families, aim, &self.control, stopped, report);
        self.measure_space();
        done
    }

    /// Frees space in ever costlier ways until the shortage is over, and says whether it is. Where
    /// compaction is refused, as while it is paused, the other ways are still tried.
    fn relieve(&self, shortage: Shortage, admission: &Admission<'_>) -> bool {
        let env = &self.dir.env;
        let (purpose, bytes) = match shortage {
            Shortage::Bytes(purpose, bytes) => (purpose, bytes),
            Shortage::Unexplained => (Purpose::Data, u64::MAX),
        };
        let _promise = (bytes != u64::MAX).then(|| env.space.promise(bytes));
        let stored = self.measure_space();
        let is_over = || match shortage {
            Shortage::Bytes(..) => env.spare_bytes(purpose) >= bytes,
            Shortage::Unexplained => self.measure_space() < stored,
        };
        let may_compact = matches!(admission, Admission::Granted { .. });
        let compact = |effort, more: u64| {
            let aim = Aim { effort, room: (purpose, bytes.saturating_add(more)) };
            let mut report = CompactionReport::default();
            if may_compact && self.reclaim(aim, &mut report).is_ok() && report.bytes_replaced != 0 {
                // Background passes have given way meanwhile.
                env.work.notify(usize::MAX);
            }
        };
        // With threads the background does the rest, while the writer goes on.
        let has_threads = self.control.config().compaction_threads != 0;
        let more = if has_threads { env.space.step() } else { env.space.ample() };
        env.errands.cancel();
        self.topics().iter().for_each(|core| core.release_files());
        let ways: [&dyn Fn(); 4] = [
            &|| compact(Effort::Profitable, more),
            &|| self.for_each_log(Log::release_reserved),
            &|| compact(Effort::Utmost, env.space.step() / 2),
            &|| self.for_each_log(Log::drop_outdated_runs),
        ];
        ways.iter().any(|free| {
            free();
            // The write would first have to make the reserve whole.
            env.reserve.take_back(&*env.disk);
            is_over()
        })
    }

    /// Does `work` on each queue. Its failures are those of upkeep, which meets them again.
    fn for_each_log(&self, work: impl Fn(&Log) -> Result<()>) {
        let members = self.topics().into_iter().flat_map(|core| core.members());
        members.for_each(|member| _ = work(&member.log));
    }
}

impl Reclaimer for StoreInner {
    fn make_room(&self, shortage: Shortage) -> Result<()> {
        let (env, control) = (&self.dir.env, &self.control);
        let others_made_room = || match shortage {
            Shortage::Bytes(purpose, bytes) => env.unpromised_bytes(purpose) >= bytes,
            Shortage::Unexplained => false,
        };
        // Whether the shortage is over, and whether compaction could run.
        let attempt = || match control.enter_alone(&others_made_room) {
            Admission::Needless => (true, true),
            admission @ Admission::Granted { .. } => (self.relieve(shortage, &admission), true),
            admission @ Admission::Refused => (self.relieve(shortage, &admission), false),
        };
        let stored = self.measure_space();
        let (is_over, may_compact) = attempt();
        if is_over {
            return Ok(());
        }
        // Expired values are garbage only once they have tombstones. Those may have to wait for
        // room themselves, so they are written between attempts, and only on behalf of data.
        if may_compact && matches!(shortage, Shortage::Bytes(Purpose::Data, _)) {
            self.topics().iter().for_each(|core| core.expire_all());
            if self.measure_space() != stored && attempt().0 {
                return Ok(());
            }
        }
        control.check(&[], false)?;
        let text = if control.is_paused() {
            "compaction is paused: resume it, trim a queue, delete a topic or add space"
        } else {
            "compaction can free no more: delete keys, trim a queue, delete a topic or add space"
        };
        Err(Error::new(ErrorKind::DiskFull, text))
    }
}
