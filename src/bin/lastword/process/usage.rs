//! What the process uses of the machine.

use std::path::Path;

/// Only Linux tells, so elsewhere each figure is `None`.
pub struct Usage {
    pub resident_bytes: Option<u64>,
    /// The part of that which is no file's pages, so that the system cannot just drop it.
    pub anonymous_bytes: Option<u64>,
    pub open_files: Option<u64>,
    pub max_open_files: Option<u64>,
}

impl Usage {
    pub fn now() -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let (status, limits) = (read("/proc/self/status"), read("/proc/self/limits"));
        let bytes = |name| number_after(&status, name).map(|kibibytes| kibibytes << 10);
        Self {
            resident_bytes: bytes("VmRSS:"),
            anonymous_bytes: bytes("RssAnon:"),
            open_files: std::fs::read_dir("/proc/self/fd").ok().map(|all| all.count() as u64),
            max_open_files: number_after(&limits, "Max open files"),
        }
    }
}

/// The size of the file system that holds `dir`, where the system tells.
#[cfg(unix)]
pub fn file_system_bytes(dir: &Path) -> Option<u64> {
    rustix::fs::statvfs(dir).ok().map(|it| it.f_blocks.saturating_mul(it.f_frsize))
}

#[cfg(not(unix))]
pub fn file_system_bytes(_: &Path) -> Option<u64> {
    None
}

fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
