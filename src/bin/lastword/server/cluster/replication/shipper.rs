//! Gets what the leaders here have written onto disks: this node's, and each peer's.
//!
//! Each destination has one task with one round under way, which covers all the queues that have
//! news. So the busier the node is, the more appends share a request and a sync. Only the quickest
//! followers that make a majority get each append at once.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::super::{JobLength, MemberId, QueueId, Result};
use super::follower::{self, Answer, Copy, Item, Replicate, Shipped};
use super::leadership::Acknowledgements;
use super::outbox::{Outbox, RoundKind, Urgency};
use super::progress::{Position, Progress};
use super::{Confirm, Leadership, Replicas};

/// A request takes no further queue once it has this much.
const REQUEST_BYTES: usize = 4 << 20;
const REQUEST_QUEUES: usize = 4096;
/// A follower may have to install a copy, or make room on its disk.
const REQUEST_TIME: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_millis(300);
const RECONNECT_DELAY: Duration = Duration::from_millis(50);
/// A peer that has answered nothing for this long counts as out of reach.
const SILENCE: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Route {
    Own,
    Replicate(MemberId),
    /// To replicas that are being filled, at a bounded rate.
    Copy(MemberId),
}

#[derive(Default)]
pub(super) struct Outboxes {
    all: Mutex<BTreeMap<Route, Arc<Outbox>>>,
    last_answers: Mutex<BTreeMap<MemberId, Instant>>,
}

impl Outboxes {
    pub(super) fn is_reachable(&self, member: MemberId) -> bool {
        self.last_answers.lock().get(&member).is_some_and(|time| time.elapsed() < SILENCE)
    }
}

/// It starts the destination's task if there is none.
pub(super) fn outbox(replicas: &Arc<Replicas>, route: Route) -> Arc<Outbox> {
    let start = || {
        let (replicas, outbox) = (Arc::clone(replicas), Arc::<Outbox>::default());
        match route {
            Route::Own => replicas.host.clone().spawn(sync_own(replicas, Arc::clone(&outbox))),
            Route::Replicate(peer) | Route::Copy(peer) => {
                replicas.outboxes.last_answers.lock().entry(peer).or_insert_with(Instant::now);
                let shipper = Shipper { replicas, outbox: Arc::clone(&outbox), route, peer };
                shipper.replicas.host.clone().spawn(Arc::new(shipper).run());
            }
        }
        outbox
    };
    Arc::clone(replicas.outboxes.all.lock().entry(route).or_insert_with(start))
}

async fn sync_own(replicas: Arc<Replicas>, outbox: Arc<Outbox>) {
    loop {
        outbox.filled().await;
        let (shared, outbox) = (Arc::clone(&replicas), Arc::clone(&outbox));
        let sync = move || {
            let held = Vec::from_iter(outbox.take().into_iter().filter_map(|it| shared.get(it)));
            follower::sync(&shared, held.iter().map(|it| &**it));
            let advance = |leadership: Arc<Leadership>| {
                let synced = leadership.queue.offsets().ok()?.synced;
                leadership.state().synced = synced;
                Some(leadership.advance())
            };
            Vec::from_iter(held.iter().filter_map(|it| advance(it.leadership()?)))
        };
        replicas.disk.timed(replicas.host.blocking(JobLength::Long, sync)).await;
    }
}

struct Shipper {
    replicas: Arc<Replicas>,
    outbox: Arc<Outbox>,
    route: Route,
    peer: MemberId,
}

/// The queues of a request that is under way, with the peer's answers once it has given them.
#[derive(Default)]
struct Round {
    leaderships: Vec<Arc<Leadership>>,
    answers: Vec<Answer>,
    /// The next round begins after this queue, so that each gets its turn.
    last: Option<QueueId>,
    kind: RoundKind,
}

impl Shipper {
    async fn run(self: Arc<Self>) {
        let (mut round, mut known_run) = (Round::default(), None);
        while self.replicas.consensus.read(|it| it.topology.members.contains_key(&self.peer)) {
            let mut items = Vec::new();
            let has_answers = !round.leaderships.is_empty();
            if has_answers || timeout(PING_INTERVAL, self.outbox.filled()).await.is_ok() {
                // Nothing is read for a peer that has not been answering.
                let (this, is_up) = (Arc::clone(&self), known_run.is_some());
                let step = move || (this.take_answers(&round), this.next_round(round.last, is_up));
                (_, (round, items)) = self.replicas.host.blocking(JobLength::Short, step).await;
                if is_up && items.is_empty() {
                    continue;
                }
            }
            let (began, bytes) =
                (Instant::now(), items.iter().map(|it| it.step.bytes()).sum::<usize>());
            match self.outbox.timed(round.kind, self.pinging(self.send(items))).await {
                Ok(Shipped { run, answers }) => {
                    self.note_answer();
                    if known_run.replace(run) != Some(run) {
                        self.start_over();
                    }
                    round.answers = answers;
                }
                Err(_) => {
                    known_run = None;
                    sleep(RECONNECT_DELAY).await;
                }
            }
            if let Route::Copy(_) = self.route {
                let seconds = bytes as f64 / self.replicas.copy_bytes_per_second.max(1) as f64;
                self.pinging(sleep_until(began + Duration::from_secs_f64(seconds))).await;
            }
        }
        self.replicas.outboxes.all.lock().remove(&self.route);
        self.replicas.outboxes.last_answers.lock().remove(&self.peer);
    }

