//! The three ways in which a command reaches a store, and the server that two of them need.

use std::io::{BufRead, BufReader};
use std::process::Command;

pub use macro_rules_attribute::apply;

use super::harness::{Running, Shell};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// No server runs.
    Closed,
    /// `serve` holds the store, and commands name its directory.
    Served,
    /// Commands name the server with `--server`, and do not know the directory.
    Remote,
}

impl Mode {
    pub fn shell(self) -> Shell {
        Shell::in_mode(self, "")
    }

    /// With a topic `t`, created with these options.
    pub fn with_topic(self, options: &str) -> Shell {
        let shell = self.shell();
        shell.run(&format!("topic create t {options}")).ok();
        shell
    }
}

/// Makes a function of a [`Mode`] into the tests `NAME::closed`, `NAME::served` and `NAME::remote`.
macro_rules! test_in_every_mode {
    ($($function:tt)*) => {
        $crate::cli::modes::tests! { [closed: Closed, served: Served, remote: Remote] $($function)* }
    };
}

/// The same without `closed`, for what only a server can do.
macro_rules! test_with_a_server {
    ($($function:tt)*) => {
        $crate::cli::modes::tests! { [served: Served, remote: Remote] $($function)* }
    };
}

macro_rules! tests {
    ([$($test:ident: $mode:ident),*] $(#[$attribute:meta])* fn $name:ident $($rest:tt)*) => {
        $(#[$attribute])*
        fn $name $($rest)*

        mod $name {
            use $crate::cli::modes::Mode;
            $(
                #[test]
                fn $test() {
                    super::$name(Mode::$mode);
                }
            )*
        }
    };
}

pub(crate) use {test_in_every_mode, test_with_a_server, tests};

/// A `serve` that is ready. It is killed when dropped.
pub struct Server {
    pub process: Running,
    /// That of its HTTP listener.
    pub address: String,
}

impl Server {
    pub fn start(mut command: Command) -> Self {
        command.args(["--no-compactor", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]);
        let mut process = Running::from(command);
        let mut log = BufReader::new(process.child.stderr.take().unwrap()).lines();
        let mut start = String::new();
        while !start.contains("listening on ") {
            start += &log.next().unwrap_or_else(|| panic!("serve has ended: {start}")).unwrap();
        }
        let (_, address) = start.split_once("console at http://").unwrap();
        // A full pipe would block the server. This way a failed test also shows its log.
        std::thread::spawn(|| log.map_while(Result::ok).for_each(|it| eprintln!("serve: {it}")));
        Self { process, address: address.split('/').next().unwrap().to_owned() }
    }

    /// Returns once it has closed the store.
    pub fn stop(mut self) {
        self.process.send_signal("TERM");
        assert!(self.process.child.wait().unwrap().success());
    }
}
