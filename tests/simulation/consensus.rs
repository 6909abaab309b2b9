//! Forming a cluster, changing its members, and Raft under failures.

use std::path::PathBuf;

use lastword::sim::Keep;
use lastword::{Bytes, ErrorKind, TopicConfig};

use crate::cluster::metadata::{TopologyCommand, Versioned};
use crate::cluster::{Error, MemberId, NodeId, Result};
use crate::harness::{Cluster, DIR, address, for_seeds, has_warned, now, peers, seconds, simulate};

/// Writes a row through Raft.
fn write(cluster: &mut Cluster, node: u32, key: &str, bytes: usize) -> Result {
    let row = (Bytes::from(key.to_string()), Some(Bytes::from(vec![7; bytes])));
    cluster.on(node, async move |server| {
        let consensus = &server.node.consensus;
        consensus.sync().await?;
        let version = consensus.read(|state| state.topology.tables.version);
        let value = vec![("notes".into(), vec![row])];
        consensus
            .propose(TopologyCommand::WriteTables(Versioned { version, value }))
            .await
            .map(drop)
    })
}

/// The keys that [`write`] has written, and the members, as a node has them.
fn read(cluster: &mut Cluster, node: u32) -> (Vec<Bytes>, Vec<MemberId>) {
    cluster.on(node, async |server| {
        server.node.consensus.sync().await.unwrap();
        let topology = server.node.consensus.read(|state| state.topology.clone());
        let keys = topology.tables.value.get("notes").into_iter().flat_map(|it| it.keys().cloned());
        (keys.collect(), topology.members.keys().copied().collect())
    })
}

fn term(cluster: &mut Cluster, node: u32) -> u64 {
    let controller = cluster.server(node).unwrap().node.consensus.controller();
    cluster.wait_for("a controller", |_| *controller.borrow()).term
}

fn add(cluster: &mut Cluster, via: u32, node: u32, machine: u32) -> Result {
    cluster.on(via, async move |it| it.node.consensus.add(NodeId(node), address(machine)).await)
}

fn damage_raft_table(cluster: &Cluster, node: u32) {
    let disk = cluster.machine(node).disk.borrow();
    let is_rafts = |path: &PathBuf| {
        let path = path.to_str().unwrap();
        path.contains("host.cluster.") && !path.contains("witness")
    };
    let files = Vec::from_iter(disk.files().into_iter().filter(is_rafts));
    assert!(!files.is_empty(), "{:?}", disk.files());
    for file in files {
        disk.write(&file, &Vec::from_iter(disk.read(&file).unwrap().iter().map(|it| !it))).unwrap();
    }
}

#[test]
fn a_killed_controller_is_replaced_soon_and_a_minority_refuses_clearly() {
    simulate(3, |cluster| {
        let first = cluster.controller(1);
        let (second, third) = (first % 3 + 1, (first + 1) % 3 + 1);
        write(cluster, second, "a", 1).unwrap();
        cluster.kill(first);
        let killed = now();
        write(cluster, second, "b", 1).unwrap();
        assert!(now() - killed < seconds(2), "{:?}", now() - killed);

        cluster.kill(third);
        cluster.run_for(seconds(4));
        let asked = now();
        assert!(matches!(write(cluster, second, "c", 1), Err(Error::Unavailable(_))));
        assert!(now() - asked < seconds(1));
        cluster.start(first);
        cluster.await_serving([first]);
        assert_eq!(read(cluster, first).0, ["a", "b"]);
    });
}

#[test]
fn a_node_that_was_cut_off_returns_without_disturbing_the_cluster() {
    simulate(3, |cluster| {
        let controller = cluster.controller(1);
        let (before, other) = (term(cluster, controller), controller % 3 + 1);
        cluster.isolate(other);
        cluster.run_for(seconds(20));
        cluster.heal_network();
        cluster.run_for(seconds(5));
        assert_eq!((term(cluster, other), term(cluster, controller)), (before, before));
    });
}

#[test]
fn a_controller_that_hands_over_is_replaced_without_an_election_timeout() {
    simulate(3, |cluster| {
        let (first, asked) = (cluster.controller(1), now());
        cluster.on(first, async |server| server.node.consensus.hand_over().await);
        assert_ne!(cluster.controller(first), first);
        assert!((now() - asked).as_millis() < 700);
    });
}

#[test]
fn a_large_state_reaches_a_late_node_by_snapshot_and_survives_power_cuts() {
    simulate(3, |cluster| {
        cluster.kill(3);
        for key in ["a", "b", "c"] {
            write(cluster, 1, key, 1_500_000).unwrap();
        }
        let refused = write(cluster, 1, "d", 9 << 20).unwrap_err();
        assert_eq!(refused.kind(), Some(ErrorKind::TooLarge));
        cluster.run_for(seconds(5));
        cluster.start(3);
        cluster.await_serving([3]);
        assert_eq!(read(cluster, 3).0, ["a", "b", "c"]);

        let members = read(cluster, 3).1;
        (1..=3).for_each(|node| cluster.cut_power(node, Keep::Random));
        (2..=3).for_each(|node| cluster.start(node));
        cluster.await_serving(2..=3);
        assert_eq!(read(cluster, 3), (["a", "b", "c"].map(Bytes::from).into(), members));
    });
}

