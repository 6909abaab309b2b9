//! Idempotent producers, and the host's value.

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{
    AppendOptions, Condition, ErrorKind, NewMessage, Outcome, ProducerSequence, Result,
};

use super::Node;
use crate::support::files_ending;
use crate::support::rig::{DAY, HOUR, Rig, offsets, pairs, refused, table, write};

/// Sends batches of two messages with the sequences 0, 2 and so on up to 12.
fn with_seven_batches(settings: &str) -> Node {
    let node = Node::new(settings);
    (0..7).for_each(|batch| _ = node.send(0, 2 * batch, 2).unwrap());
    node
}

#[track_caller]
fn assert_remembers_the_last_five(node: &Node) {
    let written = node.ends().written;
    for sequence in (4..14).step_by(2) {
        let first = u64::from(sequence);
        assert_eq!(node.send(0, sequence, 2).unwrap(), first..first + 2);
    }
    let forgotten = refused(node.send(0, 2, 2), ErrorKind::OutOfSequence, "14 is due");
    assert_eq!((forgotten.expected_sequence(), node.ends().written), (Some(14), written));
}

#[test]
fn a_retry_returns_its_first_offsets_and_writes_nothing() {
    assert_remembers_the_last_five(&with_seven_batches(""));
}

#[test]
fn producers_outlive_restarts_power_cuts_compaction_and_trims() {
    let mut node = with_seven_batches("segment.bytes=1KiB delete.retention.ms=0");
    node.cut_power(Keep::Nothing);
    assert_remembers_the_last_five(&node);
    node.restart();
    assert_remembers_the_last_five(&node);
    write(&node.topic, "sent");
    node.topic.compact().unwrap();
    node.queue.trim(15).unwrap();
    node.cut_power(Keep::Nothing);
    assert_eq!(offsets(&node.queue), [0u64; 0]);
    assert_remembers_the_last_five(&node);
}

#[test]
fn a_gap_in_the_sequence_and_an_old_epoch_are_refused() {
    let node = Node::new("");
    node.send(3, 0, 2).unwrap();
    refused(node.send(3, 3, 1), ErrorKind::OutOfSequence, "2 is due");
    refused(node.send(3, 0, 1), ErrorKind::OutOfSequence, "2 is due");
    refused(node.send(4, 2, 1), ErrorKind::OutOfSequence, "0 is due");
    assert_eq!(node.send(4, 0, 2).unwrap(), 2..4);
    refused(node.send(3, 2, 1), ErrorKind::Fenced, "has reached 4");
}

#[test]
fn a_batch_that_a_power_cut_took_is_written_by_its_retry() {
    let mut node = Node::new("durability=buffered");
    node.send(0, 0, 1).unwrap();
    node.queue.flush().unwrap();
    node.send(0, 1, 1).unwrap();
    node.cut_power(Keep::Nothing);
    let retried = node.send(0, 1, 1).unwrap().start;
    assert_eq!(offsets(&node.queue), [0, retried]);
}

#[test]
fn a_retry_after_an_unknown_outcome_stores_the_batch_once() {
    let steps = [(OperationKind::Write, ".seg"), (OperationKind::Sync, ".journal")];
    for ((kind, file), seed) in steps.into_iter().cycle().zip(0..16) {
        let mut node =
            Node::on(Rig::with(|options| options.reads(lastword::Reads::Plain)), "").fork(seed);
        node.send(0, 0, 1).unwrap();
        node.disk().inject(Fault::new(Effect::FailPartway).on(kind).path(file));
        assert_eq!(node.send(0, 1, 2).unwrap_err().outcome(), Outcome::Unknown);
        node.queue.reopen().unwrap();
        assert_eq!(node.send(0, 1, 2).unwrap(), 1..3);
        node.cut_power(Keep::Nothing);
        assert_eq!(offsets(&node.queue), [0, 1, 2]);
    }
}

#[test]
fn a_retry_of_an_append_in_several_pieces_returns_all_its_offsets() {
    let mut node = Node::new("");
    node.send(0, 0, 8000).unwrap();
    node.cut_power(Keep::Nothing);
    assert_eq!(node.send(0, 0, 8000).unwrap(), 0..8000);
}

#[test]
fn an_idle_producer_is_forgotten_and_a_busy_one_is_not() {
    let mut node = Node::new("producer.id.expiration.ms=2h");
    for sequence in 0..4 {
        node.send(0, sequence, 1).unwrap();
        node.rig.pass(HOUR);
    }
    node.rig.pass(DAY);
    node.restart();
    assert_eq!(node.send(0, 3, 1).unwrap(), 4..5);
}

#[test]
fn a_producer_that_is_new_or_forgotten_is_taken_at_any_sequence() {
    let node = Node::new("producer.id.expiration.ms=2h");
    assert_eq!(node.send(3, 5, 1).unwrap(), 0..1);
    node.rig.pass(DAY);
    assert_eq!(node.send(3, 6, 1).unwrap(), 1..2);
    assert_eq!(node.send(3, 6, 1).unwrap(), 1..2);
    refused(node.send(3, 8, 1), ErrorKind::OutOfSequence, "7 is due");
}

