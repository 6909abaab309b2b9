//! Transactions on replicated queues: markers that are missed, dropped or truncated, and commits
//! that wait for high watermarks or outlive their leader.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use lastword::TransactionOutcome::{self, Aborted, Committed};
use lastword::sim::{Effect, Fault, Keep, SimDisk};
use lastword::{
    AppendOptions, ErrorKind, Isolation, NewMessage, Outcome, ProducerSequence, ReadOptions,
    TransactionId,
};

use super::{ALL, Node, catch_up};
use crate::support::rig::{
    MINUTE, Rig, SECOND, Table, pairs, refused, scanned, table, value, write,
};

/// A leader under these settings drops each marker as soon as it can.
const EAGER: &str = "delete.retention.ms=0";

fn id(number: u64) -> TransactionId {
    TransactionId { source: 5, number }
}

impl Node {
    /// Appends `key=value` words to a transaction of producer 5, which the host coordinates.
    fn send_part(&self, number: u64, batch: &str) {
        let known = self.queue.producer(5).unwrap();
        assert_eq!(
            self.queue.producers().unwrap().pop().map(|it| it.last_sequence),
            known.as_ref().map(|it| it.last_sequence)
        );
        assert!(self.queue.producer(4).unwrap().is_none());
        let sequence = known.map_or(0, |known| known.last_sequence + 1);
        let options = AppendOptions::default().transaction(id(number));
        let options = options.producer(ProducerSequence { id: 5, epoch: 0, sequence });
        let batch = pairs(batch);
        let messages: Vec<_> = batch.iter().map(|(key, it)| NewMessage::new(key, it)).collect();
        self.queue.submit(&messages, options).unwrap().wait().unwrap();
    }

    fn write_marker(&self, id: TransactionId, outcome: TransactionOutcome) {
        self.replica.end_transaction(self.replica.epoch(), id, outcome).unwrap().wait().unwrap();
    }

    /// Ends a transaction, with all before its marker committed, and then commits that too.
    fn end(&self, number: u64, outcome: TransactionOutcome) {
        self.commit_all();
        self.write_marker(id(number), outcome);
        self.commit_all();
    }

    fn open_ids(&self) -> Vec<TransactionId> {
        self.queue.open_transactions().unwrap().iter().map(|open| open.id).collect()
    }

    /// Its table, which may reach beyond an open transaction.
    fn rows(&self) -> Table {
        scanned(self.topic.snapshot().unwrap().scan())
    }

    /// How many messages it stores, whatever has become of their transactions.
    fn count_all(&self) -> usize {
        self.queue.read(0, ReadOptions::default().isolation(Isolation::Uncommitted)).unwrap().len()
    }

    /// Checks that it has this table and no open transaction, also after a compaction and a restart.
    #[track_caller]
    fn check_settled(&mut self, expected: &str) {
        for _ in 0..2 {
            assert_eq!((table(&self.topic), self.open_ids()), (pairs(expected), Vec::new()));
            assert_eq!(self.ends().last_stable, self.ends().written);
            self.topic.compact().unwrap();
            self.restart();
        }
    }

    /// Polls a future, after the store has done all the work that is due.
    fn poll<T>(&self, mut future: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
        let context = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(output) = future.as_mut().poll(context) {
            return Poll::Ready(output);
        }
        self.rig.store.run_futures();
        if let Poll::Ready(output) = future.as_mut().poll(context) {
            return Poll::Ready(output);
        }
        self.rig.store.maintain().unwrap();
        future.poll(context)
    }
}

/// A follower whose disk gives its store another seed, and so other ids for its transactions.
fn stranger() -> Node {
    let disk = SimDisk::new(2);
    let node = Node::on(Rig { disk: disk.clone(), ..Rig::with(|options| options.disk(&disk)) }, "");
    node.replica.follow(1).unwrap();
    node
}

