//! The subscriptions and assignments that consumers embed as bytes in the classic protocol.
//!
//! ```text
//! subscription:  version i16 | topics | user data | [owned partitions] | ...
//! assignment:    version i16 | partitions by topic | user data
//! ```

use std::collections::BTreeSet;

use bytes::Bytes;

use super::group::CONSUMER_TYPE;
use crate::server::kafka::protocol::codec::{Wire, WireReader, WireWriter};
use crate::server::kafka::protocol::*;

const STOCK_ASSIGNORS: [&str; 4] = ["range", "roundrobin", "sticky", "cooperative-sticky"];

/// The list that follows the version, and a reader of the rest.
fn decode<T: Wire>(bytes: &Bytes) -> Option<(Vec<T>, WireReader)> {
    let mut reader = WireReader::new(bytes.clone(), 0, false);
    i16::decode(&mut reader).ok()?;
    Some((Vec::decode(&mut reader).ok()?, reader))
}

/// Version 0, with no user data.
pub fn encode<T: Wire>(list: Vec<T>) -> Bytes {
    let mut writer = WireWriter::new(0, false);
    0_i16.encode(&mut writer);
    list.encode(&mut writer);
    None::<Bytes>.encode(&mut writer);
    writer.finish().into()
}

pub fn subscribed_topics(subscription: &Bytes) -> Option<BTreeSet<String>> {
    decode(subscription).map(|(topics, _)| BTreeSet::from_iter(topics))
}

pub fn assigned_partitions(assignment: &Bytes) -> Option<Vec<ByTopic<i32>>> {
    decode(assignment).map(|(topics, _)| topics)
}

/// Whether a member loses nothing if the server makes its assignments in place of `assignor`. User
/// data is something that only its own assignor can supply, but the stock ones do not need it.
pub fn is_replaceable(assignment: &Bytes, assignor: &str) -> bool {
    let Some((_, mut reader)) = decode::<ByTopic<i32>>(assignment) else {
        return assignment.is_empty();
    };
    let user_data = Option::<Bytes>::decode(&mut reader).unwrap_or_default();
    STOCK_ASSIGNORS.contains(&assignor) || user_data.is_none_or(|data| data.is_empty())
}

pub fn owned_partitions(subscription: &Bytes) -> Option<Vec<ByTopic<i32>>> {
    let (_, mut reader) = decode::<String>(subscription)?;
    Option::<Bytes>::decode(&mut reader).and_then(|_| Vec::decode(&mut reader)).ok()
}

/// Leaves out the topics that are not `visible`. An assignor's user data may name any topic of the
/// group, so if one is hidden, every member's goes.
pub fn redact(mut group: DescribedGroup, visible: impl Fn(&str) -> bool) -> DescribedGroup {
    let shows_all = |member: &DescribedMember| {
        let subscribed = subscribed_topics(&member.member_metadata).into_iter().flatten();
        let held = owned_partitions(&member.member_metadata).into_iter();
        let held = held.chain(assigned_partitions(&member.member_assignment)).flatten();
        subscribed.chain(held.map(|topic| topic.name)).all(|topic| visible(&topic))
    };
    if group.protocol_type != CONSUMER_TYPE || group.members.iter().all(shows_all) {
        return group;
    }
    for member in &mut group.members {
        let topics = subscribed_topics(&member.member_metadata).into_iter().flatten();
        member.member_metadata = encode(topics.filter(|it| visible(it)).collect());
        let topics = assigned_partitions(&member.member_assignment).into_iter().flatten();
        member.member_assignment = encode(topics.filter(|it| visible(&it.name)).collect());
    }
    group
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(topics: &[&str]) -> DescribedMember {
        let share = |name: &&str| ByTopic { name: name.to_string(), partitions: vec![0] };
        DescribedMember {
            member_metadata: encode(topics.iter().map(|it| it.to_string()).collect()),
            member_assignment: encode(topics.iter().map(share).collect()),
            ..Default::default()
        }
    }

    #[test]
    fn only_an_unknown_assignor_with_user_data_cannot_be_replaced() {
        let plain = member(&["t"]).member_assignment;
        let with_data = [&plain[..plain.len() - 4], b"\0\0\0\x01x"].concat().into();
        assert!(is_replaceable(&plain, "stream") && is_replaceable(&with_data, "sticky"));
        assert!(!is_replaceable(&with_data, "stream"));
    }

    #[test]
    fn a_hidden_topic_is_left_out_and_takes_all_user_data_with_it() {
        let mut bystander = member(&["open"]);
        let plain = bystander.member_assignment.clone();
        bystander.member_assignment =
            [&plain[..plain.len() - 4], b"\0\0\0\x06secret"].concat().into();
        let members = vec![member(&["open", "secret"]), bystander];
        let group =
            DescribedGroup { protocol_type: "consumer".into(), members, ..Default::default() };

        assert_eq!(redact(group.clone(), |_| true), group);
        assert_eq!(
            redact(group, |it| it == "open").members,
            [member(&["open"]), member(&["open"])]
        );
    }
}
