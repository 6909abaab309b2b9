//! The state of the machine: setting it before a measurement, and reading it after.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub const MIB: f64 = (1 << 20) as f64;

/// The unit in which the kernel counts blocks, whatever the device's own.
const SECTOR: u64 = 512;

pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    let done = work()?;
    Ok((start.elapsed().as_secs_f64(), done))
}

/// Writes and deletes a file as large as any contender makes of these bytes. Writes to the page cache are several times faster just
/// after that than on an idle machine, so every contender starts from here.
pub fn warm(dir: &Path, bytes: u64) -> Result<()> {
    settle(dir)?;
    let (mut file, block) = (tempfile::tempfile_in(dir)?, vec![1; 1 << 20]);
    (0..bytes.div_ceil(1 << 20) * 7 / 4).try_for_each(|_| file.write_all(&block))?;
    Ok(())
}

/// Waits until the file system has nothing left to write.
pub fn settle(dir: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}

/// Makes sure that a directory's files are in the page cache.
pub fn cache(dir: &Path) -> Result<()> {
    for_each_file(dir, |file| {
        io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut io::sink()).map(drop)
    })
}

/// It passes over a file that background work removes meanwhile.
fn for_each_file(dir: &Path, work: impl Fn(File) -> io::Result<()>) -> Result<()> {
    for path in files(dir)? {
        match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => work(file?)?,
        }
    }
    Ok(())
}

fn files(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_dir { all.extend(files(&entry.path())?) } else { all.push(entry.path()) }
    }
    Ok(all)
}

/// The length of all files, of whatever kind. One that goes while they are counted counts nothing.
pub fn disk_use(dir: &Path) -> Result<u64> {
    Ok(files(dir)?.iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len()).sum())
}

/// As [`disk_use`], but the blocks that the files take, so that reserved space counts and holes do not.
pub fn disk_allocated(dir: &Path) -> Result<u64> {
    let files = files(dir)?.into_iter().filter_map(|path| fs::metadata(path).ok());
    Ok(files.map(|file| file.blocks() * SECTOR).sum())
}

/// Drops a directory's files from the page cache. None of them may be mapped.
pub fn chill(dir: &Path) -> Result<()> {
    for_each_file(dir, |file| {
        file.sync_all()?;
        Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
    })
}

fn field(file: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(file)?;
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .with_context(|| format!("no {name} in {file}"))?;
    Ok(line.trim_start_matches([':', ' ', '\t']).trim_end_matches(" kB").into())
}

/// The bytes that this process has passed to `write` and its kin. Mapped appends are not among them.
pub fn bytes_written() -> Result<u64> {
    Ok(field("/proc/self/io", "wchar")?.parse()?)
}

/// The bytes that the device under `dir` has written, for any process, once it has nothing left to
/// write. `None` if the file system is not on one block device.
pub fn device_bytes_written(dir: &Path) -> Result<Option<u64>> {
    settle(dir)?;
    let device = fs::metadata(dir)?.dev();
    let numbers = [rustix::fs::major(device), rustix::fs::minor(device)].map(|it| it.to_string());
    for line in fs::read_to_string("/proc/diskstats")?.lines() {
        if let [major, minor, _, _, _, _, _, _, _, sectors, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
            && numbers == [major, minor]
        {
            return Ok(Some(sectors.parse::<u64>()? * SECTOR));
        }
    }
    Ok(None)
}

/// The processor time of all this process's threads, in user space and in the kernel.
pub fn cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Waits until this process's background threads have next to nothing to do, or for `limit`.
pub fn wait_until_idle(limit: Duration) {
    const WINDOW: Duration = Duration::from_millis(300);
    let start = Instant::now();
    while start.elapsed() < limit {
        let before = cpu_seconds();
        std::thread::sleep(WINDOW);
        if cpu_seconds() - before < WINDOW.as_secs_f64() / 50.0 {
            return;
        }
    }
    eprintln!("  background work is still going on after {limit:.1?}");
}

/// Runs `work`, and returns how far it raised this process's anonymous memory at most, in bytes.
pub fn peak_memory<T>(work: impl FnOnce() -> Result<T>) -> Result<(u64, T)> {
    let anonymous = || anyhow::Ok(field("/proc/self/status", "RssAnon")?.parse::<u64>()? << 10);
    let (before, done) = (anonymous()?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = before;
            while !done.load(Ordering::Relaxed) {
                peak = peak.max(anonymous().unwrap_or(0));
                std::thread::sleep(Duration::from_millis(10));
            }
            peak
        });
        let result = work();
        done.store(true, Ordering::Relaxed);
        Ok((sampler.join().ok().context("the sampler panicked")? - before, result?))
    })
}

pub fn describe() -> Result<String> {
    let (cores, cpu) = (
        std::thread::available_parallelism()?,
        field("/proc/cpuinfo", "model name").unwrap_or_default(),
    );
    let memory = field("/proc/meminfo", "MemTotal")?.parse::<u64>()?.div_ceil(1 << 20);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!(
        "{cores} cores of {cpu}, {memory} GiB, Linux {}",
        kernel.split('-').next().unwrap_or_default().trim()
    ))
}
