//! A consumer of a topic, from the consumers of its parts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use lastword::{Checkpoint, Consumer, ErrorKind, Message, Topic, Waiting};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::super::{Error, Host, Result};
use super::cursors::{HEARTBEAT, Page, Query};
use super::held::Held;
use super::pages::{Blocking, PageSender, Pages};
use super::parts::Streams;
use super::queries::{ConsumeQuery, POLL_MESSAGES, arrivals, check_positions};
use super::route::{Failure, Route, Scope};
use super::{Consistency, Reads};

/// How soon a consumer polls again that has got nowhere and is not caught up.
const STALL_DELAY: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub messages: Vec<Message>,
    /// Where to resume once they are handled, on any node.
    pub checkpoint: Checkpoint,
}

pub enum Polled {
    Batch(Batch),
    Nothing,
    End,
}

impl Pages<Batch> {
    /// Waits at most `time`. No call may follow one whose batch has `max` messages, since more may
    /// have been cut off.
    pub async fn poll(&mut self, max: usize, time: Duration) -> Result<Polled> {
        let Ok(next) = timeout(time, self.next()).await else { return Ok(Polled::Nothing) };
        let Some(Batch { mut messages, mut checkpoint }) = next? else { return Ok(Polled::End) };
        for message in messages.drain(max.min(messages.len())..).rev() {
            let position = checkpoint.get(message.queue()).map(|it| it.at(message.offset()));
            position.map_or(Ok(()), |position| checkpoint.set(position))?;
        }
        Ok(Polled::Batch(Batch { messages, checkpoint }))
    }
}

pub(super) fn open(
    reads: &Arc<Reads>,
    topic: &Topic,
    query: ConsumeQuery,
    consistency: Consistency,
) -> Pages<Batch> {
    let (host, reads, topic) = (&reads.replicas.host, Arc::clone(reads), topic.clone());
    Pages::make(host, |out| async move {
        reads.learn_queues(consistency).await?;
        let route = Route::new(&reads.replicas, &topic, consistency);
        let mut merge = Merge { reads: &reads, route, query, has_begun: false, out };
        while let Err(failure) = merge.attempt().await {
            merge.route.retry(failure).await?;
        }
        Ok(())
    })
}

struct Merge<'a> {
    reads: &'a Arc<Reads>,
    route: Route<'a>,
    /// Once it has begun, its checkpoint is that of the last batch that was sent.
    query: ConsumeQuery,
    has_begun: bool,
    out: PageSender<Batch>,
}

impl Merge<'_> {
    async fn attempt(&mut self) -> Result<(), Failure> {
        let kind = |page| if let Page::Batch(batch) = page { Some(batch) } else { None };
        let scope = self.query.queues.as_deref().map_or(Scope::Topic, Scope::Queues);
        let query = |_: &_, _: &_, _| Query::Consume(self.query.clone());
        let (mut parts, mut firsts) =
            Streams::open(self.reads, &self.route, (scope, kind), query).await?;
        let mut silent = BTreeSet::from_iter(0..firsts.len());
        let mut checkpoint = firsts.pop().ok_or(Error::Moved)?.checkpoint;
        firsts.iter().try_for_each(|first| overlay(&mut checkpoint, &first.checkpoint))?;
        self.send(Vec::new(), &checkpoint).await;
        while let Some((index, batch)) = parts.next(|_| true).await? {
            overlay(&mut checkpoint, &batch.checkpoint)?;
            self.send(batch.messages, &checkpoint).await;
            silent.remove(&index);
            if silent.is_empty() { self.route.reset() } else { self.route.extend() }
        }
        Ok(())
    }

    async fn send(&mut self, messages: Vec<Message>, checkpoint: &Checkpoint) {
        let has_begun = std::mem::replace(&mut self.has_begun, true);
        if !has_begun || !messages.is_empty() || self.query.checkpoint.as_ref() != Some(checkpoint)
        {
            self.query.checkpoint = Some(checkpoint.clone());
            self.out.send(Batch { messages, checkpoint: checkpoint.clone() }).await;
        }
    }
}

fn overlay(all: &mut Checkpoint, part: &Checkpoint) -> Result {
    Ok(part.positions().try_for_each(|position| all.set(position))?)
}

pub(super) async fn read_here(
    host: &Host,
    held: Held<'_>,
    query: ConsumeQuery,
    out: PageSender<Page>,
) -> Result {
    let follows = query.follows;
    let options = query.options(&held.topic).queues(held.numbers());
    let open = || {
        let consumer = options.open()?;
        let kinds = [ErrorKind::PositionLost, ErrorKind::BeyondEnd];
        check_positions(&consumer, &kinds).map(|()| consumer)
    };
    let mut consumer = held.verify(Blocking::open(host, open).await)?;
    held.supervise(async {
        let mut batch = Batch { messages: Vec::new(), checkpoint: consumer.get().checkpoint() };
        // Its first poll is answered in any case, which tells the reader that it works.
        let mut silence = Duration::ZERO;
        loop {
            let reached = batch.checkpoint.clone();
            out.send(Page::Batch(batch)).await;
            let heartbeat = Instant::now() + std::mem::replace(&mut silence, HEARTBEAT);
            batch = loop {
                let (batch, is_caught_up) = held.verify(consumer.with(poll).await)?;
                if batch.checkpoint != reached || Instant::now() >= heartbeat {
                    break batch;
                }
                match is_caught_up {
                    true if !follows => return Ok(()),
                    true => wait(arrivals(consumer.get()), heartbeat).await,
                    false => sleep_until(Instant::now() + STALL_DELAY).await,
                }
            };
        }
    })
    .await
}

fn poll(consumer: &mut Consumer) -> lastword::Result<(Batch, bool)> {
    let polled = consumer.poll(POLL_MESSAGES, Duration::ZERO)?;
    let messages = polled.iter().map(|message| message.to_message()).collect();
    Ok((Batch { messages, checkpoint: consumer.checkpoint() }, polled.is_caught_up()))
}

async fn wait(arrivals: Vec<Waiting>, deadline: Instant) {
    match arrivals.is_empty() {
        true => sleep_until(deadline).await,
        false => _ = timeout_at(deadline, select_all(arrivals)).await,
    }
}
