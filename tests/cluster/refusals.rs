//! Nodes that must not be let in.

use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};

use super::harness::Shell;
use super::*;

#[test]
fn a_wrong_id_a_foreign_cluster_and_bad_flags_are_refused_by_name() {
    let (mut cluster, foreign) = (Cluster::with_topic(json!({})), Cluster::start(1));
    let ids = [&cluster, &foreign].map(|it| it.status(1)["cluster"].as_str().unwrap().to_owned());
    let add = |id| cluster.run(1, &format!("cluster add {id}={}", foreign.node(1).peer));
    add(4).fails(2, &["node 4", "node 1"]);

    // Node 3's directory, under the id of another.
    cluster.node(3).stop();
    let flags = cluster.node(3).flags.clone();
    cluster.node_mut(3).flags = format!("--node-id 7 --peers 7={}", cluster.node(3).peer);
    cluster.spawn(3);
    assert_eq!(cluster.node(3).await_exit(), Some(2));
    assert_has(&cluster.node(3).log(), &["that of node 3", "--node-id is 7"]);

    // Another cluster's directory, in node 1's place.
    cluster.node_mut(3).flags = flags;
    cluster.restart(3);
    [&cluster, &foreign].iter().for_each(|it| it.node(1).stop());
    cluster.node(1).wipe();
    std::fs::rename(&foreign.node(1).dir, &cluster.node(1).dir).unwrap();
    cluster.spawn(1);
    eventually("both clusters are named", || {
        cluster
            .nodes()
            .any(|node| node.log().lines().any(|line| ids.iter().all(|id| line.contains(id))))
    });
    cluster.node(2).set("k", "v");
    assert_eq!(cluster.status(2)["nodes"][0]["up"], false);

    let serve = |flags| cluster.run(9, &format!("serve --listen 127.0.0.1:0 {flags}"));
    serve("--node-id 2 --peers 1=127.0.0.1:1").fails(2, &["no entry for this node, 2"]);
    serve("--node-id 1").fails(2, &["--peers"]);
    serve("--node-id 1 --peers 1=127.0.0.1:1 --peer-ca ca.pem").fails(2, &["--peer-cert"]);
    assert!(!cluster.shell.path("n9").exists());
}

fn authority(shell: &Shell, file: &str) -> Issuer<'static, KeyPair> {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, file);
    shell.write(file, params.self_signed(&key).unwrap().pem());
    Issuer::new(params, key)
}

/// Writes a node's certificate and its key into one file.
fn certify(shell: &Shell, id: u32, host: &str, issuer: &Issuer<'_, KeyPair>) {
    let key = KeyPair::generate().unwrap();
    let certificate =
        CertificateParams::new([host.into()]).unwrap().signed_by(&key, issuer).unwrap();
    shell.write(&format!("{id}.pem"), certificate.pem() + &key.serialize_pem());
}

#[test]
fn peers_need_a_certificate_of_their_authority_for_their_host() {
    let mut cluster = Cluster::plan(3, "");
    let (ours, other) =
        (authority(&cluster.shell, "ca.pem"), authority(&cluster.shell, "other.pem"));
    for id in 1..=3 {
        certify(&cluster.shell, id, "127.0.0.1", &ours);
        cluster
            .set_flags(id, &format!("--peer-ca ca.pem --peer-cert {id}.pem --peer-key {id}.pem"));
    }
    certify(&cluster.shell, 3, "127.0.0.1", &other);
    (1..=3).for_each(|id| cluster.spawn(id));
    assert_has(&cluster.node(1).await_log("UnknownIssuer"), &["TLS handshake", "--peer-ca"]);

    let reload = |host| {
        certify(&cluster.shell, 3, host, &ours);
        cluster.node(3).signal("HUP");
    };
    reload("elsewhere.example");
    cluster.node(1).await_log("not valid for name");
    assert!(cluster.nodes().all(|node| !node.log().contains("listening on")));
    reload("127.0.0.1");
    cluster.start_all();
    cluster.node(3).create("t", json!({}));
    cluster.node(2).set("k", "v".repeat(500 << 10));
    assert_eq!(cluster.node(1).value("k").unwrap().len(), 500 << 10);
}
