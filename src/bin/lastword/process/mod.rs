//! The process as the operating system sees it. The other folders build on this one.
//!
//! `failure` maps errors to exit statuses, `interrupt` catches signals, `descriptors` raises the
//! limit on open files, `usage` measures memory and descriptors, `private` makes files for their
//! owner alone, `text_file` reads passwords and certificates, and `socket` is the one through which
//! commands reach a store's server.

pub mod descriptors;
pub mod failure;
pub mod interrupt;
pub mod private;
pub mod socket;
pub mod text_file;
pub mod usage;
