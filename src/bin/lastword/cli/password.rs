//! Takes passwords from the terminal, standard input or the environment, and never from an argument,
//! which other users of the machine can see.

use std::env::{self, VarError};
use std::io::{self, IsTerminal};

use console::Term;

use crate::model::Password;
use crate::process::failure::{Failure, Result};
use crate::process::text_file;
use crate::server::service::check_password;

const VARIABLE: &str = "LASTWORD_PASSWORD";

/// The password that `user` is to have.
pub fn read_new(user: &str) -> Result<Password> {
    let password = if io::stdin().is_terminal() {
        let first = ask(&format!("New password of {user}"))?;
        let is_same = ask("Once more")?.0 == first.0;
        is_same.then_some(first).ok_or_else(|| Failure::usage("the two passwords differ"))?
    } else {
        let text = text_file::decode(io::stdin()).map_err(|error| {
            Failure::usage(format!("cannot read a password from standard input: {error}"))
        })?;
        Password(text.trim_end_matches(['\r', '\n']).into())
    };
    Ok(check_password(&password).map(|()| password)?)
}

/// The password with which `user` logs in.
pub fn read_own(user: &str) -> Result<Password> {
    match env::var(VARIABLE) {
        Ok(text) => Ok(Password(text.trim_end_matches(['\r', '\n']).into())),
        Err(VarError::NotUnicode(_)) => Err(Failure::usage(format!("{VARIABLE} is not UTF-8"))),
        Err(VarError::NotPresent) => ask(&format!("Password of {user}"))
            .map_err(|failure| failure.and(format_args!("give it in {VARIABLE}"))),
    }
}

fn ask(prompt: &str) -> Result<Password> {
    let terminal = Some(Term::stderr()).filter(Term::is_term);
    let terminal =
        terminal.ok_or_else(|| Failure::usage("there is no terminal to ask for a password"))?;
    let typed =
        terminal.write_str(&format!("{prompt}: ")).and_then(|()| terminal.read_secure_line());
    typed.map(Password).map_err(|error| Failure::usage(format!("cannot read a password: {error}")))
}
