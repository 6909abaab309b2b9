//! The Unix socket that a killed server leaves in its store's directory.

use std::ops::ControlFlow::Continue;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;

use lastword::{OpenMode, RepairMode, Store};

use crate::support::rig::{config, fill, table};

#[test]
fn a_socket_in_the_stores_directory_is_left_alone_and_is_in_no_backup() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("data");
    std::fs::create_dir(&dir).unwrap();
    drop(UnixListener::bind(dir.join("socket")).unwrap());
    let topic = Store::open(&dir).unwrap().create_topic("t", config("")).unwrap();
    let written = fill(&topic, 0..20, 0);
    drop(topic);

    for mode in [OpenMode::Create, OpenMode::Existing, OpenMode::ReadOnly] {
        let store = Store::options().mode(mode).open(&dir).unwrap();
        assert_eq!(table(&store.topic("t").unwrap()), written);
        let backup = root.path().join(format!("{mode:?}"));
        store.backup(&backup).unwrap();
        assert!(backup.join("store").exists() && !backup.join("socket").exists());
    }
    let staged = Store::open(&dir).unwrap().stage_backup(|_| Continue(())).unwrap();
    assert!(staged.files().unwrap().iter().all(|file| !file.ends_with("socket")));
    drop(staged);

    let found = Store::options().verify(&dir, None).unwrap();
    assert!(found.is_sound() && found.rebuildable.is_empty(), "{found:?}");
    // These are the repairs that set files aside in the store's own directory.
    for name in ["store", "journal"] {
        std::fs::write(dir.join(name), "damaged").unwrap();
    }
    assert_eq!(Store::options().repair(&dir, None, RepairMode::Apply).unwrap().manifests.len(), 2);
    assert_eq!(table(&Store::open(&dir).unwrap().topic("t").unwrap()), written);
    assert!(dir.join("socket").metadata().unwrap().file_type().is_socket());
}
