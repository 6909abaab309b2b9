//! Disk and memory use, as the operating system reports them. A figure that it lacks is `None`.

use std::convert::Infallible;
use std::fs::{self, Metadata};
use std::path::Path;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};

use crate::process::failure::{Failure, Result};

const MEMORY_INTERVAL: Duration = Duration::from_millis(20);

/// The space allocated to the files under `dir`. A file deleted during the walk counts as 0.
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

/// Syncs the file system, and then returns [`device_writes`]. Earlier writes of other programs then
/// do not count against the run.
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

/// Resident memory that no file backs, which the system therefore cannot simply reclaim.
pub fn anonymous_memory() -> Option<u64> {
    memory("RssAnon:")
}

/// The peak of all resident memory, mapped segments included.
pub fn peak_resident_memory() -> Option<u64> {
    memory("VmHWM:")
}

/// Runs `work`, and samples anonymous memory meanwhile, since the system keeps no peak for it.
pub fn with_peak_memory<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Option<u64>)> {
    let (alive, working) = bounded::<Infallible>(0);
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
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}
