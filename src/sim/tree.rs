//! Directories and their entries, both as they are now and as a power cut would leave them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;

use super::Keep;
use super::contents::{Contents, PAGE};
use crate::disk::Sharing;

/// The identity of a file or directory, whatever its name.
pub(super) type Inode = u64;
const ROOT: Inode = 0;

type Names = BTreeMap<String, Inode>;

/// A name in a directory.
type DirEntry = (Inode, String);

/// One atomic change of directory entries: each gets an inode or is removed.
type NameChange = Vec<(DirEntry, Option<Inode>)>;

#[derive(Clone, Default)]
struct SimDir {
    names: Names,
    synced: Names,
}

#[derive(Clone, Default)]
struct SimFile {
    contents: Contents,
    /// Cloned by each descriptor and mapping, which keep a nameless file's space in use.
    users: Arc<()>,
}

#[derive(Clone, Default)]
pub(super) struct DirTree {
    dirs: BTreeMap<Inode, SimDir>,
    files: BTreeMap<Inode, SimFile>,
    /// Changes that no sync of a directory has covered, oldest first.
    unsynced: Vec<NameChange>,
    next_inode: Inode,
    /// When this inode is allocated, unreachable files and directories are freed.
    next_collection: Inode,
    /// The pages that were written over while they were shared, and that a copy still holds.
    pub(super) copied_pages: usize,
}

impl DirTree {
    pub(super) fn new() -> Self {
        let dirs = BTreeMap::from([(ROOT, SimDir::default())]);
        Self { dirs, next_inode: 1, next_collection: 64, ..Self::default() }
    }

    fn dir(&self, inode: Inode) -> io::Result<&SimDir> {
        self.dirs.get(&inode).ok_or_else(|| ErrorKind::NotADirectory.into())
    }

    /// There is no working directory: a relative path starts at the root.
    pub(super) fn find(&self, path: &Path) -> io::Result<Inode> {
        let mut trail = vec![ROOT];
        for component in path.components() {
            match component {
                Component::Normal(name) => {
                    let names = &self.dir(trail[trail.len() - 1])?.names;
                    trail.push(*names.get(&*name.to_string_lossy()).ok_or(ErrorKind::NotFound)?);
                }
                Component::ParentDir if trail.len() > 1 => _ = trail.pop(),
                _ => {}
            }
        }
        Ok(trail[trail.len() - 1])
    }

    pub(super) fn find_file(&self, path: &Path) -> io::Result<Inode> {
        let inode = self.find(path)?;
        self.files.contains_key(&inode).then_some(inode).ok_or(ErrorKind::IsADirectory.into())
    }

