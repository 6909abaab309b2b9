//! Appends, the journal, manifests, compaction, changes to topics, and the recovery of each.

use std::time::Duration;

use lastword::sim::{Effect, Keep};
use lastword::{CleanupPolicy, Durability, Reads, Routing, StoreConfig, TopicConfig};

use super::{COMPACT, FAULTS, Script, TOPIC, buffered, each_point, small, strike};
use crate::model::step::{Action, Aftermath, Change, Member, Step};
use crate::model::{Setup, World};

#[test]
fn making_a_store_survives_a_fault_at_every_step() {
    for (effect, _) in FAULTS {
        each_point(0.., |point| {
            let mut world = World::without_store(Setup { seed: point, ..Setup::default() });
            let aftermath =
                Aftermath { relapses: vec![strike(effect, point)], ..Aftermath::default() };
            world.take(&Step { action: Action::Crash, trouble: None, aftermath });
            let (mut script, struck) =
                (Script::new(small()).write("a"), world.disk.counts().faults != 0);
            for action in &script.actions {
                world.take(&action.clone().into());
            }
            script.check_it_goes_on(&mut world);
            struck
        });
    }
}

#[test]
fn a_first_append_survives_a_fault_at_every_step() {
    Script::new(small()).write("ab").strike_everywhere();
    Script::new(buffered()).write("ab").strike_everywhere();
}

#[test]
fn an_append_survives_a_fault_at_every_step() {
    Script::new(small()).write("a bc").strike_everywhere();
    Script::new(small()).write("a").then(Action::Close).write("bc").strike_everywhere();
    let plain = Setup { reads: Reads::Plain, ..Setup::default() };
    Script { setup: plain, ..Script::new(buffered()) }.write("a bc").strike_everywhere();
}

#[test]
fn a_batch_that_is_stored_in_pieces_or_queues_stays_whole() {
    Script::new(small()).write("a").write_sized("abc", 70_000).strike_everywhere();
    Script::new(small().queues(2)).write("abcd abcd").strike_everywhere();
}

/// Small tuning gives the journal files of a few batches, so these scripts go through several.
fn journaled(config: TopicConfig) -> Script {
    Script {
        setup: Setup { small_tuning: true, ..Setup::default() },
        ..Script::new(config.queues(2))
    }
}

#[test]
fn the_journal_survives_a_fault_at_every_step_of_its_files_lives() {
    let mut script = journaled(TopicConfig::default());
    // The first file is made, closed, retired and used again. Without maintenance the next two
    // fill up, and a writer retires them.
    for batch in 0..14 {
        script = script.write_sized("abcd", 300);
        script.clone().strike_everywhere();
        if batch == 3 {
            script = script.then(Action::Maintain);
            script.clone().strike_everywhere();
        }
    }
}

#[test]
fn erasing_the_journal_survives_a_fault_at_every_step() {
    for config in [TopicConfig::default(), TopicConfig::default().durability(Durability::Buffered)]
    {
        let script =
            journaled(config).write("abcd").then(Action::Flush).write("aB").then(Action::Flush);
        script.clone().then(Action::Close).strike_everywhere();
        script.clone().change(Change::Delete).strike_everywhere();
        script
            .then(Action::Advance(Duration::from_secs(60)))
            .then(Action::Maintain)
            .strike_everywhere();
    }
}

#[test]
fn the_recovery_from_the_journal_survives_a_fault_at_every_step() {
    let script =
        journaled(TopicConfig::default()).write("abcd").then(Action::Close).write("abcd aB");
    // The last operations are the frame's write and its sync. How many precede them varies.
    let last = script.operations() - 3;
    for effect in [Effect::PowerCut(Keep::Nothing), Effect::PowerCut(Keep::Random), Effect::Fail] {
        script.clone().strike_recovery(effect, [0, last]);
    }
}

#[test]
fn an_edit_of_a_manifest_survives_a_fault_at_every_step() {
    let trim = |offset| Action::Trim(TOPIC, 0, offset);
    let script = Script::new(small()).write("abc").then(trim(1)).then(trim(2));
    script.clone().strike_everywhere();
    script.clone().strike_recovery(Effect::Fail, 0..script.operations());
}

#[test]
fn a_roll_survives_a_fault_at_every_step() {
    Script::new(small()).write("abc def").strike_everywhere();
    Script::new(buffered()).write("abc def ghi").strike_everywhere();
}

#[test]
fn a_flush_of_several_segments_survives_a_fault_at_every_step() {
    Script::new(buffered()).write("abc def ghi").then(Action::Flush).strike_everywhere();
}

fn several_files_into_several() -> Script {
    Script::new(small()).write("abc def ghi adB").then(COMPACT)
}

#[test]
fn a_compaction_survives_a_fault_at_every_step() {
    several_files_into_several().strike_everywhere();
}

#[test]
fn background_compaction_of_unsynced_messages_survives_a_fault_at_every_step() {
    Script::new(buffered())
        .write("ab")
        .then(Action::Flush)
        .write("ab aB")
        .then(Action::Maintain)
        .strike_everywhere();
}

#[test]
fn a_compaction_across_a_split_survives_a_fault_at_every_step() {
    Script::new(small())
        .write("abc")
        .change(Change::Split(0))
        .write("aB")
        .then(COMPACT)
        .strike_everywhere();
}

