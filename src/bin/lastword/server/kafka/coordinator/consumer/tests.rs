use std::sync::Arc;

use super::heartbeat::{JOIN_EPOCH, LEAVE_EPOCH};
use super::*;
use crate::server::kafka::coordinator::Client;
use crate::server::service::AssignableTopic;

const SESSION: u64 = 45;
const REBALANCE: u64 = 60;

/// A client as the protocol wants it. A topic is one letter, which is also its id.
#[derive(Clone, Default)]
struct Consumer {
    epoch: i32,
    instance: Option<String>,
    assignor: Option<Assignor>,
    topics: String,
    /// What it was last told to read, and what it is reading.
    told: BTreeSet<Partition>,
    reading: BTreeSet<Partition>,
}

/// A group, its clock, its clients by their member ids, and the sizes of the topics.
struct Rig {
    group: ConsumerGroup,
    now: Instant,
    consumers: BTreeMap<&'static str, Consumer>,
    sizes: BTreeMap<char, u32>,
}

fn reading(topics: &str) -> Consumer {
    Consumer { topics: topics.into(), ..Consumer::default() }
}

fn instance(name: &str) -> Consumer {
    Consumer { instance: Some(name.into()), ..reading("t") }
}

impl Rig {
    /// A stable group.
    fn new(sizes: &[(char, u32)], consumers: &[(&'static str, Consumer)]) -> Self {
        let (group, now) = (ConsumerGroup::new(0), Instant::now());
        let mut rig =
            Self { group, now, consumers: BTreeMap::new(), sizes: sizes.iter().copied().collect() };
        for (id, consumer) in consumers {
            rig.consumers.insert(id, consumer.clone());
            rig.settle();
        }
        rig
    }

    /// "a" reads t0 to t2, and "b" t3 to t5.
    fn pair() -> Self {
        Self::new(&[('t', 6)], &[("a", reading("t")), ("b", reading("t"))])
    }

    fn request(&self, id: &str) -> Heartbeat {
        let consumer = &self.consumers[id];
        Heartbeat {
            client: Client::new("", [127, 0, 0, 1].into()),
            member_id: id.into(),
            epoch: consumer.epoch,
            instance: consumer.instance.clone(),
            rack: None,
            rebalance_timeout: (consumer.epoch == JOIN_EPOCH)
                .then_some(Duration::from_secs(REBALANCE)),
            names: Some(Arc::new(consumer.topics.chars().map(String::from).collect())),
            pattern: None,
            assignor: consumer.assignor,
            owned: Some(consumer.reading.clone()),
            classic: None,
        }
    }

    /// The client does not get the response.
    fn send(&mut self, heartbeat: Heartbeat) -> Result<ConsumerGroupHeartbeatResponse, Code> {
        let topic = |letter: char| {
            let (id, queues) =
                (TopicId(letter.into()), Vec::from_iter(0..*self.sizes.get(&letter)?));
            Some((id, AssignableTopic { id, name: letter.into(), queues, holds_tombstones: false }))
        };
        let topics = self.consumers[&*heartbeat.member_id].topics.chars().filter_map(topic);
        let subscription =
            Subscription { topics: Arc::new(topics.collect()), ..Default::default() };
        let subscription = subscription.updated(&heartbeat);
        let timing = Timing::of(&StoreConfig::default());
        self.group.heartbeat(self.now, timing, heartbeat, subscription).map_err(|error| error.code)
    }

    fn beat(&mut self, id: &str) -> Code {
        Code::of(self.send(self.request(id)).map(|response| self.receive(id, response)))
    }

    /// The client starts on its new partitions at once, and does not yet give up any.
    fn receive(&mut self, id: &str, response: ConsumerGroupHeartbeatResponse) {
        let consumer = self.consumers.get_mut(id).unwrap();
        consumer.epoch = response.member_epoch;
        if let Some(HeartbeatAssignment { topic_partitions }) = response.assignment.0 {
            let each = |it: PartitionsById| {
                it.partitions.into_iter().map(move |n| (TopicId(it.topic_id.0), n as u32))
            };
            consumer.told = topic_partitions.into_iter().flat_map(each).collect();
            consumer.reading.extend(&consumer.told);
        }
    }

    fn revoke(&mut self, id: &str) {
        let consumer = self.consumers.get_mut(id).unwrap();
        consumer.reading = consumer.told.clone();
    }

    fn leave(&mut self, id: &str, epoch: i32) {
        assert_eq!(
            self.group.leave(Heartbeat { epoch, ..self.request(id) }).unwrap().member_epoch,
            epoch
        );
        self.consumers.remove(id);
    }

    /// Runs all clients for long enough to reach their targets.
    fn settle(&mut self) {
        for id in Vec::from_iter(self.consumers.keys().copied()).repeat(4) {
            assert_eq!(self.beat(id), Code::NONE);
            self.revoke(id);
        }
    }

    /// Lets seconds pass, while `alive` send a heartbeat in each.
    fn pass(&mut self, seconds: u64, alive: &[&str]) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            self.group.tick(self.now);
            alive.iter().for_each(|id| _ = self.beat(id));
        }
    }

