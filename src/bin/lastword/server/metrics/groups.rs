//! The metrics of consumer groups.

use std::fmt;

use super::{Page, store::TopicCounters};
use crate::model::{GroupQueueReport, GroupSummary};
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
    let lost = all.iter().map(|it| ([("group", &it.summary.group)], it.summary.lost.into()));
    page.gauges("group_lost", "1 if it must rebuild, until it is reset.", lost)?;
    let members = all.iter().map(|it| ([("group", &it.summary.group)], it.members as u64));
    page.gauges("group_members", "Over any protocol.", members)?;

    let mut bytes_left = MAX_POSITION_BYTES;
    let fitting = Vec::from_iter(all.iter().filter(|it| {
        let left = bytes_left.checked_sub(position_bytes(&it.summary, topics));
        left.inspect(|left| bytes_left = *left).is_some()
    }));
    // One may have been deleted since it was listed.
    let queues = groups.queues(fitting.iter().copied()).into_iter().map(Option::unwrap_or_default);
    let measured = Vec::from_iter(fitting.iter().map(|it| &it.summary.group).zip(queues));
    let omitted = (all.len() - measured.len()) as u64;
    page.gauge("groups_omitted", "Groups whose queues do not fit on this page.", omitted)?;
    let lost = measured.iter().map(|(group, queues)| {
        ([("group", *group)], queues.iter().filter(|it| it.lost).count() as u64)
    });
    page.gauges("group_lost_positions", "The queues in which it must rebuild.", lost)?;

    let mut per_queue = |name, help, value: fn(&GroupQueueReport) -> Option<u64>| {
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

fn position_bytes(group: &GroupSummary, topics: &TopicCounters) -> usize {
    let of_topic = |topic: &String| {
        let queues = topics.get(topic).and_then(Option::as_ref).map_or(0, Vec::len);
        queues * LINES_PER_POSITION * (LINE_BYTES + group.group.len() + topic.len())
    };
    group.topics.iter().map(of_topic).sum()
}