#[test]
fn expiry_survives_a_fault_at_every_step() {
    let mut script = Script::new(small()).write("ab");
    let mut batch = script.batch("a", 10);
    batch[0].content.expires = Some(1_700_000_000_500);
    let script = script.then(Action::Append(TOPIC, None, batch));
    script.then(Action::Advance(Duration::from_secs(1))).then(Action::Maintain).strike_everywhere();
}

#[test]
fn retention_and_trimming_survive_a_fault_at_every_step() {
    let minute = Duration::from_secs(60);
    let config = buffered().cleanup_policy(CleanupPolicy::Delete).retention(Some(minute));
    let script = Script::new(config).write("abc def").then(Action::Advance(minute)).write("g");
    script.clone().then(Action::Maintain).strike_everywhere();
    script.then(Action::Trim(TOPIC, 0, 7)).strike_everywhere();
}

#[test]
fn a_commit_that_shows_after_a_kill_outlasts_a_power_cut() {
    Script::new(small())
        .write("abc")
        .then(Action::Close)
        .then(Action::Trim(TOPIC, 0, 1))
        .strike_everywhere();
}

#[test]
fn index_building_survives_a_fault_at_every_step() {
    let idle = Action::Advance(Duration::from_secs(1));
    let config = TopicConfig::default().segment_bytes(128 << 10);
    let script = Script::new(config).write_sized("abc", 11_000).then(idle.clone());
    script
        .then(Action::Maintain)
        .write_sized("ade", 11_000)
        .then(idle)
        .then(Action::Maintain)
        .strike_everywhere();
}

#[test]
fn creating_altering_and_deleting_a_topic_survive_a_fault_at_every_step() {
    Script::new(small().queues(2)).strike_everywhere();
    let script = Script::new(small().id(Some(lastword::TopicId(1)))).write("abc");
    script
        .clone()
        .change(Change::Alter(buffered().id(Some(lastword::TopicId(1))).into()))
        .strike_everywhere();
    script.change(Change::Delete).strike_everywhere();
}

#[test]
fn a_split_survives_a_fault_at_every_step() {
    Script::new(buffered()).write("abc").change(Change::Split(0)).strike_everywhere();
}

#[test]
fn a_merge_survives_a_fault_at_every_step() {
    Script::new(buffered().queues(2)).write("abcd").change(Change::Merge(0, 1)).strike_everywhere();
}

#[test]
fn adding_and_dropping_a_queue_survive_a_fault_at_every_step() {
    let mut script = Script::new(small().routing(Routing::Manual).queues(2));
    let batch = script.batch("ab", 10);
    let script = script.then(Action::Append(TOPIC, Some(1), batch)).change(Change::DropQueue(1));
    script.clone().strike_everywhere();
    script.change(Change::AddQueue(1)).strike_everywhere();
}

#[test]
fn making_a_group_and_committing_survive_a_fault_at_every_step() {
    let member = |deed| Action::Member(TOPIC, 0, deed);
    let script = Script::new(small()).write("abc").then(member(Member::Poll(1)));
    script.clone().strike_everywhere();
    let script = script.then(member(Member::Commit)).then(member(Member::Poll(1)));
    script.then(member(Member::Commit)).strike_everywhere();
}

#[test]
fn a_close_survives_a_fault_at_every_step() {
    Script::new(buffered()).write("abc def").then(Action::Close).strike_everywhere();
    Script::new(small()).write_sized("abc", 11_000).then(Action::Close).strike_everywhere();
}

#[test]
fn the_recovery_of_a_tail_survives_a_fault_at_every_step() {
    let script =
        Script::new(buffered()).write("a").then(Action::Flush).write("bc def").then(Action::Flush);
    script.clone().strike_recovery(Effect::Kill, [0]);
    script.clone().strike_recovery(Effect::Fail, [0]);
    script.strike_recovery(Effect::PowerCut(Keep::Random), 0..3);
}

#[test]
fn a_recovery_that_was_put_off_survives_a_fault_at_every_step() {
    let config = StoreConfig::default().unsynced_max_bytes(32 << 10);
    let script = Script { setup: Setup { config, ..Setup::default() }, ..Script::new(buffered()) };
    let script = script.write("a").then(Action::Flush).write("bc ade").then(Action::Crash);
    let (world, _) = script.clone().then(Action::Flush).prepare(0);
    assert!(world.recovery_put_off);
    script.clone().write("f").strike_everywhere();
    for action in [Action::Maintain, COMPACT, Action::Close, Action::Trim(TOPIC, 0, 2)] {
        script.clone().then(action).strike_everywhere();
    }
    script.change(Change::Split(0)).strike_everywhere();
}

/// Every step of the compaction with every step of its recovery is too slow for each run.
#[test]
fn the_recovery_of_a_compaction_survives_a_fault_at_every_step() {
    let script = several_files_into_several();
    let operations = script.operations();
    let stride = if std::env::var_os("LASTWORD_SIM_SECONDS").is_some() { 1 } else { 17 };
    script.strike_recovery(Effect::PowerCut(Keep::Random), (0..operations).step_by(stride));
}
