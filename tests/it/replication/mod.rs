//! What a broker needs: roles, the high watermark, copying, truncation, installs and producers.

mod copying;
mod discard;
mod futures;
mod hosting;
mod install;
mod lineage;
mod producers;
mod retries;
mod roles;
#[cfg(feature = "cli")]
mod serialization;
mod simulation;
mod transactions;
mod truncation;

use std::ops::Range;

use lastword::sim::{Keep, SimDisk};
use lastword::{
    AppendOptions, NewMessage, Offsets, ProducerSequence, Queue, Replica, Result, Shipment, Topic,
    TopicId,
};

use crate::support::rig::{Rig, config, write};

const ALL: usize = usize::MAX;

/// One machine, with its replica of the topic "t".
struct Node {
    rig: Rig,
    topic: Topic,
    queue: Queue,
    replica: Replica,
}

impl Node {
    fn new(settings: &str) -> Self {
        Self::on(Rig::new(), settings)
    }

    fn on(rig: Rig, settings: &str) -> Self {
        let topic = rig.store.create_topic("t", config(settings).id(Some(TopicId(7)))).unwrap();
        Self::with(rig, topic)
    }

    fn with(rig: Rig, topic: Topic) -> Self {
        let queue = topic.queue(0).unwrap();
        Self { rig, topic, replica: queue.replica(), queue }
    }

    fn leader(settings: &str) -> Self {
        let node = Self::new(settings);
        node.replica.lead(1).unwrap();
        node
    }

    fn follower(settings: &str) -> Self {
        let node = Self::new(settings);
        node.replica.follow(1).unwrap();
        node
    }

    /// Opens the store again after a close or a crash.
    fn open(&mut self) {
        self.topic = self.rig.open();
        self.queue = self.topic.queue(0).unwrap();
        self.replica = self.queue.replica();
    }

    fn restart(&mut self) {
        self.rig.store.close().unwrap();
        self.open();
    }

    fn cut_power(&mut self, keep: Keep) {
        self.rig.disk.cut_power(keep);
        self.open();
    }

    /// Another machine with a copy of this one's disk, as a kill would leave it.
    fn fork(&self, seed: u64) -> Self {
        self.on_disk(self.disk().fork(seed))
    }

    fn on_disk(&self, disk: SimDisk) -> Self {
        let (options, clock) = (self.rig.options.clone().disk(&disk), self.rig.clock.clone());
        let rig = Rig { store: options.open("store").unwrap(), disk, clock, options };
        let topic = rig.store.topic("t").unwrap();
        Self::with(rig, topic)
    }

    fn disk(&self) -> &SimDisk {
        &self.rig.disk
    }

    fn ends(&self) -> Offsets {
        self.queue.offsets().unwrap()
    }

    /// Appends one batch, and commits all that is written in every queue.
    fn commit(&self, batch: &str) {
        write(&self.topic, batch);
        self.commit_all();
    }

    fn commit_all(&self) {
        for replica in self.topic.queues().unwrap().iter().map(Queue::replica) {
            replica.set_high_watermark(replica.epoch(), u64::MAX).unwrap();
        }
    }

    /// Appends `count` messages as a batch of producer 9.
    fn send(&self, epoch: u16, sequence: u32, count: usize) -> Result<Range<u64>> {
        let (value, producer) = (sequence.to_string(), ProducerSequence { id: 9, epoch, sequence });
        let messages = vec![NewMessage::new("sent", &value); count];
        let pending = self.queue.submit(&messages, AppendOptions::default().producer(producer))?;
        pending.wait().map(|()| pending.offsets())
    }

    /// Appends a message with a value of the host's.
    fn note(&self, value: &str) {
        let options = AppendOptions::default().host_value(value.as_bytes());
        self.queue.submit(&[NewMessage::new("noted", value)], options).unwrap().wait().unwrap();
    }

    fn noted(&self) -> Option<String> {
        let stored = self.replica.host_value().unwrap();
        stored.map(|stored| String::from_utf8(stored.value.to_vec()).unwrap())
    }

    /// Copies one shipment of at most `max_bytes`.
    fn pull(&self, leader: &Self, max_bytes: usize) -> Result<()> {
        pull(&self.queue, &leader.queue, max_bytes)
    }

    /// Copies all that the leader has, an append at a time.
    fn catch_up(&self, leader: &Self) {
        catch_up(&self.queue, &leader.queue);
    }

    /// Replaces all that it holds with all that the leader has.
    fn install(&self, leader: &Self, max_bytes: usize) -> Result<()> {
        let mut install = self.replica.install(sent(&leader.replica.export(max_bytes)?))?;
        while install.end() < leader.ends().written {
            let next = leader.replica.fetch(install.end(), max_bytes)?;
            install = install.append(sent(&next))?;
        }
        install.finish()
    }

    /// Follows a new leader, and truncates to where their logs agree.
    fn reconcile(&self, leader: &Self) -> Result<()> {
        let epoch = leader.replica.epoch();
        self.replica.follow(epoch)?;
        loop {
            let last = self.replica.end_of_epoch(u32::MAX)?.epoch;
            let theirs = leader.replica.end_of_epoch(last)?;
            let ours = self.replica.end_of_epoch(theirs.epoch)?;
            self.replica.truncate(epoch, theirs.end.min(ours.end))?;
            if theirs.epoch == ours.epoch {
                return Ok(());
            }
        }
    }
}

/// A shipment as it comes off the wire.
fn sent(shipment: &Shipment) -> Shipment {
    Shipment::from_bytes(&shipment.to_bytes()).unwrap()
}

fn pull(follower: &Queue, leader: &Queue, max_bytes: usize) -> Result<()> {
    let shipment = leader.replica().fetch(follower.offsets()?.written, max_bytes)?;
    follower.replica().append(sent(&shipment))?.wait()
}

fn catch_up(follower: &Queue, leader: &Queue) {
    pull(follower, leader, 1).unwrap();
    while follower.offsets().unwrap().written < leader.offsets().unwrap().written {
        pull(follower, leader, 1).unwrap();
    }
}
