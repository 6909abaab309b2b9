//! The help and the reference pages against the binary.

use super::harness::Shell;
use super::modes::{Mode, apply, test_in_every_mode};

fn page(name: &str) -> String {
    std::fs::read_to_string(format!("{}/docs/{name}.md", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The lines of a section of help.
fn section<'a>(help: &'a str, title: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = help.lines().skip_while(move |line| *line != title).skip(1);
    lines.take_while(|line| !line.is_empty())
}

/// Each command that does something, with its short help.
fn commands(shell: &Shell, parent: &str) -> Vec<(String, String)> {
    let help = shell.run(&format!("{parent} -h")).ok();
    let names = section(&help, "Commands:").filter_map(|line| line[2..].split(' ').next());
    let children = names.filter(|name| !["", "help"].contains(name));
    let all: Vec<_> =
        children.flat_map(|name| commands(shell, &format!("{parent} {name}"))).collect();
    if all.is_empty() { vec![(parent.trim().to_owned(), help)] } else { all }
}

#[test]
fn every_command_has_an_example_and_is_in_the_manual_with_its_flags() {
    let (all, manual) =
        (commands(&Shell::new(), ""), ["commands", "kafka", "operating"].map(page).concat());
    assert!(all.len() >= 32);
    for (command, help) in all {
        let example = format!("lastword {command}");
        assert!(section(&help, "Examples:").any(|line| line.contains(&example)), "{command}");
        for argument in section(&help, "Arguments:") {
            assert!(argument.split_whitespace().count() > 1, "{command}: {argument} has no help");
        }
        let name = command.rsplit(' ').next().unwrap();
        let flags = help.split([' ', '\n']).map(|word| word.trim_end_matches([',', '.', ']', '`']));
        for word in flags.filter(|word| word.starts_with("--")).chain([name]) {
            assert!(manual.contains(word), "{command}: {word} is not in the manual");
        }
    }
}

#[apply(test_in_every_mode)]
fn every_setting_and_every_field_of_stats_is_in_the_manual(mode: Mode) {
    let shell = mode.with_topic("");
    let (settings, commands) = (page("settings"), page("commands"));
    let topic = shell.run("topic describe t --json").rows()[0]["settings"].clone();
    let store = shell.run("config --json").rows()[0].clone();
    for (object, page) in
        [(topic, &settings), (store, &settings), (shell.queues()[0].clone(), &commands)]
    {
        for name in object.as_object().unwrap().keys() {
            assert!(page.contains(&format!("`{name}`")), "{name} is not in the manual");
        }
    }
}
