//! Writing a commit to the manifest's file: as an edit at its end, or as a new file.

use std::ops::Range;
use std::sync::Arc;

use crate::disk::Access;
use crate::error::{IoContext, Outcome, Result};
use crate::format::manifest::{FILE_NAME, Manifest, ManifestEdit, ManifestState, SegmentMeta};
use crate::fs::Dir;
use crate::segment::Segment;

const BLOCK_BYTES: u64 = 4 << 10;

/// What this process has written to the file. It appends to no other: an edit after a torn one
/// would make that look like damage.
#[derive(Default)]
pub(super) struct ManifestFile {
    written: Option<Written>,
    /// Whether anything follows the snapshot.
    pub has_edits: bool,
}

struct Written {
    snapshot_len: u64,
    len: u64,
    /// How many sealed segments it lists.
    sealed: usize,
}

/// The places at which two lists of segments differ, in each of them.
pub(super) fn difference(old: &[Arc<Segment>], new: &[Arc<Segment>]) -> [Range<usize>; 2] {
    let is_same = |(a, b): &(&Arc<Segment>, &Arc<Segment>)| Arc::ptr_eq(a, b);
    let front = old.iter().zip(new).take_while(is_same).count();
    let back = old[front..].iter().rev().zip(new[front..].iter().rev()).take_while(is_same).count();
    [front..old.len() - back, front..new.len() - back]
}

impl ManifestFile {
    /// Has the next commit write a new file.
    pub(super) fn start_over(&mut self) {
        self.written = None;
    }

    /// Makes a commit durable. `before` starts with the sealed segments of the last one. Edits may
    /// double the file's length, so that each costs about its own size in all.
    pub(super) fn write(
        &mut self,
        dir: &Dir,
        state: &ManifestState,
        (before, sealed): (&[Arc<Segment>], &[Arc<Segment>]),
        open: Option<SegmentMeta>,
    ) -> Result<()> {
        let metas = |all: &[Arc<Segment>]| all.iter().map(|it| it.meta(it.summary())).collect();
        if let Some(written) = self.written.take() {
            let [replaced, added] = difference(&before[..written.sealed], sealed);
            let edit =
                ManifestEdit { state, replaced, added: metas(&sealed[added]), open }.encode();
            let len = written.len + edit.len() as u64;
            let fits = len <= (2 * written.snapshot_len).next_multiple_of(BLOCK_BYTES);
            if fits && append(dir, written.len, &edit)? {
                self.has_edits = true;
                self.written = Some(Written { len, sealed: sealed.len(), ..written });
                return Ok(());
            }
        }
        let snapshot = Manifest { state: state.clone(), sealed: metas(sealed), open }.encode();
        dir.replace(FILE_NAME, &snapshot)?;
        let len = snapshot.len() as u64;
        self.has_edits = false;
        self.written = Some(Written { snapshot_len: len, len, sealed: sealed.len() });
        Ok(())
    }
}

/// Writes and syncs an edit. It says so, and has written nothing, if the file will not take one.
fn append(dir: &Dir, at: u64, edit: &[u8]) -> Result<bool> {
    let Ok(Some(file)) = dir.open(FILE_NAME, Access::Write) else { return Ok(false) };
    // A full disk is met here, where a new file can still be written from the reserve.
    if file.len().ok() != Some(at) || file.allocate(at..at + edit.len() as u64).is_err() {
        return Ok(false);
    }
    let written = file.write_at(at, edit).and_then(|()| file.sync());
    let written = written.io_context("write", &dir.path.join(FILE_NAME));
    written.map(|()| true).map_err(|error| error.with_outcome(Outcome::Unknown))
}

/// Makes sure that a commit which was cut short is not shown now and lost later. After a failed
/// sync the page cache may have an edit that no further sync would write, so it is written again.
pub(super) fn make_durable(dir: &Dir) -> Result<()> {
    let (bytes, path) = (dir.read(FILE_NAME)?.unwrap_or_default(), dir.path.join(FILE_NAME));
    let (snapshot, edits) = bytes.split_at(Manifest::snapshot_len(&bytes));
    if !edits.is_empty()
        && let Some(file) = dir.open(FILE_NAME, Access::Write)?
    {
        let write = || file.write_at(snapshot.len() as u64, edits).and_then(|()| file.sync());
        dir.env.space.reserve.use_if_full(|| write().io_context("write", &path))?;
    }
    dir.sync()
}
