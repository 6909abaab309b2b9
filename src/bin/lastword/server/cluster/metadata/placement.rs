//! How many replicas and leaders each member has, and which members get the next ones.

use std::collections::{BTreeMap, BTreeSet};

use super::super::MemberId;
use super::{QueueState, Topology};

/// A count within one topic and one over all. They compare in that order, so that each topic is
/// spread by itself, and small topics even out what is left.
pub type Counts = BTreeMap<MemberId, (usize, usize)>;

/// It counts only the members that can take replicas, as they will be once all moves are over.
pub struct Load {
    pub replicas: Counts,
    pub leaders: Counts,
}

impl Load {
    /// With no topic chosen yet.
    pub fn of(topology: &Topology) -> Self {
        let members = topology.members.iter().filter(|(_, it)| !it.is_leaving);
        let none: Counts = members.map(|(id, _)| (*id, (0, 0))).collect();
        let mut load = Self { replicas: none.clone(), leaders: none };
        topology.queues().for_each(|(_, _, queue)| load.add(queue, (0, 1)));
        load
    }

    /// Counts the queues of another topic in place of those of the last.
    pub fn choose<'a>(&mut self, queues: impl Iterator<Item = &'a QueueState>) {
        self.replicas.values_mut().chain(self.leaders.values_mut()).for_each(|it| it.0 = 0);
        queues.for_each(|queue| self.add(queue, (1, 0)));
    }

    fn add(&mut self, queue: &QueueState, amount: (usize, usize)) {
        let add = |it: &mut (usize, usize)| *it = (it.0 + amount.0, it.1 + amount.1);
        for member in queue.final_voters() {
            self.replicas.entry(*member).and_modify(add);
        }
        if let Some(leader) = queue.successor.or(queue.leader).filter(|_| queue.sealed.is_none()) {
            self.leaders.entry(leader).and_modify(add);
        }
    }

    /// The voters and the leader of a new queue, which are counted from then on.
    pub(super) fn place(&mut self, replicas: usize) -> (BTreeSet<MemberId>, Option<MemberId>) {
        let mut members = Vec::from_iter(self.replicas.keys().copied());
        members.sort_by_key(|it| (self.replicas[it], self.leaders[it]));
        members.truncate(replicas);
        let leader = members.iter().copied().min_by_key(|it| self.leaders[it]);
        members.iter().for_each(|member| shift(&mut self.replicas, None, *member, 1));
        leader.inspect(|leader| shift(&mut self.leaders, None, *leader, 1));
        (members.into_iter().collect(), leader)
    }

    pub fn move_replicas(&mut self, from: Option<MemberId>, to: MemberId, count: usize) {
        shift(&mut self.replicas, from, to, count);
    }

    pub fn move_leader(&mut self, from: Option<MemberId>, to: MemberId) {
        shift(&mut self.leaders, from, to, 1);
    }
}

fn shift(counts: &mut Counts, from: Option<MemberId>, to: MemberId, count: usize) {
    if let Some(it) = from.and_then(|from| counts.get_mut(&from)) {
        *it = (it.0.saturating_sub(count), it.1.saturating_sub(count));
    }
    counts.entry(to).and_modify(|it| *it = (it.0 + count, it.1 + count));
}
