//! `user …`: who can log in to the server.

use lastword::OpenMode;

use super::backend::Backend;
use super::context::{Context, retry_if_stale, without_threads};
use super::password;
use crate::model::{NewPassword, NewUser, Password};
use crate::output::{self, text::TextTable};
use crate::process::failure::Result;
use crate::server::service::check_user_name;

/// Add, list and remove the users of the server
#[derive(clap::Subcommand)]
pub enum UserCommand {
    /// Add a user, with a password from standard input. From the first on, the server demands one
    #[command(after_help = "\
Examples:
  lastword user add ann --admin
  lastword user add billing < password.txt")]
    Add {
        /// Up to 255 bytes, with no colon
        name: String,
        /// Let it do everything, whatever the access control list says
        #[arg(long)]
        admin: bool,
    },
    /// List the users
    #[command(after_help = "Examples:\n  lastword user list")]
    List {
        /// Print one JSON object for each user
        #[arg(long)]
        json: bool,
    },
    /// Give a user a new password from standard input, and end its connections
    #[command(after_help = "Examples:\n  lastword user password ann")]
    Password {
        /// The user's name
        name: String,
    },
    /// Remove a user and its permissions, and end its connections
    #[command(after_help = "Examples:\n  lastword user remove ann")]
    Remove {
        /// The user's name
        name: String,
    },
}

pub fn run(context: &Context, command: UserCommand) -> Result {
    match command {
        UserCommand::Add { name, admin } => {
            let user = NewUser { password: new_password(context, &name)?, admin };
            let options = without_threads(OpenMode::Create);
            let place = context.write_with(options, |backend| {
                backend.add_user(&name, &user).map(|()| match backend {
                    Backend::Local(_) => {
                        format!("{}, which no server holds", context.dir.display())
                    }
                    Backend::Remote(client) => client.endpoint().to_string(),
                })
            })?;
            output::print(format_args!("added user {name:?} to {place}"))
        }
        UserCommand::List { json } => list(context, json),
        UserCommand::Password { name } => {
            let new = NewPassword { password: new_password(context, &name)? };
            context.write(|backend| backend.set_password(&name, &new))
        }
        UserCommand::Remove { name } => {
            check_user_name(&name)?;
            context.write(|backend| remove(backend, &name))
        }
    }
}

fn new_password(context: &Context, name: &str) -> Result<Password> {
    check_user_name(name)?;
    context.check_private()?;
    password::read_new(name)
}

fn remove(backend: &Backend, name: &str) -> Result {
    let is_last = backend.users().is_ok_and(|list| list.users.len() == 1);
    backend.remove_user(name)?;
    if is_last {
        output::warn(
            "no user is left: a running server admits nobody until one is added, and once it is \
             restarted it admits everybody who can reach it",
        );
    }
    Ok(())
}

fn list(context: &Context, as_json: bool) -> Result {
    let users = retry_if_stale(|| context.read()?.users())?.users;
    if as_json {
        return users.iter().try_for_each(output::print_json);
    }
    let mut table = TextTable::new(&["user", "admin", "mechanisms"]).names_first();
    for user in &users {
        let mechanisms = Vec::from_iter(user.credentials.iter().map(|it| it.mechanism.to_string()));
        table.row(&[&user.user, &if user.admin { "yes" } else { "no" }, &mechanisms.join(" ")]);
    }
    output::print(table)
}
