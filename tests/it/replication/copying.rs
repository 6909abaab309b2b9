//! Fetching on a leader, and appending on a follower.

use lastword::sim::{Effect, Fault, Keep};
use lastword::{Checkpoint, ErrorKind, Header, NewMessage, ReadOptions, Shipment, TopicId};

use super::{ALL, Node, sent};
use crate::support::rig::{
    DAY, Rig, config, fill, messages, offsets, pairs, refused, stats, table, write,
};

#[test]
fn a_follower_gets_every_part_of_every_message_at_its_own_offset() {
    for codec in ["none", "lz4"] {
        let leader = Node::leader(&format!("compression.type={codec}"));
        let mut follower = Node::follower("segment.bytes=1KiB");
        let headers = [Header::new("h", "1"), Header::new("h", "")];
        let rich = NewMessage::new("rich", "").tag("tag").headers(&headers).timestamp(-5).ttl(DAY);
        leader.queue.append_batch(&[rich, NewMessage::tombstone("gone")]).unwrap();
        fill(&leader.topic, 0..200, 0);
        leader.commit_all();
        follower.pull(&leader, ALL).unwrap();
        follower.restart();
        let all = |node: &Node| format!("{:?}", messages(&node.queue));
        assert_eq!(all(&follower), all(&leader));
        assert!(stats(&follower.queue).segments.iter().all(|segment| segment.bytes < 1200));
    }
}

#[test]
fn a_follower_shows_only_what_its_leader_has_committed() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.commit("a=1");
    write(&leader.topic, "a=2");
    follower.catch_up(&leader);
    assert_eq!((table(&follower.topic), follower.ends().synced), (pairs("a=1"), 2));
    leader.commit_all();
    follower.pull(&leader, ALL).unwrap();
    assert_eq!(table(&follower.topic), pairs("a=2"));
}

#[test]
fn a_follower_that_keeps_up_commits_no_manifest() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.commit("a=0");
    follower.catch_up(&leader);
    let ((), operations) = follower.disk().record(|| {
        for round in 0..5 {
            leader.send(0, round, 1).unwrap();
            leader.commit_all();
            follower.catch_up(&leader);
            leader.topic.compact().unwrap();
        }
    });
    let commits = operations.iter().filter(|operation| operation.path().ends_with("manifest"));
    assert_eq!(commits.count(), 0);
}

#[test]
fn a_shipment_holds_whole_appends_however_small_its_limit() {
    let leader = Node::leader("");
    let large = "x".repeat(40_000);
    leader.queue.append_batch(&[NewMessage::new("a", &large); 8]).unwrap();
    write(&leader.topic, "b=1");
    assert_eq!(sent(&leader.replica.fetch(0, 1).unwrap()).offsets(), 0..8);
    assert_eq!(leader.replica.fetch(9, 1).unwrap().offsets(), 9..9);
    let beyond = refused(leader.replica.fetch(10, 1), ErrorKind::BeyondEnd, "9");
    assert_eq!(beyond.end(), Some(9));
}

#[test]
fn a_shipment_that_does_not_fit_is_refused_and_changes_nothing() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    ["a=1", "b=1", "c=1"].into_iter().for_each(|batch| leader.commit(batch));
    follower.pull(&leader, 1).unwrap();
    let from = |offset| follower.replica.append(leader.replica.fetch(offset, ALL).unwrap());
    assert_eq!(refused(from(0), ErrorKind::InvalidInput, "overlap").end(), Some(1));
    refused(from(2), ErrorKind::InvalidInput, "hole");
    let export = leader.replica.export(ALL).unwrap();
    refused(follower.replica.append(export), ErrorKind::InvalidInput, "install");
    follower.replica.follow(2).unwrap();
    refused(from(1), ErrorKind::Fenced, "follows in epoch 2");
    assert_eq!(follower.ends().written, 1);

    let rig = Rig::new();
    let other = rig.store.create_topic("t", config("").id(Some(TopicId(8)))).unwrap();
    let other = other.queue(0).unwrap().replica();
    other.follow(1).unwrap();
    refused(other.append(leader.replica.fetch(0, ALL).unwrap()), ErrorKind::InvalidInput, "id");
}

