//! A ConsumerGroupHeartbeat request, checked. A field that is `None` has not changed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lastword::TopicId;

use super::{Assignor, Partition};
use crate::server::kafka::coordinator::classic::Profile;
use crate::server::kafka::coordinator::group::{Client, MAX_MEMBER_BYTES};
use crate::server::kafka::pattern::Pattern;
use crate::server::kafka::protocol::*;

pub(super) const JOIN_EPOCH: i32 = 0;
pub(super) const LEAVE_EPOCH: i32 = -1;
/// A static member that leaves with this epoch means to come back.
pub(super) const AWAY_EPOCH: i32 = -2;
/// From this version on the client makes its member id, so that it can always leave or retry.
const FIRST_WITH_OWN_ID: i16 = 1;
/// Each heartbeat looks all of them up, however short it is itself.
const MAX_TOPIC_NAMES: usize = 10_000;

pub struct Heartbeat {
    pub(super) client: Client,
    pub(super) member_id: String,
    pub(super) epoch: i32,
    pub(super) instance: Option<String>,
    pub(super) rack: Option<String>,
    pub(super) rebalance_timeout: Option<Duration>,
    pub names: Option<Arc<BTreeSet<String>>>,
    /// `Some(None)` ends a subscription by pattern.
    pub(super) pattern: Option<Option<Arc<Pattern>>>,
    pub(super) assignor: Option<Assignor>,
    /// The partitions that the client has.
    pub(super) owned: Option<BTreeSet<Partition>>,
    /// Only if it stands for a JoinGroup.
    pub(super) classic: Option<Arc<Profile>>,
}

impl Heartbeat {
    pub fn parse(
        request: ConsumerGroupHeartbeatRequest,
        version: i16,
        client: Client,
    ) -> ApiResult<Self> {
        check(&request, version).map_err(|text| Code::INVALID_REQUEST.error(text))?;
        let compile = |text: String| (!text.is_empty()).then(|| Pattern::new(text).map(Arc::new));
        let pattern = request.subscribed_topic_regex.map(|text| compile(text).transpose());
        let partitions = |PartitionsById { topic_id, partitions }| {
            let queues = partitions.into_iter().map(i32::cast_unsigned);
            queues.map(move |queue| (TopicId(topic_id.0), queue))
        };
        let has_id = !request.member_id.is_empty();
        Ok(Self {
            member_id: if has_id { request.member_id } else { client.new_member_id() },
            client,
            epoch: request.member_epoch,
            instance: request.instance_id,
            rack: request.rack_id,
            rebalance_timeout: request
                .rebalance_timeout_ms
                .try_into()
                .ok()
                .map(Duration::from_millis),
            names: request.subscribed_topic_names.map(|it| Arc::new(BTreeSet::from_iter(it))),
            pattern: pattern.transpose()?,
            assignor: request.server_assignor.as_deref().map(Assignor::named).transpose()?,
            owned: request.topic_partitions.map(|it| it.into_iter().flat_map(partitions).collect()),
            classic: None,
        })
    }

    /// What a join of the classic protocol amounts to, apart from its subscription.
    pub(super) fn of_classic(profile: Profile, epoch: i32, owned: BTreeSet<Partition>) -> Self {
        Self {
            client: profile.client.clone(),
            member_id: profile.id.clone(),
            epoch,
            instance: profile.instance.clone(),
            rack: None,
            rebalance_timeout: Some(profile.rebalance_timeout),
            names: None,
            pattern: None,
            assignor: None,
            owned: Some(owned),
            classic: Some(Arc::new(profile)),
        }
    }

    pub fn is_joining(&self) -> bool {
        self.epoch == JOIN_EPOCH
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.epoch, LEAVE_EPOCH | AWAY_EPOCH)
    }

    /// A client sends every field when it is unsure what the server has told it.
    pub(super) fn is_complete(&self) -> bool {
        self.rebalance_timeout.is_some() && self.has_subscription() && self.owned.is_some()
    }

    fn has_subscription(&self) -> bool {
        self.names.is_some() || self.pattern.is_some()
    }
}

fn check(request: &ConsumerGroupHeartbeatRequest, version: i16) -> Result<(), &'static str> {
    let ConsumerGroupHeartbeatRequest { instance_id, rack_id, subscribed_topic_names, .. } =
        request;
    let (epoch, is_joining) = (request.member_epoch, request.member_epoch == JOIN_EPOCH);
    let name_bytes = subscribed_topic_names.iter().flatten().map(String::len).sum::<usize>();
    let has_topics = subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let faults = [
        (request.group_id.is_empty(), "the group id is empty"),
        (
            request.member_id.is_empty() && (!is_joining || version >= FIRST_WITH_OWN_ID),
            "the member id is empty",
        ),
        (instance_id.as_deref() == Some(""), "the instance id is empty"),
        (rack_id.as_deref() == Some(""), "the rack id is empty"),
        (epoch < AWAY_EPOCH, "the member epoch is below -2"),
        (epoch == AWAY_EPOCH && instance_id.is_none(), "only a static member leaves with epoch -2"),
        (is_joining && request.rebalance_timeout_ms < 0, "a join needs a rebalance timeout"),
        (is_joining && !has_topics, "a join needs topic names or a regular expression"),
        (
            is_joining && request.topic_partitions.as_ref().is_none_or(|it| !it.is_empty()),
            "a join needs an empty list of partitions",
        ),
        (
            subscribed_topic_names.as_ref().is_some_and(|it| it.len() > MAX_TOPIC_NAMES),
            "it names more than 10,000 topics; use a regular expression",
        ),
        (name_bytes > MAX_MEMBER_BYTES, "the topic names take more than 1 MiB"),
    ];
    faults.into_iter().find(|(is_fault, _)| *is_fault).map_or(Ok(()), |(_, text)| Err(text))
}
