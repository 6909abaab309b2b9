//! Tells a caller how far a verification or a backup has come, and lets it stop the work.

use std::ops::ControlFlow;

use crate::error::{Error, ErrorKind, Result};

/// Within a segment, the caller hears of the work each time that this much more is done.
const REPORT_BYTES: u64 = 1 << 20;

/// How far a verification or a backup has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The work so far. It never falls, and ends at `total`.
    pub done: u64,
    /// An estimate of all of it, which may change. It is never below `done`.
    pub total: u64,
}

pub(crate) type ProgressCallback<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// Counts work, one segment after another.
///
/// Once the caller has stopped the work, every report fails and the caller is not asked again. So
/// code that retries after an error, or passes over one, cannot lose the stop.
pub(super) struct ProgressMeter<'a> {
    /// `None` once it has returned `Break`.
    callback: Option<ProgressCallback<'a>>,
    /// What the work is called in an error.
    work: &'static str,
    /// The bytes of the segments before the current one.
    finished: u64,
    /// What the callback was last told is done.
    reported: u64,
    total: u64,
}

impl<'a> ProgressMeter<'a> {
    pub(super) fn new(work: &'static str, callback: ProgressCallback<'a>) -> Self {
        Self { callback: Some(callback), work, finished: 0, reported: 0, total: 0 }
    }

    pub(super) fn done(&self) -> u64 {
        self.finished.max(self.reported)
    }

    /// Adds `bytes` to the estimate, and reports.
    pub(super) fn add_work(&mut self, bytes: u64) -> Result<()> {
        self.total = self.total.saturating_add(bytes);
        self.report()
    }

    /// Replaces the estimate with what is done and `bytes` more, and reports.
    pub(super) fn set_remaining(&mut self, bytes: u64) -> Result<()> {
        (self.finished, self.total) = (self.done(), self.done());
        self.add_work(bytes)
    }

    /// Records that the work has reached byte `at` of the current segment. If that is far enough
    /// from the last report it reports, and returns true.
    pub(super) fn reach(&mut self, at: u64) -> Result<bool> {
        let done = self.finished.saturating_add(at);
        if done.saturating_sub(self.reported) < REPORT_BYTES {
            return Ok(false);
        }
        self.reported = done;
        self.report().map(|()| true)
    }

    /// Records that the current segment, of `len` bytes, is done, and reports.
    pub(super) fn finish_segment(&mut self, len: u64) -> Result<()> {
        self.finished = self.finished.saturating_add(len).max(self.reported);
        self.report()
    }

    /// Fails with `Interrupted` if the caller wants the work to stop.
    pub(super) fn report(&mut self) -> Result<()> {
        self.reported = self.done();
        let progress = Progress { done: self.reported, total: self.total.max(self.reported) };
        self.callback.take_if(|callback| callback(progress).is_break());
        match self.callback {
            Some(_) => Ok(()),
            None => {
                Err(Error::new(ErrorKind::Interrupted, format!("the {} was stopped", self.work)))
            }
        }
    }
}
