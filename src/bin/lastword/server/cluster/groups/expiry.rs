//! On the controller: advances the clock by which offsets age.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::super::metadata::groups::{GroupChange, Tick};
use super::ClusterGroups;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A new controller ticks soon and then ever more rarely, so that time passes however often
/// controllers change.
const FIRST_TICK: Duration = Duration::from_millis(500);
const LONGEST_TICK: Duration = Duration::from_secs(30);
const TICKS_PER_RETENTION: u32 = 16;

pub(super) async fn advance_clock(groups: &ClusterGroups) {
    let controller = groups.replicas.consensus.controller();
    let (mut seen, mut interval) = (None, FIRST_TICK);
    loop {
        sleep(CHECK_INTERVAL).await;
        let is_controller = controller.borrow().is_some_and(|it| it.member == groups.replicas.me);
        let clock = groups.read(|state| state.groups.all().next().map(|_| state.groups.clock.now));
        let Some(now) = clock.filter(|_| is_controller) else {
            (seen, interval) = (None, FIRST_TICK);
            continue;
        };
        seen.take_if(|(from, _)| *from != now);
        let (from, since) = *seen.get_or_insert((now, Instant::now()));
        let retention = groups.replicas.store.config().group_offsets_retention;
        let elapsed = since.elapsed();
        if elapsed > interval.min(retention / TICKS_PER_RETENTION) {
            _ = groups.propose(GroupChange::Tick(Tick { from, elapsed, retention })).await;
            interval = (2 * interval).min(LONGEST_TICK);
        }
    }
}
