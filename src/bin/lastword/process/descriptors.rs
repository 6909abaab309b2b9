//! How many files the process may have open.

/// Raises the limit as far as is allowed and useful, and returns it if it is known.
#[cfg(target_os = "linux")]
pub fn raise_limit() -> Option<usize> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    const MAX_USEFUL: u64 = 1 << 17;

    let limit = getrlimit(Resource::Nofile);
    let [current, allowed] =
        [limit.current, limit.maximum].map(|it| it.unwrap_or(MAX_USEFUL).min(MAX_USEFUL));
    let raised = allowed > current
        && setrlimit(Resource::Nofile, Rlimit { current: Some(allowed), ..limit }).is_ok();
    Some(if raised { allowed } else { current } as usize)
}

#[cfg(not(target_os = "linux"))]
pub fn raise_limit() -> Option<usize> {
    None
}
