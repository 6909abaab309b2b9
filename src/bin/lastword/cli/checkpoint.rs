//! The file in which `consume --checkpoint` saves its positions.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use lastword::Checkpoint;
use tempfile::NamedTempFile;

use crate::process::failure::{Failure, Result, Status};
use crate::process::socket;

const STORE_ENTRIES: [&str; 7] =
    ["topics", "internal", "store", "lock", "status", "reserve", socket::FILE_NAME];
const OTHER_TOPIC: &str =
    "the checkpoint belongs to another topic, or to a deleted one of the same name";

fn is_entry_of_store(path: &Path) -> bool {
    STORE_ENTRIES.iter().any(|entry| path.ends_with(entry))
        && path.with_file_name("store").is_file()
        && path.with_file_name("topics").is_dir()
}

pub struct CheckpointFile<'a>(&'a Path);

impl<'a> CheckpointFile<'a> {
    /// Refuses a path that a store may overwrite, delete or take for damage.
    pub fn new(path: &'a Path) -> Result<Self> {
        let file = Self(path);
        if let Ok(dir) = file.dir().canonicalize() {
            let resolved = dir.join(path.file_name().unwrap_or_default());
            if resolved.ancestors().any(is_entry_of_store) {
                return Err(Failure::usage(format!(
                    "{} is among the store's own files; keep the checkpoint somewhere else",
                    path.display()
                )));
            }
        }
        Ok(file)
    }

    fn dir(&self) -> &Path {
        self.0.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."))
    }

    /// `None` if there is no such file.
    pub fn load(&self, topic_id: &str) -> Result<Option<Checkpoint>> {
        let bytes = match fs::read(self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(Failure::usage),
        };
        match bytes.and_then(|bytes| Ok(Checkpoint::from_bytes(&bytes)?)) {
            Ok(checkpoint) if checkpoint.topic_id().to_string() == topic_id => Ok(Some(checkpoint)),
            Ok(_) => Err(Failure::usage(OTHER_TOPIC).at(self.0.display())),
            Err(failure) => Err(failure.at(self.0.display())),
        }
    }

    pub fn save(&self, checkpoint: &Checkpoint) -> Result {
        self.replace(&checkpoint.to_bytes()).map_err(|error| {
            let missing = error.kind() == io::ErrorKind::NotFound;
            let text = format!("cannot save the checkpoint {}: {error}", self.0.display());
            Failure::new(if missing { Status::Usage } else { Status::Other }, text)
        })
    }

    /// A crash leaves the old checkpoint or the new. The old one only repeats messages, so the
    /// directory needs no sync.
    fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        let mut temporary = NamedTempFile::new_in(self.dir())?;
        temporary.write_all(bytes)?;
        temporary.as_file().sync_all()?;
        temporary.persist(self.0)?;
        Ok(())
    }
}
