//! `verify` and `repair`.

use std::ops::Range;
use std::path::{Path, PathBuf};

use lastword::{ErrorKind, ManifestRepair, OpenMode, QueueRepair, RepairMode, RepairReport, Store};

use super::context::Context;
use crate::client::JSON_LINES;
use crate::model::{Verified, VerifyParams};
use crate::output::{self, progress, text};
use crate::process::failure::{Failure, Result, Status};
use crate::process::interrupt::Interrupt;
use crate::server::cluster::consensus;
use crate::server::service;

/// A repair would leave a replica with holes, which the other nodes would go on counting on.
const NODES_HEAL: &str = "a node is not repaired, but copies what is damaged from the others while it \
    runs. If they are lost, make a backup of this directory, and repair that";

/// Check every byte, and change nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword verify\n  lastword --dir backup verify prices")]
pub struct VerifyArgs {
    /// The topic to check [default: the whole store]
    topic: Option<String>,
}

pub fn verify(context: &Context, args: &VerifyArgs) -> Result {
    let interrupt = Interrupt::catch()?;
    let report = match context.remote()? {
        None => verify_dir(&context.dir, args.topic.as_deref(), &interrupt)?,
        Some(client) => {
            let mut show = progress::follow(progress::bytes("verifying", 1), &interrupt);
            let call = client
                .read_by_post("/v1/verify")
                .params(&VerifyParams { topic: args.topic.clone() });
            call.until(&interrupt).send(JSON_LINES)?.job(&mut show)?
        }
    };
    for file in &report.rebuildable {
        output::eprint(format_args!("note: {file} is unusable, and will be rebuilt"));
    }
    let checked = output::print(format_args!(
        "{}: checked {}, {} and {} in {}",
        if report.damage.is_empty() { "sound" } else { "damaged" },
        text::counted(report.queues, "queue"),
        text::counted(report.segments, "segment"),
        text::counted(report.messages, "message"),
        text::bytes(report.bytes),
    ));
    let is_own = context.server.is_none();
    let advise =
        |it: Failure| if is_own && is_node(&context.dir) { it.and(NODES_HEAL) } else { it };
    fail_if_damaged(&report).map_err(advise).and(checked)
}

/// Whether a directory is that of a cluster's node, even if it is too damaged to open.
pub(super) fn is_node(dir: &Path) -> bool {
    let store = Store::options().mode(OpenMode::ReadOnly).open(dir).ok();
    store.and_then(|store| consensus::is_member(&store).ok()).unwrap_or_else(|| {
        let mut tables = dir.join("internal").read_dir().into_iter().flatten().flatten();
        tables.any(|it| it.file_name().to_string_lossy().starts_with("host.cluster."))
    })
}

pub fn verify_dir(dir: &Path, topic: Option<&str>, interrupt: &Interrupt) -> Result<Verified> {
    let mut show = progress::follow(progress::bytes("verifying", 1), interrupt);
    service::verify(dir, topic, &mut show).map_err(|error| interrupt.explain(error.into()))
}

pub fn fail_if_damaged(Verified { damage, .. }: &Verified) -> Result {
    let failure = Failure::new(Status::Damaged, damage.join("\nerror: "));
    if damage.is_empty() { Ok(()) } else { Err(failure) }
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
    if is_node(&context.dir) {
        let dir = context.dir.display();
        return Err(Failure::usage(format!("{dir} belongs to a node of a cluster; {NODES_HEAL}")));
    }
    let mode = if args.dry_run { RepairMode::DryRun } else { RepairMode::Apply };
    let spinner = progress::spinner("repairing");
    let report = Store::options().repair(&context.dir, args.topic.as_deref(), mode);
    let report = report.map_err(|error| match error.kind() {
        ErrorKind::Locked if context.own_server().is_some() => {
            Failure::from(error).and("repair needs the store to itself, so stop the server first")
        }
        _ => error.into(),
    })?;
    drop(spinner);
    let outcome = match mode {
        _ if report.damage.is_empty() => "nothing is damaged, and nothing was changed",
        RepairMode::DryRun => "this was a dry run: nothing was changed",
        _ => "repaired",
    };
    output::print(output::terminal::escape((describe(&report) + outcome).as_bytes(), &['\n']))
}

/// What was found and done, with a line end after each line.
fn describe(report: &RepairReport) -> String {
    let mut text = String::new();
    for error in report.damage.iter().map(ToString::to_string) {
        // Drop the error's advice to run a repair, since this is that repair.
        text += &format!("found: {}\n", error.split("; run \"").next().unwrap_or_default());
    }
    text.extend(report.manifests.iter().map(describe_manifest));
    text.extend(report.queues.iter().map(describe_queue));
    text
}

fn describe_manifest(repair: &ManifestRepair) -> String {
    let (headline, loss) = match &repair.topic {
        None => ("the store's own file is rebuilt".into(), "its settings are back at the defaults"),
        Some(name) => (
            format!("topic {name:?}: its manifest is rebuilt"),
            "its settings and lineage are lost: it has manual routing, and removes nothing",
        ),
    };
    let loss = if repair.settings_lost { format!("  {loss}\n") } else { String::new() };
    format!("{headline}\n{loss}{}", describe_files(&repair.set_aside))
}

fn describe_queue(repair: &QueueRepair) -> String {
    let QueueRepair { topic, queue, end, .. } = repair;
    let mut text = format!("topic {topic:?} queue {queue}, ending at {end}:\n");
    text.extend(repair.lost.iter().map(|offsets| format!("  lost {}\n", range(offsets))));
    for offsets in repair.in_doubt.iter().map(range) {
        text += &format!(
            "  the transaction at {offsets} may have lost its marker, and then be aborted here\n"
        );
    }
    if repair.manifest_rebuilt {
        text += "  its manifest is rebuilt, so a missing segment would look like a gap\n";
    }
    if repair.older_values_may_show {
        text += "  older values may now show, and deleted keys be back; readers must rebuild\n";
    }
    if topic == service::ACCESS_TOPIC {
        text += "  users and permissions may be lost, or be back: check \"user list\" and \"acl list\"\n";
    }
    if let Some(offsets) = &repair.skipped {
        text += &format!("  skips {}, so that none is used twice\n", range(offsets));
    }
    text + &describe_files(&repair.set_aside)
}

fn describe_files(set_aside: &[PathBuf]) -> String {
    set_aside.iter().map(|file| format!("  set aside as {}\n", file.display())).collect()
}

fn range(offsets: &Range<u64>) -> String {
    match offsets.end {
        u64::MAX => format!("offsets from {} on", offsets.start),
        _ => format!("offsets {offsets:?}"),
    }
}
