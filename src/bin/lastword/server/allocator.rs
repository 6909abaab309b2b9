//! Makes the allocator return large buffers to the system, so that the budget bounds the RSS too.

/// By default glibc keeps freed blocks of up to 32 MiB in each of its many arenas, which can
/// add up to more than the whole budget. Call this before any thread is started.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "the allocator has no safe interface")]
pub fn release_large_buffers() {
    /// Above the 1 MiB that clients send and fetch by default, so that those buffers are reused.
    const LARGE: i32 = 2 << 20;
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, LARGE), (libc::M_TRIM_THRESHOLD, 2 * LARGE)]
    {
        // SAFETY: it takes two integers, and changes only how later allocations are made.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn release_large_buffers() {}
