//! Writes `tests/format-v2`.

use lastword::sim::Keep;
use lastword::{
    EpochEnd, GroupOffset, NewMessage, TransactionOutcome, TransactionState, TransactionalProducer,
};

use super::super::generate::save_files;
use super::super::{LATER, repetitive};
use super::{DESCRIBED, directory, users};
use crate::support::files_ending;
use crate::support::rig::*;

fn add_topics(rig: &Rig) {
    let properties = [("owner".into(), "ann".into())].into();
    let described =
        rig.store.create_topic_with_properties("described", config(DESCRIBED), properties).unwrap();
    ["k=1", "k=2", "k=3"].into_iter().for_each(|batch| write(&described, batch));
    fill(&described, 0..30, 0);
    described.compact().unwrap();
    let placeholder = rig.store.create_topic("placeholder", config("")).unwrap();
    placeholder.apply_reshape(&[(0, EpochEnd { epoch: 3, end: 40 })]).unwrap();
}

fn add_transactions(rig: &Rig) {
    let (store, group) = (&rig.store, rig.store.group("audit").unwrap());
    let ledger = store.create_topic("ledger", config("")).unwrap();
    let mut local = store.transaction();
    local.put(&ledger, "local", "1").put(&store.topic("described").unwrap(), "local", "2");
    local.commit().unwrap();

    (0..2).for_each(|_| _ = store.init_producer("idle", MINUTE, None).unwrap());
    let (teller, queue) =
        (store.init_producer("teller", 10 * MINUTE, None).unwrap(), ledger.queue(0).unwrap());
    let begin = |key, sequence: u32, offset| -> &TransactionalProducer {
        teller.add_queues([&queue]).and_then(|()| teller.add_group(&group)).unwrap();
        teller.submit(&queue, &[NewMessage::new(key, "1")], sequence).unwrap().wait().unwrap();
        teller.add_offsets(&group, &[GroupOffset::new("ledger", 0, offset)]).unwrap();
        &teller
    };
    begin("committed", 0, 1).commit().unwrap();
    begin("aborted", 1, 0).abort().unwrap();
    let ended = store.describe_producer("teller").unwrap().unwrap().state;
    assert_eq!(ended, TransactionState::Ended(TransactionOutcome::Aborted));
    begin("open", 2, 2);
}

#[test]
#[ignore = "it replaces tests/format-v2"]
fn the_stored_directory_is_made_anew() {
    let mut rig = Rig::new();
    rig.clock.set_wall(LATER);
    write(&rig.topic("queues=2"), "a=synced c=synced");
    add_topics(&rig);
    users::add_to(&rig.store);
    add_transactions(&rig);
    let topic = rig.reopen();

    let settings = "compression.type=lz4 durability=buffered segment.bytes=4KiB";
    let lz4 = rig.store.create_topic("lz4", config(settings)).unwrap();
    (0..40).for_each(|key| _ = lz4.put(key.to_string(), repetitive()).unwrap());
    lz4.alter(|config| config.set("segment.bytes", "1KiB")).unwrap();
    let edited = rig.store.create_topic("edited", config("segment.bytes=1KiB")).unwrap();
    (0..5).for_each(|key| _ = edited.put(key.to_string(), repetitive()).unwrap());
    (1..4).for_each(|offset| edited.queue(0).unwrap().trim(offset).unwrap());
    rig.pass(SECOND);
    // Runs are not synced, so they are put back after the power cut.
    let runs = files_ending(&rig.disk, ".keys").into_iter();
    let runs = Vec::from_iter(runs.map(|run| (rig.disk.read(&run).unwrap(), run)));

    rig.store.flush().unwrap();
    write(&topic, "b=journaled c d=journaled");
    write(&topic, "e=journaled");
    rig.store.group("team").unwrap().commit(&[GroupOffset::new("t", 0, 1)]).unwrap();
    rig.disk.cut_power(Keep::Nothing);
    runs.iter().for_each(|(bytes, run)| rig.disk.write(run, bytes).unwrap());
    save_files(&rig, &directory());
}
