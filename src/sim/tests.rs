use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use event_listener::Event;

use super::*;
use crate::disk::{Access, File, LockResult};

fn path(name: &str) -> &Path {
    Path::new(name)
}

/// A file whose name and `bytes` are durable.
fn synced_file(sim: &SimDisk, name: &str, bytes: &[u8]) -> Arc<dyn File> {
    sim.write(name, bytes).unwrap();
    sim.shared().open(path(name), Access::Write).unwrap()
}

/// What `look` sees after each of many random power cuts.
fn outcomes<T: Ord>(sim: &SimDisk, look: impl Fn(&SimDisk) -> T) -> BTreeSet<T> {
    let after_cut = |seed| {
        let fork = sim.fork(seed);
        fork.cut_power(Keep::Random);
        look(&fork)
    };
    (0..300).map(after_cut).collect()
}

#[test]
fn a_file_is_durable_only_with_its_bytes_its_name_and_its_directory() {
    for skipped in 0..4 {
        let sim = SimDisk::new(1);
        let disk = sim.shared();
        disk.create_dir(path("d")).unwrap();
        let file = disk.open(path("d/f"), Access::Create).unwrap();
        file.write_at(0, b"abc").unwrap();
        let syncs: [&dyn Fn() -> _; 3] =
            [&|| file.sync(), &|| disk.sync_dir(path("d")), &|| disk.sync_dir(path("."))];
        (0..3).filter(|&n| n != skipped).for_each(|n| syncs[n]().unwrap());
        sim.cut_power(Keep::Nothing);
        let expected = [Some(&b""[..]), None, None, Some(b"abc")][skipped];
        assert_eq!(sim.read("/d/f").ok().as_deref(), expected);
    }
}

#[test]
fn a_kill_keeps_the_cache_and_the_boot_id_and_frees_locks() {
    let sim = SimDisk::new(1);
    let (disk, file) = (sim.shared(), synced_file(&sim, "f", b"a"));
    let (boot, lock) = (disk.boot_id(), disk.lock(path("lock")).unwrap());
    assert!(matches!(
        (&lock, disk.lock(path("lock"))),
        (LockResult::Acquired(_), Ok(LockResult::Busy(_)))
    ));
    file.write_at(1, b"b").unwrap();
    sim.kill();
    assert!(matches!(sim.shared().lock(path("lock")), Ok(LockResult::Acquired(_))));
    assert_eq!((sim.read("f").unwrap(), sim.shared().boot_id()), (b"ab".to_vec(), boot));
    sim.cut_power(Keep::Nothing);
    assert_eq!(sim.read("f").unwrap(), b"a");
    assert_ne!(sim.shared().boot_id(), boot);
}

#[test]
fn handles_of_an_ended_process_change_nothing() {
    let sim = SimDisk::new(1);
    let (disk, file) = (sim.shared(), synced_file(&sim, "f", b"abc"));
    let (mut tail, map) = (file.map_writable(3).unwrap().unwrap(), file.map(3).unwrap());
    sim.kill();
    tail.write_at(0, b"x");
    assert!(file.set_len(0).is_err() && disk.remove_file(path("f")).is_err());
    assert!(map.bytes(0..3, 3).is_err());
    assert_eq!(sim.read("f").unwrap(), b"abc");
    assert_eq!((sim.counts().descriptors, sim.counts().mappings), (0, 0));
}

#[test]
fn a_power_cut_tears_and_reorders_only_what_was_not_synced() {
    let sim = SimDisk::new(1);
    synced_file(&sim, "f", &[1; 1000]).write_at(1000, &[2; 12_000]).unwrap();
    let seen = outcomes(&sim, |disk| disk.read("f").unwrap());
    assert!(seen.iter().all(|bytes| bytes.starts_with(&[1; 1000]) && bytes.len() <= 13_000));
    let any = |shape: &dyn Fn(&[u8]) -> bool| seen.iter().any(|bytes| shape(&bytes[1000..]));
    assert!(any(&|tail| tail.is_empty()) && any(&|tail| tail == [2; 12_000]));
    assert!(any(&|tail| (1..12_000).contains(&tail.len())), "a shorter length");
    assert!(any(&|tail| tail.ends_with(&[0; 600])), "a zero-filled tail");
    assert!(any(&|tail| tail.windows(2).any(|pair| pair == [0, 2])), "blocks out of order");
    let torn = |tail: &[u8]| tail.iter().position(|&b| b == 0).is_some_and(|at| at % 512 != 24);
    assert!(any(&torn), "a torn sector");
    assert_eq!(seen, outcomes(&sim, |disk| disk.read("f").unwrap()), "a seed replays");
}

