//! Moves replicas and leaders until each member has its share, and ends what can now be ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::super::metadata::{Counts, Load, QueueChange, QueueState, TopicChange, TopicState};
use super::super::metadata::{Topology, TopologyCommand};
use super::super::replication::Replicas;
use super::super::{MemberId, QueueEpoch};

const INTERVAL: Duration = Duration::from_millis(250);
/// The most families that move at once, so that the first are safe again soon.
const MAX_MOVES: usize = 64;
/// How long a split or a merge waits for open transactions, its parents' leaders and absent nodes.
const RESHAPE_TIME: Duration = Duration::from_secs(5);

pub(super) async fn run(replicas: &Replicas) {
    let (consensus, mut reshapes) = (&replicas.consensus, BTreeMap::new());
    let mut state = consensus.state();
    loop {
        let topology = replicas.topology();
        let changes = plan(&topology);
        let mut is_busy = !changes.is_empty();
        replicas.propose(changes).await;

        let is_timed = |it: &TopicState| it.is_ready_to_reshape() || awaits_absent(&topology, it);
        let timed = topology.topics.values().filter(|topic| is_timed(topic));
        let began = |key| (key, reshapes.get(&key).copied().unwrap_or_else(Instant::now));
        reshapes = timed.map(|topic| began((topic.id, topic.reshapes.len()))).collect();
        let late = reshapes.iter().filter(|(_, began)| began.elapsed() >= RESHAPE_TIME);
        for key @ (id, _) in Vec::from_iter(late.map(|(key, _)| *key)) {
            reshapes.remove(&key);
            let cancel = TopologyCommand::ChangeTopic(id, Box::new(TopicChange::CancelReshape));
            _ = consensus.propose(cancel).await;
        }
        for (id, _) in topology.members.iter().filter(|(_, member)| member.is_leaving) {
            is_busy = true;
            if topology.queues().all(|(_, _, queue)| !queue.replicas.contains_key(id)) {
                _ = consensus.remove(*id).await;
            }
        }

        tokio::time::sleep(INTERVAL / 10).await;
        let changed = async { _ = state.wait_for(|it| it.topology.index != topology.index).await };
        match is_busy || !reshapes.is_empty() {
            true => _ = timeout(INTERVAL, changed).await,
            false => changed.await,
        }
    }
}

/// Whether a split or a merge waits for a move that needs a member which is down.
fn awaits_absent(topology: &Topology, topic: &TopicState) -> bool {
    topic.reshaping_relatives().any(|queue| {
        let is_up = |member| topology.is_up(member);
        let Some(target) = &queue.target else { return false };
        !queue.is_quorum(is_up)
            || target.difference(&queue.voters).any(|it| !is_up(*it))
            || 2 * target.iter().filter(|it| is_up(**it)).count() <= target.len()
    })
}

/// Whether every queue has its leader and its replicas, and nothing is left to move.
pub fn is_balanced(topology: &Topology) -> bool {
    let is_settled = |it: &QueueState| {
        it.leader.is_some()
            && it.successor.is_none()
            && it.target.is_none()
            && it.voters.iter().all(|member| it.is_sound(*member))
    };
    topology.queues().all(|(_, _, queue)| is_settled(queue)) && plan(topology).is_empty()
}

fn plan(topology: &Topology) -> Vec<(QueueEpoch, QueueChange)> {
    let moving =
        topology.queues().filter(|(_, number, it)| it.family == *number && it.target.is_some());
    let mut planner = Planner {
        topology,
        load: Load::of(topology),
        moves_left: MAX_MOVES.saturating_sub(moving.count()),
        changes: Vec::new(),
    };
    for topic in topology.topics.values() {
        planner.load.choose(topic.queues.values());
        topic.families().for_each(|family| planner.place_family(topic, family));
        for queue in topic.queues.values() {
            planner.dismiss_lost_voter(queue);
            planner.place_leader(queue);
        }
    }
    planner.changes
}

struct Planner<'a> {
    topology: &'a Topology,
    load: Load,
    moves_left: usize,
    changes: Vec<(QueueEpoch, QueueChange)>,
}

/// Whether moving `amount` from one member to another evens out the topic, or else the whole without
/// harm to the topic. So every move brings the end nearer.
fn evens_out(counts: &Counts, from: MemberId, to: MemberId, amount: usize) -> bool {
    let (Some(from), Some(to)) = (counts.get(&from), counts.get(&to)) else { return false };
    *from > (to.0 + amount, to.1 + amount)
}

