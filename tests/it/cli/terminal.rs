//! What a terminal is shown. `script` stands in for one.

use std::fs;
use std::process::{Command, Stdio};

use super::harness::{Running, Shell, assert_has, history, lines, tree, wait_until};
use super::modes::{Mode, apply, test_in_every_mode};

const CTRL_C: &str = "\x03";
/// It stops the terminal's output, until Ctrl-C starts that again.
const CTRL_S: &str = "\x13";

/// Runs `line` on a terminal, after the shell commands `before`. What is sent to it is typed.
fn on_terminal(shell: &Shell, before: &str, line: &str) -> Running {
    let (command, mut script) = (shell.command(line), Command::new("script"));
    let words = Vec::from_iter(command.get_args().map(|word| word.to_str().unwrap())).join(" ");
    script.args([
        "-qec",
        &format!("stty cols 100; {before} exec \"$LASTWORD\" {words}"),
        "/dev/null",
    ]);
    script.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    script.env("LASTWORD", command.get_program()).env("TERM", "xterm");
    script.env("SHELL", "/bin/sh").env_remove("NO_COLOR").env_remove("CLICOLOR");
    script.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    script.current_dir(shell.path(""));
    Running::from(script)
}

/// The exit status, and all that the terminal was shown.
fn end_of(mut script: Running) -> (Option<i32>, String) {
    // At the end of its input it would end the command's.
    let _open = script.child.stdin.take();
    let ended = script.wait();
    (ended.status, String::from_utf8(ended.stdout).unwrap())
}

/// All that `line` writes to the terminal.
fn shown(shell: &Shell, line: &str) -> String {
    let (status, text) = end_of(on_terminal(shell, "", line));
    assert_eq!(status, Some(0), "{line}: {text}");
    text
}

/// Whether the process in the file `pid` has its handler for SIGTERM, which follows that for SIGINT.
fn catches_signals(shell: &Shell) -> bool {
    let caught = || {
        let pid: u32 = fs::read_to_string(shell.path("pid")).ok()?.trim().parse().ok()?;
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"))?;
        u64::from_str_radix(mask.trim(), 16).ok().filter(|_| status.starts_with("Name:\tlastword"))
    };
    caught().is_some_and(|mask| mask >> (libc::SIGTERM - 1) & 1 == 1)
}

#[apply(test_in_every_mode)]
fn users_control_characters_never_reach_it(mode: Mode) {
    let shell = mode.with_topic("");
    let (written, raw) = (r"\u001b]0;x\u0007\u009b", ["\x1b]", "\x07", "\u{9b}"]);
    let message = format!(r#"{{"key":"k{written}","value":"{written}","tag":"{written}"}}"#);
    shell
        .pipe(format!("{message}\n{}", message.replace(&format!("k{written}"), "k")), "produce t")
        .ok();
    let offset = lastword::GroupOffset::new("t", 0, 0).metadata("\x1b]0;x\x07\u{9b}");
    let set_property = |_: &mut _, properties: &mut lastword::Properties| {
        properties.insert("note".into(), "\x1b]0;x\x07\u{9b}".into());
        Ok::<_, lastword::Error>(())
    };
    shell.with_store(|store| {
        store.topic("t").unwrap().alter_with_properties(set_property).unwrap();
        store.group("readers").unwrap().commit(&[offset]).unwrap();
    });
    let reads = ["get t k", "get t k --json", "consume t", "table t --format csv --raw"];
    let groups = ["group describe readers", "group describe readers --json"];
    let topics = ["topic describe t", "topic describe t --json"];
    for line in reads.iter().chain(&groups).chain(&topics) {
        let text = shown(&shell, line);
        assert!(
            text.contains("]0;x") && !raw.iter().any(|raw| text.contains(raw)),
            "{line}: {text:?}"
        );
    }
}

#[apply(test_in_every_mode)]
fn long_work_shows_progress_there_and_nowhere_else(mode: Mode) {
    let shell = mode.with_topic("");
    shell.write("in.jsonl", lines(&history(500, 20)));
    let work = [
        ("produce t in.jsonl", "producing"),
        ("compact t", "compacting"),
        ("verify", "verifying"),
        ("backup copy", "copying"),
    ];
    for (line, bar) in work {
        assert_has(&shown(&shell, &format!("{line} >/dev/null")), &[bar, "left"]);
        _ = fs::remove_dir_all(shell.path("copy"));
        let piped = shell.run(line);
        assert!(piped.status == Some(0) && !piped.stderr.contains(bar), "{piped:?}");
    }
}

#[apply(test_in_every_mode)]
fn ctrl_c_stops_long_work(mode: Mode) {
    let shell = mode.with_topic("");
    shell.pipe(lines(&history(500, 20)), "--no-compactor produce t").ok();
    for line in ["compact t", "verify", "backup copy"] {
        // The command cannot draw its progress, and so cannot finish, before Ctrl-C is typed.
        let mut script = on_terminal(&shell, "read go; echo $$ >pid;", line);
        script.send(&format!("{CTRL_S}\n"));
        wait_until(|| catches_signals(&shell));
        script.send(CTRL_C);
        let (status, text) = end_of(script);
        assert!(status == Some(5) && text.ends_with("error: interrupted\r\n"), "{line}: {text:?}");
    }
    assert_eq!(shell.total("messages"), 500);
    assert_eq!(tree(&shell.path("copy")), [shell.path("copy")]);
}
