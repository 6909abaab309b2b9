//! The progress of a verification or a backup, and stopping them.

use std::ops::ControlFlow::{self, Break, Continue};

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{ErrorKind, OpenMode, Progress, Result};

use super::{closed, segments};
use crate::support::rig::{Rig, fill, refused, table};
use crate::support::tamper;

const MIB: u64 = 1 << 20;

type Callback<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// Runs `work` to its end, checks what all progress promises, and returns each report.
#[track_caller]
fn reports_of<T>(work: impl FnOnce(Callback<'_>) -> Result<T>) -> (T, Vec<Progress>) {
    let mut all = Vec::new();
    let result = work(&mut |progress| {
        all.push(progress);
        Continue(())
    });
    assert!(all.is_sorted_by_key(|it| it.done) && all.iter().all(|it| it.done <= it.total));
    assert!(all.last().is_some_and(|last| last.done == last.total), "{all:?}");
    (result.unwrap(), all)
}

/// Stops `work` at its report number `stop`, after which it must not report again.
#[track_caller]
fn stop_at<T: std::fmt::Debug>(stop: usize, work: impl FnOnce(Callback<'_>) -> Result<T>) {
    let mut calls = 0;
    let result = work(&mut |_| {
        calls += 1;
        if calls == stop + 1 { Break(()) } else { Continue(()) }
    });
    refused(result, ErrorKind::Interrupted, "was stopped");
    assert_eq!(calls, stop + 1);
}

fn steps(reports: &[Progress]) -> Vec<u64> {
    reports.windows(2).map(|pair| pair[1].done - pair[0].done).filter(|step| *step != 0).collect()
}

fn refuse_links(rig: &Rig) {
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Link).always());
}

#[test]
fn a_verification_reports_each_segment_against_a_total_that_it_knows_beforehand() {
    let (rig, _) = closed("");
    let (found, reports) = reports_of(|it| rig.options.verify_with("store", None, it));
    assert_eq!(steps(&reports).len() as u64, found.segments);
    assert!(reports.iter().all(|it| it.done == 0 || it.total == found.bytes), "{reports:?}");
}

#[test]
fn a_verification_stops_at_any_report_even_while_it_reads_damage_again() {
    let (rig, _) = closed("");
    tamper(&rig.disk, &segments(&rig)[1], |bytes| bytes[300] ^= 1);
    let (found, reports) = reports_of(|it| rig.options.verify_with("store", None, it));
    assert_eq!((found.damage.len(), steps(&reports).len() as u64), (1, 2 * found.segments));
    for stop in 0..reports.len() {
        stop_at(stop, |it| rig.options.verify_with("store", None, it));
    }
}

#[test]
fn a_backup_that_is_stopped_at_any_report_leaves_its_target_empty() {
    for (mode, links) in [(OpenMode::Existing, true), (OpenMode::ReadOnly, false)] {
        let (rig, written) = closed("queues=2");
        let store = rig.options.clone().mode(mode).open("store").unwrap();
        if !links {
            refuse_links(&rig);
        }
        let (report, reports) = reports_of(|it| store.backup_with("whole", it));
        assert_eq!(steps(&reports).len(), segments(&rig).len() / 2);
        assert!(reports.iter().all(|it| it.total == report.bytes_linked + report.bytes_copied));
        for stop in 0..reports.len() {
            stop_at(stop, |it| store.backup_with("backup", it));
            assert!(rig.disk.files().iter().all(|path| !path.starts_with("/backup")));
        }
        // Only an empty directory takes a backup.
        store.backup("backup").unwrap();
        assert_eq!(table(&rig.options.open("backup").unwrap().topic("t").unwrap()), written);
    }
}

#[test]
fn a_backup_stays_stopped_when_the_topic_that_it_copies_is_deleted() {
    let rig = Rig::new();
    fill(&rig.topic("segment.bytes=2KiB"), 0..100, 0);
    let delete_and_stop = |progress: Progress| match progress.done {
        0 => Continue(()),
        _ => {
            rig.store.delete_topic("t").unwrap();
            Break(())
        }
    };
    refused(rig.store.backup_with("backup", delete_and_stop), ErrorKind::Interrupted, "stopped");
    assert!(rig.disk.files().iter().all(|path| !path.starts_with("/backup")));
}

#[test]
fn progress_is_reported_and_can_stop_the_work_within_large_segments() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=5MiB");
    (0..90).for_each(|key| _ = topic.put(key.to_string(), vec![7; 100_000]).unwrap());
    refuse_links(&rig);
    let (_, copied) = reports_of(|it| rig.store.backup_with("backup", it));
    let (_, verified) = reports_of(|it| rig.options.verify_with("backup", None, it));
    for reports in [&copied, &verified] {
        let steps = steps(reports);
        assert!(steps.len() >= 8 && steps.iter().all(|step| *step < 2 * MIB), "{steps:?}");
    }
    // The first is within the sealed segment, and the second within the active one.
    for bytes in [MIB, 6 * MIB] {
        let past = |reports: &[Progress]| reports.iter().position(|it| it.done >= bytes).unwrap();
        stop_at(past(&copied), |it| rig.store.backup_with("stopped", it));
        stop_at(past(&verified), |it| rig.options.verify_with("backup", None, it));
    }
}