    /// The directory entry that `path` names, and its inode if it exists.
    fn dir_entry(&self, path: &Path) -> io::Result<(DirEntry, Option<Inode>)> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(ErrorKind::AlreadyExists.into());
        };
        let (parent, name) = (self.find(parent)?, name.to_string_lossy().into_owned());
        let inode = self.dir(parent)?.names.get(&name).copied();
        Ok(((parent, name), inode))
    }

    pub(super) fn contents(&mut self, inode: Inode) -> &mut Contents {
        &mut self.files.entry(inode).or_default().contents
    }

    pub(super) fn all_contents(&mut self) -> impl Iterator<Item = &mut Contents> {
        self.files.values_mut().map(|file| &mut file.contents)
    }

    /// A token that keeps the file's bytes after its name is gone.
    pub(super) fn hold(&mut self, inode: Inode) -> Arc<()> {
        self.files.entry(inode).or_default().users.clone()
    }

    /// Who can reach a file besides the one descriptor that asks.
    pub(super) fn sharing(&self, inode: Inode) -> Sharing {
        let mut found = Vec::new();
        self.walk(ROOT, Path::new("/"), &mut found);
        if found.iter().filter(|(_, named)| *named == inode).count() > 1 {
            Sharing::Linked
        } else if self.files.get(&inode).is_some_and(|file| Arc::strong_count(&file.users) > 2) {
            Sharing::Open
        } else {
            Sharing::Exclusive
        }
    }

    pub(super) fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        Ok(self.dir(self.find(dir)?)?.names.keys().cloned().collect())
    }

    /// Every file and directory below `dir`, each directory after what it holds.
    fn walk(&self, dir: Inode, path: &Path, found: &mut Vec<(PathBuf, Inode)>) {
        for (name, &inode) in self.dirs.get(&dir).iter().flat_map(|dir| &dir.names) {
            let path = path.join(name);
            self.walk(inode, &path, found);
            found.push((path, inode));
        }
    }

    pub(super) fn file_paths(&self) -> Vec<PathBuf> {
        let mut found = Vec::new();
        self.walk(ROOT, Path::new("/"), &mut found);
        found.retain(|(_, inode)| self.files.contains_key(inode));
        found.into_iter().map(|(path, _)| path).collect()
    }

    pub(super) fn create_dir(&mut self, path: &Path) -> io::Result<()> {
        let inode = self.link_new(path)?;
        self.dirs.insert(inode, SimDir::default());
        Ok(())
    }

    pub(super) fn create_file(&mut self, path: &Path) -> io::Result<Inode> {
        let inode = self.link_new(path)?;
        self.files.insert(inode, SimFile::default());
        Ok(inode)
    }

    fn link_new(&mut self, path: &Path) -> io::Result<Inode> {
        let (dir_entry, None) = self.dir_entry(path)? else {
            return Err(ErrorKind::AlreadyExists.into());
        };
        let inode = self.next_inode;
        self.next_inode += 1;
        if inode >= self.next_collection {
            self.free_unreachable();
        }
        self.change(vec![(dir_entry, Some(inode))]);
        Ok(inode)
    }

    pub(super) fn link(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let inode = self.find_file(from)?;
        let (dir_entry, None) = self.dir_entry(to)? else {
            return Err(ErrorKind::AlreadyExists.into());
        };
        self.change(vec![(dir_entry, Some(inode))]);
        Ok(())
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let (source, inode) = self.dir_entry(from)?;
        let inode = inode.ok_or(ErrorKind::NotFound)?;
        let (target, replaced) = self.dir_entry(to)?;
        if source == target {
            return Ok(());
        }
        match (self.dirs.contains_key(&inode), replaced.map(|inode| self.dirs.get(&inode))) {
            (true, _) if to.starts_with(from) => return Err(ErrorKind::InvalidInput.into()),
            (true, Some(None)) => return Err(ErrorKind::NotADirectory.into()),
            (false, Some(Some(_))) => return Err(ErrorKind::IsADirectory.into()),
            (true, Some(Some(dir))) if !dir.names.is_empty() => {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            _ => self.change(vec![(source, None), (target, Some(inode))]),
        }
        Ok(())
    }

    /// Removes a directory entry, and with it everything below.
    pub(super) fn unlink(&mut self, path: &Path) -> io::Result<()> {
        let (dir_entry, inode) = self.dir_entry(path)?;
        inode.ok_or(ErrorKind::NotFound)?;
        self.change(vec![(dir_entry, None)]);
        Ok(())
    }

    /// Removes, one by one, each file and empty directory below `path` that `should_remove` picks.
    pub(super) fn remove_tree(
        &mut self,
        path: &Path,
        mut should_remove: impl FnMut() -> bool,
    ) -> io::Result<()> {
        let (top, mut found) = (self.find(path)?, Vec::new());
        self.dir(top)?;
        self.walk(top, path, &mut found);
        found.push((path.to_owned(), top));
        for (path, inode) in found {
            if self.dirs.get(&inode).is_none_or(|dir| dir.names.is_empty()) && should_remove() {
                self.unlink(&path)?;
            }
        }
        Ok(())
    }

    fn change(&mut self, change: NameChange) {
        self.apply(&change, |dir| &mut dir.names);
        self.unsynced.push(change);
    }

    fn apply(&mut self, change: &NameChange, names: fn(&mut SimDir) -> &mut Names) {
        for ((dir, name), inode) in change {
            let names = names(self.dirs.entry(*dir).or_default());
            match inode {
                Some(inode) => names.insert(name.clone(), *inode),
                None => names.remove(name),
            };
        }
    }

    pub(super) fn sync_dir(&mut self, path: &Path) -> io::Result<()> {
        let dir = self.find(path)?;
        self.dir(dir)?;
        self.persist(|change| change.iter().any(|((parent, _), _)| *parent == dir));
        Ok(())
    }

    /// Makes the changes to one name durable, and leaves its neighbours as they are.
    pub(super) fn sync_name(&mut self, path: &Path) -> io::Result<()> {
        let (dir_entry, _) = self.dir_entry(path)?;
        self.persist(|change| change.iter().any(|(changed, _)| *changed == dir_entry));
        Ok(())
    }

    /// Makes the chosen changes durable, along with earlier changes to their names, without which a
    /// rename would not be atomic. Changes to different names are not ordered.
    fn persist(&mut self, mut chosen: impl FnMut(&NameChange) -> bool) {
        let (mut touched, mut durable) = (BTreeSet::new(), Vec::new());
        for change in std::mem::take(&mut self.unsynced).into_iter().rev() {
            if chosen(&change) || change.iter().any(|(dir_entry, _)| touched.contains(dir_entry)) {
                touched.extend(change.iter().map(|(dir_entry, _)| dir_entry.clone()));
                durable.push(change);
            } else {
                self.unsynced.push(change);
            }
        }
        self.unsynced.reverse();
        for change in durable.iter().rev() {
            self.apply(change, |dir| &mut dir.synced);
        }
    }

    pub(super) fn cut_power(&mut self, keep: Keep, rng: &mut Rng) {
        let quarters = match keep {
            Keep::Nothing => 0,
            Keep::Everything => 4,
            Keep::Random => rng.u8(1..4),
        };
        self.persist(|_| rng.u8(..4) < quarters);
        self.unsynced.clear();
        for dir in self.dirs.values_mut() {
            dir.names.clone_from(&dir.synced);
        }
        self.close_all();
        self.all_contents().for_each(|contents| contents.cut_power(keep, rng));
    }

    /// Forgets every descriptor and mapping.
    pub(super) fn close_all(&mut self) {
        self.files.values_mut().for_each(|file| file.users = Arc::default());
        self.free_unreachable();
    }

    /// The open files, and every inode that `names` leads to from the roots in `pending`.
    fn reachable<'a, Inodes: Iterator<Item = &'a Inode>>(
        &'a self,
        mut pending: Vec<Inode>,
        names: impl Fn(&'a SimDir) -> Inodes,
    ) -> BTreeSet<Inode> {
        let open = self.files.iter().filter(|(_, file)| Arc::strong_count(&file.users) > 1);
        let mut reached: BTreeSet<Inode> = open.map(|(&inode, _)| inode).collect();
        while let Some(inode) = pending.pop() {
            if reached.insert(inode) {
                pending.extend(self.dirs.get(&inode).into_iter().flat_map(&names));
            }
        }
        reached
    }

    /// Frees each inode that has no name, could not regain one in a power cut, and is not open.
    fn free_unreachable(&mut self) {
        let changed = self.unsynced.iter().flatten();
        let roots = changed.flat_map(|((dir, _), inode)| [Some(*dir), *inode]).flatten();
        let roots = roots.chain([ROOT]).collect();
        let kept = self.reachable(roots, |dir| dir.names.values().chain(dir.synced.values()));
        self.dirs.retain(|inode, _| kept.contains(inode));
        self.files.retain(|inode, _| kept.contains(inode));
        self.next_collection = self.next_inode + 64 + kept.len() as u64;
    }

    /// The space in use: a page for each directory, and the allocated pages of each file.
    pub(super) fn used_bytes(&self) -> u64 {
        let in_use = self.reachable(vec![ROOT], |dir| dir.names.values());
        let pages = |inode| self.files.get(inode).map_or(1, |file| file.contents.allocated_pages());
        ((in_use.iter().map(pages).sum::<usize>() + self.copied_pages) * PAGE) as u64
    }
}
