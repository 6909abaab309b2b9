//! What a terminal is shown. `script` stands in for one.

use std::process::{Command, Stdio};

use super::harness::{Shell, assert_has, history, lines};

/// All that `line` writes to the terminal.
fn shown(shell: &Shell, line: &str) -> String {
    let mut script = Command::new("script");
    script.args(["-qec", &format!("stty cols 100; \"$LASTWORD\" --dir store {line}"), "/dev/null"]);
    script.env("LASTWORD", env!("CARGO_BIN_EXE_lastword")).env("TERM", "xterm");
    script.env("SHELL", "/bin/sh").env_remove("NO_COLOR").env_remove("CLICOLOR");
    // At the end of its input it would end the command's.
    let (input, _open) = std::io::pipe().unwrap();
    let ended = script.current_dir(shell.path("")).stdin(input).stderr(Stdio::null()).output();
    let ended = ended.expect("script, of util-linux, is needed");
    let text = String::from_utf8(ended.stdout).unwrap();
    assert!(ended.status.success(), "{line}: {text}");
    text
}

#[test]
fn users_control_characters_never_reach_it() {
    let shell = Shell::with_topic("");
    let (written, raw) = (r"\u001b]0;x\u0007\u009b", ["\x1b]", "\x07", "\u{9b}"]);
    let message = format!(r#"{{"key":"k{written}","value":"{written}","tag":"{written}"}}"#);
    shell
        .pipe(format!("{message}\n{}", message.replace(&format!("k{written}"), "k")), "produce t")
        .ok();
    let store = lastword::Store::open(shell.path("store")).unwrap();
    let offset = lastword::GroupOffset::new("t", 0, 0).metadata("\x1b]0;x\x07\u{9b}");
    let set_property = |_: &mut _, properties: &mut lastword::Properties| {
        properties.insert("note".into(), "\x1b]0;x\x07\u{9b}".into());
        Ok::<_, lastword::Error>(())
    };
    store.topic("t").unwrap().alter_with_properties(set_property).unwrap();
    store.group("readers").unwrap().commit(&[offset]).and(store.close()).unwrap();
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

#[test]
fn long_work_shows_progress_there_and_nowhere_else() {
    let shell = Shell::with_topic("");
    shell.write("in.jsonl", lines(&history(500, 20)));
    for (line, bar) in [("produce t in.jsonl", "producing"), ("compact t", "compacting")] {
        assert_has(&shown(&shell, &format!("{line} >/dev/null")), &[bar, "left"]);
        assert!(!shell.run(line).stderr.contains(bar));
    }
}