#[test]
fn a_page_can_survive_in_a_state_between_two_syncs() {
    let sim = SimDisk::new(1);
    let file = synced_file(&sim, "f", b"a");
    file.write_at(0, b"b").unwrap();
    file.write_at(0, b"c").unwrap();
    assert_eq!(outcomes(&sim, |disk| disk.read("f").unwrap()[0]), BTreeSet::from(*b"abc"));
}

#[test]
fn bytes_that_were_cut_off_and_synced_do_not_return() {
    let sim = SimDisk::new(1);
    let file = synced_file(&sim, "f", &[1; 9000]);
    file.set_len(10).unwrap();
    file.set_len(9000).unwrap();
    file.sync().unwrap();
    sim.cut_power(Keep::Nothing);
    assert_eq!(sim.read("f").unwrap(), [&[1; 10][..], &[0; 8990]].concat());
}

#[test]
fn unsynced_names_survive_in_any_order_and_a_rename_is_atomic() {
    let sim = SimDisk::new(1);
    let disk = sim.shared();
    for name in ["new", "current", "other"] {
        sim.write(name, name.as_bytes()).unwrap();
    }
    disk.rename(path("new"), path("current")).unwrap();
    disk.open(path("new"), Access::Create).unwrap();
    disk.remove_file(path("other")).unwrap();
    let text =
        |disk: &SimDisk, name| disk.read(name).map_or("-".into(), |b| b.escape_ascii().to_string());
    let seen =
        outcomes(&sim, |disk| ["new", "current", "other"].map(|name| text(disk, name)).join(","));
    let expected =
        [",new,-", ",new,other", "-,new,-", "-,new,other", "new,current,-", "new,current,other"];
    assert!(seen.iter().eq(expected), "{seen:?}");
}

#[test]
fn a_removed_tree_can_come_back_in_part() {
    let sim = SimDisk::new(1);
    sim.create_dir("d").unwrap();
    sim.write("d/a", b"").unwrap();
    sim.write("d/b", b"").unwrap();
    sim.shared().remove_tree(path("d")).unwrap();
    assert_eq!(outcomes(&sim, SimDisk::files).len(), 4);
    sim.shared().sync_dir(path("/")).unwrap();
    assert_eq!(outcomes(&sim, SimDisk::files), BTreeSet::from([vec![]]));
}

#[test]
fn a_failed_sync_loses_its_pages_until_they_are_written_again() {
    let sim = SimDisk::new(1);
    let file = synced_file(&sim, "f", b"");
    file.write_at(0, &[1; 8192]).unwrap();
    sim.inject(Fault::new(Effect::Fail).on(OperationKind::Sync));
    assert!(file.sync().is_err());
    file.write_at(8191, &[1]).unwrap();
    file.sync().unwrap();
    assert_eq!(sim.read("f").unwrap(), [1; 8192]);

    let (evicted, on_device) = (sim.fork(0), [[0; 4096], [1; 4096]].concat());
    evicted.evict_cache();
    sim.cut_power(Keep::Everything);
    assert_eq!(evicted.read("f").unwrap(), on_device);
    assert_eq!(sim.read("f").unwrap(), on_device);
}

#[test]
fn a_fault_strikes_by_kind_path_and_count() {
    let sim = SimDisk::new(1);
    let (a, b) = (synced_file(&sim, "a.seg", b""), synced_file(&sim, "b", b""));
    sim.inject(Fault::new(Effect::Fail).on(OperationKind::Write).path(".seg").after(1).times(2));
    let round = |_| [a.write_at(0, b"x"), b.write_at(0, b"x"), a.sync()].map(|r| r.is_ok());
    let (results, operations) = sim.record(|| [0, 1, 2, 3].map(round));
    assert_eq!(results, [[true; 3], [false, true, true], [false, true, true], [true; 3]]);
    assert_eq!((operations.len(), operations[2].to_string()), (12, "Sync a.seg".into()));
    let counts = sim.counts();
    assert_eq!((counts.faults, counts.syncs, counts.bytes_written), (2, 4, 6));
}

