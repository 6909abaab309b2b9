//! Which changes to a real file system's mounts make a queue's end skip.

use std::path::Path;

use lastword::{Store, Topic};

use crate::support::mount::{ext4, in_a_mount, succeeds, xfs};
use crate::support::rig::{config, fill};

fn open(path: &Path) -> Store {
    Store::options().config(|config| config.compaction_threads(0)).open(path).unwrap()
}

fn next_offset(store: &Path) -> u64 {
    open(store).topic("t").unwrap().put("next", "1").unwrap().offset
}

fn half_written(root: &Path) -> (Store, Topic) {
    let store = open(&root.join("store"));
    let topic = store.create_topic("t", config("durability=buffered")).unwrap();
    fill(&topic, 0..10, 0);
    (store, topic)
}

/// The volume comes back on the same device and at the same place, as it was ten messages ago.
fn the_end_skips_after_the_cache_is_lost(root: &Path) {
    let [at, image, old] = [root.into(), root.with_file_name("image"), root.with_file_name("old")]
        .map(|path: std::path::PathBuf| path.to_str().unwrap().to_owned());
    let (store, topic) = half_written(root);
    assert!(succeeds(&["sync", "-f", &at]) && succeeds(&["cp", "--sparse=always", &image, &old]));
    fill(&topic, 10..20, 0);
    drop((store, topic));
    assert!(succeeds(&["umount", &at]) && succeeds(&["mount", "-oloop", &old, &at]));
    assert_eq!(next_offset(&root.join("store")), 10 + (1 << 32));
}

#[test]
fn the_end_skips_after_ext4_has_lost_its_cache() {
    in_a_mount(ext4, the_end_skips_after_the_cache_is_lost);
}

#[test]
fn the_end_skips_after_xfs_has_lost_its_cache() {
    in_a_mount(xfs, the_end_skips_after_the_cache_is_lost);
}

#[test]
fn the_end_skips_in_a_copy_of_a_running_store_but_not_at_another_mount_point() {
    in_a_mount(ext4, |root| {
        let running = half_written(root);
        let elsewhere = root.with_file_name("elsewhere");
        let [from, to, at] = [root.join("store"), root.join("copy"), elsewhere.clone()]
            .map(|path| path.to_str().unwrap().to_owned());
        assert!(succeeds(&["cp", "-a", &from, &to]));
        assert_eq!(next_offset(to.as_ref()), 10 + (1 << 32));

        // Without its lock, the store is as a kill would leave it.
        std::fs::remove_file(root.join("store/lock")).unwrap();
        std::fs::create_dir(&elsewhere).unwrap();
        assert!(succeeds(&["mount", "--bind", &from, &at]));
        assert_eq!(next_offset(&elsewhere), 10);
        std::mem::forget(running);
    });
}