    fn told(&self, id: &str) -> String {
        let word = |(topic, queue): &Partition| format!("{}{queue}", char::from(topic.0 as u8));
        Vec::from_iter(self.consumers[id].told.iter().map(word)).join(" ")
    }

    fn commit(&self, id: &str, epoch: i32, kind: CommitKind, queue: u32) -> Code {
        let caller =
            MemberIdentity { generation_id: epoch, member_id: id, group_instance_id: &None };
        Code::of(self.group.check_commit(caller, kind, &[GroupOffset::new("t", queue, 0)]))
    }
}

#[test]
fn a_newcomer_gets_each_partition_once_its_owner_has_given_it_up() {
    let mut rig = Rig::pair();
    rig.consumers.insert("c", reading("t"));
    rig.pass(2, &["c", "a", "b"]);
    assert_eq!(["a", "b", "c"].map(|id| rig.told(id)), ["t0 t1", "t3 t4", ""]);
    assert!(rig.consumers["a"].epoch < rig.consumers["c"].epoch);
    assert_eq!(rig.send(rig.request("c")).unwrap().heartbeat_interval_ms, 500);

    rig.revoke("b");
    rig.pass(1, &["a", "b", "c"]);
    assert_eq!((&*rig.told("c"), rig.group.state()), ("t5", "Reconciling"));
    rig.revoke("a");
    rig.pass(1, &["a", "b", "c"]);
    assert_eq!((&*rig.told("c"), rig.group.state()), ("t2 t5", "Stable"));
    let repeated = rig.send(Heartbeat { owned: None, ..rig.request("c") }).unwrap();
    assert!(repeated.assignment.0.is_some(), "it has not been acknowledged");
    let quiet = rig.send(rig.request("c")).unwrap();
    assert_eq!((quiet.heartbeat_interval_ms, quiet.assignment.0), (1000, None));
}

#[test]
fn an_assignment_that_a_busy_client_has_yet_to_apply_is_withdrawn() {
    let mut rig = Rig::new(&[('t', 2)], &[("a", reading("t"))]);
    let late_report = rig.request("a").owned;
    rig.sizes.insert('t', 4);
    rig.beat("a");
    assert_eq!(rig.told("a"), "t0 t1 t2 t3");

    rig.consumers.insert("b", reading("t"));
    rig.beat("b");
    let response = rig.send(Heartbeat { owned: late_report, ..rig.request("a") }).unwrap();
    rig.receive("a", response);
    rig.beat("b");
    assert_eq!(["a", "b"].map(|id| rig.told(id)), ["t0 t1", "t2 t3"]);
}

#[test]
fn a_silent_member_loses_its_partitions_when_its_session_ends() {
    let mut rig = Rig::pair();
    rig.pass(SESSION - 1, &["b"]);
    assert_eq!(rig.told("b"), "t3 t4 t5");
    rig.pass(1, &["b"]);
    assert_eq!((&*rig.told("b"), rig.beat("a")), ("t0 t1 t2 t3 t4 t5", Code::UNKNOWN_MEMBER_ID));
    rig.pass(SESSION, &[]);
    assert!(rig.group.is_idle());
}

