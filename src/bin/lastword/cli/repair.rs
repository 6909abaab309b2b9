//! `verify`, `repair` and `backup`.

use std::ops::Range;
use std::path::PathBuf;

use lastword::{ManifestRepair, QueueRepair, RepairMode, RepairReport, Store, VerifyReport};

use super::context::Context;
use crate::output::{self, progress, text};
use crate::process::failure::{Failure, Result, Status};

/// Check every byte, and change nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword verify\n  lastword --dir backup verify prices")]
pub struct VerifyArgs {
    /// The topic to check [default: the whole store]
    topic: Option<String>,
}

pub fn verify(context: &Context, args: &VerifyArgs) -> Result {
    let spinner = progress::spinner("verifying");
    let report = Store::options().verify(&context.dir, args.topic.as_deref())?;
    drop(spinner);
    for file in &report.rebuildable {
        output::tell(format_args!("note: {} is unusable, and will be rebuilt", file.display()));
    }
    let checked = output::say(format_args!(
        "{}: checked {}, {} and {} in {}",
        if report.is_sound() { "sound" } else { "damaged" },
        text::counted(report.queues, "queue"),
        text::counted(report.segments, "segment"),
        text::counted(report.messages, "message"),
        text::bytes(report.bytes),
    ));
    check_sound(&report).and(checked)
}

fn check_sound(report: &VerifyReport) -> Result {
    let damage: Vec<_> = report.damage.iter().map(ToString::to_string).collect();
    if damage.is_empty() {
        Ok(())
    } else {
        Err(Failure::new(Status::Damaged, damage.join("\nerror: ")))
    }
}

/// Set damage aside, inside the store, and say what was lost
///
/// Every batch that can be read is kept, and no file is deleted.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword repair prices --dry-run\n  lastword repair prices")]
pub struct RepairArgs {
    /// The topic to repair [default: the whole store]
    topic: Option<String>,

    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn repair(context: &Context, args: &RepairArgs) -> Result {
    let mode = if args.dry_run { RepairMode::DryRun } else { RepairMode::Apply };
    let spinner = progress::spinner("repairing");
    let report = Store::options().repair(&context.dir, args.topic.as_deref(), mode)?;
    drop(spinner);
    let outcome = match mode {
        _ if report.damage.is_empty() => "nothing is damaged, and nothing was changed",
        RepairMode::DryRun => "this was a dry run: nothing was changed",
        _ => "repaired",
    };
    output::say(output::terminal::escape(describe(&report, outcome).as_bytes(), &['\n']))
}

fn describe(report: &RepairReport, outcome: &str) -> String {
    let found = report.damage.iter().map(|error| {
        // Drop the error's advice to run a repair, since this is that repair.
        let text = error.to_string();
        format!("found: {}", text.split("; run \"").next().unwrap_or_default())
    });
    let manifests = report.manifests.iter().flat_map(describe_manifest);
    let lines = found.chain(manifests).chain(report.queues.iter().flat_map(describe_queue));
    lines.chain([outcome.to_owned()]).collect::<Vec<_>>().join("\n")
}

fn describe_manifest(repair: &ManifestRepair) -> Vec<String> {
    let (headline, loss) = match &repair.topic {
        None => ("the store's own file is rebuilt".into(), "its settings are back at the defaults"),
        Some(name) => (
            format!("topic {name:?}: its manifest is rebuilt"),
            "its settings and lineage are lost: it has manual routing, and removes nothing",
        ),
    };
    section(headline, repair.settings_lost.then(|| loss.to_owned()), &repair.set_aside)
}

fn describe_queue(repair: &QueueRepair) -> Vec<String> {
    let lost = repair.lost.iter().map(|offsets| format!("lost {}", range(offsets)));
    let mut findings: Vec<_> = lost.collect();
    if repair.manifest_rebuilt {
        findings.push("its manifest is rebuilt, so a missing segment would look like a gap".into());
    }
    if repair.older_values_may_show {
        findings.push(
            "older values may now show, and deleted keys be back; readers must rebuild".into(),
        );
    }
    findings.extend(
        repair
            .skipped
            .as_ref()
            .map(|offsets| format!("skips {}, so that none is used twice", range(offsets))),
    );
    let headline =
        format!("topic {:?} queue {}, ending at {}:", repair.topic, repair.queue, repair.end);
    section(headline, findings, &repair.set_aside)
}

fn section(
    headline: String,
    findings: impl IntoIterator<Item = String>,
    set_aside: &[PathBuf],
) -> Vec<String> {
    let files = set_aside.iter().map(|file| format!("set aside as {}", file.display()));
    let details = findings.into_iter().chain(files).map(|detail| format!("  {detail}"));
    [headline].into_iter().chain(details).collect()
}

fn range(offsets: &Range<u64>) -> String {
    match offsets.end {
        u64::MAX => format!("offsets from {} on", offsets.start),
        _ => format!("offsets {offsets:?}"),
    }
}

/// Copy the store, even while it is being written, into a new store, and verify that
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword backup monday\n  lastword --dir monday table prices")]
pub struct BackupArgs {
    /// A directory that is empty or not there
    target: PathBuf,
}

pub fn backup(context: &Context, args: &BackupArgs) -> Result {
    let spinner = progress::spinner("copying");
    let report = context.read_with_retries(|store| store.backup(&args.target))?;
    drop(spinner);
    let spinner = progress::spinner("verifying");
    let verified = Store::options().verify(&args.target, None)?;
    drop(spinner);
    check_sound(&verified).map_err(|damage| {
        damage.and(format_args!("the copy in {} is kept as it is", args.target.display()))
    })?;
    output::say(format_args!(
        "backed up {} into {}: copied {} and linked {}",
        text::counted(report.topics, "topic"),
        args.target.display(),
        text::bytes(report.bytes_copied),
        text::bytes(report.bytes_linked),
    ))
}
