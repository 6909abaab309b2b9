//! Users, and the entries of the access control list.

use std::fmt::{self, Display};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// In an entry, stands for every user, or for every resource of a type.
pub const WILDCARD: &str = "*";
/// The name of the one resource of the type `cluster`.
pub const CLUSTER_NAME: &str = "kafka-cluster";

/// The address that a client has connected from.
pub type Host = IpAddr;

/// Declares an enum that is written alike in JSON, in arguments and in messages.
macro_rules! keywords {
    ($($(#[$meta:meta])* enum $name:ident { $($(#[$inner:meta])* $variant:ident,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, ToSchema)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($(#[$inner])* $variant,)* }

        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

keywords! {
    /// `read`, `write`, `delete` and `alter` each include `describe`, and `alter-configs` includes
    /// `describe-configs`.
    #[derive(clap::ValueEnum)]
    enum Operation {
        All,
        Read,
        Write,
        Create,
        Delete,
        Alter,
        Describe,
        ClusterAction,
        DescribeConfigs,
        AlterConfigs,
        IdempotentWrite,
    }

    enum ResourceType {
        Topic,
        Group,
        Cluster,
        TransactionalId,
    }

    /// Whether an entry's `name` is a whole name, or the start of names.
    #[derive(Default)]
    enum PatternType {
        #[default]
        Literal,
        Prefixed,
    }

    /// An entry that denies wins over any that allows.
    #[derive(Default)]
    enum Permission {
        #[default]
        Allow,
        Deny,
    }

    enum Mechanism {
        #[serde(rename = "SCRAM-SHA-256")]
        Sha256,
        #[serde(rename = "SCRAM-SHA-512")]
        Sha512,
    }
}

impl ResourceType {
    /// The operations that mean something for it.
    pub fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::TransactionalId => &[Write, Describe],
        }
    }
}

/// One entry of the access control list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Acl {
    /// A user's name, or `*` for every user.
    pub user: String,
    pub resource: ResourceType,
    /// The resource's name, or `*` for all of its type. The cluster's is `kafka-cluster`.
    pub name: String,
    #[serde(default)]
    pub pattern: PatternType,
    pub operation: Operation,
    #[serde(default)]
    pub permission: Permission,
    /// Only for connections from this address.
    #[schema(value_type = Option<String>, example = "10.0.0.7")]
    pub host: Option<Host>,
}

impl Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, resource, name, pattern, operation, permission, host } = self;
        let prefix = if *pattern == PatternType::Prefixed { " prefix" } else { "" };
        write!(f, "{permission} {user:?} to {operation} {resource}{prefix} {name:?}")?;
        host.map_or(Ok(()), |host| write!(f, " from {host}"))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AclList {
    pub acls: Vec<Acl>,
}

/// It has no `Debug` and no `Display`, so that it cannot reach a log.
#[derive(Serialize, ToSchema)]
#[schema(value_type = String, format = Password)]
pub struct Password(pub String);

/// The derived one would quote a password that is given as a number.
impl<'de> Deserialize<'de> for Password {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)
            .map(Self)
            .map_err(|_| serde::de::Error::custom("it must be a string"))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUser {
    pub password: Password,
    /// An admin may do everything, whatever the access control list says.
    #[serde(default)]
    pub admin: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPassword {
    pub password: Password,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UserList {
    /// In order of name.
    pub users: Vec<UserSummary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UserSummary {
    pub user: String,
    pub admin: bool,
    /// The mechanisms that it can log in with, besides PLAIN and Basic.
    pub credentials: Vec<CredentialSummary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CredentialSummary {
    pub mechanism: Mechanism,
    pub iterations: u32,
}