    async fn send(&self, items: Vec<Item>) -> Result<Shipped> {
        let peers = self.replicas.consensus.peers();
        match self.route {
            Route::Copy(_) => peers.call(self.peer, Copy(items), REQUEST_TIME).await,
            _ => peers.call(self.peer, Replicate(items), REQUEST_TIME).await,
        }
    }

    /// A peer stays within reach through a large request, a slow sync or a pause between copies.
    async fn pinging<T>(&self, work: impl Future<Output = T>) -> T {
        let (peers, mut work) = (self.replicas.consensus.peers(), pin!(work));
        loop {
            let ping = async {
                sleep(PING_INTERVAL).await;
                peers.call(self.peer, Confirm(Vec::new()), SILENCE).await
            };
            tokio::select! {
                biased;
                done = &mut work => return done,
                Ok(_) = ping => self.note_answer(),
                () = sleep(PING_INTERVAL + SILENCE) => {}
            }
        }
    }

    fn note_answer(&self) {
        self.replicas.outboxes.last_answers.lock().insert(self.peer, Instant::now());
    }

    /// Has every queue ask the peer again how its log ends.
    fn start_over(&self) {
        for leadership in self.replicas.leaderships() {
            let mut state = leadership.state();
            let is_routed_here = state.routes_to(self.peer, &self.outbox);
            if let Some(progress) = state.followers.get_mut(&self.peer).filter(|_| is_routed_here) {
                progress.position = Position::Unknown;
                self.outbox.add(leadership.at.queue, Urgency::Now);
            }
        }
    }

    fn take_answers(&self, round: &Round) -> Vec<Acknowledgements> {
        let answers = round.answers.iter().copied().chain(std::iter::repeat(Answer::NotReady));
        let answered = round.leaderships.iter().zip(answers);
        answered.filter_map(|(it, answer)| self.take_answer(it, answer)).collect()
    }

    /// Reads the steps of a round, beginning after the queue `last`.
    fn next_round(&self, last: Option<QueueId>, is_up: bool) -> (Round, Vec<Item>) {
        let (mut round, mut items, mut bytes) = (Round::default(), Vec::new(), 0);
        let mut earlier = self.outbox.take();
        let later = earlier.split_off(&last.map_or(QueueId(0), |it| QueueId(it.0 + 1)));
        for queue in later.into_iter().chain(earlier).filter(|_| is_up) {
            if bytes >= REQUEST_BYTES || items.len() >= REQUEST_QUEUES {
                self.outbox.add(queue, Urgency::Now);
            } else if let Ok(leadership) = self.replicas.leadership(queue)
                && let Some(item) = self.next_item(&leadership)
            {
                leadership.sync_beside_round();
                if leadership.state().lacks_messages(self.peer) {
                    round.kind = RoundKind::WithSync;
                }
                (bytes, round.last) = (bytes + item.step.bytes(), Some(queue));
                items.push(item);
                round.leaderships.push(leadership);
            }
        }
        (round, items)
    }

    fn take_answer(&self, leadership: &Leadership, answer: Answer) -> Option<Acknowledgements> {
        let mut state = leadership.state();
        let (written, committed) = (state.written, state.committed);
        let progress = state.followers.get_mut(&self.peer)?;
        progress.apply(answer);
        progress.is_in_flight = false;
        let has_reached_goal = progress.synced >= Some(*progress.goal.get_or_insert(written));
        // The supervisor paces the attempts at a follower that is not ready.
        if progress.is_behind(written, committed) && !matches!(answer, Answer::NotReady) {
            state.offer(self.peer);
        }
        let is_sound = state.config.is_sound(self.peer);
        drop(state);
        if !is_sound && has_reached_goal {
            self.replicas.wake_supervisor.notify_one();
        }
        is_sound.then(|| leadership.advance())
    }

    fn next_item(&self, leadership: &Leadership) -> Option<Item> {
        let mut state = leadership.state();
        let (written, committed) = (state.written, state.committed);
        let progress = state.followers.get_mut(&self.peer);
        let progress =
            progress.filter(|it| !it.is_in_flight && it.is_behind(written, committed))?;
        (progress.is_in_flight, progress.written) = (true, written);
        progress.steps += 1;
        let (position, number) = (progress.position, progress.steps);
        drop(state);
        match Progress::next_step(position, &leadership.queue.replica()) {
            // A replica that leads again in a later epoch must not speak for this one.
            Ok(step) if leadership.queue.replica().epoch() == leadership.at.epoch => {
                return Some(Item { at: leadership.at, number, step });
            }
            Ok(_) => {}
            Err(error) => leadership.health.report(&error),
        }
        self.take_answer(leadership, Answer::NotReady);
        None
    }
}
