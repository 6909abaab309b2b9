//! Who may do what.
//!
//! ```text
//! guard     the store as one caller may use it; every permission is checked here
//! ```

mod guard;

pub use guard::{Denial, Guard, Resource};
