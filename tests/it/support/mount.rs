//! Small real file systems. Each is mounted in a child's own namespace, so it goes with that child.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use super::child;

const REFUSED: &str = "that file system cannot be made and mounted here";

pub fn succeeds(words: &[&str]) -> bool {
    Command::new(words[0]).args(&words[1..]).output().is_ok_and(|output| output.status.success())
}

pub fn tmpfs(_image: &str, root: &str) -> bool {
    succeeds(&["mount", "-t", "tmpfs", "-osize=4m", "none", root])
}

pub fn ext4(image: &str, root: &str) -> bool {
    succeeds(&["mkfs.ext4", "-m0", image, "6M"]) && succeeds(&["mount", "-oloop", image, root])
}

/// The smallest that can be made.
pub fn xfs(image: &str, root: &str) -> bool {
    succeeds(&["truncate", "-s300M", image])
        && succeeds(&["mkfs.xfs", "-mreflink=1", image])
        && succeeds(&["mount", "-oloop", image, root])
}

/// Runs the calling test in a child, where `mount` makes a file system at its second argument
/// with the help of a scratch file, which is `image` beside it. `test` is given that directory.
pub fn in_a_mount(mount: fn(&str, &str) -> bool, test: fn(&Path)) {
    if let Some(dir) = child::role() {
        let (image, root) = (format!("{dir}/image"), format!("{dir}/root"));
        std::fs::create_dir(&root).unwrap();
        return if mount(&image, &root) { test(root.as_ref()) } else { println!("{REFUSED}") };
    }
    let dir = tempfile::tempdir().unwrap();
    let wrappers = [&["unshare", "--mount"][..], &["unshare", "--mount", "--map-root-user"]];
    let wrapper = wrappers.into_iter().find(|wrapper| succeeds(&[wrapper, &["true"][..]].concat()));
    let run = |wrapper| child::passes(child::command(wrapper, dir.path().to_str().unwrap()));
    if wrapper.map(run).is_none_or(|printed| printed.contains(REFUSED)) {
        // Written directly, so that the harness does not swallow it.
        let test = std::thread::current();
        _ = writeln!(std::io::stderr(), "skipped {}: {REFUSED}", test.name().unwrap());
    }
}
