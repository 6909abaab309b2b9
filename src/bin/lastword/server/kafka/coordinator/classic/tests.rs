use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot::Receiver;

use super::*;
use crate::server::kafka::coordinator::Client;

const SESSION: u64 = 10;
const REBALANCE: u64 = 60;

/// A group and its clock. Members are named by their ids.
struct Rig {
    group: ClassicGroup,
    now: Instant,
}

impl Default for Rig {
    fn default() -> Self {
        Self { group: ClassicGroup::default(), now: Instant::now() }
    }
}

fn joiner(id: &str, protocols: &[&str]) -> JoinContext {
    let protocol =
        |name: &&str| Protocol { name: (*name).into(), metadata: Bytes::from_static(b"t") };
    let request = JoinGroupRequest {
        session_timeout_ms: SESSION as i32 * 1000,
        rebalance_timeout_ms: REBALANCE as i32 * 1000,
        protocol_type: "consumer".into(),
        protocols: protocols.iter().map(protocol).collect(),
        ..Default::default()
    };
    JoinContext {
        request,
        client: Client::new("", [127, 0, 0, 1].into()),
        new_member_id: id.into(),
        topics: Default::default(),
        initial_delay: Duration::ZERO,
        supports_pending: false,
        can_skip_assignment: false,
    }
}

fn static_joiner(id: &str, instance: &str) -> JoinContext {
    let mut joiner = joiner(id, &["range"]);
    joiner.request.group_instance_id = Some(instance.into());
    joiner
}

fn identity<'a>(
    generation_id: i32,
    member_id: &'a str,
    group_instance_id: &'a Option<String>,
) -> MemberIdentity<'a> {
    MemberIdentity { generation_id, member_id, group_instance_id }
}

fn answer<T>(mut reply: Receiver<T>) -> T {
    reply.try_recv().unwrap()
}

impl Rig {
    /// A stable group of "a" and "b" in generation 2.
    fn pair() -> Self {
        let mut rig = Self::default();
        rig.join("a");
        rig.join("b");
        rig.rejoin("a");
        rig.sync(2, "a", &["a", "b"]);
        assert_eq!(rig.group.summary("g").group_state, "Stable");
        rig
    }

    fn send(&mut self, joiner: JoinContext) -> Receiver<JoinGroupResponse> {
        self.group.join(self.now, joiner)
    }

    fn join(&mut self, id: &str) -> Receiver<JoinGroupResponse> {
        self.send(joiner(id, &["range"]))
    }

    fn rejoin(&mut self, id: &str) -> Receiver<JoinGroupResponse> {
        let mut joiner = joiner("unused", &["range"]);
        joiner.request.member_id = id.into();
        self.send(joiner)
    }

    /// Each of `assigned` is given its own id as its assignment.
    fn sync(
        &mut self,
        generation_id: i32,
        id: &str,
        assigned: &[&str],
    ) -> Receiver<SyncGroupResponse> {
        let assign = |id: &&str| MemberAssignment {
            member_id: (*id).into(),
            assignment: id.to_string().into(),
        };
        let request = SyncGroupRequest {
            generation_id,
            member_id: id.into(),
            assignments: assigned.iter().map(assign).collect(),
            ..Default::default()
        };
        self.group.sync(self.now, &request).unwrap()
    }

    fn heartbeat(&mut self, generation: i32, id: &str) -> Code {
        Code::of(self.group.heartbeat(self.now, identity(generation, id, &None)))
    }

    fn commit(&mut self, generation: i32, id: &str) -> Code {
        Code::of(self.group.check_commit(self.now, identity(generation, id, &None)))
    }

    /// Lets seconds pass, while `alive` send a heartbeat in each.
    fn pass(&mut self, seconds: u64, alive: &[&str]) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            for id in alive {
                self.heartbeat(self.group.generation, id);
            }
            self.group.tick(self.now);
        }
    }
}

#[test]
fn a_second_member_waits_for_the_first_and_then_for_its_assignment() {
    let mut rig = Rig::default();
    assert_eq!(answer(rig.join("a")).generation_id, 1);
    assert_eq!(answer(rig.sync(1, "a", &["a"])).assignment, "a");

    let b = rig.join("b");
    assert!(b.is_empty());
    assert_eq!(rig.heartbeat(1, "a"), Code::REBALANCE_IN_PROGRESS);
    let (a, b) = (answer(rig.rejoin("a")), answer(b));
    assert_eq!((a.generation_id, &*a.leader, a.members.len()), (2, "a", 2));
    assert_eq!((b.generation_id, &*b.leader, b.members.len()), (2, "a", 0));

    let b = rig.sync(2, "b", &["b"]);
    assert!(b.is_empty(), "only the leader assigns");
    rig.sync(2, "a", &["a", "b"]);
    assert_eq!(answer(b).assignment, "b");
}

