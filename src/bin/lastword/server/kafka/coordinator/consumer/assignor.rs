//! The assignors, which give each partition a target among the members that subscribe to it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use lastword::{TopicId, balance_queues};
use serde::{Deserialize, Serialize};

use super::Partition;
use super::member::Member;
use crate::server::kafka::protocol::{ApiResult, Code};

/// Where subscriptions differ, each round evens the loads further. A few are nearly always enough.
const MAX_ROUNDS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Assignor {
    /// Evens the members' loads over all topics, and moves as little as it can.
    #[default]
    Uniform,
    /// Cuts each topic into runs, so that a member gets the same numbers in topics of one size.
    Range,
}

/// A topic's partitions, and its subscribers as indexes into the members.
#[derive(Default)]
struct Demand {
    queues: Vec<u32>,
    subscribers: Vec<usize>,
}

impl Assignor {
    /// In order of preference.
    const ALL: [Self; 2] = [Self::Uniform, Self::Range];

    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    pub(super) fn named(name: &str) -> ApiResult<Self> {
        let unknown = || Code::UNSUPPORTED_ASSIGNOR.error("the assignors are uniform and range");
        Self::ALL.into_iter().find(|it| it.name() == name).ok_or_else(unknown)
    }

    /// The one that the most members ask for.
    pub(super) fn elect<'a>(members: impl Iterator<Item = &'a Member> + Clone) -> Self {
        let votes = |it: &Self| members.clone().filter(|m| m.assignor == Some(*it)).count();
        // `max_by_key` takes the last of a tie.
        Self::ALL.into_iter().rev().max_by_key(votes).unwrap_or_default()
    }

    /// Replaces the members' targets.
    pub(super) fn assign(self, mut members: Vec<&mut Member>) {
        // A static member keeps its place in the order when a restart gives it a new id.
        members.sort_by(|a, b| {
            (a.instance.is_none(), &a.instance).cmp(&(b.instance.is_none(), &b.instance))
        });
        let demands = demands(&members);
        let mut previous = HashMap::new();
        for (index, member) in members.iter_mut().enumerate() {
            previous.extend(std::mem::take(&mut member.target).into_iter().map(|it| (it, index)));
        }
        let targets = match self {
            Self::Uniform => uniform(&demands, &previous, members.len()),
            Self::Range => range(&demands),
        };
        for (partition, index) in targets {
            members[index].target.insert(partition);
        }
    }
}

fn demands(members: &[&mut Member]) -> BTreeMap<TopicId, Demand> {
    let mut demands = BTreeMap::<_, Demand>::new();
    for (index, member) in members.iter().enumerate() {
        for topic in member.subscription.topics.values() {
            let demand = demands.entry(topic.id).or_default();
            demand.subscribers.push(index);
            // Members differ until each has seen a change of the topic.
            if demand.queues != topic.queues {
                let both = BTreeSet::from_iter(demand.queues.iter().chain(&topic.queues).copied());
                demand.queues = Vec::from_iter(both);
            }
        }
    }
    demands
}

fn range(demands: &BTreeMap<TopicId, Demand>) -> Vec<(Partition, usize)> {
    let mut targets = Vec::new();
    for (topic, Demand { queues, subscribers }) in demands {
        let share = |rank| (queues.len() + subscribers.len() - 1 - rank) / subscribers.len();
        let runs = subscribers
            .iter()
            .enumerate()
            .flat_map(|(rank, it)| std::iter::repeat_n(*it, share(rank)));
        targets.extend(queues.iter().map(|queue| (*topic, *queue)).zip(runs));
    }
    targets
}

/// Topics with the same subscribers are balanced as one, given what those have of other topics.
fn uniform(
    demands: &BTreeMap<TopicId, Demand>,
    previous: &HashMap<Partition, usize>,
    member_count: usize,
) -> Vec<(Partition, usize)> {
    let (mut classes, mut loads) = (BTreeMap::<_, (Vec<_>, Vec<_>)>::new(), vec![0; member_count]);
    for (topic, Demand { queues, subscribers }) in demands {
        // Those with the fewest subscribers go first, since they leave the least choice.
        let (partitions, owners) = classes.entry((subscribers.len(), subscribers)).or_default();
        for partition in queues.iter().map(|queue| (*topic, *queue)) {
            let owner = previous.get(&partition).filter(|it| subscribers.binary_search(it).is_ok());
            owner.inspect(|owner| loads[**owner] += 1);
            partitions.push(partition);
            owners.push(owner.copied());
        }
    }
    for _ in 0..MAX_ROUNDS {
        let before = loads.clone();
        for ((_, subscribers), (_, owners)) in &mut classes {
            owners.iter().flatten().for_each(|owner| loads[*owner] -= 1);
            balance_queues(subscribers.iter().map(|it| (*it, loads[*it])), &mut *owners);
            owners.iter().flatten().for_each(|owner| loads[*owner] += 1);
        }
        if loads == before {
            break;
        }
    }
    let all =
        classes.into_values().flat_map(|(partitions, owners)| partitions.into_iter().zip(owners));
    all.filter_map(|(partition, owner)| Some((partition, owner?))).collect()
}
