//! Exhaustive crash points: each kind of fault at every I/O step of each protocol.

use std::time::Duration;

use lastword::sim::{Effect, Keep};
use lastword::{CleanupPolicy, Durability, Reads, Routing, StoreConfig, TopicConfig};

use crate::model::content::{Content, Draft, marked_value};
use crate::model::step::{Action, Aftermath, Change, Ending, Member, Step, Trouble};
use crate::model::{Setup, World};

const TOPIC: &str = "t";
const COMPACT: Action = Action::Compact(TOPIC, u64::MAX);

/// Each fault, with how the store then comes to its recovery.
const FAULTS: [(Effect, Ending); 7] = [
    (Effect::PowerCut(Keep::Nothing), Ending::Reopen),
    (Effect::PowerCut(Keep::Random), Ending::Reopen),
    (Effect::Kill, Ending::Reopen),
    (Effect::Fail, Ending::Reopen),
    (Effect::FailPartway, Ending::Kill),
    (Effect::Fail, Ending::PowerCut(Keep::Random)),
    (Effect::Full, Ending::Close),
];

/// A short history, whose last action is the one under test.
#[derive(Clone, Default)]
struct Script {
    setup: Setup,
    actions: Vec<Action>,
    serial: u64,
}

fn small() -> TopicConfig {
    TopicConfig::default().segment_bytes(1024).delete_retention(Duration::ZERO)
}

fn buffered() -> TopicConfig {
    small().durability(Durability::Buffered)
}

fn strike(effect: Effect, after: u64) -> Trouble {
    Trouble::Strike { effect, after, times: 1 }
}

impl Script {
    fn new(config: TopicConfig) -> Self {
        Self::default().change(Change::Create(config.into()))
    }

    fn then(mut self, action: Action) -> Self {
        self.actions.push(action);
        self
    }

    fn change(self, change: Change) -> Self {
        self.then(Action::Change(TOPIC, change))
    }

    /// A batch with a message for each letter: a value for a small one, a delete for a capital.
    fn batch(&mut self, keys: &str, padding: usize) -> Vec<Draft> {
        let draft = |letter: u8| {
            self.serial += 1;
            let key = Some(vec![letter.to_ascii_lowercase()]);
            let value = letter.is_ascii_lowercase().then(|| marked_value(self.serial, padding));
            let content =
                Content { key, value, timestamp: self.serial as i64, ..Content::default() };
            Draft { content, condition: None }
        };
        keys.bytes().map(draft).collect()
    }

    /// Appends a batch for each word.
    fn write_sized(mut self, words: &str, padding: usize) -> Self {
        for keys in words.split(' ') {
            let batch = self.batch(keys, padding);
            self.actions.push(Action::Append(TOPIC, None, batch));
        }
        self
    }

    fn write(self, words: &str) -> Self {
        self.write_sized(words, 200)
    }

    /// Plays it up to its last action, which it returns.
    fn prepare(&self, seed: u64) -> (World, Action) {
        let mut world = World::new(Setup { seed, ..self.setup });
        let (last, before) = self.actions.split_last().unwrap();
        for action in before {
            let ending =
                if matches!(action, Action::Crash) { Ending::Kill } else { Ending::Reopen };
            let aftermath = Aftermath { ending, ..Aftermath::default() };
            world.take(&Step { action: action.clone(), trouble: None, aftermath });
        }
        (world, last.clone())
    }

    /// Strikes the last action at each of its operations, with each fault.
    fn strike_everywhere(mut self) {
        let append = Action::Append(TOPIC, None, self.batch("ab", 10));
        for (effect, ending) in FAULTS {
            let aftermath =
                Aftermath { appends: vec![append.clone()], ending, ..Aftermath::default() };
            each_point(|point| {
                let (mut world, action) = self.prepare(point);
                let step = Step {
                    action,
                    trouble: Some(strike(effect, point)),
                    aftermath: aftermath.clone(),
                };
                let _case = Case(format!("{effect:?} at operation {point}, then {ending:?}"));
                let struck = world.take(&step);
                self.check_it_goes_on(&mut world);
                struck
            });
        }
    }

    /// Stops the last action with `effect` at each of `points`, and for each strikes the recovery
    /// at each of its operations.
    fn strike_recovery(mut self, effect: Effect, points: impl IntoIterator<Item = u64>) {
        for point in points {
            for (relapse, _) in [FAULTS[1], FAULTS[2], FAULTS[3]] {
                each_point(|later| {
                    let (mut world, action) = self.prepare(point);
                    let relapses = vec![strike(relapse, later)];
                    let aftermath =
                        Aftermath { ending: Ending::Kill, relapses, ..Aftermath::default() };
                    let _case = Case(format!("{effect:?} at {point}, then {relapse:?} at {later}"));
                    assert!(world.take(&Step {
                        action,
                        trouble: Some(strike(effect, point)),
                        aftermath
                    }));
                    let struck = world.disk.counts().faults == 2;
                    self.check_it_goes_on(&mut world);
                    struck
                });
            }
        }
    }

    /// What a recovery has shown must outlast a power cut, and so must the next append.
    fn check_it_goes_on(&mut self, world: &mut World) {
        let cut = |keep| {
            let aftermath = Aftermath { ending: Ending::PowerCut(keep), ..Aftermath::default() };
            Step { action: Action::Crash, trouble: None, aftermath }
        };
        if world.disk.counts().power_cuts == 0 {
            world.take(&cut(Keep::Nothing));
        }
        if let Some(queue) = world.some_queue(TOPIC) {
            world.take(&Action::Append(TOPIC, queue, self.batch("a", 10)).into());
            world.take(&cut(Keep::Random));
        }
    }

    /// The number of operations that the last action makes.
    fn operations(&self) -> u64 {
        let (mut world, action) = self.prepare(0);
        world.operations_of(&action)
    }
}

/// Runs `case` for points 0, 1, 2 and so on, until one is past the last operation.
fn each_point(mut case: impl FnMut(u64) -> bool) {
    assert!((0..).take_while(|point| case(*point)).count() > 0, "no operation was struck");
}

/// Names the case in which a check fails.
struct Case(String);

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the case of {}", self.0);
        }
    }
}

#[test]
fn making_a_store_survives_a_fault_at_every_step() {
    for (effect, _) in FAULTS {
        each_point(|point| {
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
