//! `backup`: copies the store's files, or downloads them from a server.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use lastword::{BackupReport, Store};

use super::context::{Context, retry_if_stale};
use super::repair::{fail_if_damaged, verify_dir};
use crate::client::{Client, TAR};
use crate::model::{BACKUP_BYTES_HEADER, BACKUP_TOPICS_HEADER, Progress};
use crate::output::{self, progress, text};
use crate::process::failure::{Failure, Result};
use crate::process::{interrupt::Interrupt, private};
use crate::server::cluster::backup::{Shortfall, copy_node};
use crate::server::cluster::consensus;
use crate::server::service::in_bytes;

/// Copy the store, even while it is being written, into a new store, and verify that
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword backup monday\n  lastword --dir monday table prices")]
pub struct BackupArgs {
    /// A directory that is empty or not there. It is on this machine, also with --server
    target: PathBuf,
}

#[derive(Default)]
struct Copied {
    topics: u64,
    bytes_copied: u64,
    bytes_linked: u64,
    shortfalls: Vec<Shortfall>,
}

impl Copied {
    fn new(report: BackupReport, shortfalls: Vec<Shortfall>) -> Self {
        let BackupReport { topics, bytes_copied, bytes_linked, .. } = report;
        Self { topics, bytes_copied, bytes_linked, shortfalls }
    }
}

pub fn run(context: &Context, BackupArgs { target }: &BackupArgs) -> Result {
    let interrupt = Interrupt::catch()?;
    let copy = match context.remote()? {
        Some(client) => download(&client, target, &interrupt)?,
        None => retry_if_stale(|| copy(context, target, &interrupt))
            .map_err(|failure| interrupt.explain(failure))?,
    };
    let verified = verify_dir(target, None, &interrupt).and_then(|report| fail_if_damaged(&report));
    let target = target.display();
    let kept = |it: Failure| it.and(format_args!("the copy in {target} is kept as it is"));
    let whole = fail_if_short(&copy.shortfalls);
    verified.and(whole).map_err(kept)?;
    let topics = text::counted(copy.topics, "topic");
    let [copied, linked] = [copy.bytes_copied, copy.bytes_linked].map(text::bytes);
    output::print(format!("backed up {topics} into {target}: copied {copied} and linked {linked}"))
}

fn copy(context: &Context, target: &Path, interrupt: &Interrupt) -> Result<Copied> {
    let store = context.open_store_read_only()?;
    let is_node = consensus::is_member(&store)?;
    if is_node && let Some(client) = context.own_server() {
        drop(store);
        return download(&client, target, interrupt);
    }
    let mut show = progress::follow(progress::bytes("copying", 1), interrupt);
    if !is_node {
        return Ok(Copied::new(store.backup_with(target, in_bytes(&mut show))?, Vec::new()));
    }
    Store::options().create_backup_dir(target)?;
    let (report, shortfalls) = copy_node(&store, target, in_bytes(&mut show))?;
    output::eprint(
        "warning: this is a copy of one stopped node. It may lack the cluster's latest writes, \
         and so have only a part of a transaction",
    );
    Ok(Copied::new(report, shortfalls))
}

fn fail_if_short(shortfalls: &[Shortfall]) -> Result {
    for shortfall in shortfalls {
        output::eprint(match shortfall {
            Shortfall::Queue(topic, queue) => {
                format!(
                    "lacks: topic {topic:?} queue {queue}, of which the node has no whole replica"
                )
            }
            Shortfall::Outcome(topic, queue) => format!(
                "lacks: the outcome of a transaction in topic {topic:?} queue {queue}, which is aborted there"
            ),
            Shortfall::Metadata(cause) => {
                format!(
                    "lacks: the groups, the outcomes of open transactions, and the list of whole queues: {cause}"
                )
            }
        });
    }
    let failure = Failure::other("the node does not have all of the cluster's data");
    if shortfalls.is_empty() { Ok(()) } else { Err(failure) }
}

fn download(client: &Client, target: &Path, interrupt: &Interrupt) -> Result<Copied> {
    Store::options().create_backup_dir(target)?;
    let spinner = progress::spinner("preparing");
    let response = client.read_by_post("/v1/backup").until(interrupt).send(TAR)?;
    drop(spinner);
    let [topics, bytes] =
        [BACKUP_TOPICS_HEADER, BACKUP_BYTES_HEADER].map(|it| response.header(it).unwrap_or(0));
    let mut show = progress::follow(progress::bytes("copying", bytes), interrupt);
    if let Err(error) = unpack(
        response.reader(|done| show(Progress { done: done.min(bytes), total: bytes })),
        target,
    ) {
        // The directory was empty, and a part of a store is of no use.
        for path in fs::read_dir(target).into_iter().flatten().flatten().map(|it| it.path()) {
            _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
        interrupt.check()?;
        return Err(Failure::other(format!("cannot back up into {}: {error}", target.display())));
    }
    Ok(Copied { topics, bytes_copied: bytes, ..Copied::default() })
}

/// The archive's last file makes the copy a store, so all else is on disk before that is written.
fn unpack(archive: impl Read, target: &Path) -> io::Result<()> {
    let sync = |dir: &Path| File::open(dir)?.sync_all();
    let (mut archive, mut dirs) = (tar::Archive::new(archive), vec![target.to_owned()]);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (name, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        if !name.components().all(|it| matches!(it, Component::Normal(_)))
            || !(kind.is_dir() || kind.is_file())
        {
            return Err(io::Error::other(format!("the archive has {name:?}, which no store has")));
        }
        if name == Path::new("store") {
            dirs.iter().try_for_each(|dir| sync(dir))?;
        }
        let path = target.join(name);
        if kind.is_dir() {
            private::create_dir(&path)?;
            dirs.push(path);
        } else {
            let mut file = private::create_file(&path)?;
            io::copy(&mut entry, &mut file)?;
            file.sync_all()?;
        }
    }
    if !target.join("store").is_file() {
        return Err(io::Error::other("the archive ends before the store is whole"));
    }
    sync(target)
}
