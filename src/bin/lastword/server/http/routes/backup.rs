//! The store as a tar archive. The server writes no file outside its own directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use axum::Extension;
use axum::response::IntoResponse;
use lastword::ErrorKind;
use tokio::sync::watch;
use utoipa_axum::routes;

use super::{Caller, jobs};
use crate::model::{BACKUP_BYTES_HEADER, BACKUP_TOPICS_HEADER, Problem, Progress};
use crate::server::blocking::Offloaded;
use crate::server::http::Result;
use crate::server::http::extract::NoQuery;
use crate::server::http::openapi::Described;
use crate::server::http::stream::{self, Extent, Format, Sink};
use crate::server::service::Download;

const BLOCK_BYTES: u64 = 512;
const CHUNK_BYTES: usize = 256 << 10;

pub fn routes() -> Described {
    Described::new().routes(routes!(back_up))
}

/// Download a backup
///
/// Unpacked into an empty directory it is a store. One that was cut short does not open as one.
/// A node of a cluster sends all of the cluster's data, as a plain store.
#[utoipa::path(post, path = "/v1/backup", tag = "store",
    responses((status = 200, description = "A tar archive.", content_type = "application/x-tar", headers(
        ("Lastword-Backup-Bytes" = u64, description = "The size of its segments."),
        ("Lastword-Backup-Topics" = u64, description = "The number of its topics."),
    ))))]
async fn back_up(Extension(app): Caller, _: NoQuery) -> Result {
    app.service.admin.check_admin()?;
    let (progress, _wanted) = watch::channel(Progress::default());
    let stage = jobs::run(&app, progress, |service, progress| {
        let download = service.admin.stage_backup(progress)?;
        let names = download.staged.files()?.into_iter();
        Ok(Offloaded::new(Archive { download, names, entry: None }))
    });
    let (mut archive, turn) = stage.await?;
    let report = archive.get().download.staged.report();
    let headers = [
        (BACKUP_BYTES_HEADER, report.bytes_copied + report.bytes_linked),
        (BACKUP_TOPICS_HEADER, report.topics),
    ];
    let make = async move |sink| (send(sink, archive).await, drop(turn)).0;
    Ok((headers, stream::respond(app, Format::Tar, Extent::Finite, make).await?).into_response())
}

async fn send(sink: Sink, mut archive: Offloaded<Archive>) -> Result<()> {
    loop {
        let mut chunk = sink.chunk(CHUNK_BYTES).await;
        let read = archive.with(move |archive| (archive.fill(&mut chunk.bytes), chunk));
        let (has_more, chunk) = read.await;
        let failed =
            |error| Problem::new(ErrorKind::Io, format_args!("cannot read the backup: {error}"));
        let has_more = has_more.map_err(failed)?;
        sink.send_chunk(chunk).await?;
        if !has_more {
            return sink.send(vec![0; 2 * BLOCK_BYTES as usize].into()).await;
        }
    }
}

/// A header, a file and its padding, limited to their size together.
type Entry = io::Take<Box<dyn Read + Send>>;

/// The entries of the archive, read a chunk at a time so that no thread waits for the client.
struct Archive {
    download: Download,
    names: std::vec::IntoIter<PathBuf>,
    /// What is left of the current entry.
    entry: Option<Entry>,
}

impl Archive {
    /// Returns false after the last entry.
    fn fill(&mut self, out: &mut Vec<u8>) -> io::Result<bool> {
        out.reserve_exact(CHUNK_BYTES);
        loop {
            if let Some(entry) = &mut self.entry {
                entry.take((CHUNK_BYTES - out.len()) as u64).read_to_end(out)?;
            }
            if out.len() == CHUNK_BYTES {
                return Ok(true);
            }
            if self.entry.as_ref().is_some_and(|entry| entry.limit() > 0) {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let Some(name) = self.names.next() else { return Ok(false) };
            self.entry = Some(self.open(name)?);
        }
    }

    fn open(&self, name: PathBuf) -> io::Result<Entry> {
        let file = File::open(self.download.staged.path().join(&name))?;
        let (found, mut header) = (file.metadata()?, tar::Header::new_gnu());
        let (kind, mode, size) = match found.is_dir() {
            true => (tar::EntryType::Directory, 0o700, 0),
            false => (tar::EntryType::Regular, 0o600, found.len()),
        };
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header
            .set_mtime(found.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
        // Given no data, the builder writes just the header, with an extension for a long name.
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut header, name, io::empty())?;
        let head = io::Cursor::new(std::mem::take(builder.get_mut()));
        let padding = io::repeat(0).take(size.next_multiple_of(BLOCK_BYTES) - size);
        let length = head.get_ref().len() as u64 + size + padding.limit();
        Ok((Box::new(head.chain(file.take(size)).chain(padding)) as Box<dyn Read + Send>)
            .take(length))
    }
}
