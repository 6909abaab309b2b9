//! Faults that other systems have shipped, each restated as a case for this one.

mod compaction;
mod damage;
mod disks;
mod families;
mod hangs;
mod held_bytes;
mod limits;
#[cfg(target_os = "linux")]
mod real_mounts;
mod syncs;
mod transactions;
mod volumes;
