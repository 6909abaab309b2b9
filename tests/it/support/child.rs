//! Running a test again in a process of its own, which can be killed or given limits.

use std::io::{BufRead, BufReader, Write as _};
use std::process::{Command, Stdio};

const ROLE: &str = "LASTWORD_TEST_CHILD";

/// In a child, what its parent told it.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// A command that runs the calling test with `role`, through the command `wrapper` if there is one.
pub fn command(wrapper: &[&str], role: &str) -> Command {
    let binary = std::env::current_exe().unwrap();
    let mut words = wrapper.iter().map(std::ffi::OsStr::new).chain([binary.as_os_str()]);
    let mut command = Command::new(words.next().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command.args(words).args([&test, "--exact", "--nocapture"]);
    command.env(ROLE, role);
    command
}

/// Runs a child to its end, checks that its test passed, and returns what it printed.
#[track_caller]
pub fn passes(mut command: Command) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{}\n{printed}",
        output.status
    );
    printed
}

/// In a child, has a panic in any thread end the process.
pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1);
    }));
}

/// In a child, prints a line for [`run_and_kill`].
pub fn say(line: &str) {
    std::io::stdout().write_all(format!("\n> {line}\n").as_bytes()).unwrap();
}

/// Starts a child, kills it a moment after its `lines`th line, and returns all its lines.
pub fn run_and_kill(role: &str, lines: usize) -> Vec<String> {
    let mut command = command(&[], role);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let printed = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut printed = printed.filter_map(|line| line.strip_prefix("> ").map(str::to_owned));
    let mut all: Vec<_> = printed.by_ref().take(lines).collect();
    (0..fastrand::u32(..100_000)).for_each(|_| std::hint::spin_loop());
    assert!(child.try_wait().unwrap().is_none(), "the child ended by itself");
    child.kill().unwrap();
    child.wait().unwrap();
    all.extend(printed);
    all
}
