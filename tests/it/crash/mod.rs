//! Exhaustive crash points: each kind of fault at every I/O step of each protocol.

mod storage;
mod transactions;

use std::time::Duration;

use lastword::sim::{Effect, Keep};
use lastword::{Durability, TopicConfig};

use crate::model::content::{Content, Draft, marked_value};
use crate::model::step::{Action, Aftermath, Change, Ending, Step, Trouble};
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
    /// Whether its operations take turns at the faults, instead of meeting each.
    is_sampled: bool,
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

    /// Is for one that is too slow for each run. A long run still strikes it everywhere.
    fn sampled(self) -> Self {
        Self { is_sampled: std::env::var_os("LASTWORD_SIM_SECONDS").is_none(), ..self }
    }

    /// The operations that the fault with this index strikes.
    fn points(&self, fault: usize) -> impl Iterator<Item = u64> + use<> {
        let stride = if self.is_sampled { 3 } else { 1 };
        ((fault % stride) as u64..).step_by(stride)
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
        for (index, (effect, ending)) in FAULTS.into_iter().enumerate() {
            let aftermath =
                Aftermath { appends: vec![append.clone()], ending, ..Aftermath::default() };
            each_point(self.points(index), |point| {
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
            for (index, &(relapse, _)) in FAULTS[1..4].iter().enumerate() {
                each_point(self.points(index), |later| {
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
        if self.actions.iter().any(Action::is_transactional) {
            world.verify();
        }
    }

    /// The number of operations that the last action makes.
    fn operations(&self) -> u64 {
        let (mut world, action) = self.prepare(0);
        world.operations_of(&action).len() as u64
    }
}

/// Runs `case` for each of `points`, until one is past the last operation.
fn each_point(points: impl Iterator<Item = u64>, mut case: impl FnMut(u64) -> bool) {
    assert!(points.take_while(|point| case(*point)).count() > 0, "no operation was struck");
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
