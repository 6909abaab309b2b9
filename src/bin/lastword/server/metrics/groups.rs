//! The metrics of consumer groups.

use std::fmt;

use lastword::{GroupInfo, GroupQueue};

use super::{Page, store::TopicCounters};
use crate::server::service::Groups;

/// Clients choose how many groups there are, what they read and how long their names are. So the
/// lines for their queues have this much of a page, which also bounds the work of measuring them.
const MAX_POSITION_BYTES: usize = 16 << 20;
/// About the length of such a line, without the names of its group and its topic.
const LINE_BYTES: usize = 64;
const LINES_PER_POSITION: usize = 2;

pub fn encode(page: &mut Page, groups: &Groups, topics: &TopicCounters) -> fmt::Result {
    let all = groups.list();
    page.gauge("groups_failing", "1 if the groups cannot be read.", u64::from(all.is_err()))?;
    let all = all.unwrap_or_default();
    let lost = all.iter().map(|it| ([("group", &it.name)], it.lost.into()));
    page.gauges("group_lost", "1 if it must rebuild, until it is reset.", lost)?;
    let members = all.iter().map(|it| ([("group", &it.name)], it.members as u64));
    page.gauges("group_members", "Over any protocol.", members)?;

    let mut bytes_left = MAX_POSITION_BYTES;
    let mut measured = Vec::new();
    for group in &all {
        if let Some(left) = bytes_left.checked_sub(position_bytes(group, topics)) {
            bytes_left = left;
            // It may have been deleted since it was listed.
            measured.push((&group.name, groups.queues(&group.name).unwrap_or_default()));
        }
    }
    let omitted = (all.len() - measured.len()) as u64;
    page.gauge("groups_omitted", "Groups whose queues do not fit on this page.", omitted)?;
    let lost = measured.iter().map(|(group, queues)| {
        ([("group", *group)], queues.iter().filter(|it| it.lost).count() as u64)
    });
    page.gauges("group_lost_positions", "The queues in which it must rebuild.", lost)?;

    let mut per_queue = |name, help, value: fn(&GroupQueue) -> Option<u64>| {
        let samples = measured.iter().flat_map(|(group, queues)| {
            queues.iter().filter_map(move |it| {
                let labels = ([("group", *group), ("topic", &it.topic)], [("queue", it.queue)]);
                Some((labels, value(it)?))
            })
        });
        page.gauges(name, help, samples)
    };
    per_queue("group_offset", "The committed offset.", |it| it.offset)?;
    per_queue("group_lag_messages", "Left to read. Gaps do not count.", |it| it.lag)
}

fn position_bytes(group: &GroupInfo, topics: &TopicCounters) -> usize {
    let of_topic = |topic: &String| {
        let queues = topics.get(topic).and_then(Option::as_ref).map_or(0, Vec::len);
        queues * LINES_PER_POSITION * (LINE_BYTES + group.name.len() + topic.len())
    };
    group.topics.iter().map(of_topic).sum()
}
