//! Counts words exactly once. Each round's counts and the consumer's positions commit together, so
//! a processor that dies at any point neither loses a word nor counts one twice.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Duration;

use lastword::{CleanupPolicy, Consumer, NewMessage, Store, Topic, TopicConfig, Transaction};

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path())?;
    let config = TopicConfig::default().cleanup_policy(CleanupPolicy::Delete).queues(4);
    let words = store.create_topic("words", config)?;
    let counts = store.create_topic("counts", TopicConfig::default().queues(4))?;
    for word in "to be or not to be that is the question".split(' ') {
        words.append(NewMessage::new(word, ""))?;
    }

    // The first processor commits one round, and dies in its second.
    let mut consumer = words.consumer().commit_to("counter").open()?;
    let round = count(&store, &mut consumer, &counts)?;
    consumer.commit_transaction(round)?;
    drop((count(&store, &mut consumer, &counts)?, consumer));

    // The next goes on from the last commit.
    let mut consumer = words.consumer().commit_to("counter").open()?;
    while consumer.lag()? > 0 {
        let round = count(&store, &mut consumer, &counts)?;
        consumer.commit_transaction(round)?;
    }

    for row in counts.snapshot()?.sorted() {
        let row = row?;
        let [word, count] = [row.key(), row.value()].map(Option::unwrap_or_default);
        println!("{} {}", str::from_utf8(word)?, str::from_utf8(count)?);
    }
    Ok(store.close()?)
}

/// Polls some words, and returns the writes that count them.
fn count(
    store: &Store,
    consumer: &mut Consumer,
    counts: &Topic,
) -> Result<Transaction, Box<dyn Error>> {
    let (polled, mut seen) = (consumer.poll(3, Duration::from_secs(1))?, BTreeMap::new());
    for message in &polled {
        *seen.entry(message.key().unwrap_or_default()).or_insert(0) += 1;
    }
    let mut transaction = store.transaction();
    for (word, times) in seen {
        let before: u64 = match counts.get(word)? {
            Some(count) => str::from_utf8(count.value().unwrap_or_default())?.parse()?,
            None => 0,
        };
        transaction.put(counts, word, (before + times).to_string());
    }
    Ok(transaction)
}
