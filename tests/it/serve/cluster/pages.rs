//! DescribeTopicPartitions and its cursor.

use super::super::protocol::codec::Nullable;
use super::*;

pub fn page_request(
    names: &[&str],
    limit: i32,
    from: Option<(&str, i32)>,
) -> DescribeTopicPartitionsRequest {
    let cursor = |(name, partition_index): (&str, _)| PartitionCursor {
        topic_name: name.into(),
        partition_index,
    };
    DescribeTopicPartitionsRequest {
        topics: names.iter().map(|&name| TopicName { name: name.into() }).collect(),
        response_partition_limit: limit,
        cursor: Nullable(from.map(cursor)),
    }
}

/// Follows the cursor to the end. Each page is its topics, with their partitions or their error.
pub fn pages(client: &mut Client, mut request: DescribeTopicPartitionsRequest) -> Vec<String> {
    let shown = |topic: DescribedTopic| match (topic.name.unwrap(), topic.error_code) {
        (name, Code::NONE) => {
            format!(
                "{name}{:?}",
                Vec::from_iter(topic.partitions.iter().map(|it| it.partition_index))
            )
        }
        (name, Code(code)) => format!("{name}!{code}"),
    };
    let mut pages = Vec::new();
    loop {
        let page = client.call(request.clone());
        pages.push(Vec::from_iter(page.topics.into_iter().map(shown)).join(" "));
        request.cursor = page.next_cursor;
        if request.cursor.0.is_none() {
            return pages;
        }
    }
}

#[test]
fn the_cursor_leads_through_each_partition_once_in_order() {
    let dir = prepared(|store| {
        for (name, queues) in [("c", 2), ("a", 3), ("b", 1)] {
            store.create_topic(name, manual().queues(queues)).unwrap();
        }
    });
    let server = Server::start(&dir, &[]);
    let pages =
        |names: &[_], limit, from| pages(&mut server.connect(), page_request(names, limit, from));
    assert_eq!(pages(&[], 2, None), ["a[0, 1]", "a[2] b[0]", "c[0, 1]"]);
    assert_eq!(pages(&["c", "a b", "bb", "c"], -1, None), ["a b!17 bb!3 c[0]", "c[1]"]);
    assert_eq!(pages(&[], 9, Some(("a", 7))), ["a[] b[0] c[0, 1]"]);
    assert_eq!(pages(&[], 9, Some(("bb", 1))), ["c[0, 1]"]);
    assert_eq!(pages(&["c"], 9, Some(("a", 0))), ["c!42"]);
    assert_eq!(pages(&["c"], 9, Some(("c", -1))), ["c!42"]);
}

#[test]
fn a_page_has_what_metadata_has_and_at_most_two_thousand_partitions() {
    let dir = prepared(|store| drop(store.create_topic(TOPIC, manual()).unwrap().add_queue(2000)));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let mut page = client.call(page_request(&[TOPIC], i32::MAX, None));
    assert_eq!(page.next_cursor.0.unwrap().partition_index, 2000);
    let topic = page.topics.remove(0);
    assert_eq!(topic.topic_id, metadata(client, TOPIC, false).topic_id);
    assert_eq!(topic.topic_authorized_operations, 0b1101_1111_1000);
    let [first, hole] = [0, 1].map(|at| &topic.partitions[at]);
    assert_eq!((first.leader_id, &first.isr_nodes[..], hole.leader_id), (1, &[1][..], -1));
}
