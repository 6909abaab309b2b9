//! The experiments. Each runs its contenders one after another, and checks all their answers.

mod batches;
mod beside;
mod clients;
mod compaction;
mod crowd;
mod failover;
mod gets;
mod history;
mod http;
mod latency;
mod limit;
mod log;
mod ranges;
mod scale;
mod segments;
pub mod step;
mod table;
mod transactions;
mod uncompacted;
mod updates;

use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use crate::contenders::{Contender, Who};
use crate::machine;
use crate::results::Results;
use crate::servers::lastword;
use crate::workload::{Digest, Shape, Workload, mix};

const BATCH: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Experiment {
    /// Batched appends and reads: targets 1 and 5.
    Log,
    /// Single appends: target 2.
    Single,
    /// Synced appends: targets 3 and 4.
    Synced,
    /// Compaction: targets 6 and 14.
    Compact,
    /// Loading, gets and scans: targets 7, 8 and 9.
    Table,
    /// Latency during compaction: target 10.
    Latency,
    /// 10W: targets 11, 12 and 13.
    Scale,
    /// Hot keys: target 15.
    Hot,
    /// 1 KiB values, and 64 queues.
    Shapes,
    /// E in synced batches, on 8, 64 and 1,000 queues: target 16.
    Batches,
    /// The bytes that the device writes for synced batches: target 17.
    Device,
    /// Loading E and answering the first gets: target 18.
    Load,
    /// Gets beside a flat-out writer: target 19.
    Beside,
    /// Get then put, and put if absent: target 20.
    Updates,
    /// Random gets in E, plain and with lz4: target 21.
    Gets,
    /// The processor time for many segments: target 22.
    Segments,
    /// Disk use with 5,000 synced queues: target 23.
    Crowd,
    /// Prefixes of E, with an ordered index: target 26.
    Ranges,
    /// Transactions on two keys of E: target 27.
    Transactions,
    /// Gets and puts through a server, beside etcd: target 28.
    Http,
    /// The same through three nodes: target 29.
    Cluster,
    /// The kill of a leader: target 30.
    Failover,
    /// Keys' histories in E.
    History,
}

pub struct Bench {
    pub dir: PathBuf,
    pub scale: f64,
    /// Those that may run. Empty for all.
    pub contenders: Vec<Who>,
    /// `None` until it is built.
    pub binary: Option<PathBuf>,
    pub round: usize,
    pub results: Results,
}

impl Bench {
    pub fn run(&mut self, experiment: Experiment) -> Result<()> {
        match experiment {
            Experiment::Log => log::batched(self),
            Experiment::Single => log::single(self),
            Experiment::Synced => log::synced(self),
            Experiment::Compact => compaction::whole(self),
            Experiment::Table => table::run(self),
            Experiment::Latency => latency::run(self),
            Experiment::Scale => scale::run(self),
            Experiment::Hot => compaction::hot(self),
            Experiment::Shapes => log::large(self)
                .and_then(|()| compaction::large(self))
                .and_then(|()| table::wide(self)),
            Experiment::Batches => batches::rates(self),
            Experiment::Device => batches::device_bytes(self),
            Experiment::Load => gets::first(self),
            Experiment::Beside => beside::run(self),
            Experiment::Updates => updates::run(self),
            Experiment::Gets => gets::random(self),
            Experiment::Segments => segments::run(self),
            Experiment::Crowd => crowd::run(self),
            Experiment::Ranges => ranges::run(self),
            Experiment::Transactions => transactions::run(self),
            Experiment::Http => http::run(self, 1),
            Experiment::Cluster => http::run(self, 3),
            Experiment::Failover => failover::run(self),
            Experiment::History => history::run(self),
        }
    }

    /// It is built when it is first needed.
    fn binary(&mut self) -> Result<PathBuf> {
        let binary = self.binary.take().map_or_else(lastword::build, Ok)?;
        Ok(self.binary.insert(binary).clone())
    }

    fn w(&self) -> Workload {
        Workload::w(self.scale)
    }

    fn e(&self) -> Workload {
        Workload::e(self.scale)
    }

    /// As many bytes as W, and as many updates of each key, in values of 1 KiB.
    fn large(&self) -> Workload {
        Workload { shape: Shape::Random(1024), ..Workload::w(self.scale / 9.0) }
    }

    /// Those of `all` that may run, starting with another in each round.
    fn among(&self, all: &[Who]) -> Vec<Who> {
        let allowed = |who: &&Who| {
            who.is_available() && (self.contenders.is_empty() || self.contenders.contains(who))
        };
        let mut contenders: Vec<_> = all.iter().filter(allowed).copied().collect();
        let turn = self.round % contenders.len().max(1);
        contenders.rotate_left(turn);
        contenders
    }

    /// An empty directory, on a machine that is ready to write `bytes`.
    fn fresh(&self, bytes: u64) -> Result<TempDir> {
        machine::warm(&self.dir, bytes)?;
        Ok(tempfile::tempdir_in(&self.dir)?)
    }
}

fn load(contender: &dyn Contender, workload: &Workload) -> Result<()> {
    workload.feed(0..workload.messages, BATCH, |rows| contender.append(rows))
}

/// The ids of `count` keys drawn at random: from the workload's own, or from those after them.
fn draw(workload: &Workload, count: u64, first: u64) -> impl Iterator<Item = u64> + use<> {
    let keys = workload.keys;
    (0..count).map(move |number| first + mix(!number) % keys)
}

/// The seconds that `count` gets take once caches are warm, with their answers.
fn time_gets(
    contender: &dyn Contender,
    workload: &Workload,
    count: u64,
    first: u64,
) -> Result<(f64, Digest)> {
    let keys = || draw(workload, count, first).map(|id| workload.key(id));
    contender.get(&mut keys())?;
    machine::timed(|| contender.get(&mut keys()))
}
