//! Transactions across the queues of three nodes.

use std::time::Duration;

use lastword::TransactionOutcome::{self, Aborted, Committed};
use lastword::{Condition, ErrorKind, NewMessage, OwnedMessage, ProducerEpoch, ProducerSequence};
use lastword::{Routing, TopicConfig};

use crate::cluster::metadata::groups::{self, Commit, Creation};
use crate::cluster::metadata::{Additions, ProducerChange, State};
use crate::cluster::transactions::{Operation, Unmet};
use crate::cluster::writes::AppendMode;
use crate::cluster::{Error, MemberId, Result};
use crate::harness::{
    Cluster, Polled, Server, eager_compaction, for_seeds, messages_of, seconds, simulate, text,
};

const TOPIC: &str = "accounts";
const NAME: &str = "billing";
const QUEUES: [u32; 3] = [0, 1, 2];

fn with_topic(cluster: &mut Cluster, config: TopicConfig) {
    cluster.create_topic(TOPIC, config.queues(3).routing(Routing::Manual));
}

fn read<T>(cluster: &Cluster, node: u32, read: impl FnOnce(&State) -> T) -> T {
    cluster.server(node).unwrap().node.consensus.read(read)
}

fn restart(cluster: &mut Cluster, node: u32) {
    cluster.start(node);
    cluster.await_serving([node]);
}

#[track_caller]
fn await_all_ended(cluster: &mut Cluster) {
    cluster.wait_until("all transactions to be forgotten", |cluster| {
        let is_idle =
            |it: &State| it.transactions.open.is_empty() && it.transactions.decided.is_empty();
        cluster.serving().into_iter().all(|node| read(cluster, node, is_idle))
    });
}

