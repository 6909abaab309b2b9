//! Any bytes from a peer: as a hello, as frames, as each kind of message, and as commands that are
//! applied. Nothing panics, a frame that is read is one that could be written, and a state that
//! commands have reached survives its snapshot.

#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../src/bin/lastword/server/cluster/mod.rs"]
mod cluster;

use libfuzzer_sys::fuzz_target;

use cluster::metadata::{Command, State};
use cluster::peer::frame::{self, Tag};
use cluster::peer::hello::{self, ANSWER_BYTES, Answer, HELLO_BYTES, Hello};
use cluster::peer::{Lane, messages};
use cluster::{MemberId, NodeId};

/// Bytes that are encoded as they are.
struct Raw<'a>(&'a [u8]);

impl serde::Serialize for Raw<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeTuple;
        let mut tuple = serializer.serialize_tuple(self.0.len())?;
        self.0.iter().try_for_each(|byte| tuple.serialize_element(byte))?;
        tuple.end()
    }
}

async fn read_hellos(bytes: &[u8]) {
    _ = hello::receive::<Hello>(&mut &*bytes, HELLO_BYTES).await;
    _ = hello::receive::<Answer>(&mut &*bytes, ANSWER_BYTES).await;
}

async fn read_frames(bytes: &[u8]) {
    let (mut rest, mut again) = (bytes, Vec::new());
    while let Ok(read) = frame::read(&mut rest, Lane::Bulk.limit()).await {
        let head = (read.tag, read.kind, read.number);
        again.extend(frame::encode(head, &Raw(&read.body), usize::MAX).unwrap());
    }
    assert!(bytes.starts_with(&again));
}

fn apply_commands(mut bytes: &[u8]) {
    let member = |node| (MemberId { node: NodeId(node), incarnation: 0 }, String::new());
    let mut state = State::default();
    state.set_members(0, (0..4).map(member).collect());
    for index in 1..32 {
        let Ok((command, rest)) = postcard::take_from_bytes::<Command>(bytes) else { break };
        _ = state.apply(index, command);
        bytes = rest;
    }
    let snapshot = postcard::to_stdvec(&state).unwrap();
    let restored: State = frame::decode(&snapshot).unwrap();
    assert_eq!(postcard::to_stdvec(&restored).unwrap(), snapshot);
}

thread_local! {
    static RUNTIME: tokio::runtime::Runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
}

fuzz_target!(|bytes: &[u8]| {
    let [mode, kind, body @ ..] = bytes else { return };
    // With a right checksum, which no mutation would find.
    let framed = || frame::encode((Tag::Hello, *kind, 7), &Raw(body), usize::MAX).unwrap();
    RUNTIME.with(|runtime| match mode % 8 {
        0 => runtime.block_on(read_hellos(body)),
        1 => runtime.block_on(read_hellos(&[b"lastword", &framed()[..]].concat())),
        2 => runtime.block_on(read_frames(&[&framed(), body].concat())),
        3 | 4 => drop(messages::decode_any(*kind, body)),
        _ => apply_commands(body),
    });
});