#[test]
fn any_change_to_a_shipments_bytes_is_found() {
    let leader = Node::leader("");
    leader.commit("a=1 b");
    leader.note("applied");
    let bytes = leader.replica.fetch(0, ALL).unwrap().to_bytes();
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        refused(Shipment::from_bytes(&flipped), ErrorKind::InvalidInput, "shipment");
        refused(Shipment::from_bytes(&bytes[..at]), ErrorKind::InvalidInput, "shipment");
    }
}

#[test]
fn a_follower_crosses_gaps_and_a_compacted_tail() {
    let (leader, mut follower) = (Node::leader("delete.retention.ms=0"), Node::follower(""));
    ["a=1 b=1", "a=2 c=1", "c"].into_iter().for_each(|batch| leader.commit(batch));
    leader.topic.compact().unwrap();
    follower.catch_up(&leader);
    follower.cut_power(Keep::Everything);
    assert_eq!((offsets(&follower.queue), follower.ends().end), (vec![1, 2], 5));
    follower.topic.compact().unwrap();
    follower.replica.lead(2).unwrap();
    assert_eq!(follower.topic.put("d", "1").unwrap().offset, 5);
}

#[test]
fn a_rewritten_batch_that_straddles_the_followers_end_is_sent_in_part() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.commit("a=1 b=1");
    follower.catch_up(&leader);
    leader.commit("c=1 a=2");
    leader.topic.compact().unwrap();
    follower.catch_up(&leader);
    assert_eq!(offsets(&follower.queue), [0, 1, 2, 3]);
    assert_eq!(table(&follower.topic), table(&leader.topic));
}

/// A leader with survivors at 0, 2³² + 1 and 2³³ + 2, which power cuts put far apart.
fn sparse_leader() -> Node {
    let mut leader = Node::new("durability=buffered");
    for batch in ["a=1", "b=1"] {
        write(&leader.topic, batch);
        leader.queue.flush().unwrap();
        leader.cut_power(Keep::Nothing);
    }
    write(&leader.topic, "c=1");
    leader.replica.lead(1).unwrap();
    leader
}

#[test]
fn survivors_billions_apart_are_copied_merged_and_found_by_offset() {
    let (leader, mut follower) = (sparse_leader(), Node::follower(""));
    let expected = [0, (1 << 32) + 1, (1 << 33) + 2];
    follower.catch_up(&leader);
    follower.topic.compact().unwrap();
    follower.restart();
    assert_eq!(stats(&follower.queue).segments.len(), 1);
    for (from, offset) in [0, 1 << 31, expected[2]].into_iter().zip(expected) {
        let read = follower.queue.read(from, ReadOptions::default()).unwrap();
        assert_eq!(read.get(0).unwrap().offset(), offset);
    }
    assert_eq!(table(&follower.topic), pairs("a=1 b=1 c=1"));
}

#[test]
fn a_wide_gap_costs_a_follower_what_neighbours_cost() {
    let cost = |leader: Node| {
        let mut follower = Node::follower("");
        follower.pull(&leader, ALL).unwrap();
        follower.rig.store.close().unwrap();
        let (bytes, disk) = (follower.disk().used_bytes(), follower.disk().clone());
        let ((), operations) = disk.record(|| {
            follower.open();
            assert_eq!((offsets(&follower.queue).len(), stats(&follower.queue).messages), (3, 3));
            assert_eq!(follower.queue.count(1..u64::MAX).unwrap(), 2);
        });
        (bytes, operations.len())
    };
    let dense = Node::leader("");
    ["a=1", "b=1", "c=1"].into_iter().for_each(|batch| dense.commit(batch));
    assert_eq!(cost(sparse_leader()), cost(dense));
}

#[test]
fn a_position_that_the_leader_knows_to_be_lost_is_lost_on_its_follower() {
    let mut leader = Node::new("durability=buffered");
    write(&leader.topic, "a=1");
    let mut position = leader.queue.position(1).unwrap();
    leader.cut_power(Keep::Nothing);
    leader.replica.lead(1).unwrap();
    let follower = Node::follower("");
    follower.catch_up(&leader);
    let read = follower.queue.read_from(&mut position, ReadOptions::default());
    refused(read, ErrorKind::PositionLost, "were lost");
}

