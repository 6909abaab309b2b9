//! A wall clock that is wrong for a while.

mod peers;
mod random;
mod restarts;
mod steps;

use std::time::Duration;

use lastword::{GroupOffset, NewMessage, Topic};

use crate::support::files_holding;
use crate::support::rig::*;

const MINUTE: Duration = Duration::from_secs(60);
const PROBATION: Duration = Duration::from_secs(600);
const AN_HOUR: i64 = HOUR.as_millis() as i64;
const A_YEAR: i64 = 365 * 24 * AN_HOUR;

impl Rig {
    fn step(&self, by: i64) {
        self.clock.set_wall(self.clock.wall() + by);
    }

    /// Opens the store on a machine that was off for `downtime`, and whose clock has stepped.
    fn restart(&mut self, downtime: Duration, step: i64) -> Topic {
        self.store.close().unwrap();
        self.clock.advance(downtime);
        self.clock.reboot();
        self.step(step);
        self.open()
    }

    /// Lets the engine see the clock, and keeps it so until the engine must believe it.
    fn hold(&self) {
        self.store.maintain().unwrap();
        self.pass(PROBATION);
    }

    /// Opens the store as the first release would have left it.
    fn without_timeline(&mut self, step: i64) -> Topic {
        self.store.close().unwrap();
        self.disk.remove("store/timeline").unwrap();
        self.step(step);
        self.open()
    }
}

fn lease(topic: &Topic, key: &str, ttl: Duration) {
    topic.append(NewMessage::new(key, "leased").ttl(ttl)).unwrap();
}

/// Stores one of each thing that time destroys, none of them due within a day.
fn store_perishables(rig: &Rig) {
    let events = rig.store.create_topic("events", config("cleanup.policy=delete retention.ms=7d"));
    fill(&events.unwrap(), 0..1000, 0);
    let table = rig.store.create_topic("table", config("")).unwrap();
    lease(&table, "lease", DAY);
    let date = rig.store.now() + DAY.as_millis() as i64;
    table.append(NewMessage::new("date", "1").expires(date)).unwrap();
    write(&table, "gone=1");
    write(&table, "gone");
    rig.store.group("readers").unwrap().commit(&[GroupOffset::new("events", 0, 3)]).unwrap();
    rig.store.maintain().unwrap();
}

/// Which of those are still stored, after all work that is due.
fn survivors(rig: &Rig) -> String {
    let [events, table] = ["events", "table"].map(|name| rig.store.topic(name).unwrap());
    rig.store.maintain().unwrap();
    [&events, &table].iter().for_each(|topic| _ = topic.compact().unwrap());
    let stored = messages(&table.queue(0).unwrap());
    let has = |key: &str, is_value| {
        stored.iter().any(|it| text(it.key()) == key && it.value().is_some() == is_value)
    };
    let all = [
        ("events", stats(&events.queue(0).unwrap()).messages == 1000),
        ("lease", has("lease", true)),
        ("date", has("date", true)),
        ("tombstone", has("gone", false)),
        ("group", !rig.store.groups().unwrap().is_empty()),
    ];
    all.iter().filter(|(_, there)| *there).map(|(name, _)| *name).collect::<Vec<_>>().join(" ")
}

const EVERYTHING: &str = "events lease date tombstone group";

/// Checks that a time to live and an erasure deadline in the topic "t" both hold from now on.
#[track_caller]
fn deadlines_hold(rig: &Rig) {
    let topic = rig.store.topic("t").unwrap();
    lease(&topic, "brief", SECOND);
    write(&topic, "erased=a-secret");
    write(&topic, "erased");
    let brief = topic.get("brief").unwrap().unwrap();
    let wall = rig.clock.wall();
    assert_eq!(
        (brief.timestamp(), brief.expires(), rig.store.now()),
        (wall, Some(wall + 1000), wall)
    );
    rig.pass(SECOND);
    assert_eq!(value(&topic, "brief"), None);
    rig.pass(SECOND);
    assert_eq!(files_holding(&rig.disk, b"a-secret").len(), 0);
}
