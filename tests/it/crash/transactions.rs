//! Transactions. After each fault the model finds every one whole or absent, with its offsets, and
//! finds nothing undecided but what a producer has open.

use std::time::Duration;

use lastword::TransactionOutcome::{Aborted, Committed};
use lastword::sim::{self, Effect, Keep};
use lastword::{Condition, StoreConfig, TopicConfig};

use super::{COMPACT, Script, TOPIC, buffered, small};
use crate::model::step::{Action, Change, Member, Name, Operation, Request};
use crate::model::{INPUT, Setup};

const OTHER: Name = "u";
const TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for the job that syncs markers.
const SETTLE: Action = Action::Advance(Duration::from_millis(100));

impl Script {
    fn with_topic(self, name: Name, config: TopicConfig) -> Self {
        self.then(Action::Change(name, Change::Create(config.into())))
    }

    fn writes(&mut self, name: Name, keys: &str) -> Vec<Operation> {
        let write = |draft| Operation { name, queue: None, draft, is_write: true };
        self.batch(keys, 100).into_iter().map(write).collect()
    }

    /// Commits a transaction in the first topic alone.
    fn transact(mut self, keys: &str) -> Self {
        let operations = self.writes(TOPIC, keys);
        self.then(Action::Transact(operations, None))
    }

    /// Commits a transaction in both topics, with an offset.
    fn transact_widely(mut self, keys: &str) -> Self {
        let operations = [self.writes(TOPIC, keys), self.writes(OTHER, keys)].concat();
        let offset = Some(self.serial);
        self.then(Action::Transact(operations, offset))
    }

    fn request(self, request: Request) -> Self {
        self.then(Action::Producer(0, request))
    }

    fn send(mut self, name: Name, keys: &str) -> Self {
        let batch = self.batch(keys, 100);
        self.request(Request::Send(name, 0, batch))
    }
}

/// A synced topic, a relaxed one, and one for offsets.
fn three_topics(queues: u32) -> Script {
    Script::new(small().queues(queues)).with_topic(OTHER, buffered()).with_topic(INPUT, small())
}

fn open_transaction() -> Script {
    let script = three_topics(1).request(Request::Start(TIMEOUT));
    script.send(TOPIC, "ab").send(OTHER, "a").request(Request::Offset(2))
}

#[test]
fn a_first_transaction_survives_a_fault_at_every_step() {
    Script::new(small()).transact("a").sampled().strike_everywhere();
}

#[test]
fn a_transaction_across_queues_topics_and_offsets_survives_a_fault_at_every_step() {
    three_topics(2).transact_widely("ab").transact_widely("aBcd").strike_everywhere();
}

#[test]
fn a_transaction_that_rests_on_an_unsynced_message_survives_a_fault_at_every_step() {
    let mut script = Script::new(buffered()).with_topic(OTHER, small()).transact("b").write("a");
    let (mut check, mut writes) = (script.writes(TOPIC, "a"), script.writes(OTHER, "a"));
    (check[0].is_write, check[0].draft.condition) = (false, Some(Condition::Offset(2)));
    writes.append(&mut check);
    script.then(Action::Transact(writes, None)).strike_everywhere();
}

#[test]
fn a_consumers_transaction_survives_a_fault_at_every_step() {
    let mut script = Script::new(small()).write("abcde").with_topic(OTHER, small()).transact("f");
    let (poll, writes) = (Action::Member(TOPIC, 0, Member::Poll(1)), script.writes(OTHER, "ab"));
    script.then(poll).then(Action::TransactAsMember(TOPIC, 0, writes)).strike_everywhere();
}

/// Without mapped tails each marker is an operation of its own. So these are also the crashes after
/// the decision, with none, one and two of the three markers written.
#[test]
fn the_recovery_of_a_commit_with_half_of_its_markers_survives_a_fault_at_every_step() {
    let setup = Setup { mapped_tails: false, ..Setup::default() };
    let script = Script { setup, ..Script::new(small().queues(3)) };
    let script =
        script.transact("abcdefgh").then(SETTLE).then(Action::Maintain).transact("Abcdefgh");
    script.clone().strike_everywhere();
    let last = script.operations() - 1;
    script.sampled().strike_recovery(Effect::Kill, [last - 1]);
}

