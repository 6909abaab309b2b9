//! Who may do what.
//!
//! ```text
//! users     adding, listing and removing users, and changing their passwords
//! acls      adding, listing and removing the entries of the access control list
//! logins    from a name and a proof of its password to a guard
//! guard     the store as one caller may use it; every permission is checked through it
//! control   the policy in force, stored by `local` on a single node and by `replicated` in a cluster
//! rows      its form in host tables
//! policy    the users and the entries, and the one function that decides by them
//! index     the entries, by user and by resource
//! verifier  what is stored in place of a password
//! ```

mod acls;
mod control;
mod guard;
mod index;
mod local;
mod logins;
mod policy;
mod replicated;
mod rows;
mod users;
mod verifier;

pub use acls::{Acls, check_acl, check_operation};
pub use control::ACCESS_TOPIC;
pub use guard::{Denial, Guard};
pub use logins::{Challenge, Logins};
pub use policy::Resource;
pub use users::{CredentialChange, Users, check_password, check_user_name};
pub use verifier::{Verifier, random_bytes};
