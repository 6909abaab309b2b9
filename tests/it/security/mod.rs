//! Users, permissions and TLS, through the real binary on loopback.
//!
//! `http_rules` and `kafka_cases` state the permissions of every route and request, and `rules`
//! checks each against a server. `tests/clients` has the checks with third-party clients.

mod acl_requests;
mod commands;
mod hiding;
mod http_rules;
mod kafka_cases;
mod kafka_rules;
mod logins;
mod messages;
mod revocation;
mod rules;
mod sasl;
mod server;
mod tls;
mod user_requests;

use serde_json::{Value, json};

use crate::cli::harness::{Shell, assert_has, wait_until};
use crate::http::client::Reply;
use crate::serve::client::Client as Kafka;
use crate::serve::protocol::*;
use server::{Server, add_user, basic, password};