/// A follower has the part `a=2 b=2` of a transaction, which then ends on the leader without it.
fn away_during_the_end(leader: &Node, outcome: TransactionOutcome) -> (Node, &'static str) {
    let follower = Node::follower("");
    leader.commit("a=1");
    leader.send_part(1, "a=2 b=2");
    leader.commit_all();
    follower.catch_up(leader);
    assert_eq!((follower.rows(), follower.ends().last_stable), (pairs("a=1"), 1));
    leader.end(1, outcome);
    leader.commit("c=3");
    (follower, if outcome == Committed { "a=2 b=2 c=3" } else { "a=1 c=3" })
}

#[test]
fn a_follower_that_was_away_learns_the_outcome_from_a_marker_that_compaction_has_kept() {
    for outcome in [Committed, Aborted] {
        let leader = Node::leader("");
        let (mut follower, expected) = away_during_the_end(&leader, outcome);
        leader.topic.compact().unwrap();
        follower.catch_up(&leader);
        follower.check_settled(expected);
    }
}

#[test]
fn a_follower_that_was_away_while_a_marker_came_and_went_is_copied_afresh() {
    for outcome in [Committed, Aborted] {
        let leader = Node::leader(EAGER);
        let (mut follower, expected) = away_during_the_end(&leader, outcome);
        leader.topic.compact().unwrap();
        refused(follower.pull(&leader, ALL), ErrorKind::PositionLost, "dropped the marker");
        assert_eq!(follower.rows(), pairs("a=1"));
        follower.install(&leader, 1).unwrap();
        follower.check_settled(expected);
    }
}

#[test]
fn a_follower_that_has_passed_a_dropped_marker_is_told_so_by_a_leader_that_knows_less() {
    let (leader, mut next) = (Node::leader(EAGER), Node::follower(""));
    let follower = Node::follower("");
    leader.send_part(1, "a=1");
    follower.catch_up(&leader);
    leader.commit_all();
    leader.write_marker(id(1), Committed);
    write(&leader.topic, "b=2");
    leader.replica.lead(2).unwrap();
    write(&leader.topic, "c=3");
    [&next, &follower].into_iter().for_each(|node| node.reconcile(&leader).unwrap());
    // It never hears that any of this but the part is committed.
    next.catch_up(&leader);
    leader.commit_all();
    leader.topic.compact().unwrap();
    follower.pull(&leader, 1).unwrap();
    assert_eq!((follower.ends().written, follower.open_ids()), (3, vec![id(1)]));

    next.replica.lead(3).unwrap();
    follower.reconcile(&next).unwrap();
    // With all of the log it could be elected, and would take the commit for undecided.
    refused(follower.pull(&next, ALL), ErrorKind::PositionLost, "dropped the marker");
    next.commit_all();
    follower.install(&next, ALL).unwrap();
    assert_eq!(table(&follower.topic), pairs("a=1 b=2 c=3"));
    next.check_settled("a=1 b=2 c=3");
}

#[test]
fn a_new_replica_shows_neither_of_two_aborts_by_one_producer() {
    for settings in ["", EAGER, "segment.bytes=1KiB min.cleanable.dirty.ratio=0.9"] {
        let leader = Node::leader(settings);
        leader.commit("a=1");
        for (number, outcome) in [(1, Aborted), (2, Aborted), (3, Committed)] {
            leader.send_part(number, &format!("a=of-{number} only-{number}={:.<900}", ""));
            write(&leader.topic, &format!("b={number}"));
            leader.send_part(number, &format!("c=of-{number} only-{number}=it"));
            leader.end(number, outcome);
        }
        // Before a compaction, after one in the background, and after a full one.
        for round in 0..3 {
            let (mut shipped, mut installed) = (Node::follower(""), Node::follower(""));
            shipped.catch_up(&leader);
            installed.install(&leader, 1).unwrap();
            for node in [&mut shipped, &mut installed] {
                node.check_settled("a=of-3 b=3 c=of-3 only-3=it");
                assert_eq!(node.count_all(), 4, "{settings:?} in round {round}");
            }
            _ = if round == 0 { leader.rig.pass(MINUTE) } else { leader.topic.compact().unwrap() };
        }
    }
}