#[test]
fn the_recovery_of_a_commit_that_has_lost_a_part_survives_a_fault_at_every_step() {
    // A part of this size is synced in place, and so apart from the record.
    let setup = Setup { small_tuning: true, ..Setup::default() };
    let mut script = Script { setup, ..Script::new(small().queues(2)) }.transact("abcd");
    let write = |draft| Operation { name: TOPIC, queue: None, draft, is_write: true };
    let writes = script.batch("abcd", 2000).into_iter().map(write).collect();
    let script = script.then(Action::Transact(writes, None));
    script.clone().strike_everywhere();
    let middle = script.operations() * 3 / 4;
    script.sampled().strike_recovery(Effect::PowerCut(Keep::Nothing), [middle]);
}

/// After a kill the parts are only in the page cache, and their queues' recoveries are put off.
#[test]
fn a_commit_that_a_recovery_has_found_outlasts_a_power_cut_at_every_step() {
    let config = StoreConfig::default().unsynced_max_bytes(32 << 10);
    let setup = Setup { config, ..Setup::default() };
    let script = Script { setup, ..Script::new(buffered().queues(2)) }.transact("abcd");
    let script = script.transact("abcdefgh");
    let (mut world, action) = script.prepare(0);
    let is_sync = |it: &sim::Operation| it.path().extension().is_some_and(|it| it == "journal");
    let sync = world.operations_of(&action).iter().position(is_sync).unwrap();
    script.strike_recovery(Effect::Kill, [sync as u64]);
}

#[test]
fn syncing_markers_and_reusing_a_record_survive_a_fault_at_every_step() {
    let script =
        Script::new(small().queues(2)).transact("abcd").then(SETTLE).then(Action::Maintain);
    script.clone().strike_everywhere();
    script.transact("aBcD").strike_everywhere();
}

#[test]
fn a_producers_writes_survive_a_fault_at_every_step() {
    let script = Script::new(buffered()).request(Request::Start(TIMEOUT)).send(TOPIC, "a");
    script.send(TOPIC, "bc").strike_everywhere();
}

#[test]
fn a_producers_commit_survives_a_fault_at_every_step() {
    open_transaction().request(Request::End(Committed)).strike_everywhere();
}

#[test]
fn an_end_and_the_epoch_that_it_starts_survive_a_fault_at_every_step_together() {
    open_transaction().request(Request::EndEpoch(Committed)).strike_everywhere();
    let script = Script::new(small()).request(Request::Start(TIMEOUT)).send(TOPIC, "a");
    script.request(Request::EndEpoch(Aborted)).strike_everywhere();
}

#[test]
fn an_abort_a_fence_and_a_timeout_survive_a_fault_at_every_step() {
    let script = Script::new(small()).write("a").request(Request::Start(TIMEOUT)).send(TOPIC, "Ab");
    script.clone().request(Request::End(Aborted)).strike_everywhere();
    script.clone().request(Request::Start(TIMEOUT)).strike_everywhere();
    script.then(Action::Advance(TIMEOUT)).then(Action::Maintain).sampled().strike_everywhere();
}

#[test]
fn the_compaction_of_aborted_messages_and_markers_survives_a_fault_at_every_step() {
    let script = Script::new(small()).transact("ab").request(Request::Start(TIMEOUT));
    // The aborted transaction spans segments, and an open one follows it.
    let script =
        script.send(TOPIC, "aB").write("cd").send(TOPIC, "C").request(Request::End(Aborted));
    script.transact("d").send(TOPIC, "a").then(COMPACT).sampled().strike_everywhere();
}

#[test]
fn a_split_and_a_merge_behind_unsynced_markers_survive_a_fault_at_every_step() {
    Script::new(small()).transact("abc").change(Change::Split(0)).sampled().strike_everywhere();
    Script::new(buffered().queues(2))
        .transact("abcd")
        .change(Change::Merge(0, 1))
        .sampled()
        .strike_everywhere();
}
