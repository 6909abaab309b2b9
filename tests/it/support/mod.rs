//! What tests of every area need.

#![allow(dead_code, reason = "which helpers are used depends on the features")]

pub mod child;
pub mod events;
pub mod mount;
pub mod rig;

use std::path::PathBuf;

use lastword::sim::SimDisk;

/// The files whose path ends with `suffix`, in order of their paths.
pub fn files_ending(disk: &SimDisk, suffix: &str) -> Vec<PathBuf> {
    disk.files().into_iter().filter(|path| path.to_string_lossy().ends_with(suffix)).collect()
}

/// The files that have `needle` among their bytes.
pub fn files_holding(disk: &SimDisk, needle: &[u8]) -> Vec<PathBuf> {
    // The first test is fast even in a debug build, and passes over files that are all zeros.
    let holds = |bytes: Vec<u8>| {
        bytes.contains(&needle[0]) && bytes.windows(needle.len()).any(|window| window == needle)
    };
    disk.files().into_iter().filter(|path| disk.read(path).is_ok_and(holds)).collect()
}

/// Changes a file's bytes behind the store's back.
pub fn tamper(disk: &SimDisk, path: &std::path::Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = disk.read(path).unwrap();
    change(&mut bytes);
    disk.write(path, &bytes).unwrap();
}
