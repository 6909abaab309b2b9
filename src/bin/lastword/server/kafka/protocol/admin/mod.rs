//! The requests that describe the server and manage topics, with a file for each family.

mod cluster;
mod configs;
mod metadata;
mod topics;
mod versions;

pub use cluster::*;
pub use configs::*;
pub use metadata::*;
pub use topics::*;
pub use versions::*;

use super::{Api, ApiRequest, ByTopic, Code};

/// The value of `authorized_operations` when the client did not ask for it.
pub const NO_OPERATIONS: i32 = i32::MIN;
