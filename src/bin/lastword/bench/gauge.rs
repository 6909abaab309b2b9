//! What the system says of disk and memory use. Where it does not say, a figure is `None`.

use std::convert::Infallible;
use std::fs::{self, Metadata};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::process::failure::{Failure, Result};

const MEMORY_INTERVAL: Duration = Duration::from_millis(20);

/// The space that the files under `dir` take. One that goes during the walk counts for nothing.
pub fn disk_use(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() { disk_use(&entry.path()) } else { allocated(&metadata) })
    };
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(size).sum()
}

#[cfg(unix)]
fn allocated(file: &Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::blocks(file) * 512
}

#[cfg(not(unix))]
fn allocated(file: &Metadata) -> u64 {
    file.len()
}

/// The bytes written so far to the block device that holds `dir`, by all processes.
///
/// The process's own counter would not do: it grows by a whole folio of the page cache, which may
/// be megabytes, each time that a byte of a clean one is changed.
#[cfg(target_os = "linux")]
pub fn device_writes(dir: &Path) -> Option<u64> {
    use rustix::fs::{major, minor, stat};

    /// Linux counts in these units whatever the device's own sector size is.
    const SECTOR_BYTES: u64 = 512;
    const SECTORS_WRITTEN: usize = 6;

    let device = stat(dir).ok()?.st_dev;
    let path = format!("/sys/dev/block/{}:{}/stat", major(device), minor(device));
    let counters = fs::read_to_string(path).ok()?;
    Some(counters.split_whitespace().nth(SECTORS_WRITTEN)?.parse::<u64>().ok()? * SECTOR_BYTES)
}

/// The same, once all that the file system's cache holds is written, so that the earlier writes of
/// other programs do not count against what follows.
#[cfg(target_os = "linux")]
pub fn device_writes_after_sync(dir: &Path) -> Option<u64> {
    rustix::fs::syncfs(fs::File::open(dir).ok()?).ok()?;
    device_writes(dir)
}

#[cfg(not(target_os = "linux"))]
pub fn device_writes(_: &Path) -> Option<u64> {
    None
}

#[cfg(not(target_os = "linux"))]
pub use device_writes as device_writes_after_sync;

/// Resident memory that no file backs, and that the system so cannot simply take back.
pub fn anonymous_memory() -> Option<u64> {
    memory("RssAnon:")
}

/// The peak of all resident memory, mapped segments included.
pub fn peak_resident_memory() -> Option<u64> {
    memory("VmHWM:")
}

/// Does `work`, and gives the most anonymous memory seen meanwhile. The system keeps no such peak.
pub fn with_peak_memory<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Option<u64>)> {
    let (alive, working) = mpsc::channel::<Infallible>();
    let watch = move || {
        let mut peak = anonymous_memory();
        while let Err(RecvTimeoutError::Timeout) = working.recv_timeout(MEMORY_INTERVAL) {
            peak = peak.max(anonymous_memory());
        }
        peak.max(anonymous_memory())
    };
    let watcher = thread::Builder::new().name("memory".into()).spawn(watch);
    let watcher =
        watcher.map_err(|error| Failure::other(format!("cannot start a thread: {error}")))?;
    let done = work();
    drop(alive);
    Ok((done?, watcher.join().ok().flatten()))
}

fn memory(name: &str) -> Option<u64> {
    Some(field(&fs::read_to_string("/proc/self/status").ok()?, name)? * 1024)
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
