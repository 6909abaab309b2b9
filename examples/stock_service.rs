//! A stock service on tokio: `cargo run --example stock_service`.
//!
//! Warehouses send stock levels to a feed, and some arrive late. One task applies the feed to a
//! table by version, another raises alerts from a watch, and the front end lists and looks back.

use std::time::Duration;

use lastword::{
    AsOf, AsyncConsumer, AsyncWatch, Condition, ErrorKind, Message, NewMessage, RemovalReason,
    Result, Store, TableEvent, Topic, TopicConfig,
};
use tokio::task::spawn_blocking;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path())?;
    let log = TopicConfig::default().cleanup_policy(lastword::CleanupPolicy::Delete);
    let table = TopicConfig::default().queues(4).index_ordered(true).history_versions(5);
    let (feed, stock) = (store.create_topic("feed", log)?, store.create_topic("stock", table)?);

    let alerts = tokio::spawn(alert(stock.watch().prefix("oslo/").open()?.into_async()));
    let mut consumer = feed.consumer().commit_to("stock-service").open()?.into_async();

    let first =
        [(1, "oslo/bolts", Some("40")), (2, "oslo/nuts", Some("25")), (3, "rome/nuts", Some("9"))];
    send(&feed, &first).await?;
    apply(&mut consumer, &stock).await?;
    let before = stock.snapshot()?.checkpoint();

    // Version 5 comes after the delete that followed it, and must not bring the row back.
    let second =
        [(4, "oslo/bolts", Some("31")), (6, "oslo/nuts", None), (5, "oslo/nuts", Some("3"))];
    send(&feed, &second).await?;
    send(&feed, &[(7, "oslo/rivets", Some("70")), (8, "oslo/washers", Some("12"))]).await?;
    apply(&mut consumer, &stock).await?;

    let hold = NewMessage::new("oslo/reserved", "2").ttl(Duration::from_millis(100));
    stock.append_async(hold).await?;
    alerts.await??;

    // Reads of the table may touch the disk, so they go to a blocking thread.
    spawn_blocking(move || {
        list(&stock, "oslo/")?;
        for message in stock.get_many(&["oslo/bolts", "rome/nuts"])?.iter().flatten() {
            println!("now: {}", row(message));
        }
        for revision in stock.history("oslo/nuts")? {
            println!("history: {}", row(&revision?));
        }
        let then = stock.get_as_of("oslo/bolts", AsOf::Checkpoint(&before))?;
        then.iter().for_each(|message| println!("before: {}", row(message)));
        Ok::<(), lastword::Error>(())
    })
    .await??;
    Ok(consumer.close().await?)
}

/// Each change is a version, a key, and a level or a delete.
async fn send(feed: &Topic, changes: &[(i64, &str, Option<&str>)]) -> Result<()> {
    let changes: Vec<_> = changes
        .iter()
        .map(|(version, key, level)| {
            NewMessage::from_parts(Some(key.as_bytes()), level.map(str::as_bytes))
                .timestamp(*version)
        })
        .collect();
    feed.append_batch_async(&changes).await.map(drop)
}

/// Applies the feed until it is caught up. A change that is applied twice, as after a crash before
/// the commit, is stale the second time.
async fn apply(feed: &mut AsyncConsumer, stock: &Topic) -> Result<()> {
    loop {
        let changes = feed.poll(100).await?;
        for change in &changes {
            let message = NewMessage::from_parts(change.key(), change.value());
            let message = message.timestamp(change.timestamp()).when(Condition::Newer);
            match stock.append_async(message).await {
                Err(error) if error.kind() == ErrorKind::ConditionFailed => {
                    println!("skipped as stale: {}", row(&change.to_message()));
                }
                appended => _ = appended?,
            }
        }
        feed.commit().await?;
        if changes.is_caught_up() {
            return Ok(());
        }
    }
}

/// Reports each row that goes, until one expires.
async fn alert(mut watch: AsyncWatch) -> Result<()> {
    loop {
        if let TableEvent::Removed { key, reason, .. } = watch.next().await? {
            println!("alert: {} is gone: {reason:?}", key.escape_ascii());
            if reason == RemovalReason::Expired {
                return watch.close().await;
            }
        }
    }
}

/// Prints the rows under a prefix, two to a page. Each page could be a request of its own.
fn list(stock: &Topic, prefix: &str) -> Result<()> {
    let mut last: Option<Message> = None;
    for number in 1.. {
        let mut rows = stock.snapshot()?.sorted().prefix(prefix).limit(2);
        if let Some(key) = last.as_ref().and_then(Message::key) {
            rows = rows.resume_after(key);
        }
        let mut page = rows.collect::<Result<Vec<_>>>()?;
        page.iter().for_each(|message| println!("page {number}: {}", row(message)));
        last = page.pop();
        if last.is_none() {
            break;
        }
    }
    Ok(())
}

fn row(message: &Message) -> String {
    let (key, value) = (message.key().unwrap_or_default(), message.value().unwrap_or(b"deleted"));
    format!("{} = {} (version {})", key.escape_ascii(), value.escape_ascii(), message.timestamp())
}
