//! Verifying, repairing and backing up.

mod backup;
mod manifests;
mod progress;
mod segments;
#[cfg(unix)]
mod socket;
mod staged;

use std::collections::BTreeMap;
use std::path::PathBuf;

use lastword::sim::SimDisk;
use lastword::{RepairMode, RepairReport, Topic, VerifyReport};

use crate::support::files_ending;
use crate::support::rig::{Rig, Table, fill, messages};

/// A closed store whose topic has offsets 0..100 in batches of ten, three batches to a segment.
fn closed(settings: &str) -> (Rig, Table) {
    let rig = Rig::new();
    let written = fill(&rig.topic(&format!("segment.bytes=2200 {settings}")), 0..100, 0);
    rig.store.close().unwrap();
    (rig, written)
}

fn segments(rig: &Rig) -> Vec<PathBuf> {
    files_ending(&rig.disk, ".seg")
}

fn contents(disk: &SimDisk) -> BTreeMap<PathBuf, Vec<u8>> {
    disk.files().into_iter().map(|path| (path.clone(), disk.read(path).unwrap())).collect()
}

/// Verifies, and checks that this changes nothing.
fn verify(rig: &Rig) -> VerifyReport {
    let before = contents(&rig.disk);
    let found = rig.options.verify("/store", None).unwrap();
    assert!(contents(&rig.disk) == before);
    found
}

/// Repairs, and checks that a dry run foretells it and that the store is then sound.
#[track_caller]
fn repair(rig: &Rig) -> RepairReport {
    let before = contents(&rig.disk);
    let foretold = rig.options.repair("/store", Some("t"), RepairMode::DryRun).unwrap();
    assert!(contents(&rig.disk) == before);
    let report = rig.options.repair("/store", Some("t"), RepairMode::Apply).unwrap();
    assert_eq!((&report.queues, &report.manifests), (&foretold.queues, &foretold.manifests));
    let found = verify(rig);
    assert!(found.is_sound(), "{found:?}");
    report
}

fn end(topic: &Topic) -> u64 {
    topic.queue(0).unwrap().offsets().unwrap().end
}

/// Every message of a topic.
fn log(topic: &Topic) -> Vec<lastword::Message> {
    topic.queues().unwrap().iter().flat_map(messages).map(|message| message.detach()).collect()
}