#[test]
fn a_write_can_be_short_or_panic_or_end_the_process() {
    let sim = SimDisk::new(1);
    let file = synced_file(&sim, "f", b"");
    for effect in [Effect::FailPartway, Effect::Panic, Effect::PowerCut(Keep::Nothing)] {
        let before = sim.counts().faults;
        sim.inject(Fault::new(effect));
        let result = catch_unwind(AssertUnwindSafe(|| file.write_at(0, &[1; 1000])));
        assert_eq!(
            result.map(|written| written.is_err()).ok(),
            (effect != Effect::Panic).then_some(true)
        );
        assert_eq!(sim.counts().faults, before + 1);
        let len = sim.read("f").unwrap().len();
        assert_eq!((1..1000).contains(&len), sim.counts().power_cuts == 0, "{effect:?}: {len}");
    }
}

#[test]
fn a_full_disk_has_room_again_when_a_removed_file_is_closed() {
    let sim = SimDisk::new(1);
    let (old, new) = (synced_file(&sim, "old", &[1; 8192]), synced_file(&sim, "new", b""));
    sim.set_capacity(Some(sim.used_bytes() + 4096));
    assert_eq!(new.write_at(0, &[2; 9000]).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(new.len().unwrap(), 4096);
    new.write_at(0, b"in place").unwrap();
    sim.shared().remove_file(path("old")).unwrap();
    assert_eq!(new.allocate(4096..9000).unwrap_err().kind(), ErrorKind::StorageFull);
    drop(old);
    new.allocate(4096..9000).unwrap();
}

#[test]
fn a_hanging_sync_covers_only_what_was_written_before_it() {
    let sim = SimDisk::new(1);
    let file = synced_file(&sim, "f", b"");
    file.write_at(0, b"a").unwrap();
    sim.inject(Fault::new(Effect::Hang));
    thread::scope(|scope| {
        scope.spawn(|| file.sync().unwrap());
        sim.wait_until_hanging();
        file.write_at(1, b"b").unwrap();
        sim.release();
    });
    let fork = sim.fork(0);
    fork.cut_power(Keep::Nothing);
    assert_eq!(fork.read("f").unwrap(), b"a");
    file.sync().unwrap();
    sim.cut_power(Keep::Nothing);
    assert_eq!(sim.read("f").unwrap(), b"ab");
}

#[test]
fn misuse_of_a_mapping_is_caught() {
    let sim = SimDisk::new(1);
    let file = synced_file(&sim, "f", b"abcdef");
    let (map, mut tail) = (file.map(9000).unwrap(), file.map_writable(9000).unwrap().unwrap());
    let held = map.clone().bytes(0..3, 1).unwrap();
    let caught = |misuse: &mut dyn FnMut()| catch_unwind(AssertUnwindSafe(misuse)).is_err();
    assert!(caught(&mut || _ = file.write_at(2, b"x")));
    assert!(caught(&mut || _ = file.set_len(2)));
    assert!(caught(&mut || _ = map.clone().bytes(0..7, 1)));
    file.set_len(9000).unwrap();
    assert!(caught(&mut || tail.write_at(5000, b"in a hole")));
    assert_eq!(sim.violations().len(), 4);

    tail.write_at(3, b"x");
    drop((map, tail));
    assert_eq!((&held[..], sim.counts().mappings), (&b"abc"[..], 1));
    drop(held);
    file.set_len(0).unwrap();
}

#[test]
fn descriptors_are_limited_and_features_can_be_withheld() {
    let sim = SimDisk::new(1).without_mapped_tails().without_boot_id();
    sim.set_descriptor_limit(Some(1));
    let file = synced_file(&sim, "f", b"a");
    assert!(file.map_writable(1).unwrap().is_none() && sim.shared().boot_id().is_none());
    assert!(sim.shared().open(path("f"), Access::Read).is_err());
    drop(file);
    assert!(sim.shared().open(path("f"), Access::Read).unwrap().write_at(0, b"b").is_err());
    assert_eq!(sim.counts().peak_descriptors, 1);
}

#[test]
fn a_sleeper_wakes_on_its_event_or_its_deadline() {
    let (sim, event) = (SimClock::new(), Event::new());
    let (clock, second) = (sim.shared(), Duration::from_secs(1));
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| {
            [2 * second, Duration::MAX].map(|deadline| {
                clock.wait(event.listen(), deadline);
                clock.elapsed()
            })
        });
        for _ in 0..3 {
            sim.wait_for_sleepers(1);
            sim.set_wall(5);
            sim.advance(second);
        }
        event.notify(1);
        assert_eq!(sleeper.join().unwrap(), [2 * second, 3 * second]);
    });
    assert_eq!(clock.read().wall, 1005);
}