#[test]
fn a_wiped_damaged_or_rolled_back_node_comes_back_as_a_new_member() {
    simulate(3, |cluster| {
        for node in 1..=3 {
            let old = cluster.member(node);
            cluster.stop(node);
            match node {
                1 => cluster.wipe(node),
                2 => damage_raft_table(cluster, node),
                _ => {
                    let copy = cluster.machine(node).disk.borrow().fork(0);
                    cluster.start(node);
                    cluster.await_serving([node]);
                    cluster.kill(node);
                    cluster.machine(node).disk.replace(copy);
                }
            }
            cluster.start(node);
            cluster.await_serving([node]);
            assert_ne!(cluster.member(node), old);
            write(cluster, node, &node.to_string(), 1).unwrap();
            assert_eq!(read(cluster, node).1, [1, 2, 3].map(|it| cluster.member(it)));
            cluster.run_for(seconds(5));
        }
        assert_eq!(read(cluster, 1).0, ["1", "2", "3"]);
    });
}

#[test]
fn nodes_that_have_lost_their_state_never_found_another_cluster() {
    simulate(3, |cluster| {
        (1..=3).for_each(|node| cluster.stop(node));
        (1..=2).for_each(|node| cluster.wipe(node));
        damage_raft_table(cluster, 3);
        (1..=3).for_each(|node| cluster.start(node));
        cluster.run_for(seconds(10));
        assert!(cluster.serving().is_empty());
        assert!(has_warned(1, "has lost its data") && has_warned(3, "waiting for a majority"));
    });
}

#[test]
fn a_second_process_with_a_members_id_cannot_oust_it() {
    simulate(3, |cluster| {
        let members = read(cluster, 1).1;
        cluster.machine(4).node_id.set(2);
        cluster.machine(4).peers.replace(peers(1..=3));
        cluster.machine(4).peers.borrow_mut().insert(NodeId(2), address(4));
        cluster.start(4);
        assert!(cluster.await_failure(4).to_string().contains("node 2 is already running"));
        assert_eq!(read(cluster, 2).1, members);
    });
}

#[test]
fn a_node_is_added_moved_and_removed() {
    simulate(3, |cluster| {
        assert!(matches!(add(cluster, 1, 4, 4), Err(Error::Unavailable(_))));
        cluster.start(4);
        cluster.run_for(seconds(4));
        assert!(cluster.server(4).is_none() && has_warned(4, "cluster add 4=node4"));
        assert!(add(cluster, 1, 5, 4).unwrap_err().to_string().contains("is that of node 4"));
        assert_eq!(add(cluster, 1, 3, 3).unwrap_err().kind(), Some(ErrorKind::AlreadyExists));
        add(cluster, 2, 4, 4).unwrap();
        cluster.await_serving([4]);

        let member = cluster.member(4);
        cluster.stop(4);
        cluster.machine(5).disk.swap(&cluster.machine(4).disk);
        cluster.machine(5).peers.borrow_mut().remove(&NodeId(5));
        cluster.machine(5).peers.borrow_mut().insert(NodeId(4), address(5));
        cluster.machine(5).node_id.set(4);
        cluster.start(5);
        cluster.await_serving([5]);
        let topology = cluster.server(5).unwrap().node.consensus.read(|it| it.topology.clone());
        assert_eq!(topology.members[&member].address, address(5));

        let controller = cluster.controller(1);
        let (machine, via) = (if controller == 4 { 5 } else { controller }, controller % 3 + 1);
        let leaving = cluster.member(machine);
        cluster.on(via, async move |it| it.node.consensus.remove(leaving).await).unwrap();
        assert!(cluster.await_failure(machine).to_string().contains("was removed"));
        cluster.start(machine);
        assert!(cluster.await_failure(machine).to_string().contains("was removed"));
        assert_eq!(read(cluster, via).1.len(), 3);
    });
}

#[test]
fn a_wrong_id_and_another_cluster_are_refused_by_name() {
    simulate(3, |cluster| {
        cluster.kill(3);
        cluster.machine(3).node_id.set(2);
        cluster.start(3);
        assert!(cluster.await_failure(3).to_string().contains("this directory is that of node 3"));

        cluster.wipe(3);
        cluster.machine(3).node_id.set(3);
        cluster.machine(3).peers.replace(peers([3]));
        cluster.start(3);
        cluster.await_serving([3]);
        cluster.run_for(seconds(2));
        let controller = cluster.controller(1);
        assert!(has_warned(3, "another cluster") && has_warned(controller, "another cluster"));
    });
}

#[test]
fn a_store_with_data_founds_a_cluster_but_never_joins_one() {
    for_seeds(1, |seed| {
        let cluster = &mut Cluster::new(seed, 3);
        for node in [2, 3] {
            let store = cluster.machine(node).options().open(DIR).unwrap();
            store.create_topic("prices", TopicConfig::default()).unwrap();
            store.close().unwrap();
        }
        cluster.start(2);
        cluster.run_for(seconds(1));
        cluster.start(3);
        assert!(cluster.await_failure(3).to_string().contains("both have topics"));

        cluster.kill(2);
        let with_data = cluster.machine(3).disk.borrow().fork(0);
        cluster.wipe(3);
        (1..=3).for_each(|node| cluster.start(node));
        cluster.await_serving(1..=3);
        cluster.kill(3);
        cluster.machine(3).disk.replace(with_data);
        cluster.start(3);
        assert!(cluster.await_failure(3).to_string().contains("cannot join the cluster"));
    });
}