#[test]
fn a_marker_stays_for_as_long_as_an_earlier_segment_has_a_part_of_its_transaction() {
    for (outcome, expected) in [(Committed, Some("1")), (Aborted, None)] {
        let leader = Node::leader("delete.retention.ms=0 segment.bytes=1KiB");
        leader.send_part(1, "a=1");
        leader.commit(&format!("lasting={:.<600}", ""));
        for round in 0..12 {
            leader.commit(&format!("b={round:.<400}"));
            if round == 4 {
                leader.end(1, outcome);
            }
        }
        assert!(leader.rig.pass(MINUTE).messages_removed > 8);
        let follower = Node::follower("");
        follower.catch_up(&leader);
        assert_eq!(
            (value(&follower.topic, "a").as_deref(), follower.open_ids()),
            (expected, vec![])
        );
    }
}

#[test]
fn markers_from_the_bound_on_stay_however_old_they_are_and_the_others_go() {
    let mut leader = Node::leader(EAGER);
    leader.replica.set_marker_bound(Some(0)).unwrap();
    let (mut follower, expected) = away_during_the_end(&leader, Aborted);
    let late = follower.fork(1);
    late.replica.follow(1).unwrap();
    // The marker is at the follower's end.
    leader.replica.set_marker_bound(Some(follower.ends().written)).unwrap();
    leader.restart();
    leader.replica.lead(2).unwrap();
    leader.rig.pass(MINUTE);
    leader.topic.compact().unwrap();
    assert_eq!(leader.count_all(), 2);
    follower.reconcile(&leader).unwrap();
    follower.catch_up(&leader);
    follower.check_settled(expected);

    leader.replica.set_marker_bound(Some(late.ends().written + 1)).unwrap();
    leader.topic.compact().unwrap();
    late.reconcile(&leader).unwrap();
    refused(late.pull(&leader, ALL), ErrorKind::PositionLost, "dropped the marker");
    refused(Node::new("").replica.set_marker_bound(Some(0)), ErrorKind::InvalidInput, "role");
}

#[test]
fn a_truncation_that_removes_a_marker_opens_its_transaction_again() {
    for outcome in [Committed, Aborted] {
        let mut node = Node::leader(EAGER);
        node.commit("a=1");
        node.send_part(1, "a=2 b=2");
        node.commit("c=3");
        node.write_marker(id(1), outcome);
        // Nothing may rely on a marker that is not committed.
        node.topic.compact().unwrap();
        node.replica.follow(2).unwrap();
        node.replica.truncate(2, 4).unwrap();
        for _ in 0..2 {
            assert_eq!((node.open_ids(), node.ends().last_stable), (vec![id(1)], 1));
            assert_eq!((node.rows(), value(&node.topic, "b")), (pairs("a=1 c=3"), None));
            assert_eq!(node.count_all(), 4);
            node.cut_power(Keep::Nothing);
        }
        node.replica.lead(3).unwrap();
        node.end(1, outcome);
        node.check_settled(if outcome == Committed { "a=2 b=2 c=3" } else { "a=1 c=3" });
    }
}

#[test]
fn a_truncation_keeps_the_parts_below_it_and_forgets_a_transaction_that_has_none() {
    let template = Node::leader("");
    template.commit("a=1");
    template.send_part(1, "a=2 b=2");
    template.send_part(1, "c=2");
    for (offset, expected) in [(1, "a=1"), (2, "a=2"), (3, "a=2 b=2")] {
        let mut node = template.fork(offset);
        node.replica.follow(2).unwrap();
        node.replica.truncate(2, offset).unwrap();
        assert_eq!(node.open_ids(), Vec::from_iter((offset > 1).then_some(id(1))));
        node.replica.lead(3).unwrap();
        // These take the offsets that were hidden.
        node.commit("x=1 y=1 z=1");
        assert_eq!(node.rows(), pairs("a=1 x=1 y=1 z=1"));
        node.end(1, Committed);
        node.check_settled(&format!("{expected} x=1 y=1 z=1"));
    }
}

