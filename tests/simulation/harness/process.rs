//! A process for each simulation.
//!
//! tokio wakes the tasks that wait on one channel in a random order. Its seeds come from the
//! standard library's and from a counter in the process, so both must start the same for a
//! simulation to replay. A panic in any task also ends such a process, where tokio would catch it.

use std::io::Write;
use std::process::Command;

const SEED: &str = "LASTWORD_SIM_CHILD";
/// Faulting pages in again would take a third of a simulation's time.
const KEEP_FREED_MEMORY: &str = "glibc.malloc.mmap_threshold=33554432:glibc.malloc.arena_max=1:\
    glibc.malloc.trim_threshold=1073741824:glibc.malloc.top_pad=16777216:glibc.malloc.hugetlb=1";

/// The standard library looks for this function by name, so that it can be replaced.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
    // SAFETY: the caller passes `length` bytes that may be written.
    unsafe { buffer.write_bytes(0x5a, length) };
    length as isize
}

/// In a simulation's own process, its seed.
pub fn own_seed() -> Option<u64> {
    let seed = std::env::var(SEED).ok()?.parse().unwrap();
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}\n{}", std::backtrace::Backtrace::capture());
        std::process::exit(1);
    }));
    Some(seed)
}

/// Runs the calling test again in a new process. The error and the value are what it printed.
pub fn run_child(seed: u64) -> Result<String, String> {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture", "--include-ignored", "--test-threads=2"]);
    command.env("GLIBC_TUNABLES", KEEP_FREED_MEMORY);
    let output = command.env(SEED, seed.to_string()).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() && printed.contains("1 passed") { Ok(printed) } else { Err(printed) }
}

pub fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}

/// Plays `body` for `count` seeds from 0, or for `LASTWORD_SIM_SEEDS` from `LASTWORD_SIM_SEED`.
/// Every seed is played, whatever becomes of the others.
pub fn for_seeds(count: u64, body: impl FnOnce(u64)) {
    if let Some(seed) = own_seed() {
        return body(seed);
    }
    let first = number_in("LASTWORD_SIM_SEED");
    let count = number_in("LASTWORD_SIM_SEEDS").unwrap_or(if first.is_some() { 1 } else { count });
    let (test, mut failed) = (std::thread::current().name().unwrap().to_owned(), Vec::new());
    for seed in (first.unwrap_or(0)..).take(count as usize) {
        match run_child(seed) {
            Ok(printed) if count == 1 => print!("{printed}"),
            Ok(_) => {}
            Err(printed) => {
                println!(
                    "{printed}replay: LASTWORD_SIM_SEED={seed} cargo test --test simulation {test}"
                );
                std::io::stdout().flush().unwrap();
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "{} of {count} seeds have failed: {failed:?}", failed.len());
}
