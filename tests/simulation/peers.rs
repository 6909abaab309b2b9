//! Calls between nodes, and what the peers' port does with other bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cluster::consensus::messages::Ping;
use crate::cluster::peer::frame::{self, Tag};
use crate::cluster::peer::hello::Versions;
use crate::cluster::{Error, Result};
use crate::harness::{Cluster, Task, address, has_warned, now, seconds, simulate};

fn ping(cluster: &Cluster, to: crate::cluster::MemberId) -> Task<Result> {
    cluster.spawn(1, async move |it| it.node.consensus.peers().call(to, Ping, seconds(60)).await)
}

#[test]
fn a_call_is_in_doubt_only_if_it_may_have_been_delivered() {
    simulate(3, |cluster| {
        let (to, handled) = (cluster.member(2), Arc::new(AtomicU32::new(0)));
        let counter = handled.clone();
        cluster.server(2).unwrap().node.consensus.peers().serve(move |_, Ping| {
            let counter = counter.clone();
            async move {
                tokio::time::sleep(seconds(5)).await;
                Ok(_ = counter.fetch_add(1, Ordering::Relaxed))
            }
        });
        // A slow handler is no stall.
        cluster.finish(ping(cluster, to)).unwrap();

        let call = ping(cluster, to);
        cluster.run_for(seconds(1));
        cluster.cut(1, 2);
        let cut = now();
        assert!(matches!(cluster.finish(call), Err(Error::InDoubt(_))));
        assert!(now() - cut < seconds(3));
        let before = handled.load(Ordering::Relaxed);
        cluster.run_for(seconds(3));
        assert!(handled.load(Ordering::Relaxed) > before);

        cluster.kill(2);
        cluster.heal_network();
        cluster.run_for(seconds(3));
        let asked = now();
        assert!(matches!(cluster.finish(ping(cluster, to)), Err(Error::Unavailable(_))));
        assert!(now() - asked < seconds(1));
    });
}

#[test]
fn a_connection_with_no_proper_hello_is_closed_and_named_in_the_log() {
    simulate(3, |cluster| {
        let later = Versions { oldest: 8, newest: 9 };
        let hello = frame::encode((Tag::Hello, 0, 0), &later, usize::MAX).unwrap();
        let mut flipped = hello.clone();
        *flipped.last_mut().unwrap() ^= 1;
        let cases = [
            (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "not a lastword peer"),
            ([b"lastword", &hello[..]].concat(), "incompatible: 1..=1 and 8..=9"),
            ([b"lastword", &flipped[..]].concat(), "checksum"),
            ([&b"lastword"[..], &[0xff; 18]].concat(), "over the limit of 1024"),
            (b"last".to_vec(), ""),
        ];
        for (bytes, complaint) in cases {
            cluster.on(1, async move |server| {
                let mut stream = server.node.host.platform.connect(&address(2)).await.unwrap();
                stream.write_all(&bytes).await.unwrap();
                _ = stream.read_to_end(&mut Vec::new()).await;
            });
            assert!(has_warned(2, complaint), "{complaint}");
        }
        cluster.finish(ping(cluster, cluster.member(2))).unwrap();
    });
}