#[test]
fn a_member_that_does_not_give_a_partition_up_is_removed_after_its_rebalance_timeout() {
    let mut rig = Rig::new(&[('t', 2)], &[("a", reading("t"))]);
    rig.consumers.insert("b", reading("t"));
    rig.pass(REBALANCE, &["b", "a"]);
    assert_eq!(rig.told("b"), "");
    rig.pass(1, &["b"]);
    assert_eq!((&*rig.told("b"), rig.beat("a")), ("t0 t1", Code::UNKNOWN_MEMBER_ID));
}

#[test]
fn a_member_that_missed_a_response_is_told_again_and_any_other_epoch_is_fenced() {
    let mut rig = Rig::pair();
    rig.leave("b", LEAVE_EPOCH);
    let (old, new) = (rig.consumers["a"].epoch, rig.send(rig.request("a")).unwrap().member_epoch);
    let foreign = Some([(TopicId(1), 0)].into());
    for bad in [
        Heartbeat { epoch: old - 1, ..rig.request("a") },
        Heartbeat { epoch: new + 1, ..rig.request("a") },
        Heartbeat { owned: foreign, ..rig.request("a") },
    ] {
        assert_eq!(rig.send(bad), Err(Code::FENCED_MEMBER_EPOCH));
    }
    assert_eq!((rig.beat("a"), &*rig.told("a")), (Code::NONE, "t0 t1 t2 t3 t4 t5"));
}

#[test]
fn a_static_member_comes_back_to_its_partitions_and_disturbs_nobody() {
    let mut rig = Rig::new(&[('t', 2)], &[("old", instance("host")), ("b", reading("t"))]);
    let epoch = rig.group.epoch;
    rig.consumers.insert("new", instance("host"));
    assert_eq!(rig.beat("new"), Code::UNRELEASED_INSTANCE_ID);

    let zombie = rig.consumers["old"].clone();
    rig.leave("old", AWAY_EPOCH);
    rig.pass(SESSION - 1, &["b"]);
    assert_eq!(rig.commit("old", epoch, CommitKind::Plain, 0), Code::UNKNOWN_MEMBER_ID);
    assert_eq!(rig.beat("new"), Code::NONE);
    assert_eq!(
        (rig.told("new"), rig.told("b"), rig.group.epoch),
        ("t0".into(), "t1".into(), epoch)
    );
    rig.consumers.insert("old", zombie);
    assert_eq!(rig.beat("old"), Code::FENCED_INSTANCE_ID);

    rig.leave("new", AWAY_EPOCH);
    rig.pass(SESSION, &["b"]);
    assert_eq!(rig.told("b"), "t0 t1");
}

#[test]
fn a_new_topic_is_divided_once_all_members_have_seen_it_or_had_the_time_to() {
    let mut rig = Rig::new(&[], &[("a", reading("tu")), ("b", reading("tu"))]);
    rig.sizes.insert('t', 2);
    rig.beat("a");
    assert_eq!((&*rig.told("a"), rig.group.state()), ("", "Assigning"));
    rig.pass(1, &["b", "a"]);
    assert_eq!(["a", "b"].map(|id| rig.told(id)), ["t0", "t1"]);

    rig.sizes.insert('u', 1);
    rig.pass(3, &["a"]);
    assert_eq!(rig.told("a"), "t0 u0");
}

#[test]
fn a_topic_that_a_member_no_longer_finds_is_taken_from_it_at_once() {
    let mut rig = Rig::pair();
    rig.sizes.clear();
    rig.beat("a");
    assert_eq!(rig.told("a"), "");
}