impl Planner<'_> {
    fn place_family(&mut self, topic: &TopicState, family: u32) {
        let queues = Vec::from_iter(topic.family(family).map(|(_, queue)| queue));
        let Some(root) = queues.first() else { return };
        let (before, is_moving) = (root.final_voters(), root.target.is_some());
        // The parents of a merge go where the first of them is.
        let mut merging =
            topic.reshaping.keys().filter_map(|it| Some(topic.queues.get(it)?.family));
        let first = merging.clone().min().filter(|first| *first != family);
        let partner =
            first.filter(|_| merging.any(|it| it == family)).and_then(|it| topic.queues.get(&it));
        let wanted = match partner {
            Some(partner) => partner.final_voters().clone(),
            None if self.moves_left == 0 && !is_moving => before.clone(),
            None => {
                let may_even_out = !is_moving && topic.reshaping.is_empty();
                self.choose_voters(topic, before, queues.len(), may_even_out)
            }
        };
        if wanted != *before && !is_moving {
            self.moves_left = self.moves_left.saturating_sub(1);
        }
        let misplaced = queues.iter().filter(|it| *it.final_voters() != wanted);
        self.changes.extend(misplaced.map(|it| (it.current(), QueueChange::Move(wanted.clone()))));
    }

    /// A member that is merely down keeps its replicas, since it usually comes back with them.
    fn choose_voters(
        &mut self,
        topic: &TopicState,
        before: &BTreeSet<MemberId>,
        queues: usize,
        may_even_out: bool,
    ) -> BTreeSet<MemberId> {
        let (topology, count) = (self.topology, self.topology.wanted_replicas(topic));
        let mut voters = before.clone();
        voters.retain(|member| self.load.replicas.contains_key(member));
        let emptiest = |load: &Load, voters: &BTreeSet<_>| {
            let others = load.replicas.iter().filter(|(it, _)| !voters.contains(*it));
            others.min_by_key(|(it, count)| (!topology.is_up(**it), **count)).map(|(it, _)| *it)
        };
        while voters.len() < count
            && let Some(to) = emptiest(&self.load, &voters)
        {
            self.load.move_replicas(None, to, queues);
            voters.insert(to);
        }
        let fullest = voters.iter().copied().max_by_key(|it| self.load.replicas[it]);
        if let Some((from, to)) = fullest.zip(emptiest(&self.load, &voters))
            && may_even_out
            && voters == *before
            && topology.members.values().all(|member| member.is_up || member.is_leaving)
            && evens_out(&self.load.replicas, from, to, queues)
        {
            self.load.move_replicas(Some(from), to, queues);
            voters.remove(&from);
            voters.insert(to);
        }
        voters
    }

    /// With one of two voters gone, no move could reach the majority that it needs.
    fn dismiss_lost_voter(&mut self, queue: &QueueState) {
        let is_lost =
            |it| self.topology.members.get(it).is_none_or(|it| it.is_leaving && !it.is_up);
        if let Some(lost) = queue.voters.iter().find(|it| is_lost(it) && queue.can_spare(**it)) {
            self.changes.push((queue.current(), QueueChange::Dismiss(*lost)));
        }
    }

    fn place_leader(&mut self, queue: &QueueState) {
        let Some(leader) = queue.leader else { return };
        let is_fit = |member: &MemberId| {
            queue.voters.contains(member)
                && queue.final_voters().contains(member)
                && queue.is_sound(*member)
                && self.topology.is_up(*member)
                && !self.topology.is_full(*member)
                && self.load.leaders.contains_key(member)
        };
        if let Some(successor) = queue.successor {
            if !is_fit(&successor) || successor == leader {
                self.changes.push((queue.current(), QueueChange::Prefer(None)));
            }
            return;
        }
        let fit = queue.voters.iter().copied().filter(is_fit);
        let is_better = |to| queue.target.is_none() && evens_out(&self.load.leaders, leader, to, 1);
        if let Some(to) = fit.min_by_key(|it| self.load.leaders[it])
            && queue.sealed.is_none()
            && (self.topology.is_full(leader) || is_better(to))
        {
            self.load.move_leader(Some(leader), to);
            self.changes.push((queue.current(), QueueChange::Prefer(Some(to))));
        }
    }
}
