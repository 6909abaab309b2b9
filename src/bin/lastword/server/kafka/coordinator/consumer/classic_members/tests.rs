use std::time::Duration;

use lastword::StoreConfig;

use super::*;
use crate::server::kafka::coordinator::Client;
use crate::server::kafka::protocol::codec::{Wire, WireWriter};

const TOPIC: TopicId = TopicId(7);
const GENERATION: i32 = 5;
const REBALANCE: Duration = Duration::from_secs(60);

fn in_topic(partitions: &[i32]) -> Vec<ByTopic<i32>> {
    vec![ByTopic { name: "t".into(), partitions: partitions.into() }]
}

/// The join of a cooperative consumer of "t" that has the partitions `owned`.
fn join(id: &str, owned: &[i32]) -> JoinContext {
    let mut writer = WireWriter::new(0, false);
    in_topic(owned).encode(&mut writer);
    let metadata = [embedded::encode(vec!["t".to_owned()]), writer.finish().into()].concat().into();
    let request = JoinGroupRequest {
        member_id: id.into(),
        session_timeout_ms: 10_000,
        rebalance_timeout_ms: REBALANCE.as_millis() as i32,
        protocol_type: CONSUMER_TYPE.into(),
        protocols: vec![Protocol { name: "cooperative-sticky".into(), metadata }],
        ..Default::default()
    };
    JoinContext {
        request,
        client: Client::new("", [127, 0, 0, 1].into()),
        new_member_id: "made".into(),
        topics: [("t".into(), TOPIC)].into(),
        initial_delay: Duration::ZERO,
        supports_pending: true,
        can_skip_assignment: true,
    }
}

/// A group on a topic of four partitions, and its clock.
struct Rig(ConsumerGroup, Instant);

impl Rig {
    /// From a classic group whose member "a" had reported all partitions, and was given `assigned`.
    fn adopted(assigned: &[i32]) -> Self {
        let (mut group, now) = (ConsumerGroup::new(1000), Instant::now());
        let (profile, assignment) =
            (join("a", &[0, 1, 2, 3]).into_profile(), embedded::encode(in_topic(assigned)));
        group.adopt(now, GENERATION, [(&profile, &assignment)].into_iter(), |_| Ok(())).unwrap();
        Self(group, now)
    }

    fn send(&mut self, join: JoinContext) -> Result<JoinGroupResponse, Code> {
        let topic = AssignableTopic {
            id: TOPIC,
            name: "t".into(),
            queues: vec![0, 1, 2, 3],
            holds_tombstones: false,
        };
        let topics = Arc::new([(TOPIC, topic)].into());
        let subscription = Subscription { topics, ..Subscription::of(join.subscribed_names()) };
        self.0.classic_join(self.1, Timing::of(&StoreConfig::default()), join, subscription, |_| {
            Ok(())
        })
    }

    /// Joins and syncs, and returns its assignment.
    fn rebalance(&mut self, member_id: &str, owned: &[i32]) -> Vec<i32> {
        let generation_id = self.send(join(member_id, owned)).unwrap().generation_id;
        let caller = MemberIdentity { generation_id, member_id, group_instance_id: &None };
        let assignment = self.0.classic_sync(self.1, caller).unwrap().assignment;
        embedded::assigned_partitions(&assignment)
            .unwrap()
            .into_iter()
            .flat_map(|it| it.partitions)
            .collect()
    }

    fn heartbeat(&mut self, member_id: &str) -> Code {
        let generation_id = self.0.members.get(member_id).map_or(0, |it| it.epoch);
        let caller = MemberIdentity { generation_id, member_id, group_instance_id: &None };
        Code::of(self.0.classic_heartbeat(self.1, caller))
    }
}

#[test]
fn a_cooperative_member_hands_over_in_two_joins_and_the_group_then_can_go_back() {
    let mut rig = Rig::adopted(&[0, 1, 2, 3]);
    assert_eq!(rig.rebalance("b", &[]), [0; 0]);
    assert_eq!([rig.heartbeat("a"), rig.heartbeat("b")], [Code::REBALANCE_IN_PROGRESS, Code::NONE]);
    assert_eq!(rig.rebalance("a", &[0, 1, 2, 3]), [0, 1]);
    assert_eq!(rig.heartbeat("b"), Code::NONE);
    assert!(rig.0.classic_members().is_none(), "their generations differ");

    assert_eq!(rig.rebalance("a", &[0, 1]), [0, 1]);
    assert_eq!([rig.heartbeat("a"), rig.heartbeat("b")], [Code::NONE, Code::REBALANCE_IN_PROGRESS]);
    assert_eq!(rig.rebalance("b", &[]), [2, 3]);
    assert_eq!(
        rig.0.classic_members().map(|(epoch, all)| (epoch, all.len())),
        Some((rig.0.epoch, 2))
    );
}

#[test]
fn a_partition_that_a_member_was_giving_up_at_the_conversion_waits_for_it() {
    let mut rig = Rig::adopted(&[0, 1]);
    assert_eq!(rig.rebalance("b", &[]), [0; 0]);
    rig.rebalance("a", &[0, 1]);
    assert_eq!(rig.rebalance("b", &[]), [2, 3]);
}

#[test]
fn a_member_that_does_not_join_again_is_removed_and_learns_that_its_partitions_are_lost() {
    let mut rig = Rig::adopted(&[0, 1, 2, 3]);
    rig.rebalance("b", &[]);
    for _ in 0..REBALANCE.as_secs() {
        assert_eq!(
            [rig.heartbeat("a"), rig.heartbeat("b")],
            [Code::REBALANCE_IN_PROGRESS, Code::NONE]
        );
        rig.1 += Duration::from_secs(1);
        rig.0.tick(rig.1);
    }
    assert_eq!(rig.heartbeat("a"), Code::UNKNOWN_MEMBER_ID);
    assert_eq!(rig.send(join("a", &[0])), Err(Code::UNKNOWN_MEMBER_ID));
    assert_eq!(rig.rebalance("b", &[]), [0, 1, 2, 3]);
}

#[test]
fn a_new_member_is_given_an_id_first_and_a_static_one_fences_its_old_self() {
    let mut rig = Rig::adopted(&[0, 1, 2, 3]);
    let invited = rig.send(join("", &[])).unwrap();
    assert_eq!((invited.error_code, &*invited.member_id), (Code::MEMBER_ID_REQUIRED, "made"));

    let as_instance = |id: &str, new_member_id: &str| {
        let mut join = JoinContext { new_member_id: new_member_id.into(), ..join(id, &[]) };
        join.request.group_instance_id = Some("host".into());
        join
    };
    let [old, new] = ["old", "new"].map(|id| rig.send(as_instance("", id)).unwrap());
    assert_eq!((&*new.member_id, new.generation_id), ("new", old.generation_id));
    assert_eq!(rig.send(as_instance("old", "")), Err(Code::FENCED_INSTANCE_ID));
}