fn patient_joiner(id: &str) -> JoinContext {
    JoinContext { initial_delay: Duration::from_secs(3), ..joiner(id, &["range"]) }
}

#[test]
fn the_first_rebalance_waits_after_each_new_member_and_later_ones_do_not() {
    let mut rig = Rig::default();
    let a = rig.send(patient_joiner("a"));
    rig.pass(2, &[]);
    rig.send(patient_joiner("b"));
    rig.pass(2, &[]);
    assert!(a.is_empty());
    rig.pass(1, &[]);
    let a = answer(a);
    assert_eq!((a.generation_id, a.members.len()), (1, 2));

    let c = rig.send(patient_joiner("c"));
    rig.rejoin("a");
    rig.rejoin("b");
    assert_eq!(answer(c).generation_id, 2);
}

#[test]
fn members_that_keep_arriving_delay_the_first_rebalance_only_until_its_timeout() {
    let mut rig = Rig::default();
    let first = rig.send(patient_joiner("first"));
    for second in 0..REBALANCE {
        assert!(first.is_empty());
        rig.send(patient_joiner(&second.to_string()));
        rig.pass(1, &[]);
    }
    assert_eq!(answer(first).members.len() as u64, 1 + REBALANCE);
}

#[test]
fn a_restarted_static_leader_that_can_skip_the_assignment_goes_on_leading() {
    let mut rig = Rig::default();
    rig.send(static_joiner("old", "host"));
    rig.sync(1, "old", &["old"]);

    let joined =
        answer(rig.send(JoinContext { can_skip_assignment: true, ..static_joiner("new", "host") }));
    assert_eq!((joined.generation_id, &*joined.leader, joined.members.len()), (1, "new", 1));
    assert!(joined.skip_assignment);
    assert_eq!(answer(rig.sync(1, "new", &[])).assignment, "old");
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends() {
    let mut rig = Rig::pair();
    rig.pass(SESSION - 1, &["b"]);
    assert_eq!(rig.heartbeat(2, "b"), Code::NONE);
    rig.pass(1, &["b"]);
    assert_eq!(rig.heartbeat(2, "a"), Code::UNKNOWN_MEMBER_ID);
    assert_eq!(answer(rig.rejoin("b")).leader, "b");
    rig.pass(SESSION, &[]);
    assert!(rig.group.is_idle());
}

#[test]
fn a_member_that_only_heartbeats_holds_up_a_rebalance_until_its_timeout() {
    let mut rig = Rig::pair();
    let a = rig.rejoin("a");
    rig.pass(REBALANCE - 1, &["b"]);
    assert!(a.is_empty());
    rig.pass(1, &["b"]);
    assert_eq!(answer(a).members.len(), 1);
    rig.pass(1, &[]);
    assert_eq!(rig.heartbeat(3, "a"), Code::NONE, "waiting is not silence");
}

#[test]
fn a_leader_that_never_assigns_is_replaced() {
    let mut rig = Rig::pair();
    rig.rejoin("a");
    rig.rejoin("b");
    let b = rig.sync(3, "b", &[]);
    rig.pass(REBALANCE, &["a"]);
    assert_eq!(answer(b).error_code, Code::REBALANCE_IN_PROGRESS);
    assert_eq!(answer(rig.rejoin("b")).leader, "b");
}

#[test]
fn a_leave_completes_the_rebalance_that_waited_for_it() {
    let mut rig = Rig::pair();
    let a = rig.rejoin("a");
    rig.group.leave(rig.now, "b", None).unwrap();
    assert_eq!(answer(a).generation_id, 3);
    assert_eq!(rig.group.leave(rig.now, "b", None), Err(Code::UNKNOWN_MEMBER_ID));
}

#[test]
fn a_follower_that_repeats_its_join_starts_no_rebalance() {
    let mut rig = Rig::pair();
    assert_eq!(answer(rig.rejoin("b")).generation_id, 2);
    assert_eq!(answer(rig.sync(2, "b", &[])).assignment, "b");
}

#[test]
fn only_members_of_the_current_generation_commit() {
    assert_eq!(Rig::default().commit(-1, ""), Code::NONE);
    assert_eq!(Rig::default().commit(2, "a"), Code::UNKNOWN_MEMBER_ID);

    let mut rig = Rig::pair();
    assert_eq!(rig.commit(-1, ""), Code::UNKNOWN_MEMBER_ID);
    rig.rejoin("a");
    assert_eq!(rig.commit(2, "b"), Code::NONE, "a member commits before it hands over");
    rig.rejoin("b");
    assert_eq!(rig.commit(2, "b"), Code::ILLEGAL_GENERATION);
    assert_eq!(rig.commit(3, "b"), Code::REBALANCE_IN_PROGRESS);
}

#[test]
fn a_pending_member_joins_with_its_id_or_expires() {
    let mut rig = Rig::default();
    for id in ["prompt", "late"] {
        let response =
            answer(rig.send(JoinContext { supports_pending: true, ..joiner(id, &["range"]) }));
        assert_eq!((response.error_code, &*response.member_id), (Code::MEMBER_ID_REQUIRED, id));
    }
    assert_eq!(answer(rig.rejoin("prompt")).generation_id, 1);
    rig.pass(SESSION, &["prompt"]);
    assert_eq!(answer(rig.rejoin("late")).error_code, Code::UNKNOWN_MEMBER_ID);
}

#[test]
fn a_restarted_static_member_keeps_its_assignment_and_fences_its_old_self() {
    let mut rig = Rig::default();
    rig.send(static_joiner("old", "host"));
    rig.sync(1, "old", &["old"]);

    let joined = answer(rig.send(static_joiner("new", "host")));
    assert_eq!((joined.generation_id, &*joined.member_id, &*joined.leader), (1, "new", "old"));
    assert_eq!(answer(rig.sync(1, "new", &[])).assignment, "old");
    let instance = Some("host".into());
    let fenced = rig.group.heartbeat(rig.now, identity(1, "old", &instance));
    assert_eq!(fenced, Err(Code::FENCED_INSTANCE_ID));

    let mut changed = static_joiner("newer", "host");
    changed.request.protocols[0].metadata = Bytes::from_static(b"other topics");
    assert_eq!(answer(rig.send(changed)).generation_id, 2);
}

#[test]
fn a_static_member_that_misses_a_rebalance_keeps_its_place_but_not_the_lead() {
    let mut rig = Rig::default();
    rig.send(static_joiner("slow", "host"));
    rig.sync(1, "slow", &["slow"]);
    let b = rig.join("b");
    rig.pass(REBALANCE, &["slow"]);
    let b = answer(b);
    assert_eq!((b.generation_id, &*b.leader, b.members.len()), (2, "b", 2));
    rig.sync(2, "b", &["slow", "b"]);

    assert_eq!(answer(rig.send(static_joiner("restarted", "host"))).generation_id, 2);
    assert_eq!(answer(rig.sync(2, "restarted", &[])).assignment, "slow");
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_offer() {
    let mut rig = Rig::default();
    let offers = ["mine", "range", "sticky"];
    rig.send(joiner("a", &offers));
    let b = rig.send(joiner("b", &["sticky", "range"]));
    rig.send(joiner("c", &["sticky", "range"]));
    let stranger = answer(rig.send(joiner("d", &["mine"])));
    assert_eq!(stranger.error_code, Code::INCONSISTENT_GROUP_PROTOCOL);

    let mut again = joiner("unused", &offers);
    again.request.member_id = "a".into();
    rig.send(again);
    assert_eq!(answer(b).protocol_name, "sticky");
}

#[test]
fn a_group_is_limited_in_members_and_in_what_they_store() {
    let mut rig = Rig::default();
    let mut heavy = joiner("heavy", &["range"]);
    heavy.request.protocols[0].metadata = vec![0; MAX_MEMBER_BYTES].into();
    assert_eq!(answer(rig.send(heavy)).error_code, Code::INVALID_REQUEST);

    for id in 0..MAX_MEMBERS {
        rig.send(JoinContext { supports_pending: true, ..joiner(&id.to_string(), &["range"]) });
    }
    assert_eq!(answer(rig.join("extra")).error_code, Code::GROUP_MAX_SIZE_REACHED);
}

#[test]
fn the_next_coordinator_keeps_a_stable_generation_and_begins_a_rebalance_again() {
    let hand_over = |rig: &mut Rig| {
        let stored = |id: &str| (id.to_owned(), rig.group.stored_member(id).unwrap());
        rig.group =
            ClassicGroup::restore(rig.now, rig.group.stored(), vec![stored("b"), stored("a")]);
    };
    let mut rig = Rig::pair();
    hand_over(&mut rig);
    assert_eq!([rig.heartbeat(2, "a"), rig.heartbeat(2, "b")], [Code::NONE; 2]);
    assert_eq!(answer(rig.sync(2, "b", &[])).assignment, "b");

    rig.rejoin("a");
    hand_over(&mut rig);
    assert_eq!(rig.heartbeat(2, "b"), Code::REBALANCE_IN_PROGRESS);
    rig.rejoin("b");
    let joined = answer(rig.rejoin("a"));
    assert_eq!((joined.generation_id, joined.leader.as_str()), (3, "a"));
}