#[test]
fn a_transaction_stays_open_across_a_change_of_leader_and_the_new_one_ends_it() {
    let (mut old, mut new) = (Node::leader(""), Node::follower(""));
    old.send_part(1, "a=1");
    new.catch_up(&old);
    old.send_part(1, "lost=1");
    new.replica.lead(2).unwrap();
    new.rig.pass(MINUTE);
    assert_eq!(new.open_ids(), [id(1)]);
    new.send_part(1, "b=1");
    let early = new.replica.end_transaction(2, id(1), Committed);
    refused(early, ErrorKind::InvalidInput, "before its messages here are synced and committed");
    refused(new.replica.end_transaction(1, id(1), Aborted), ErrorKind::Fenced, "epoch");
    new.end(1, Committed);
    old.reconcile(&new).unwrap();
    old.catch_up(&new);
    [&mut old, &mut new].into_iter().for_each(|node| node.check_settled("a=1 b=1"));
}

#[test]
fn a_commit_on_replicated_queues_waits_for_every_high_watermark() {
    let (leader, follower) = (Node::leader("queues=2"), Node::follower("queues=2"));
    let (queues, copies) = (leader.topic.queues().unwrap(), follower.topic.queues().unwrap());
    queues[1].replica().lead(1).unwrap();
    copies[1].replica().follow(1).unwrap();
    let (mut transaction, expected) = (leader.rig.store.transaction(), pairs("a=1 b=1 c=1 d=1"));
    expected.iter().for_each(|(key, value)| _ = transaction.put(&leader.topic, key, value));
    let mut commit = pin!(transaction.commit_async());
    for (queue, copy) in queues.iter().zip(&copies) {
        assert!(leader.poll(commit.as_mut()).is_pending());
        catch_up(copy, queue);
        assert_eq!((leader.rows(), follower.rows()), (pairs(""), pairs("")));
        queue.replica().set_high_watermark(1, copy.offsets().unwrap().written).unwrap();
    }
    assert!(matches!(leader.poll(commit), Poll::Ready(Ok(_))));
    assert_eq!(table(&leader.topic), expected);
    copies.iter().zip(&queues).for_each(|(copy, queue)| catch_up(copy, queue));
    assert_eq!(table(&follower.topic), expected);
}

#[test]
fn a_commit_whose_high_watermark_never_comes_or_whose_leader_goes_is_aborted_everywhere() {
    for loses_role in [false, true] {
        let (mut old, mut new) = (Node::leader(""), stranger());
        old.commit("a=1");
        let mut transaction = old.rig.store.transaction();
        transaction.put(&old.topic, "a", "2");
        let mut commit = pin!(transaction.commit_async());
        assert!(old.poll(commit.as_mut()).is_pending());
        new.catch_up(&old);
        match loses_role {
            true => old.replica.follow(2).unwrap(),
            false => old.rig.clock.advance(30 * SECOND),
        }
        let Poll::Ready(Err(error)) = old.poll(commit) else { panic!("it has not failed") };
        let kind = if loses_role { ErrorKind::Fenced } else { ErrorKind::Interrupted };
        assert_eq!((error.kind(), error.outcome()), (kind, Outcome::NotWritten));

        new.replica.lead(2).unwrap();
        let [id] = new.open_ids()[..] else { panic!("its part is not there") };
        assert_eq!(old.rig.store.transaction_outcome(id).unwrap(), Some(Aborted));
        new.write_marker(id, Aborted);
        new.commit_all();
        old.reconcile(&new).unwrap();
        old.catch_up(&new);
        [&mut old, &mut new].into_iter().for_each(|node| node.check_settled("a=1"));
    }
}