#[test]
fn a_new_producers_second_batch_does_not_overtake_its_first_which_failed() {
    let node = Node::new("");
    node.disk().inject(Fault::new(Effect::Fail).on(OperationKind::Create).path(".seg"));
    refused(node.send(0, 0, 1), ErrorKind::Io, "create");
    refused(node.send(0, 1, 1), ErrorKind::OutOfSequence, "0 is due");
    assert_eq!([0, 1].map(|sequence| node.send(0, sequence, 1).unwrap()), [0..1, 1..2]);
}

fn send_as(node: &Node, id: u64, sequence: u32) -> Result<u64> {
    let options = AppendOptions::default().producer(ProducerSequence { id, epoch: 0, sequence });
    let pending = node.queue.submit(&[NewMessage::new("sent", "")], options)?;
    pending.wait().map(|()| pending.offsets().start)
}

/// Those of the producers below 20 that the queue remembers. The question writes nothing, since
/// the batch's condition cannot hold.
fn remembered(node: &Node) -> Vec<u64> {
    let is_known = |id: &u64| {
        let producer = ProducerSequence { id: *id, epoch: 0, sequence: 1000 };
        let probe = NewMessage::new("absent", "").when(Condition::Offset(0));
        let refusal = node.queue.submit(&[probe], AppendOptions::default().producer(producer));
        refusal.unwrap_err().kind() == ErrorKind::OutOfSequence
    };
    (0..20).filter(is_known).collect()
}

#[test]
fn the_longest_idle_producers_are_forgotten_first() {
    let mut node = Node::new("producer.id.max=3");
    for (id, sequence) in [(9, 0), (5, 0), (7, 0), (9, 1), (1, 0)] {
        send_as(&node, id, sequence).unwrap();
    }
    assert_eq!(remembered(&node), [1, 7, 9]);
    node.cut_power(Keep::Nothing);
    assert_eq!(remembered(&node), [1, 7, 9]);
    node.topic.alter(|config| config.set("producer.id.max", "2")).unwrap();
    node.restart();
    assert_eq!(remembered(&node), [1, 9]);
    assert_eq!(send_as(&node, 9, 0).unwrap(), 0);
}

#[test]
fn the_manifest_does_not_grow_with_the_number_of_producers() {
    let mut node = Node::new("durability=buffered");
    let mut manifest_after = |ids: std::ops::Range<u64>| {
        ids.for_each(|id| _ = send_as(&node, u64::MAX - id, 0).unwrap());
        node.restart();
        node.disk().read(&files_ending(node.disk(), "/0/manifest")[0]).unwrap().len()
    };
    let (at_the_bound, at_twice_that) = (manifest_after(0..10_000), manifest_after(10_000..20_000));
    assert!(at_twice_that < at_the_bound * 11 / 10, "{at_the_bound}, {at_twice_that}");
}

#[test]
fn replicas_forget_the_same_producers_however_they_were_copied() {
    let settings = "producer.id.max=4 segment.bytes=1KiB";
    let leader = Node::leader(settings);
    let [in_step, late, installed] = [(); 3].map(|()| Node::follower(settings));
    let (mut rng, mut next) = (fastrand::Rng::with_seed(1), [0; 20]);
    for round in 0..120 {
        let id = rng.usize(..8);
        send_as(&leader, id as u64, next[id]).unwrap();
        next[id] += 1;
        leader.commit_all();
        in_step.catch_up(&leader);
        if round % 40 == 35 {
            leader.topic.compact().unwrap();
            late.catch_up(&leader);
        }
    }
    late.catch_up(&leader);
    installed.install(&leader, 1).unwrap();
    assert_eq!(remembered(&leader).len(), 4);
    for follower in [in_step, late, installed] {
        follower.replica.lead(2).unwrap();
        assert_eq!(remembered(&follower), remembered(&leader));
    }
}

#[test]
fn a_new_leader_knows_its_predecessors_producers() {
    let (old, new) = (with_seven_batches(""), Node::follower(""));
    old.replica.lead(1).unwrap();
    new.catch_up(&old);
    new.replica.lead(2).unwrap();
    assert_remembers_the_last_five(&new);
}

#[test]
fn the_hosts_latest_value_outlives_its_batch_and_is_in_no_table() {
    let mut node = Node::new("delete.retention.ms=0");
    assert_eq!(node.noted(), None);
    node.note("first");
    node.note("second");
    assert_eq!(table(&node.topic), pairs("noted=second"));
    write(&node.topic, "noted");
    node.topic.compact().unwrap();
    node.cut_power(Keep::Nothing);
    assert_eq!(offsets(&node.queue), [0u64; 0]);
    let stored = node.replica.host_value().unwrap().unwrap();
    assert_eq!((&stored.value[..], stored.end), (&b"second"[..], 2));
}

#[test]
fn the_hosts_value_is_kept_or_lost_with_its_batch() {
    let template = Node::new("durability=buffered");
    for seed in 0..30 {
        let mut node = template.fork(seed);
        (0..4).for_each(|round| node.note(&format!("{round:-<3000}")));
        node.cut_power(Keep::Random);
        assert_eq!(node.noted().as_ref(), table(&node.topic).get("noted"), "seed {seed}");
    }
}

#[test]
fn a_hosts_value_over_the_limit_is_refused() {
    let (node, large) = (Node::new(""), vec![0; (64 << 10) + 1]);
    let options = AppendOptions::default().host_value(&large);
    refused(node.queue.submit(&[NewMessage::new("a", "1")], options), ErrorKind::TooLarge, "65536");
}
