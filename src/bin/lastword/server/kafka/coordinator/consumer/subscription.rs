//! What a member has asked for, and the topics that this comes to for its user.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lastword::TopicId;

use super::{Heartbeat, Partition};
use crate::server::kafka::coordinator::group::topic_footprint;
use crate::server::kafka::pattern::Pattern;
use crate::server::kafka::protocol::ApiResult;
use crate::server::service::{AssignableTopic, CoordinatorTerm, Service};

/// It clones cheaply, so that it can be resolved outside the coordinator's lock.
#[derive(Clone, Default)]
pub struct Subscription {
    pub(super) names: Arc<BTreeSet<String>>,
    pub(super) pattern: Option<Arc<Pattern>>,
    /// Those that exist, and that the member's user may describe.
    pub(super) topics: Arc<BTreeMap<TopicId, AssignableTopic>>,
}

impl Subscription {
    /// With no topics yet.
    pub fn of(names: BTreeSet<String>) -> Self {
        Self { names: Arc::new(names), ..Self::default() }
    }

    pub fn ids_by_name(&self) -> BTreeMap<String, TopicId> {
        self.topics.values().map(|topic| (topic.name.clone(), topic.id)).collect()
    }

    /// With the changes that a heartbeat brings, and as yet the same topics.
    pub fn updated(&self, heartbeat: &Heartbeat) -> Self {
        Self {
            names: heartbeat.names.as_ref().unwrap_or(&self.names).clone(),
            pattern: heartbeat.pattern.as_ref().unwrap_or(&self.pattern).clone(),
            topics: self.topics.clone(),
        }
    }

    pub fn resolved(self, service: &Service) -> ApiResult<Self> {
        let mut matched = Vec::new();
        if let Some(pattern) = &self.pattern {
            matched = service.topics.names();
            pattern.check_cost(matched.iter().map(String::as_str))?;
            let mut matches = pattern.matcher();
            matched.retain(|name| matches(name));
        }
        let names = self.names.iter().chain(&matched);
        let topics = names.filter_map(|name| service.groups.assignable_topic(name));
        let topics = Arc::new(topics.map(|topic| (topic.id, topic)).collect());
        Ok(Self { topics, ..self })
    }

    /// Makes tombstones wait for `group` in the topics where they might not have `before`. A topic
    /// in which that cannot be done now is left out, and the next heartbeat tries again.
    pub fn holding(
        mut self,
        service: &Service,
        term: &CoordinatorTerm,
        group: &str,
        before: &Self,
    ) -> ApiResult<Self> {
        let is_new =
            |it: &AssignableTopic| it.holds_tombstones && before.topics.get(&it.id) != Some(it);
        let new = self.topics.values().filter(|it| is_new(it)).map(|it| it.name.clone());
        let held = service.groups.subscribe(term, group, new)?;
        Arc::make_mut(&mut self.topics).retain(|_, it| !is_new(it) || held.contains(&it.name));
        Ok(self)
    }

    pub(super) fn asks_for_the_same(&self, other: &Self) -> bool {
        self.names == other.names && self.pattern_text() == other.pattern_text()
    }

    pub(super) fn has_the_same_partitions(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|it| it.topics.values().map(|it| (it.id, &it.queues)));
        own.eq(other)
    }

    pub(super) fn pattern_text(&self) -> Option<&str> {
        self.pattern.as_ref().map(|pattern| pattern.text.as_str())
    }

    pub(super) fn includes(&self, (topic, queue): Partition) -> bool {
        self.topics.get(&topic).is_some_and(|it| it.queues.binary_search(&queue).is_ok())
    }

    pub(super) fn footprint(&self) -> usize {
        let names = self.names.iter().map(|name| 2 * size_of::<String>() + name.len());
        let topics =
            self.topics.values().map(|it| topic_footprint(&it.name) + size_of_val(&*it.queues));
        let pattern = self.pattern.iter().map(|it| it.footprint());
        names.chain(topics).chain(pattern).sum()
    }
}
