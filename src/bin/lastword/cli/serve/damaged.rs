//! Setting aside a node's store that will not open, so that the node can be copied afresh.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::process::private;

const PREFIX: &str = "damaged.";

/// Moves what `dir` holds into a new directory inside it, which it returns. Nothing is deleted.
pub fn set_aside(dir: &Path) -> io::Result<PathBuf> {
    let stays = |name: &OsString| {
        name == "lock" || name == "lost+found" || name.to_string_lossy().starts_with(PREFIX)
    };
    let names = fs::read_dir(dir)?.map(|entry| entry.map(|it| it.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !stays(name));
    // Until the last has gone, a crash leaves a store that is still damaged, and not a new one with
    // old topics.
    names.sort_by_key(|name| (name == "store", name != "topics"));
    let aside = private::temp_dir_in(dir, PREFIX)?.keep();
    for name in names {
        fs::rename(dir.join(&name), aside.join(&name))?;
        [&*aside, dir].into_iter().try_for_each(|it| File::open(it)?.sync_all())?;
    }
    Ok(aside)
}
