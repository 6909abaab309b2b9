//! What the next coordinator needs of a group under the consumer protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lastword::TopicId;
use serde::{Deserialize, Serialize};

use super::{Assignor, ConsumerGroup, Member, Partition, Subscription, Timing, count_partitions};
use crate::server::kafka::coordinator::classic::Profile;
use crate::server::kafka::coordinator::group::Client;
use crate::server::kafka::pattern::Pattern;
use crate::server::service::AssignableTopic;

#[derive(Serialize, Deserialize)]
pub struct StoredGroup {
    epoch: i32,
}

#[derive(Serialize, Deserialize)]
pub struct StoredMember {
    client: Client,
    instance: Option<String>,
    rack: Option<String>,
    assignor: Option<Assignor>,
    names: Arc<BTreeSet<String>>,
    pattern: Option<String>,
    topics: Arc<BTreeMap<TopicId, AssignableTopic>>,
    epoch: i32,
    sent_epoch: i32,
    /// That of a static member that is away. Any other's is what it is assigned.
    target: BTreeSet<Partition>,
    assigned: BTreeMap<Partition, i32>,
    revoking: BTreeMap<Partition, i32>,
    rebalance_timeout: Duration,
    footprint: usize,
    classic: Option<Arc<Profile>>,
}

impl StoredMember {
    fn restore(self, now: Instant, timing: Timing) -> Option<Member> {
        let pattern = self.pattern.map(|text| Pattern::new(text).map(Arc::new)).transpose().ok()?;
        let session = self.classic.as_ref().map_or(timing.session_timeout, |it| it.session_timeout);
        Some(Member {
            instance: self.instance,
            rack: self.rack,
            assignor: self.assignor,
            subscription: Subscription { names: self.names, pattern, topics: self.topics },
            epoch: self.epoch,
            sent_epoch: self.sent_epoch,
            target: self.target.into_iter().chain(self.assigned.keys().copied()).collect(),
            assigned: self.assigned,
            revoking: self.revoking,
            rebalance_timeout: self.rebalance_timeout,
            revocation_deadline: now + self.rebalance_timeout,
            session_deadline: now + session,
            footprint: self.footprint,
            classic: self.classic,
            ..Member::new(now, self.client)
        })
    }
}

impl ConsumerGroup {
    pub fn stored(&self) -> StoredGroup {
        StoredGroup { epoch: self.epoch }
    }

    pub fn stored_member(&self, id: &str) -> Option<StoredMember> {
        let member = self.members.get(id)?;
        Some(StoredMember {
            client: member.client.clone(),
            instance: member.instance.clone(),
            rack: member.rack.clone(),
            assignor: member.assignor,
            names: Arc::clone(&member.subscription.names),
            pattern: member.subscription.pattern_text().map(String::from),
            topics: Arc::clone(&member.subscription.topics),
            epoch: member.epoch,
            sent_epoch: member.sent_epoch,
            target: if member.is_away() { member.target.clone() } else { BTreeSet::new() },
            assigned: member.assigned.clone(),
            revoking: member.revoking.clone(),
            rebalance_timeout: member.rebalance_timeout,
            footprint: member.footprint,
            classic: member.classic.clone(),
        })
    }

    /// The members keep their epochs and their partitions. Targets are not stored, so the assignor
    /// runs again in a new epoch, and moves nothing in a group that was stable.
    pub fn restore(
        now: Instant,
        timing: Timing,
        StoredGroup { epoch }: StoredGroup,
        members: Vec<(String, StoredMember)>,
    ) -> Option<Self> {
        let mut group = Self { epoch, assignment_epoch: epoch, ..Self::default() };
        for (id, stored) in members {
            let member = stored.restore(now, timing)?;
            group.owned.extend(member.assigned.keys().chain(member.revoking.keys()));
            count_partitions(&mut group.topic_sizes, &member.subscription);
            group.members.insert(id, member);
        }
        group.raise_epoch();
        Some(group)
    }
}