#[test]
fn an_offline_follower_gets_the_delete_or_an_error() {
    for bound in [Some(1), None] {
        let (leader, follower) = (Node::leader(""), Node::follower(""));
        leader.commit("k=1");
        follower.catch_up(&leader);
        leader.replica.set_tombstone_bound(bound).unwrap();
        leader.commit("k other=1");
        leader.rig.pass(2 * DAY);
        leader.topic.compact().unwrap();
        if bound.is_none() {
            refused(follower.pull(&leader, ALL), ErrorKind::PositionLost, "install");
            follower.install(&leader, ALL).unwrap();
        }
        follower.pull(&leader, ALL).unwrap();
        assert_eq!(table(&follower.topic), pairs("other=1"));
    }
}

/// A leader that has dropped a tombstone at offset 302, and a replica that has not.
fn unequally_compacted() -> (Node, Node) {
    let settings = "segment.bytes=1KiB";
    let (leader, peer) = (Node::leader(settings), Node::follower(settings));
    fill(&leader.topic, 0..150, 0);
    write(&leader.topic, "k=1");
    fill(&leader.topic, 150..301, 0);
    leader.commit("k");
    peer.catch_up(&leader);
    leader.rig.pass(2 * DAY);
    leader.topic.compact().unwrap();
    (leader, peer)
}

#[test]
fn a_new_follower_copies_over_dropped_tombstones_across_restarts() {
    let (leader, _) = unequally_compacted();
    let mut follower = Node::follower("");
    follower.pull(&leader, 1).unwrap();
    let mut early = follower.queue.position(0).unwrap();
    follower.cut_power(Keep::Nothing);
    follower.replica.follow(1).unwrap();
    follower.catch_up(&leader);
    assert_eq!(table(&follower.topic), table(&leader.topic));
    assert_eq!(follower.queue.read_from(&mut early, ReadOptions::default()).unwrap().len(), 301);
}

#[test]
fn a_position_that_missed_a_delete_is_lost_on_a_follower_that_never_had_the_tombstone() {
    let (leader, peer) = unequally_compacted();
    let saved = Checkpoint::from(peer.queue.position(200).unwrap()).to_bytes();
    let follower = Node::follower("");
    follower.catch_up(&leader);
    let mut position = Checkpoint::from_bytes(&saved).unwrap().get(0).unwrap();
    let read = follower.queue.read_from(&mut position, ReadOptions::default());
    refused(read, ErrorKind::PositionLost, "tombstone");
}

#[test]
fn a_value_from_a_less_compacted_leader_is_not_kept_past_its_delete() {
    let (leader, peer) = unequally_compacted();
    let follower = Node::follower("");
    follower.pull(&leader, 1).unwrap();
    peer.replica.lead(2).unwrap();
    follower.reconcile(&peer).unwrap();
    while follower.ends().written < 200 {
        follower.pull(&peer, 1).unwrap();
    }
    assert!(table(&follower.topic).contains_key("k"));
    leader.replica.lead(3).unwrap();
    follower.reconcile(&leader).unwrap();
    refused(follower.pull(&leader, ALL), ErrorKind::PositionLost, "install");
}

#[test]
fn producers_epochs_and_the_hosts_value_reach_a_follower_through_compacted_batches() {
    let leader = Node::leader("");
    leader.send(0, 0, 2).unwrap();
    leader.note("applied 1");
    leader.replica.lead(2).unwrap();
    leader.commit("sent=gone noted=gone");
    leader.replica.lead(3).unwrap();
    leader.commit("sent=last noted=last");
    leader.topic.compact().unwrap();
    leader.note("never committed");
    let follower = Node::follower("");
    for cut in 0.. {
        let mut node = follower.fork(cut);
        node.replica.follow(3).unwrap();
        node.disk().inject(Fault::new(Effect::PowerCut(Keep::Random)).after(cut));
        let copied = node.pull(&leader, ALL);
        node.disk().heal();
        node.cut_power(Keep::Nothing);
        node.replica.follow(3).unwrap();
        node.catch_up(&leader);
        assert_eq!(node.noted().as_deref(), Some("never committed"));
        node.replica.truncate(3, 7).unwrap();
        node.replica.lead(4).unwrap();
        assert_eq!(node.noted().as_deref(), Some("applied 1"));
        assert_eq!(node.send(0, 0, 2).unwrap(), 0..2);
        let ends = [1, 2, 3].map(|epoch| node.replica.end_of_epoch(epoch).unwrap().end);
        assert_eq!(ends, [3, 5, 7]);
        if copied.is_ok() {
            break;
        }
    }
}

