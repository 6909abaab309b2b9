//! The shape of the source: imports point down the layers, and no private type sprawls.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// From the bottom. The modules of one layer may import each other.
const LIBRARY: &[&[&str]] = &[
    &["debug", "sync"],
    &["clock", "disk"],
    &["sim"],
    &["config", "error", "format", "message"],
    &["time"],
    &["runtime"],
    &["fs"],
    &["segment"],
    &["journal"],
    &["log"],
    &["index"],
    &["replication"],
    &["compaction"],
    &["queue"],
    &["topic"],
    &["group"],
    &["transaction"],
    &["store"],
    &["admin"],
    &["api"],
    &["consumer"],
    &["table"],
    &["fuzzing", "lib", "serialization"],
];
const BINARY: &[&[&str]] = &[
    &["process"],
    &["output"],
    &["model"],
    &["import"],
    &["bench"],
    &["server"],
    &["client"],
    &["cli"],
    &["main"],
];
const SERVER_SERVICE: &str = "server/service/";

/// Each file's path below `root`, and its code without comments and unit tests.
fn sources(root: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(root);
    let (mut found, mut dirs) = (Vec::new(), vec![root.clone()]);
    while let Some(dir) = dirs.pop() {
        for path in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                dirs.extend((!path.ends_with("bin")).then_some(path));
            } else if path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs") {
                let name = path.strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/");
                found.push((name, code(&std::fs::read_to_string(&path).unwrap())));
            }
        }
    }
    assert!(found.len() > 50, "{} has too few files", root.display());
    found
}

fn code(source: &str) -> String {
    let lines = source.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn leading_word(text: &str) -> &str {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap()
}

/// What a file names at the top level of its crate, through `crate::` or a chain of `super::`.
fn top_level_imports<'a>(path: &str, code: &'a str) -> Vec<&'a str> {
    let depth = path.trim_end_matches("/mod.rs").split('/').count();
    let to_root = "super::".repeat(depth);
    let after = |prefix: &str| code.split(prefix).skip(1).map(leading_word).collect::<Vec<_>>();
    [after("crate::"), after(&to_root)].concat()
}

/// A name that is no module, such as a re-export or a `{`, counts as being at the top.
fn upward_imports(files: &[(String, String)], layers: &[&[&str]]) -> Vec<String> {
    let layer = |module: &str| layers.iter().position(|layer| layer.contains(&module));
    let mut found = Vec::new();
    for (path, code) in files {
        let own = layer(leading_word(path)).unwrap_or_else(|| panic!("{path} is in no layer"));
        let is_above = |module: &&str| layer(module).unwrap_or(layers.len() - 1) > own;
        let above = top_level_imports(path, code).into_iter().filter(is_above);
        found.extend(above.map(|module| format!("{path} imports {module:?}")));
    }
    found
}

#[test]
fn imports_point_down_the_layers() {
    assert_eq!(upward_imports(&sources("src"), LIBRARY), [""; 0]);
    assert_eq!(upward_imports(&sources("src/bin/lastword"), BINARY), [""; 0]);
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let found = |path: &str, source| upward_imports(&[(path.into(), code(source))], LIBRARY).len();
    assert_eq!(found("log/ends.rs", "use crate::index::KeyIndex;"), 1);
    assert_eq!(found("log/ends.rs", "fn f() { crate::compaction::run() }"), 1);
    assert_eq!(found("log/ends.rs", "use crate::{fs::Dir, topic::Layout};"), 1);
    assert_eq!(found("log/ends.rs", "use crate::Store;"), 1);
    assert_eq!(found("log/ends.rs", "use super::super::queue::QueueInner;"), 1);
    assert_eq!(found("log/mod.rs", "use super::queue::QueueInner;"), 1);
    assert_eq!(found("log/ends.rs", "use crate::fs::Dir;\nuse super::Log;\n/// crate::Store"), 0);
}

#[test]
fn the_service_layer_knows_no_protocol_no_arguments_and_no_socket() {
    let mut files = sources("src/bin/lastword");
    files.retain(|(path, _)| path.starts_with(SERVER_SERVICE));
    assert!(!files.is_empty());
    for (path, code) in files {
        for foreign in ["kafka::", "clap", "axum", "::net::"] {
            assert!(!code.contains(foreign), "{path} uses {foreign}");
        }
    }
}

/// The type of a line that opens an inherent `impl`.
fn inherent_impl(line: &str) -> Option<&str> {
    let rest = line.strip_prefix("impl").filter(|_| !line.contains(" for "))?;
    let rest = Some(rest).filter(|rest| rest.starts_with([' ', '<']))?;
    let mut depth = 0;
    let name = rest.trim_start_matches(|it| {
        depth += i32::from(it == '<') - i32::from(it == '>');
        depth > 0 || it == '>' || it == ' '
    });
    Some(leading_word(name))
}

#[test]
fn no_private_type_has_inherent_methods_in_more_than_three_files() {
    for root in ["src", "src/bin/lastword"] {
        let files = sources(root);
        let lib = files.iter().find(|(path, _)| path == "lib.rs").map_or("", |(_, code)| code);
        let exports: Vec<_> =
            lib.split("pub use ").skip(1).flat_map(|it| it.split(';').next()).collect();
        let is_public = |name| {
            exports.iter().any(|it| it.split([' ', ',', '{', '}', ':']).any(|it| it == name))
        };
        let mut spread = BTreeMap::<_, BTreeSet<_>>::new();
        for (path, code) in &files {
            for name in code.lines().filter_map(inherent_impl).filter(|name| !is_public(*name)) {
                spread.entry(name).or_default().insert(path);
            }
        }
        assert!(spread.len() > 20, "the types of {root} were not found");
        spread.retain(|_, files| files.len() > 3);
        assert_eq!(spread, BTreeMap::new());
    }
}

#[test]
fn the_tests_and_files_that_the_design_names_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let design = std::fs::read_to_string(root.join("DESIGN.md")).unwrap();
    let tests: String = sources("tests/it").into_iter().map(|(_, code)| code).collect();
    let prose = design.split("```").step_by(2);
    let quoted: Vec<_> = prose.flat_map(|text| text.split('`').skip(1).step_by(2)).collect();
    let test_names: Vec<_> = quoted.iter().filter(|it| it.matches('_').count() > 3).collect();
    assert!(test_names.len() > 15, "{test_names:?}");
    for name in test_names {
        assert!(tests.contains(&format!("fn {name}(")), "there is no test {name}");
    }
    for path in
        quoted.iter().filter(|it| it.ends_with('/') || it.contains('/') && it.ends_with(".rs"))
    {
        let exists = |below: &str| root.join(below).join(path).exists();
        assert!(exists("src") || exists("src/bin/lastword"), "there is no {path}");
    }
}
