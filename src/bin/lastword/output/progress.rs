//! Progress bars. They are drawn on standard error if that is a terminal, and cleared when done.

use std::ops::ControlFlow;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::process::interrupt::Interrupt;

#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
pub struct Progress {
    pub done: u64,
    /// An estimate of all the work, or 0 before it has begun.
    pub total: u64,
}

/// For work of `total` bytes.
pub fn bytes(label: &'static str, total: u64) -> ProgressBar {
    let template = "{prefix} {wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left {msg}";
    styled(ProgressBar::new(total), label, template)
}

pub fn count(label: &'static str, total: u64) -> ProgressBar {
    styled(ProgressBar::new(total), label, "{prefix} {wide_bar} {human_pos}/{human_len}")
}

/// For work that is measured in no unit that people know. Its length is set later.
pub fn percent(label: &'static str) -> ProgressBar {
    styled(ProgressBar::no_length(), label, "{prefix} {wide_bar} {percent}%, {eta} left {msg}")
}

/// A callback that draws how much of the work is done on `bar`, and stops the work on a signal.
pub fn follow(bar: ProgressBar, interrupt: &Interrupt) -> impl FnMut(Progress) -> ControlFlow<()> {
    bar.tick();
    move |Progress { done, total }| {
        bar.set_length(total.max(1));
        bar.set_position(done);
        if interrupt.requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// For work whose end is not known.
pub fn spinner(label: &'static str) -> ProgressBar {
    let bar = styled(ProgressBar::no_length(), label, "{spinner} {prefix} {elapsed} {msg}");
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(120));
    }
    bar
}

fn styled(bar: ProgressBar, label: &'static str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    bar.with_style(style).with_prefix(label).with_finish(ProgressFinish::AndClear)
}
