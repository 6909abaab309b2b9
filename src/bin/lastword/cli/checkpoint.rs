//! The file in which `consume --checkpoint` saves its positions.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use lastword::{Checkpoint, Topic};
use tempfile::NamedTempFile;

use crate::process::failure::{Failure, Result, Status};

const STORE_ENTRIES: [&str; 6] = ["topics", "internal", "store", "lock", "status", "reserve"];
const OTHER_TOPIC: &str =
    "the checkpoint belongs to another topic, or to a deleted one of the same name";

pub struct CheckpointFile<'a>(&'a Path);

impl<'a> CheckpointFile<'a> {
    /// Refuses a path that the store at `store` may overwrite, delete or take for damage.
    pub fn new(path: &'a Path, store: &Path) -> Result<Self> {
        let file = Self(path);
        if let (Ok(dir), Ok(store)) = (file.dir().canonicalize(), store.canonicalize()) {
            let resolved = dir.join(path.file_name().unwrap_or_default());
            if STORE_ENTRIES.iter().any(|entry| resolved.starts_with(store.join(entry))) {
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
    pub fn load(&self, topic: &Topic) -> Result<Option<Checkpoint>> {
        let bytes = match fs::read(self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(Failure::usage),
        };
        match bytes.and_then(|bytes| Ok(Checkpoint::from_bytes(&bytes)?)) {
            Ok(checkpoint) if checkpoint.topic_id() == topic.id() => Ok(Some(checkpoint)),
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