#[test]
fn a_checkpoint_from_one_leader_resumes_on_the_next() {
    let (old, new) = (Node::leader(""), Node::follower(""));
    old.commit("a=1 b=1");
    let saved = old.topic.snapshot().unwrap().checkpoint().to_bytes();
    new.catch_up(&old);
    new.replica.lead(2).unwrap();
    new.commit("a c=1");
    new.topic.compact().unwrap();
    let mut position = Checkpoint::from_bytes(&saved).unwrap().get(0).unwrap();
    let read = new.queue.read_from(&mut position, ReadOptions::default()).unwrap();
    assert_eq!(read.iter().map(|message| message.offset()).collect::<Vec<_>>(), [2, 3]);
}

#[test]
fn copying_goes_on_while_both_sides_compact() {
    let settings = "segment.bytes=1KiB durability=buffered";
    let (leader, follower) = (Node::leader(settings), Node::follower(settings));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for round in 0..300 {
                leader.note(&round.to_string());
                leader.commit(&format!("k{}={round} k{}", round % 17, round % 5));
            }
        });
        let compactor = scope.spawn(|| {
            for _ in 0..40 {
                [&leader, &follower].iter().for_each(|node| _ = node.topic.compact().unwrap());
            }
        });
        while !(writer.is_finished() && compactor.is_finished()) {
            follower.pull(&leader, 300).unwrap();
        }
    });
    follower.catch_up(&leader);
    assert_eq!(table(&follower.topic), table(&leader.topic));
    assert_eq!(follower.noted().as_deref(), Some("299"));
}

#[test]
fn a_follower_that_copies_over_gaps_knows_that_its_past_is_incomplete() {
    let settings = "history.versions=2 segment.bytes=1KiB";
    let leader = Node::leader(settings);
    let padding = "p".repeat(900);
    let mut checkpoints = Vec::new();
    for round in 0..5 {
        leader.commit(&format!("a={round} pad-{round}={padding}"));
        checkpoints.push(leader.topic.snapshot().unwrap().checkpoint());
    }
    leader.topic.compact().unwrap();
    let past = |node: &Node, round: usize| {
        let found = node.topic.get_as_of("a", lastword::AsOf::Checkpoint(&checkpoints[round]));
        found.map(|message| message.map(|it| it.value().unwrap()[0])).map_err(|it| it.kind())
    };
    let (mut follower, installed) = (Node::follower(settings), Node::follower(settings));
    follower.pull(&leader, 1).unwrap();
    assert_eq!(past(&follower, 0), Err(ErrorKind::HistoryLost));
    follower.catch_up(&leader);
    follower.restart();
    installed.install(&leader, 1).unwrap();
    for node in [&leader, &follower, &installed] {
        let lost = Err(ErrorKind::HistoryLost);
        assert_eq!(
            [1, 2, 3, 4].map(|it| past(node, it)),
            [lost, lost, Ok(Some(b'3')), Ok(Some(b'4'))]
        );
    }
}

#[test]
fn a_follower_judges_no_versioned_write_not_even_a_stale_one() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.commit("a=1");
    follower.catch_up(&leader);
    let stale = [lastword::NewMessage::new("a", "0").timestamp(0)];
    assert_eq!(leader.topic.append_newer(&stale).unwrap(), [None]);
    refused(follower.topic.append_newer(&stale), ErrorKind::Fenced, "does not lead");
}
