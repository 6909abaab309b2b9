//! The process as the operating system sees it. The other folders build on this one.
//!
//! `failure` maps errors to exit statuses, `interrupt` catches signals, `descriptors` raises the
//! limit on open files, and `scratch` makes temporary directories.

pub mod descriptors;
pub mod failure;
pub mod interrupt;
pub mod scratch;
