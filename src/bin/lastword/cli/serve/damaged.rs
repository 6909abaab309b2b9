//! Setting aside a node's store that will not open, so that the node can be copied afresh.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::process::private;

const PREFIX: &str = "damaged.";
/// With the journal's numbered files, these are all that a new store would read.
const STORE_NAMES: [&str; 7] =
    ["store", "topics", "internal", "journal", "timeline", "status", "reserve"];

fn is_of_store(name: &str) -> bool {
    STORE_NAMES.contains(&name)
        || name.strip_suffix(".journal").is_some_and(|number| number.parse::<u64>().is_ok())
}

/// Whether a crash has interrupted [`set_aside`] before its last file, which holds no messages.
pub fn is_nearly_set_aside(dir: &Path) -> bool {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
    names.iter().any(|name| name.starts_with(PREFIX))
        && !names.iter().any(|name| name == "topics" || name == "internal")
}

/// Moves the store's own files into a new directory inside `dir`, and returns that. Nothing is deleted.
pub fn set_aside(dir: &Path) -> io::Result<PathBuf> {
    let names = fs::read_dir(dir)?.map(|entry| entry.map(|it| it.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| name.to_str().is_some_and(is_of_store));
    // Until the last has gone, a crash leaves a store that is still damaged, and not a new one with
    // old topics. It is known for a node's as long as it has `internal`.
    names.sort_by_key(|name| (name == "store", name == "internal", name != "topics"));
    let aside = private::temp_dir_in(dir, PREFIX)?.keep();
    for name in names {
        fs::rename(dir.join(&name), aside.join(&name))?;
        [&*aside, dir].into_iter().try_for_each(|it| File::open(it)?.sync_all())?;
    }
    Ok(aside)
}