/// Checks the keys that a consumer gets from each replica of each queue.
#[track_caller]
fn assert_shown(cluster: &mut Cluster, expected: &[&str]) {
    await_all_ended(cluster);
    cluster.assert_equal_tables(TOPIC);
    for (node, queue) in QUEUES.into_iter().flat_map(|it| cluster.replicas(TOPIC, it)) {
        let messages = messages_of(&queue, queue.offsets().unwrap().start).unwrap();
        assert_eq!(
            Vec::from_iter(messages.iter().filter_map(|it| text(it.key()))),
            expected,
            "{node}"
        );
        assert_eq!(queue.open_transactions().unwrap(), []);
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind) {
    assert_eq!(result.as_ref().err().and_then(Error::kind), Some(kind), "{result:?}");
}

/// A Kafka producer, with the node that it takes for its coordinator.
#[derive(Clone, Copy)]
struct Client {
    node: u32,
    epoch: ProducerEpoch,
    sequence: u32,
}

impl Client {
    fn init(cluster: &mut Cluster, node: u32, timeout: Duration) -> Result<Self> {
        let epoch =
            cluster.on(node, async move |it| it.node.producers.init(NAME, timeout, None).await);
        Ok(Self { node, epoch: epoch?, sequence: 0 })
    }

    fn change(
        &self,
        cluster: &mut Cluster,
        change: impl FnOnce(MemberId, ProducerEpoch) -> ProducerChange,
    ) -> Result<ProducerEpoch> {
        let change = change(cluster.member(self.node), self.epoch);
        cluster.on(self.node, async |it| it.node.producers.change(NAME, change).await)
    }

    fn add(&self, cluster: &mut Cluster, is_explicit: bool) -> Result<ProducerEpoch> {
        let queues = QUEUES.map(|number| cluster.queue(TOPIC, number).id).into();
        let added = Additions { queues, groups: [("readers".into(), None)].into() };
        self.change(cluster, |via, epoch| ProducerChange::Add {
            via: is_explicit.then_some(via),
            epoch,
            now: 0,
            added,
        })
    }

    fn send(&self, cluster: &mut Cluster, queue: u32, key: &'static str) -> Result {
        let (id, Self { epoch, sequence, .. }) = (cluster.queue(TOPIC, queue).id, *self);
        let leader = cluster.leader(TOPIC, queue);
        cluster.on(leader, async move |Server { node, .. }| {
            node.consensus.sync().await?;
            let leadership = node.replicas.leadership(id)?;
            let pending = leadership.write(|queue, options| {
                let batch = ProducerSequence { id: epoch.id, epoch: epoch.epoch, sequence };
                let options = |id| options.producer(batch).transaction(id);
                let admitted = node.producers.admit(&leadership, NAME, epoch);
                Ok(admitted.map(|id| queue.submit(&[NewMessage::new(key, "")], options(id))))
            })???;
            leadership.committed(pending.offsets().end).await
        })
    }

    /// Begins a transaction that has this key in each queue, and `offset` for a group.
    fn begin(&mut self, cluster: &mut Cluster, key: &'static str, offset: u64) {
        self.add(cluster, true).unwrap();
        QUEUES.into_iter().for_each(|queue| self.send(cluster, queue, key).unwrap());
        self.sequence += 1;
        let offsets = vec![(cluster.queue(TOPIC, 0).id, groups::Committed::at(offset))];
        let creation = Creation::Allowed { limit: 1 };
        let commit = Commit { group: "readers".into(), creation, time: 0, offsets };
        self.change(cluster, |_, epoch| ProducerChange::AddOffsets { epoch, commit }).unwrap();
    }

    fn end(&self, cluster: &mut Cluster, outcome: TransactionOutcome) -> Result<ProducerEpoch> {
        self.change(cluster, |via, epoch| ProducerChange::End { via, epoch, outcome })
    }

    fn end_epoch(
        &self,
        cluster: &mut Cluster,
        outcome: TransactionOutcome,
    ) -> Result<ProducerEpoch> {
        self.change(cluster, |via, epoch| ProducerChange::EndEpoch { via, epoch, outcome })
    }
}

/// The group's committed offset, and how many more wait for a decision.
fn group_offset(cluster: &Cluster, node: u32) -> (Option<u64>, usize) {
    let queue = cluster.queue(TOPIC, 0).id;
    read(cluster, node, |state| {
        let record = state.groups.find("readers").and_then(|it| it.records.get(&queue));
        (
            record.and_then(|it| it.committed_offset()),
            state.transactions.pending_offsets("readers").count(),
        )
    })
}

#[test]
fn a_producer_follows_the_rules_of_a_single_store() {
    simulate(3, |cluster| {
        with_topic(cluster, TopicConfig::default());
        assert_refused(Client::init(cluster, 1, Duration::ZERO).map(drop), ErrorKind::InvalidInput);
        let mut old = Client::init(cluster, 1, seconds(60)).unwrap();
        assert_refused(old.send(cluster, 0, "early"), ErrorKind::NoTransaction);
        old.begin(cluster, "first", 5);
        assert_eq!(group_offset(cluster, 1), (None, 1));
        (0..2).for_each(|_| _ = old.end(cluster, Committed).unwrap());
        assert_eq!(group_offset(cluster, 1), (Some(5), 0));
        assert_refused(old.end(cluster, Aborted), ErrorKind::NoTransaction);
        assert_refused(old.send(cluster, 0, "late"), ErrorKind::NoTransaction);
        assert_refused(old.add(cluster, false), ErrorKind::NoTransaction);

        old.begin(cluster, "fenced", 6);
        let mut new = Client::init(cluster, 1, seconds(60)).unwrap();
        assert_refused(old.send(cluster, 1, "zombie"), ErrorKind::Fenced);
        assert_refused(old.end(cluster, Committed), ErrorKind::Fenced);
        assert_eq!(group_offset(cluster, 1), (Some(5), 0));

        assert_refused(new.end_epoch(cluster, Committed), ErrorKind::NoTransaction);
        new.begin(cluster, "second", 7);
        let epoch = new.end_epoch(cluster, Committed).unwrap();
        assert_eq!((epoch.epoch, new.end_epoch(cluster, Committed).unwrap()), (2, epoch));
        assert_refused(new.end_epoch(cluster, Aborted), ErrorKind::NoTransaction);
        let next = Client { epoch, sequence: 0, ..new };
        next.add(cluster, false).unwrap();
        assert_refused(new.end_epoch(cluster, Committed), ErrorKind::Fenced);
        next.end(cluster, Aborted).unwrap();
        assert_shown(cluster, &["first", "second"]);
    });
}

#[test]
fn a_transaction_times_out_and_only_then_can_its_producer_expire() {
    simulate(3, |cluster| {
        with_topic(cluster, TopicConfig::default());
        let mut config = cluster.topology().config.clone();
        config.value.transactional_id_expiration = seconds(2);
        let configure = crate::cluster::metadata::TopologyCommand::Configure(config);
        cluster.on(1, async |it| it.node.admin.change(configure).await).unwrap();
        let mut client = Client::init(cluster, 1, seconds(6)).unwrap();
        client.begin(cluster, "slow", 1);
        cluster.run_for(seconds(4));
        assert_eq!(group_offset(cluster, 1), (None, 1));
        await_all_ended(cluster);
        assert_refused(client.end(cluster, Committed), ErrorKind::Fenced);
        assert_eq!(client.end_epoch(cluster, Aborted).unwrap().epoch, 1);
        assert_refused(client.send(cluster, 0, "delayed"), ErrorKind::Fenced);
        cluster.run_for(seconds(3));
        assert_refused(client.end(cluster, Aborted), ErrorKind::NotFound);
        assert_eq!(group_offset(cluster, 1), (None, 0));
        assert_shown(cluster, &[]);
    });
}

#[test]
fn the_markers_are_written_when_the_coordinator_dies_after_the_decision() {
    simulate(3, |cluster| {
        with_topic(cluster, TopicConfig::default());
        for (outcome, key) in [(Aborted, "aborted"), (Committed, "committed")] {
            let mut client = Client::init(cluster, 1, seconds(60)).unwrap();
            client.begin(cluster, key, 3);
            let end = ProducerChange::End { via: cluster.member(1), epoch: client.epoch, outcome };
            cluster.spawn(client.node, async |it| it.node.producers.change(NAME, end).await);
            cluster.wait_until("the decision", |it| {
                read(it, 2, |it| !it.transactions.decided.is_empty())
            });
            cluster.kill(client.node);
            await_all_ended(cluster);
            restart(cluster, client.node);
            cluster.run_for(seconds(10));
            cluster.await_health();
        }
        assert_shown(cluster, &["committed"]);
        assert_eq!(group_offset(cluster, 1), (Some(3), 0));
    });
}

#[test]
fn an_end_that_has_lain_in_a_paused_node_does_not_end_the_next_transaction() {
    simulate(3, |cluster| {
        with_topic(cluster, TopicConfig::default());
        let mut client = Client::init(cluster, 1, seconds(60)).unwrap();
        client.begin(cluster, "first", 1);
        assert!(matches!(Client { node: 2, ..client }.end(cluster, Committed), Err(Error::Moved)));
        let delayed = client;
        cluster.pause(1);
        client.node = 2;
        cluster.wait_for("the commit", |cluster| client.end(cluster, Committed).ok());
        cluster.resume(1);
        cluster.await_health();
        cluster.run_for(seconds(10));
        client.begin(cluster, "second", 2);
        assert!(matches!(delayed.end(cluster, Committed), Err(Error::Moved)));
        client.end(cluster, Aborted).unwrap();
        assert_shown(cluster, &["first"]);
    });
}

#[test]
fn a_replica_that_misses_the_markers_or_is_new_shows_no_aborted_message() {
    simulate(3, |cluster| {
        with_topic(cluster, eager_compaction());
        let mut client = Client::init(cluster, 1, seconds(60)).unwrap();
        client.begin(cluster, "aborted", 1);
        cluster.stop(3);
        client.end(cluster, Aborted).unwrap();
        client.begin(cluster, "aborted again", 2);
        client.end(cluster, Aborted).unwrap();
        client.begin(cluster, "committed", 3);
        client.end(cluster, Committed).unwrap();
        for _ in 0..2 {
            cluster.run_for(seconds(2));
            cluster.server(1).into_iter().chain(cluster.server(2)).for_each(|server| {
                server.store.topic(TOPIC).unwrap().compact().unwrap();
            });
        }
        restart(cluster, 3);
        assert_shown(cluster, &["committed"]);
        cluster.wipe(2);
        restart(cluster, 2);
        assert_shown(cluster, &["committed"]);
    });
}

/// Each of `operations` is a queue and a message.
async fn commit(
    server: Server,
    operations: Vec<(u32, OwnedMessage)>,
    writes: usize,
) -> Result<Result<Vec<u64>, Unmet>> {
    let topic = server.store.topic(TOPIC)?;
    let operation = |(queue, message)| Operation { queue: topic.queue(queue).unwrap(), message };
    let operations = Vec::from_iter(operations.into_iter().map(operation));
    let verdict = server.node.one_shots.commit(&operations, writes).await?;
    Ok(verdict.map(|all| all.iter().map(|it| it.offset).collect()))
}

fn put_if(queue: u32, key: &str, value: &str, condition: Condition) -> (u32, OwnedMessage) {
    (queue, OwnedMessage::new(&NewMessage::new(key, value).when(condition)))
}

#[test]
fn a_one_shot_transaction_names_its_failed_condition_and_dies_with_its_origin() {
    simulate(3, |cluster| {
        with_topic(cluster, TopicConfig::default());
        let all = |key| Vec::from(QUEUES.map(|queue| put_if(queue, key, "", Condition::Absent)));
        assert_eq!(cluster.on(1, |it| commit(it, all("a"), 3)).unwrap().unwrap(), [0, 0, 0]);
        let mut checked = all("b");
        checked.extend([
            put_if(1, "a", "", Condition::Offset(0)),
            put_if(2, "a", "", Condition::Absent),
        ]);
        let unmet = cluster.on(2, |it| commit(it, checked, 3)).unwrap().unwrap_err();
        assert_eq!(
            (unmet.index, unmet.queue, unmet.error.conflict().unwrap().offset),
            (4, 2, Some(0))
        );
        await_all_ended(cluster);

        // It holds a key that it has only checked, until its timeout.
        let leader = cluster.leader(TOPIC, 0);
        let (origin, id) = (leader % 3 + 1, cluster.queue(TOPIC, 0).id);
        let mut orphan = all("c");
        orphan.push(put_if(0, "checked", "", Condition::Absent));
        cluster.spawn(origin, |it| commit(it, orphan, 3));
        let leadership = cluster.server(leader).unwrap().node.replicas.leadership(id).unwrap();
        cluster
            .wait_until("the lock", |_| !leadership.locks.are_free([&b"checked"[..]].into_iter()));
        cluster.kill(origin);
        let plain = vec![OwnedMessage::new(&NewMessage::tombstone("checked"))];
        cluster.on(leader, |it| it.append((TOPIC, Some(0)), plain, AppendMode::Plain)).unwrap();
        assert!(read(cluster, leader, |it| it.transactions.open.is_empty()));
        restart(cluster, origin);
        cluster.await_health();
        cluster.on(origin, |it| commit(it, all("c"), 3)).unwrap().unwrap();
    });
}

/// A queue's count, with the condition that it is still that.
async fn count_in(server: &Server, queue: u32) -> Result<(u64, Condition)> {
    let state = server.topology().topic(TOPIC)?.queue(queue)?.clone();
    let found = server.node.barriers.pass(&state).await?.queue.get("count")?;
    Ok(found.map_or((0, Condition::Absent), |it| {
        (text(it.value()).unwrap().parse().unwrap(), Condition::Offset(it.offset()))
    }))
}

/// Raises the count in all queues, and says whether it has.
async fn count_up(server: Server) -> Result<bool> {
    let (mut operations, mut last) = (Vec::new(), 0);
    for queue in QUEUES {
        let Ok((count, unchanged)) = count_in(&server, queue).await else { return Ok(false) };
        assert!(count >= last, "a transaction shows in one queue, and later not in another");
        last = count;
        operations.push(put_if(queue, "count", &(count + 1).to_string(), unchanged));
    }
    Ok(commit(server, operations, 3).await?.is_ok())
}

#[test]
fn one_shot_transactions_are_whole_through_kills_and_none_fails_in_a_rolling_restart() {
    for_seeds(2, |seed| {
        let cluster = &mut Cluster::formed(seed, 3);
        with_topic(cluster, eager_compaction());
        let (mut acknowledged, mut in_doubt) = (0, 0);
        for (round, victim) in (1..=3).cycle().take(6).enumerate() {
            let is_orderly = round < 3;
            let origins = Vec::from_iter((1..=3).filter(|node| !is_orderly || *node != victim));
            let mut tasks =
                Vec::from_iter(origins.iter().map(|it| Some(cluster.spawn(*it, count_up))));
            let fault_at = cluster.random.u32(20..200);
            for step in 0.. {
                match step == fault_at {
                    true if is_orderly => cluster.terminate(victim),
                    true => cluster.kill(victim),
                    false => cluster.step(),
                }
                for (slot, origin) in tasks.iter_mut().zip(&origins) {
                    match slot.as_mut().map_or(Polled::Running, |task| task.poll()) {
                        Polled::Running => continue,
                        Polled::Done(Ok(has_counted)) => acknowledged += u64::from(has_counted),
                        Polled::Done(Err(error)) if is_orderly => panic!("{error}"),
                        Polled::Done(Err(Error::InDoubt(_))) | Polled::Lost => in_doubt += 1,
                        Polled::Done(Err(error)) => assert!(error.kind().is_none(), "{error}"),
                    }
                    let goes_on = step < 300 && cluster.server(*origin).is_some();
                    *slot = goes_on.then(|| cluster.spawn(*origin, count_up));
                }
                if tasks.iter().all(Option::is_none) && !cluster.has_process(victim) {
                    break;
                }
            }
            restart(cluster, victim);
            cluster.await_health();
        }
        await_all_ended(cluster);
        cluster.assert_equal_tables(TOPIC);
        let counts = QUEUES.map(|queue| {
            cluster
                .wait_for("a count", |it| it.on(1, async move |it| count_in(&it, queue).await).ok())
                .0
        });
        assert_eq!(counts, [counts[0]; 3]);
        assert!(acknowledged > 10 && (acknowledged..=acknowledged + in_doubt).contains(&counts[0]));
    });
}