#[test]
fn a_commit_whose_marker_never_left_its_leader_is_remembered_until_the_next_one_has_ended_it() {
    let (mut old, mut new) = (Node::leader(""), stranger());
    let producer = old.rig.store.init_producer("p", Duration::from_secs(900), None).unwrap();
    producer.add_queues([&old.queue]).unwrap();
    producer.submit(&old.queue, &[NewMessage::new("a", "1")], 0).unwrap().wait().unwrap();
    new.catch_up(&old);
    old.commit_all();
    producer.commit().unwrap();
    old.rig.pass(MINUTE);
    old.cut_power(Keep::Nothing);

    new.replica.lead(2).unwrap();
    old.reconcile(&new).unwrap();
    old.rig.pass(MINUTE);
    old.restart();
    old.replica.follow(2).unwrap();
    let [id] = new.open_ids()[..] else { panic!("its part is not there") };
    assert_eq!(old.rig.store.transaction_outcome(id).unwrap(), Some(Committed));
    assert_eq!(old.rows(), pairs("a=1"));
    new.commit_all();
    new.write_marker(id, Committed);
    new.commit_all();
    old.catch_up(&new);
    [&mut old, &mut new].into_iter().for_each(|node| node.check_settled("a=1"));
}

#[test]
fn a_follower_shows_no_half_of_a_transaction_while_the_rest_is_unsynced() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.send_part(1, "a=1");
    leader.commit_all();
    follower.catch_up(&leader);
    leader.send_part(1, "b=1");
    leader.send_part(2, "c=2");
    leader.end(1, Committed);
    leader.send_part(2, "d=2");
    leader.end(2, Committed);
    let unsynced = follower.replica.append(leader.replica.fetch(1, ALL).unwrap()).unwrap();
    let whole = ["", "a=1 b=1", "a=1 b=1 c=2 d=2"].map(pairs);
    assert!(whole.contains(&follower.rows()), "{:?}", follower.rows());
    unsynced.wait().unwrap();
    assert_eq!(table(&follower.topic), whole[2]);
}

#[test]
fn a_follower_that_crashes_at_any_step_of_copying_shows_each_transaction_whole_or_not_at_all() {
    let (leader, template) = (Node::leader(""), Node::follower(""));
    leader.send_part(1, "a=1 b=1");
    leader.commit_all();
    template.catch_up(&leader);
    leader.send_part(1, "c=1");
    leader.end(1, Committed);
    leader.send_part(2, "a=aborted d=aborted");
    leader.end(2, Aborted);
    leader.send_part(3, "b=open");
    leader.commit("e=1");
    let tables = ["", "a=1 b=1 c=1", "a=1 b=1 c=1 e=1"].map(pairs);
    let copies: [fn(&Node, &Node) -> _; 2] =
        [|node, leader| node.pull(leader, ALL), |node, leader| node.install(leader, 1)];
    for is_compacted in [false, true] {
        for (copy, effect) in copies.iter().zip([Effect::PowerCut(Keep::Random), Effect::Kill]) {
            for point in 0.. {
                let mut node = template.fork(point);
                node.replica.follow(1).unwrap();
                let fault = Fault::new(effect).when(|operation| operation.kind().changes_disk());
                node.disk().inject(fault.after(point));
                _ = copy(&node, &leader).and_then(|()| node.topic.compact());
                let was_struck = node.disk().counts().faults != 0;
                node.disk().heal();
                node.cut_power(Keep::Random);
                assert!(
                    tables.contains(&node.rows()),
                    "{point}, {is_compacted}: {:?}",
                    node.rows()
                );
                node.replica.follow(1).unwrap();
                node.catch_up(&leader);
                assert_eq!((&node.rows(), node.open_ids()), (&tables[2], vec![id(3)]));
                assert!(node.rig.options.verify("store", None).unwrap().is_sound());
                if !was_struck {
                    break;
                }
            }
        }
        leader.topic.compact().unwrap();
    }
}
