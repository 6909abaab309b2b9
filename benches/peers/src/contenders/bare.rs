//! What the machine does with no engine in the way: fixed-size records, each with a checksum.

use std::fs::File;
use std::io::{BufWriter, Write as _};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, anyhow, ensure};
use memmap2::{Advice, Mmap, MmapMut};

use super::{Contender, Durability};
use crate::workload::random::KEY_LEN;
use crate::workload::{Digest, Row};

type Key = [u8; KEY_LEN];

/// A record is its checksum, its value's length, its offset, its key and its value.
const HEAD: usize = 14;
const FILE: &str = "log";

fn encode(row: &Row, offset: u64, record: &mut [u8]) {
    record[4..6].copy_from_slice(&(row.value.len() as u16).to_le_bytes());
    record[6..HEAD].copy_from_slice(&offset.to_le_bytes());
    record[HEAD..HEAD + KEY_LEN].copy_from_slice(&row.key);
    record[HEAD + KEY_LEN..].copy_from_slice(row.value);
    let sum = crc32fast::hash(&record[4..]);
    record[..4].copy_from_slice(&sum.to_le_bytes());
}

fn is_sound(record: &[u8]) -> bool {
    record[..4] == crc32fast::hash(&record[4..]).to_le_bytes()
}

fn record_len(row: &Row) -> usize {
    HEAD + KEY_LEN + row.value.len()
}

/// The length of each record of a file.
fn stride(bytes: &[u8]) -> usize {
    HEAD + KEY_LEN + usize::from(u16::from_le_bytes([bytes[4], bytes[5]]))
}

fn digest(bytes: &[u8]) -> Result<Digest> {
    let mut digest = Digest::default();
    for record in bytes.chunks_exact(stride(bytes)) {
        ensure!(is_sound(record), "a record is damaged");
        digest.add(&record[HEAD..HEAD + KEY_LEN], &record[HEAD + KEY_LEN..]);
    }
    Ok(digest)
}

fn map(path: &Path) -> Result<Mmap> {
    // SAFETY: the file is this process's own, and is not changed while it is mapped.
    Ok(unsafe { Mmap::map(&File::open(path)?) }?)
}

/// One `write` for each append, then one `fdatasync` if it is to be synced.
pub struct Write {
    path: PathBuf,
    file: File,
    durability: Durability,
    /// The next offset, and a buffer.
    state: Mutex<(u64, Vec<u8>)>,
}

impl Write {
    pub fn open(dir: &Path, durability: Durability) -> Result<Self> {
        let path = dir.join(FILE);
        Ok(Self { file: File::create(&path)?, path, durability, state: Mutex::default() })
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.file.sync_data()?)
    }
}

impl Contender for Write {
    fn append(&self, rows: &[Row]) -> Result<()> {
        let (offset, buffer) = &mut *self.state.lock().map_err(|_| anyhow!("a writer panicked"))?;
        let len = record_len(&rows[0]);
        buffer.resize(rows.len() * len, 0);
        for (row, record) in rows.iter().zip(buffer.chunks_exact_mut(len)) {
            encode(row, *offset, record);
            *offset += 1;
        }
        (&self.file).write_all(buffer)?;
        if self.durability == Durability::Synced { self.sync() } else { Ok(()) }
    }

    fn read(&self) -> Result<Digest> {
        digest(&map(&self.path)?)
    }

    /// Two passes: one to find each key's latest record, and one to copy those. Both check every
    /// record that they use. The map is prefetched and on huge pages, and there is one sync.
    fn compact(&mut self) -> Result<()> {
        let bytes = map(&self.path)?;
        let len = stride(&bytes);
        let mut latest = Latest::new(bytes.len() / len)?;
        let key = |number: usize| {
            bytes.get(number * len + HEAD..).and_then(<[u8]>::first_chunk::<KEY_LEN>)
        };
        for (number, record) in bytes.chunks_exact(len).enumerate() {
            ensure!(is_sound(record), "a record is damaged");
            key(number + 16).into_iter().for_each(|ahead| latest.prefetch(ahead));
            key(number).into_iter().for_each(|key| latest.set(key, number as u32));
        }
        let mut survivors = vec![0u64; (bytes.len() / len).div_ceil(64)];
        latest.numbers().for_each(|number| survivors[number / 64] |= 1 << (number % 64));
        let compacted = self.path.with_extension("compacted");
        let mut out = BufWriter::with_capacity(1 << 20, File::create(&compacted)?);
        for (_, record) in bytes
            .chunks_exact(len)
            .enumerate()
            .filter(|(number, _)| survivors[number / 64] >> (number % 64) & 1 != 0)
        {
            ensure!(is_sound(record), "a record is damaged");
            out.write_all(record)?;
        }
        out.into_inner()?.sync_data()?;
        self.path = compacted;
        Ok(())
    }
}

/// An open-addressed map from whole keys to record numbers, sized in advance for W's share of keys.
struct Latest(MmapMut);

const SLOT: usize = KEY_LEN + 4;

impl Latest {
    fn new(records: usize) -> Result<Self> {
        let memory = MmapMut::map_anon((records / 5).max(1024) * SLOT)?;
        _ = memory.advise(Advice::HugePage);
        Ok(Self(memory))
    }

    fn home(&self, key: &Key) -> usize {
        let words = u128::from_le_bytes(*key);
        let hash = crate::workload::mix(words as u64 ^ (words >> 64) as u64);
        ((u128::from(hash) * (self.0.len() / SLOT) as u128) >> 64) as usize
    }

    fn prefetch(&self, key: &Key) {
        let _slot = &self.0[self.home(key) * SLOT];
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect that a program can see.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(
                std::ptr::from_ref(_slot).cast(),
            );
        }
    }

    fn set(&mut self, key: &Key, number: u32) {
        let mut index = self.home(key);
        let slots = self.0.as_chunks_mut::<SLOT>().0;
        while slots[index][..KEY_LEN] != *key && slots[index][KEY_LEN..] != [0; 4] {
            index = if index + 1 == slots.len() { 0 } else { index + 1 };
        }
        slots[index][..KEY_LEN].copy_from_slice(key);
        slots[index][KEY_LEN..].copy_from_slice(&(number + 1).to_le_bytes());
    }

    fn numbers(&self) -> impl Iterator<Item = usize> {
        let stored = self.0.as_chunks::<SLOT>().0.iter().filter_map(|slot| slot.last_chunk());
        stored.filter_map(|number| (u32::from_le_bytes(*number) as usize).checked_sub(1))
    }
}

/// Copies into a mapped file whose space is reserved beforehand.
pub struct Mapped(Mutex<(MmapMut, usize)>);

impl Mapped {
    pub fn open(dir: &Path, bytes: u64) -> Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(dir.join(FILE))?;
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes * 5 / 4)?;
        // SAFETY: the file is this process's own, and only this mapping changes it.
        Ok(Self(Mutex::new((unsafe { MmapMut::map_mut(&file) }?, 0))))
    }
}

impl Contender for Mapped {
    fn append(&self, rows: &[Row]) -> Result<()> {
        let (map, at) = &mut *self.0.lock().map_err(|_| anyhow!("a writer panicked"))?;
        for row in rows {
            let len = record_len(row);
            encode(row, (*at / len) as u64, &mut map[*at..*at + len]);
            *at += len;
        }
        Ok(())
    }

    fn read(&self) -> Result<Digest> {
        let (map, len) = &*self.0.lock().map_err(|_| anyhow!("a writer panicked"))?;
        digest(&map[..*len])
    }
}
