//! Each key as a register, for porcupine's checker.

use std::collections::BTreeMap;

use porcupine_rs::{Model, Operation, check_operations};

/// No value is written twice.
pub type Value = Option<u64>;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Read(Value),
    Write(Value),
    /// `has_swapped` is `None` if the outcome is unknown.
    Swap {
        from: Value,
        to: Value,
        has_swapped: Option<bool>,
    },
}

#[derive(Clone, Debug)]
struct Register;

impl Model for Register {
    type State = Value;
    type Op = Step;
    type Metadata = ();

    fn init() -> Value {
        None
    }

    fn step(state: &Value, step: &Step) -> (bool, Value) {
        match *step {
            Step::Read(value) => (value == *state, *state),
            Step::Write(value) => (true, value),
            Step::Swap { from, to, has_swapped } => {
                let is_met = from == *state;
                (has_swapped.is_none_or(|it| it == is_met), if is_met { to } else { *state })
            }
        }
    }
}

#[derive(Default)]
pub struct Keys(BTreeMap<u32, Vec<Operation<Register>>>);

impl Keys {
    /// A step with no end may take effect at any later time, or never.
    pub fn record(&mut self, key: u32, step: Step, (start, end): (i64, Option<i64>)) {
        let (call_time, return_time) = (start, end.unwrap_or(i64::MAX));
        let operation =
            Operation { client_id: None, call_time, return_time, op: step, metadata: None };
        self.0.entry(key).or_default().push(operation);
    }

    /// How many writes of the key have an unknown outcome. Each doubles the checker's work.
    pub fn doubts(&self, key: u32) -> usize {
        self.0.get(&key).into_iter().flatten().filter(|it| it.return_time == i64::MAX).count()
    }

    /// Returns the number of steps.
    pub fn check(&self) -> usize {
        for (key, history) in &self.0 {
            if !check_operations(history) {
                for Operation { call_time, return_time, op, .. } in history {
                    println!("{call_time}..{return_time}: {op:?}");
                }
                panic!("key {key} is not linearizable");
            }
        }
        self.0.values().map(Vec::len).sum()
    }
}
