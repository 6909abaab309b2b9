//! Random histories of writes, splits, merges, compactions and changes of members.

use fastrand::Rng;
use lastword::{AckMode, ConsumerOptions};

use super::*;
use crate::support::rig::{table, write};

const NAMES: [&str; 3] = ["a", "b", "c"];

struct World {
    rig: Rig,
    topic: Topic,
    random: Rng,
    role: fn(ConsumerOptions, &str) -> ConsumerOptions,
    members: [Option<Consumer>; 3],
    sink: Sink,
}

impl World {
    fn new(seed: u64, role: fn(ConsumerOptions, &str) -> ConsumerOptions) -> Self {
        let rig = Rig::new();
        let topic = with_group(&rig, "queues=3");
        let (members, sink) = Default::default();
        Self { rig, topic, random: Rng::with_seed(seed), role, members, sink }
    }

    fn change_topic(&mut self) {
        let mut open = self.topic.lineage().unwrap();
        open.retain(|queue| queue.children.is_empty());
        open.sort_by_key(|queue| queue.hash_range.start);
        let at = self.random.usize(..open.len());
        match (self.random.u8(..12), open.get(at + 1)) {
            (0, _) => _ = self.topic.split(open[at].queue).unwrap(),
            (1, Some(next)) => _ = self.topic.merge(open[at].queue, next.queue).unwrap(),
            (2, _) => _ = self.topic.compact().unwrap(),
            _ => {
                let mut word = || match (self.random.u8(..20), self.random.u8(..)) {
                    (key, ..50) => format!("k{key}"),
                    (key, value) => format!("k{key}={value}"),
                };
                write(&self.topic, &[word(), word(), word()].join(" "));
            }
        }
    }

    fn join(&mut self, at: usize) {
        self.members[at] = Some((self.role)(self.topic.consumer(), NAMES[at]).open().unwrap());
    }

    fn poll(&mut self, at: usize, max: usize) -> Vec<Message> {
        let Some(member) = &mut self.members[at] else { return Vec::new() };
        let messages = take(member, max);
        messages.iter().rev().for_each(|message| member.ack(message.as_ref()));
        messages
    }

    /// Lets all members read and commit to the end.
    fn finish(mut self, apply: fn(&mut Sink, &[Message])) {
        self.members.iter().position(Option::is_none).into_iter().for_each(|at| self.join(at));
        self.rig.clock.advance(GRACE);
        let busy = |it: &Consumer| states(it).contains(&QueueState::Waiting);
        let mut idle_rounds = 0;
        for _ in 0..999 {
            let waiting = self.members.iter().flatten().any(busy);
            idle_rounds = if waiting { 0 } else { idle_rounds + 1 };
            if idle_rounds == 4 {
                break;
            }
            for at in 0..3 {
                let messages = self.poll(at, 999);
                apply(&mut self.sink, &messages);
                self.members[at].iter_mut().for_each(|member| _ = member.commit());
            }
        }
        assert_eq!(self.sink.table, table(&self.topic));
    }
}

const ROLES: [fn(ConsumerOptions, &str) -> ConsumerOptions; 4] = [
    |options, name| options.join("team", name),
    |options, name| options.join("team", name).ack_mode(AckMode::Explicit),
    |options, name| options.join_checkpoint_group("readers", name),
    |options, name| options.join_checkpoint_group("readers", name).ack_mode(AckMode::Explicit),
];

#[test]
fn members_that_commit_what_they_poll_see_each_key_move_only_forwards() {
    for seed in 0..48 {
        println!("seed {seed}");
        let mut world = World::new(seed, ROLES[seed as usize % 4]);
        for _ in 0..150 {
            let at = world.random.usize(..3);
            match world.random.u8(..10) {
                0 if world.members[at].is_none() => world.join(at),
                0 => world.members[at].take().unwrap().close().unwrap(),
                1..5 => world.change_topic(),
                _ => {
                    let messages = world.poll(at, 4);
                    world.sink.apply(&messages);
                    world.members[at].iter_mut().for_each(|member| member.commit().unwrap());
                }
            }
        }
        world.finish(Sink::apply);
    }
}

#[test]
fn members_that_crash_and_seldom_commit_repeat_messages_but_end_with_the_table() {
    for seed in 0..24 {
        println!("seed {seed}");
        let mut world = World::new(seed, ROLES[seed as usize % 4]);
        for _ in 0..200 {
            let at = world.random.usize(..3);
            match world.random.u8(..60) {
                0 => {
                    world.topic = world.rig.cut_power();
                    world.members = Default::default();
                }
                1..3 => world.rig.clock.advance(GRACE),
                3..5 => world.members[at] = None,
                5..11 => world.join(at),
                11..15 => world.members[at].iter_mut().for_each(|member| _ = member.commit()),
                15..35 => world.change_topic(),
                _ => {
                    let messages = world.poll(at, 6);
                    world.sink.apply_again(&messages);
                }
            }
        }
        world.finish(Sink::apply_again);
    }
}
