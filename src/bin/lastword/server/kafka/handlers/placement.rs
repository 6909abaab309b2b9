//! ElectLeaders and ListPartitionReassignments. The cluster chooses leaders and replicas itself.

use std::ops::RangeInclusive;

use super::brokers::broker_ids;
use super::{RequestContext, repeated_items::distinct_partitions};
use crate::model::Operation::{Alter, Describe};
use crate::server::kafka::protocol::*;
use crate::server::service::{Placement, Resource};

/// Preferred and unclean.
const ELECTION_TYPES: RangeInclusive<i8> = 0..=1;
const PREFERRED: i8 = 0;

/// A partition's leader is its preferred one, and one that has none cannot be given any.
pub fn elect_leaders(cx: &RequestContext, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let service = &cx.broker.service;
    let error_code = match service.guard.check(Alter, Resource::Cluster) {
        Ok(()) if ELECTION_TYPES.contains(&request.election_type) => Code::NONE,
        Ok(()) => Code::INVALID_REQUEST,
        Err(denied) => denied.into(),
    };
    let no_leader = match request.election_type {
        PREFERRED => Code::PREFERRED_LEADER_NOT_AVAILABLE,
        _ => Code::ELIGIBLE_LEADERS_NOT_AVAILABLE,
    };
    let elect = |topic: &str, partition_id| {
        let error_code = match error_code {
            // The answer for a hidden topic does not tell whether it exists.
            Code::NONE if !service.guard.sees(Resource::Topic(topic)) => Code::ELECTION_NOT_NEEDED,
            Code::NONE => match cx.broker.queue(Describe, topic, partition_id) {
                Ok(it) if it.placement().is_some_and(|it| it.leader.is_none()) => no_leader,
                Ok(_) => Code::ELECTION_NOT_NEEDED,
                Err(error) => error.code,
            },
            // Version 0 has no code for the whole request.
            refused => refused,
        };
        ElectionResult { partition_id, error_code, error_message: None }
    };
    // An election for all partitions reports only those that needed one.
    let unled = || {
        let is_unled = |number, it: Placement| it.leader.is_none().then_some(number);
        if error_code == Code::NONE { select(cx, None, is_unled) } else { Vec::new() }
    };
    let topics = map_partitions(request.topic_partitions.unwrap_or_else(unled), elect);
    ElectLeadersResponse { error_code, topics, ..Default::default() }
}

pub fn list_reassignments(
    cx: &RequestContext,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let checked = cx.broker.service.guard.check(Describe, Resource::Cluster);
    let moving = |partition_index, it: Placement| {
        let [adding_replicas, removing_replicas] = it.moving?.map(broker_ids);
        let replicas = broker_ids(it.replicas);
        Some(Reassignment { partition_index, replicas, adding_replicas, removing_replicas })
    };
    let topics = if checked.is_ok() { select(cx, request.topics, moving) } else { Vec::new() };
    let (error_code, error_message) = code_and_message(checked.map_err(ApiError::from));
    ListPartitionReassignmentsResponse { error_code, error_message, topics, ..Default::default() }
}

/// What `pick` makes of the `wanted` partitions, or of all, among those that the caller sees.
fn select<P>(
    cx: &RequestContext,
    wanted: Option<Vec<ByTopic<i32>>>,
    pick: impl Fn(i32, Placement) -> Option<P>,
) -> Vec<ByTopic<P>> {
    let service = &cx.broker.service;
    let of_topic = |name: String, only: Option<Vec<i32>>| {
        let is_seen = service.guard.sees(Resource::Topic(&name));
        let placements = is_seen.then(|| service.topics.placements(&name).ok())???;
        let named = |number: i32| pick(number, placements.get(number.try_into().ok()?)?);
        let partitions: Vec<_> = match only {
            Some(numbers) => numbers.into_iter().filter_map(named).collect(),
            None => placements.all().filter_map(|(at, it)| pick(at.try_into().ok()?, it)).collect(),
        };
        (!partitions.is_empty()).then_some(ByTopic { name, partitions })
    };
    match wanted.map(distinct_partitions) {
        Some(all) => {
            all.into_iter().filter_map(|it| of_topic(it.name, Some(it.partitions))).collect()
        }
        None => service.topics.names().into_iter().filter_map(|it| of_topic(it, None)).collect(),
    }
}
