//! openraft's own suites, on the storage in a host table.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use lastword::sim::{SimClock, SimDisk};
use lastword::{Bytes, Store};
use openraft::testing::log::{ApplicationStoreBuilder, ApplicationSuite, StoreBuilder, Suite};
use openraft::{AsyncRuntime, EntryPayload, Membership, StorageError};

use crate::cluster::consensus::storage::{Log, Machine, Stored, Writer};
use crate::cluster::consensus::types::{Entry, Outcome, Proposal, Runtime, Types};
use crate::cluster::host::{Accepted, Job, Platform, Stream};
use crate::cluster::metadata::{Applied, Command, TopologyCommand, Versioned};
use crate::cluster::peer::{Peers, PeersConfig, Stage};
use crate::cluster::{Error, Host, JobLength, MemberId, NodeId};

impl From<u64> for MemberId {
    fn from(number: u64) -> Self {
        Self { node: NodeId(number as u32), incarnation: number }
    }
}

impl PartialEq for Outcome {
    fn eq(&self, other: &Self) -> bool {
        postcard::to_stdvec(self) == postcard::to_stdvec(other)
    }
}

impl Eq for Outcome {}

/// Runs jobs at once, and has no network.
struct Alone;

impl Platform for Alone {
    fn run(&self, _: JobLength, job: Job) -> BoxFuture<'static, ()> {
        Box::pin(async { job() })
    }

    fn connect(&self, _: &str) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
        Box::pin(std::future::pending())
    }

    fn accept(&self) -> BoxFuture<'_, io::Result<Accepted>> {
        Box::pin(std::future::pending())
    }

    fn random(&self) -> u64 {
        0
    }
}

struct Builder;

impl StoreBuilder<Types, Log, Machine> for Builder {
    async fn build(&self) -> Result<((), Log, Machine), StorageError<Types>> {
        let options = Store::options().disk(&SimDisk::new(0)).clock(&SimClock::new());
        let store = options.config(|config| config.compaction_threads(0)).open("data").unwrap();
        let host = Host::new(Arc::new(Alone), tokio::runtime::Handle::current());
        let (addresses, seen) = Default::default();
        let config =
            PeersConfig { me: 0.into(), addresses, stage: Stage::Lost, generation: 0, seen };
        let peers = Peers::start(config, host.clone());
        let (writer, mut stored) = (Writer::start(store, peers.clone(), &host), Stored::default());
        let log = Log::new(&mut stored, writer.clone());
        Ok(((), log, Machine::new(stored, writer, peers, host)))
    }
}

/// The members that are up, and the rows of the host tables.
type Summary = (Vec<MemberId>, Vec<(Bytes, Bytes)>);

impl ApplicationStoreBuilder<Types, Log, Machine> for Builder {
    type State = Summary;

    fn entries(&self) -> Vec<Entry> {
        let command = |command| {
            let encoded = postcard::to_stdvec(&Command::Topology(command)).unwrap();
            EntryPayload::Normal(Proposal(encoded.into()))
        };
        let write = |version, value: &'static str| {
            let value = vec![("table".into(), vec![("key".into(), Some(value.into()))])];
            command(TopologyCommand::WriteTables(Versioned { version, value }))
        };
        let members = BTreeMap::from([1, 2].map(|id| (MemberId::from(id), String::new())));
        let payloads = [
            EntryPayload::Membership(Membership::from(members)),
            EntryPayload::Blank,
            write(0, "first"),
            write(0, "out of date"),
            command(TopologyCommand::SetUp(2.into(), true)),
            write(2, "second"),
        ];
        let log_id = |index| openraft::testing::log_id::<Types>(1, 1.into(), index);
        (0..)
            .zip(payloads)
            .map(|(index, payload)| Entry { log_id: log_id(index), payload })
            .collect()
    }

    fn expected_responses(&self) -> Vec<Outcome> {
        let outcome = |index| if index == 3 { Err(Error::Moved) } else { Ok(Applied::Done) };
        (0..6).map(outcome).map(Outcome).collect()
    }

    fn expected_state(&self) -> Summary {
        (vec![2.into()], vec![("key".into(), "second".into())])
    }

    async fn read_state(&self, machine: &mut Machine) -> io::Result<Summary> {
        let topology = machine.published().state.borrow().topology.clone();
        let up = topology.members.keys().copied().filter(|id| topology.is_up(*id));
        Ok((up.collect(), topology.tables.value.values().flat_map(Clone::clone).collect()))
    }
}

#[test]
fn the_log_and_the_state_machine_pass_openrafts_storage_suite() {
    Runtime::run(Suite::test_all(Builder)).unwrap();
}

#[test]
fn commands_apply_alike_however_they_are_grouped() {
    Runtime::run(ApplicationSuite::test_all(&Builder)).unwrap();
}
