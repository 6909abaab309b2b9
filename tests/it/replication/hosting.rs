//! What a host of many replicas needs: cheap roles, shared syncs, and copies that stand alone.

use std::ops::ControlFlow;

use lastword::{
    AppendOptions, ErrorKind, NewMessage, ProducerSequence, Queue, Role, TransactionId,
    TransactionOutcome,
};

use super::{ALL, Node, sent};
use crate::support::rig::{Rig, pairs, refused, table, write};

#[test]
fn roles_cost_two_syncs_a_queue_at_most_and_deferred_shipments_share_one() {
    const QUEUES: u64 = 50;
    let settings = format!("queues={QUEUES}");
    let (leader, rig) = (Node::new(&settings), Rig::new());
    let (disk, mut before) = (rig.disk.clone(), rig.disk.counts().syncs);
    let mut syncs = || disk.counts().syncs - std::mem::replace(&mut before, disk.counts().syncs);
    let follower = Node::on(rig, &settings);
    assert!(syncs() <= 2 * QUEUES + 10);
    let [ours, theirs] = [&follower, &leader].map(|node| node.topic.queues().unwrap());
    for (epoch, each) in [(1, 2), (2, 1)] {
        ours.iter().for_each(|queue| queue.replica().follow(epoch).unwrap());
        assert_eq!(syncs(), each * QUEUES);
    }

    theirs.iter().for_each(|queue| queue.replica().lead(2).unwrap());
    for round in 0..2 {
        (0..500).for_each(|key| write(&leader.topic, &format!("{key}={round}")));
        syncs();
        let append = |(ours, theirs): (&Queue, &Queue)| {
            let shipment = theirs.replica().fetch(ours.offsets().unwrap().written, ALL).unwrap();
            ours.replica().append_deferred(shipment).unwrap().offsets().end
        };
        let ends: Vec<_> = ours.iter().zip(&theirs).map(append).collect();
        follower.rig.store.flush_queues(&ours).unwrap();
        assert!(ours.iter().map(|queue| queue.offsets().unwrap().synced).eq(ends));
    }
    assert_eq!(syncs(), 1);
}

#[test]
fn a_shipment_is_cut_between_appends_at_a_commit_or_the_high_watermark() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    let id = TransactionId { source: 7, number: 1 };
    let producer = ProducerSequence { id: 7, epoch: 0, sequence: 0 };
    let options = AppendOptions::default().producer(producer).transaction(id);
    leader.queue.submit(&[NewMessage::new("t", "1")], options).unwrap().wait().unwrap();
    leader.commit("a=1 b=1");
    leader.replica.end_transaction(1, id, TransactionOutcome::Committed).unwrap().wait().unwrap();
    leader.commit("c=1");
    write(&leader.topic, "uncommitted=1");

    let mut shipment = leader.replica.fetch(0, ALL).unwrap();
    assert_eq!(
        (Vec::from_iter(shipment.commits()), shipment.is_compacted()),
        (vec![(3, id)], false)
    );
    for (offset, end) in [(shipment.leader_high_watermark(), 5), (3, 3), (2, 3)] {
        shipment.truncate(offset);
        assert_eq!(sent(&shipment).offsets(), 0..end);
    }
    follower.replica.append(sent(&shipment)).unwrap().wait().unwrap();
    assert_eq!((follower.ends().end, follower.ends().last_stable), (3, 0));

    leader.commit("a=2");
    leader.topic.compact().unwrap();
    let mut compacted = leader.replica.export(ALL).unwrap();
    compacted.truncate(0);
    assert!(sent(&compacted).is_compacted());
}

#[test]
fn a_standalone_backup_has_all_that_is_written_and_can_be_replicated_again() {
    let leader = Node::leader("");
    leader.replica.lead(5).unwrap();
    leader.commit("a=1");
    write(&leader.topic, "b=1");
    let staging = leader.rig.store.create_staging_dir().unwrap();
    let read_only = leader.rig.options.clone().mode(lastword::OpenMode::ReadOnly);
    let source = read_only.open("store").unwrap();
    source.backup_standalone("copy", |_| ControlFlow::Continue(())).unwrap();
    drop(leader.rig.options.open(staging.path().join("inner")).unwrap());
    drop(staging);
    assert!(leader.disk().files().iter().all(|file| !file.to_string_lossy().contains("inner")));

    let copy = leader.rig.options.open("copy").unwrap().topic("t").unwrap();
    let (queue, follower) = (copy.queue(0).unwrap(), Node::new(""));
    assert_eq!(queue.replica().role(), Role::Alone);
    assert!(copy.put("c", "1").unwrap().offset > 1 << 44);
    refused(queue.replica().lead(5), ErrorKind::Fenced, "has had a leader");
    queue.replica().lead(6).unwrap();
    follower.replica.follow(6).unwrap();
    super::catch_up(&follower.queue, &queue);
    assert_eq!(table(&follower.topic), pairs("a=1 b=1 c=1"));
    assert_eq!(follower.replica.end_of_epoch(6).unwrap(), queue.replica().end_of_epoch(6).unwrap());
}