#[test]
fn an_earlier_epoch_commits_only_for_partitions_that_the_member_has_had_ever_since() {
    use CommitKind::*;
    let mut rig = Rig::pair();
    let old = rig.consumers["a"].epoch;
    rig.leave("b", LEAVE_EPOCH);
    rig.settle();
    let new = rig.consumers["a"].epoch;
    assert_eq!(
        [rig.commit("a", new, Plain, 5), rig.commit("a", old, Transactional, 0)],
        [Code::NONE; 2]
    );
    assert_eq!(rig.commit("a", old, Plain, 5), Code::STALE_MEMBER_EPOCH);
    assert_eq!(rig.commit("a", old, Transactional, 5), Code::ILLEGAL_GENERATION);
    assert_eq!(rig.commit("a", new + 1, Plain, 0), Code::STALE_MEMBER_EPOCH);
    assert_eq!(rig.commit("a", new, BeforeMemberEpochs, 0), Code::UNSUPPORTED_VERSION);
    assert_eq!(
        [rig.commit("b", old, Plain, 5), rig.commit("", -1, Plain, 5)],
        [Code::UNKNOWN_MEMBER_ID; 2]
    );
    let fetches =
        [("", -1), ("a", new), ("a", old)].map(|(id, epoch)| rig.group.check_fetch(id, epoch));
    assert_eq!(fetches, [Ok(()), Ok(()), Err(Code::STALE_MEMBER_EPOCH)]);
}

#[test]
fn the_range_assignor_gives_a_member_the_same_run_of_each_topic() {
    let ranged = Consumer { assignor: Some(Assignor::Range), ..reading("tu") };
    let rig = Rig::new(&[('t', 3), ('u', 3)], &[("a", ranged), ("b", reading("tu"))]);
    assert_eq!(["a", "b"].map(|id| rig.told(id)), ["t0 t1 u0 u1", "t2 u2"]);
}

#[test]
fn the_uniform_assignor_evens_the_loads_of_members_with_different_topics() {
    let rig = Rig::new(&[('t', 2), ('u', 4)], &[("a", reading("tu")), ("b", reading("u"))]);
    assert_eq!(["a", "b"].map(|id| rig.told(id)), ["t0 t1 u0", "u1 u2 u3"]);
}

#[test]
fn a_description_names_no_hidden_topic() {
    let rig = Rig::new(&[('s', 1), ('t', 1)], &[("a", reading("st"))]);
    let shown = |visible: &str| format!("{:?}", rig.group.describe("g", |it| visible.contains(it)));
    assert_eq!(shown("st").matches("\"s\"").count(), 3);
    assert_eq!(["\"s\"", "\"t\""].map(|name| shown("t").matches(name).count()), [0, 3]);
}

#[test]
fn an_epoch_always_begins_with_a_zero_byte() {
    let mut group = ConsumerGroup::new(u64::MAX);
    assert!((1..MAX_EPOCH).contains(&group.epoch));
    group.epoch = MAX_EPOCH;
    group.raise_epoch();
    assert_eq!((group.epoch, MAX_EPOCH.to_be_bytes()[0]), (1, 0));
}

#[test]
fn a_group_is_limited_in_members() {
    let mut rig = Rig::new(&[], &[("a", reading(""))]);
    rig.consumers.insert("b", reading(""));
    let admit = |rig: &mut Rig, n: usize| {
        let heartbeat = Heartbeat { member_id: n.to_string(), ..rig.request("b") };
        Code::of(rig.group.admit(rig.now, &heartbeat).map_err(|error| error.code))
    };
    assert!((1..MAX_MEMBERS).all(|n| admit(&mut rig, n) == Code::NONE));
    assert_eq!(
        [admit(&mut rig, 0), admit(&mut rig, 1)],
        [Code::GROUP_MAX_SIZE_REACHED, Code::NONE]
    );
}

