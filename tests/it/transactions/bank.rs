//! Eight threads move money between accounts on the real file system, beside compaction, until
//! their process is killed. `LASTWORD_KILLS` says how many times.
//!
//! Each transfer also counts itself under its thread's key in another topic, and adds what it has
//! moved to a sum there. So a transfer that is lost or halved in either topic shows.

use std::path::Path;

use lastword::{Condition, ErrorKind, OpenMode, Store};

use super::*;
use crate::support::child::{self, run_and_kill, say};

const ACCOUNTS: i64 = 1000;
const OPENING_BALANCE: i64 = 100;
const THREADS: usize = 8;

#[derive(Clone)]
struct Bank {
    store: Store,
    accounts: Topic,
    tellers: Topic,
}

fn number(bytes: Option<&[u8]>) -> i64 {
    text(bytes).parse().unwrap()
}

impl Bank {
    fn create(dir: &Path) {
        let (store, settings) = (Store::open(dir).unwrap(), "segment.bytes=16KiB queues=8");
        let accounts = store.create_topic("accounts", config(settings)).unwrap();
        store.create_topic("tellers", config("segment.bytes=16KiB")).unwrap();
        let mut opening = store.transaction();
        for account in 0..ACCOUNTS {
            opening.put(&accounts, account.to_string(), OPENING_BALANCE.to_string());
        }
        opening.commit().and_then(|_| store.close()).unwrap();
    }

    fn open(dir: &Path, mode: OpenMode) -> Self {
        let store = Store::options().mode(mode).open(dir).unwrap();
        let [accounts, tellers] = ["accounts", "tellers"].map(|name| store.topic(name).unwrap());
        Self { store, accounts, tellers }
    }

    /// How many transfers a thread has made, and the sum of amount × (to − from) over them.
    fn teller(value: Option<Message>) -> (i64, i64) {
        let value = value.map_or("0 0".into(), |message| text(message.value()));
        let (count, sum) = value.split_once(' ').unwrap();
        (count.parse().unwrap(), sum.parse().unwrap())
    }

    /// Returns the thread's count of transfers, unless another was first at one of the accounts.
    fn transfer(&self, thread: usize) -> Option<i64> {
        // Half of them are among a few accounts, so that there are conflicts.
        let among = if fastrand::bool() { ACCOUNTS } else { 10 };
        let (from, amount) = (fastrand::i64(0..among), fastrand::i64(1..50));
        let (to, mut transaction) =
            ((from + fastrand::i64(1..among)) % among, self.store.transaction());
        for (account, change) in [(from.to_string(), -amount), (to.to_string(), amount)] {
            let old = self.accounts.get(&account).unwrap().unwrap();
            let new = (number(old.value()) + change).to_string();
            let unchanged = Condition::Offset(old.offset());
            transaction.append(&self.accounts, NewMessage::new(&account, &new).when(unchanged));
        }
        let (count, sum) = Self::teller(self.tellers.get(thread.to_string()).unwrap());
        let value = format!("{} {}", count + 1, sum + amount * (to - from));
        transaction.put(&self.tellers, thread.to_string(), value);
        match transaction.commit() {
            Err(error) if error.kind() == ErrorKind::ConditionFailed => None,
            committed => committed.map(|_| Some(count + 1)).unwrap(),
        }
    }

    /// Checks the totals in one snapshot, and returns each thread's count of transfers.
    fn audit(&self) -> [i64; THREADS] {
        let both = self.store.snapshots([&self.accounts, &self.tellers]).unwrap();
        let balance = |row: Result<Message>| row.map(|it| (number(it.key()), number(it.value())));
        let balances: Vec<_> = both[0].scan().map(balance).collect::<Result<_>>().unwrap();
        let total: i64 = balances.iter().map(|(_, balance)| balance).sum();
        assert_eq!((balances.len() as i64, total), (ACCOUNTS, ACCOUNTS * OPENING_BALANCE));

        let tellers = std::array::from_fn(|it| Self::teller(both[1].get(it.to_string()).unwrap()));
        let moved = balances.iter().map(|(account, it)| account * (it - OPENING_BALANCE));
        assert_eq!(moved.sum::<i64>(), tellers.iter().map(|(_, sum)| sum).sum::<i64>());
        tellers.map(|(count, _)| count)
    }
}

/// The child.
fn work(dir: &Path) -> ! {
    child::exit_on_panic();
    let bank = Bank::open(dir, OpenMode::Existing);
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let bank = &bank;
            scope.spawn(move || {
                loop {
                    bank.transfer(thread).inspect(|count| say(&format!("{thread} {count}")));
                }
            });
        }
        scope.spawn(|| {
            loop {
                let report = bank.accounts.compact().unwrap();
                say(if report.messages_removed > 0 { "compacted" } else { "idle" });
            }
        });
        loop {
            bank.audit();
            say("audited");
        }
    })
}

#[test]
fn every_snapshot_has_the_same_total_through_transfers_compaction_and_kills() {
    if let Some(dir) = child::role() {
        work(dir.as_ref());
    }
    let kills = std::env::var("LASTWORD_KILLS").map_or(6, |kills| kills.parse().unwrap());
    let dir = tempfile::tempdir().unwrap();
    Bank::create(dir.path());
    let (mut acknowledged, mut audits, mut compactions) = ([0; THREADS], 0, 0);
    let mut killed = 0;
    while killed < kills || audits == 0 || compactions < kills / 2 {
        for line in run_and_kill(dir.path().to_str().unwrap(), fastrand::usize(50..3000)) {
            match line.split_once(' ') {
                Some((thread, count)) => {
                    acknowledged[thread.parse::<usize>().unwrap()] = count.parse().unwrap();
                }
                None if line == "audited" => audits += 1,
                None => compactions += u32::from(line == "compacted"),
            }
        }
        killed += 1;
        let check = |mode| {
            let counts = Bank::open(dir.path(), mode).audit();
            let is_right = |(found, least): (&i64, i64)| (least..=least + 1).contains(found);
            assert!(counts.iter().zip(acknowledged).all(is_right), "{counts:?} {acknowledged:?}");
            counts
        };
        check(OpenMode::ReadOnly);
        acknowledged = check(OpenMode::Existing);
        let found = Store::options().verify(dir.path(), None).unwrap();
        assert!(found.is_sound(), "{found:?}");
    }
    let transfers: i64 = acknowledged.iter().sum();
    println!(
        "{killed} kills, {transfers} transfers, {audits} snapshots, {compactions} compactions"
    );
}
