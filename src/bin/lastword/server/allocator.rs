//! Makes the allocator return large buffers to the system, so that the budget bounds the RSS too.

/// By default glibc keeps freed blocks of up to 32 MiB in each of its many arenas, which can add
/// up to more than the whole budget. Call this before any thread is started.
#[allow(unsafe_code, reason = "the allocator has no safe interface")]
pub fn release_large_buffers() {
    // Both are above the 1 MiB that clients send and fetch by default, so those buffers are reused.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)]
    {
        // SAFETY: it takes two integers, and changes only how later allocations are made.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}