impl Rig {
    /// Something happens to one client or topic. A client that the group has removed is as good as dead.
    fn random_step(&mut self, random: &mut fastrand::Rng) {
        let id = ["a", "b", "c", "d", "e"][random.usize(..5)];
        let topics = String::from_iter("tuv".chars().filter(|_| random.u8(..4) != 0));
        let Some(consumer) = self.consumers.get_mut(id) else {
            let instance = random.bool().then(|| id.into());
            let assignor = random.choice([None, None, Some(Assignor::Range)]).unwrap();
            self.consumers.insert(id, Consumer { instance, assignor, ..reading(&topics) });
            _ = self.beat(id);
            return;
        };
        match random.u8(..40) {
            0 if consumer.instance.is_some() => self.leave(id, AWAY_EPOCH),
            0 | 1 => self.leave(id, LEAVE_EPOCH),
            2 => consumer.topics = topics,
            3 => _ = self.sizes.insert(random.char('t'..='v'), random.u32(1..9)),
            4 => _ = self.sizes.remove(&random.char('t'..='v')),
            5 => self.pass(random.u64(..30), &[]),
            // It joins again, having given everything up.
            6 => (consumer.epoch, consumer.told, consumer.reading) = Default::default(),
            // A response is lost.
            7..10 => _ = self.send(self.request(id)),
            10..20 => self.revoke(id),
            _ => assert_eq!(self.beat(id), Code::NONE),
        }
        self.consumers.retain(|id, _| self.group.members.contains_key(*id));
    }
}

#[test]
fn no_partition_ever_has_two_readers_and_the_group_converges() {
    for seed in 0..150 {
        let (mut rig, mut random) =
            (Rig::new(&[('t', 7), ('u', 4)], &[]), fastrand::Rng::with_seed(seed));
        for _ in 0..300 {
            rig.random_step(&mut random);
            let all = Vec::from_iter(rig.consumers.values().flat_map(|it| &it.reading));
            assert_eq!(all.len(), BTreeSet::from_iter(&all).len(), "seed {seed}");
        }
        // This outlasts the static members that are away.
        for _ in 0..2 {
            rig.settle();
            rig.pass(SESSION - 1, &[]);
        }
        rig.settle();
        let sizes = rig
            .sizes
            .iter()
            .filter(|(it, _)| rig.consumers.values().any(|c| c.topics.contains(**it)));
        let read = rig.consumers.values().map(|it| it.reading.len() as u32).sum::<u32>();
        assert_eq!(read, sizes.map(|(_, size)| size).sum::<u32>(), "seed {seed}");
        assert_eq!(rig.group.owned.len() as u32, read, "seed {seed}");
        assert!(rig.consumers.is_empty() || rig.group.state() == "Stable", "seed {seed}");
        for (owner, other) in
            rig.consumers.values().flat_map(|a| rig.consumers.values().map(move |b| (a, b)))
        {
            let could_take =
                owner.reading.iter().any(|(it, _)| other.topics.contains(char::from(it.0 as u8)));
            let is_even = !could_take || owner.reading.len() <= other.reading.len() + 1;
            assert!(is_even || rig.group.assignor == Assignor::Range, "seed {seed}");
        }
    }
}

#[test]
fn the_next_coordinator_goes_on_in_the_middle_of_a_rebalance() {
    let mut rig = Rig::pair();
    rig.consumers.insert("c", reading("t"));
    assert_eq!([rig.beat("c"), rig.beat("a")], [Code::NONE; 2]);
    let before = rig.consumers.clone();
    assert!(before["a"].told.len() < before["a"].reading.len());

    let stored = |id: &String| (id.clone(), rig.group.stored_member(id).unwrap());
    let members = rig.group.members.keys().map(stored).collect();
    let timing = Timing::of(&StoreConfig::default());
    rig.group = ConsumerGroup::restore(rig.now, timing, rig.group.stored(), members).unwrap();
    // Nobody has given anything up yet.
    assert_eq!([rig.beat("c"), rig.beat("b"), rig.beat("a"), rig.beat("c")], [Code::NONE; 4]);
    assert!(rig.consumers["c"].told.is_empty());
    rig.settle();
    assert!(rig.consumers.values().all(|it| it.reading.len() == 2));
    assert!(["a", "b"].iter().all(|id| rig.consumers[id].reading.is_subset(&before[id].reading)));
}
