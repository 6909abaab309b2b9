//! Hard links and copies of files: for a backup, and to keep damaged files that a repair replaces.
//!
//! A quarantined file stays in its directory as `NAME.TIME.aside`, so it goes with its queue or
//! topic. From `TIME` on, values in it may have been replaced without being erased.

use std::io;
use std::path::{Path, PathBuf};

use super::Dir;
use crate::disk::Access;
use crate::error::{IoContext, Result};

const SUFFIX: &str = ".aside";
const COPY_BUFFER_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopyMethod {
    Linked,
    Copied,
}

/// The original name of a quarantined file, and its time.
pub(crate) fn parse_quarantined(name: &str) -> Option<(&str, u64)> {
    let (original, time) = name.strip_suffix(SUFFIX)?.rsplit_once('.')?;
    Some((original, time.parse().ok()?))
}

/// Makes the synced file at `from` the file `name` in `dir` too. It fails if the file has fewer
/// than `min_len` bytes, as it may once a writer in another process has begun to free it.
///
/// If it has to copy, it tells `reach` each position before it writes there, and stops at an error.
pub(crate) fn link_or_copy(
    from: &Path,
    min_len: u64,
    dir: &Dir,
    name: &str,
    reach: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<CopyMethod> {
    let to = dir.path.join(name);
    // Systems refuse links in many ways. Whatever else is wrong, the copy meets it too.
    if dir.disk().link(from, &to).is_ok() {
        // A file with two names is never truncated, but it may have been just before.
        let len = dir.disk().open(&to, Access::Read).and_then(|file| file.len());
        if len.io_context("read", from)? < min_len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof)).io_context("read", from);
        }
        return Ok(CopyMethod::Linked);
    }
    let source = dir.disk().open(from, Access::Read).io_context("open", from)?;
    let (len, copy) = (source.len().io_context("read", from)?.max(min_len), dir.create(name)?);
    let mut buffer = vec![0; len.min(COPY_BUFFER_BYTES) as usize];
    for at in (0..len).step_by(COPY_BUFFER_BYTES as usize) {
        reach(at)?;
        let bytes = &mut buffer[..(len - at).min(COPY_BUFFER_BYTES) as usize];
        source.read_at(at, bytes).io_context("read", from)?;
        copy.write_at(at, bytes).io_context("write", &to)?;
    }
    copy.sync().io_context("sync", &to).map(|()| CopyMethod::Copied)
}

/// Durably gives each of `names` that exists a second name, which the engine never removes, and
/// returns the new paths. A read-only store only says what they would be.
pub(crate) fn quarantine(dir: &Dir, names: &[String], since: u64) -> Result<Vec<PathBuf>> {
    let (present, mut paths) = (dir.list_if_there()?, Vec::new());
    for name in names.iter().filter(|name| present.contains(name)) {
        let mut candidates = (since..).map(|time| format!("{name}.{time}{SUFFIX}"));
        let unused = candidates.find(|candidate| !present.contains(candidate)).unwrap_or_default();
        if !dir.env.read_only {
            link_or_copy(&dir.path.join(name), 0, dir, &unused, &mut |_| Ok(()))?;
        }
        paths.push(dir.path.join(unused));
    }
    if !dir.env.read_only && !paths.is_empty() {
        dir.sync()?;
    }
    Ok(paths)
}
