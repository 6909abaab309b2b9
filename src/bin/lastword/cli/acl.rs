//! `acl …`: what users who are no admins may do.

use std::net::IpAddr;

use lastword::OpenMode;

use super::backend::Backend;
use super::context::{Context, retry_if_stale, without_threads};
use crate::model::{Acl, AclList, CLUSTER_NAME, Operation, PatternType, Permission};
use crate::model::{ResourceType, WILDCARD};
use crate::output::{self, text::TextTable};
use crate::process::failure::Result;
use crate::server::service::{check_acl, check_operation};

/// Add, list and remove the permissions of users
#[derive(clap::Subcommand)]
pub enum AclCommand {
    /// Allow or deny operations on a topic, a group, a transactional id or the cluster
    #[command(after_help = "\
Examples:
  lastword acl add billing read,write --topic invoices
  lastword acl add billing read --group billing- --prefix
  lastword acl add '*' all --topic salaries --deny")]
    Add(Entries),
    /// List the entries
    #[command(after_help = "Examples:\n  lastword acl list billing")]
    List {
        /// Only those that bear on this user
        name: Option<String>,
        /// Print one JSON object for each entry
        #[arg(long)]
        json: bool,
    },
    /// Remove entries, given as they were added
    #[command(after_help = "Examples:\n  lastword acl remove billing write --topic invoices")]
    Remove(Entries),
}

#[derive(clap::Args)]
pub struct Entries {
    /// A user's name, or * for every user
    name: String,

    /// Separated by commas
    #[arg(required = true, value_delimiter = ',', num_args = 1, ignore_case = true)]
    operations: Vec<Operation>,

    #[command(flatten)]
    resource: ResourceArgs,

    /// For every name that starts with the one given
    #[arg(long, conflicts_with = "cluster")]
    prefix: bool,

    /// Deny the operations, whatever other entries allow
    #[arg(long)]
    deny: bool,

    /// Only for connections from this address
    #[arg(long, value_name = "IP")]
    host: Option<IpAddr>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct ResourceArgs {
    /// A topic, or * for all
    #[arg(long, value_name = "T")]
    topic: Option<String>,

    /// A group, or * for all
    #[arg(long, value_name = "G")]
    group: Option<String>,

    /// A transactional id, or * for all
    #[arg(long, value_name = "ID")]
    transactional_id: Option<String>,

    /// The store as a whole: its settings, its metrics, its users and their permissions
    #[arg(long)]
    cluster: bool,
}

impl Entries {
    fn to_list(&self) -> AclList {
        let ResourceArgs { topic, group, transactional_id, .. } = &self.resource;
        let (resource, name) = match (topic, group, transactional_id) {
            (Some(name), ..) => (ResourceType::Topic, name.as_str()),
            (_, Some(name), _) => (ResourceType::Group, name.as_str()),
            (.., Some(name)) => (ResourceType::TransactionalId, name.as_str()),
            _ => (ResourceType::Cluster, CLUSTER_NAME),
        };
        let entry = |operation: &Operation| Acl {
            user: self.name.clone(),
            resource,
            name: name.into(),
            pattern: if self.prefix { PatternType::Prefixed } else { PatternType::Literal },
            operation: *operation,
            permission: if self.deny { Permission::Deny } else { Permission::Allow },
            host: self.host,
        };
        AclList { acls: self.operations.iter().map(entry).collect() }
    }
}

pub fn run(context: &Context, command: AclCommand) -> Result {
    match command {
        AclCommand::Add(entries) => {
            let list = entries.to_list();
            list.acls.iter().try_for_each(|acl| check_acl(acl).and(check_operation(acl)))?;
            context.write_with(without_threads(OpenMode::Create), |backend| {
                backend.add_acls(list).map(|()| warn_if_void(backend, &entries.name))
            })
        }
        AclCommand::List { name, json } => list(context, name.as_deref(), json),
        AclCommand::Remove(entries) => context.write(|it| it.remove_acls(entries.to_list())),
    }
}

fn warn_if_void(backend: &Backend, name: &str) {
    let Ok(list) = backend.users() else { return };
    match list.users.iter().find(|it| it.user == name) {
        _ if list.users.is_empty() => {
            output::warn("the store has no users yet, so every client may do everything")
        }
        None if name != WILDCARD => output::warn(format_args!("there is no user {name:?} yet")),
        Some(user) if user.admin => {
            output::warn(format_args!("{name:?} is an admin, whom no entry binds"))
        }
        _ => {}
    }
}

fn list(context: &Context, user: Option<&str>, as_json: bool) -> Result {
    let mut entries = retry_if_stale(|| context.read()?.acls())?.acls;
    entries.retain(|acl| user.is_none_or(|user| acl.user == user || acl.user == WILDCARD));
    if as_json {
        return entries.iter().try_for_each(output::print_json);
    }
    let mut table =
        TextTable::new(&["user", "permission", "operation", "resource", "name", "pattern", "host"])
            .names_first();
    for Acl { user, resource, name, pattern, operation, permission, host } in &entries {
        let host = host.map_or(WILDCARD.into(), |host| host.to_string());
        table.row(&[user, permission, operation, resource, name, pattern, &host]);
    }
    output::print(table)
}
