//! A watch of a table, from the watches of its parts.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use lastword::{AsyncWatch, ErrorKind, TableEvent, Topic, WatchToken};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::super::metadata::TopicState;
use super::super::{Error, Host, Result};
use super::cursors::{HEARTBEAT, Page, Query};
use super::held::{Held, Share};
use super::pages::{Blocking, PAGE_BYTES, PageSender, Pages, size_of_row};
use super::parts::Streams;
use super::queries::WatchQuery;
use super::route::{Failure, Route, Scope};
use super::{Consistency, Reads};

/// A token grows with the queues. With more than these it is too large to go with every event.
const FEW_QUEUES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Tokens {
    ForEachEvent,
    ForEachPage,
}

#[derive(Serialize, Deserialize)]
pub struct Events {
    events: VecDeque<(TableEvent, Option<WatchToken>)>,
    /// Where to resume after them all.
    token: WatchToken,
}

/// Like the library's [`AsyncWatch`].
pub struct Watch {
    pages: Pages<Events>,
    page: Events,
    /// That of the event that was returned last.
    token: Option<WatchToken>,
}

impl Watch {
    /// It loses no event if it is dropped. No call may follow an error.
    pub async fn next(&mut self) -> Result<TableEvent> {
        loop {
            if let Some(event) = self.try_next() {
                return Ok(event);
            }
            self.page = next_page(&mut self.pages).await?;
        }
    }

    /// The next event if it has arrived.
    pub fn try_next(&mut self) -> Option<TableEvent> {
        let event;
        (event, self.token) = self.page.events.pop_front()?;
        Some(event)
    }

    /// Where to resume after the event that was returned last, on any node. If the topic has many
    /// queues there is one only for `CaughtUp`, and when no further event has arrived.
    pub fn token(&self) -> Option<&WatchToken> {
        if self.page.events.is_empty() { Some(&self.page.token) } else { self.token.as_ref() }
    }
}

async fn next_page(pages: &mut Pages<Events>) -> Result<Events> {
    pages.next().await?.ok_or_else(|| Error::refused(ErrorKind::Closed, "the watch has ended"))
}

pub(super) async fn open(
    reads: &Arc<Reads>,
    topic: &Topic,
    query: WatchQuery,
    consistency: Consistency,
) -> Result<Watch> {
    reads.learn_queues(consistency).await?;
    let (host, reads, topic) = (&reads.replicas.host, Arc::clone(reads), topic.clone());
    let mut pages = Pages::make(host, |out| async move {
        let route = Route::new(&reads.replicas, &topic, consistency);
        let mut merge = Merge { reads: &reads, route, query, is_caught_up: false, out };
        while let Err(failure) = merge.attempt().await {
            merge.route.retry(failure).await?;
        }
        Ok(())
    });
    Ok(Watch { page: next_page(&mut pages).await?, pages, token: None })
}

struct Merge<'a> {
    reads: &'a Arc<Reads>,
    route: Route<'a>,
    /// Its token is that of the last page that was sent.
    query: WatchQuery,
    is_caught_up: bool,
    out: PageSender<Events>,
}

impl Merge<'_> {
    async fn attempt(&mut self) -> Result<(), Failure> {
        let kind = |page| if let Page::Events(events) = page { Some(events) } else { None };
        let query = |topic: &_, share: &_, index| query_for(&self.query, topic, share, index);
        let (mut parts, firsts) =
            Streams::open(self.reads, &self.route, (Scope::Topic, kind), query).await?;
        let mut tokens = Vec::from_iter(firsts.into_iter().map(|first| first.token));
        let mut behind = BTreeSet::from_iter(0..tokens.len());
        self.send(VecDeque::new(), &tokens).await?;
        // No change comes before the last of the current values.
        while let Some((index, page)) =
            parts.next(|index| self.is_caught_up || behind.contains(&index)).await?
        {
            let mut events = VecDeque::new();
            for (event, token) in page.events {
                if event == TableEvent::CaughtUp {
                    behind.remove(&index);
                    continue;
                }
                let token = token.map(|token| {
                    tokens[index] = token;
                    combine(&tokens)
                });
                events.push_back((event, token.transpose()?));
            }
            tokens[index] = page.token;
            if behind.is_empty() && !std::mem::replace(&mut self.is_caught_up, true) {
                events.push_back((TableEvent::CaughtUp, None));
            }
            self.send(events, &tokens).await?;
            if behind.is_empty() { self.route.reset() } else { self.route.extend() }
        }
        Ok(())
    }

    async fn send(
        &mut self,
        events: VecDeque<(TableEvent, Option<WatchToken>)>,
        tokens: &[WatchToken],
    ) -> Result {
        let token = self.query.token.insert(combine(tokens)?).clone();
        self.out.send(Events { events, token }).await;
        Ok(())
    }
}

/// The first part also answers for the token's queues that have been dropped.
fn query_for(whole: &WatchQuery, topic: &TopicState, share: &Share, index: usize) -> Query {
    let own = BTreeSet::from_iter(share.queues.iter().map(|it| it.number));
    let mut query = whole.clone();
    if let Some(token) = &mut query.token {
        token.retain(|it| own.contains(&it) || (index == 0 && !topic.queues.contains_key(&it)));
    }
    let has_few = topic.queues.len() <= FEW_QUEUES;
    Query::Watch(query, if has_few { Tokens::ForEachEvent } else { Tokens::ForEachPage })
}

fn combine(tokens: &[WatchToken]) -> Result<WatchToken> {
    let (first, others) = tokens.split_first().ok_or(Error::Moved)?;
    let mut all = first.clone();
    others.iter().try_for_each(|token| all.combine(token))?;
    Ok(all)
}

pub(super) async fn read_here(
    host: &Host,
    mut held: Held<'_>,
    query: WatchQuery,
    tokens: Tokens,
    out: PageSender<Page>,
) -> Result {
    let options = query.apply(held.topic.select(held.numbers()).watch());
    let mut watch = held.verify(Blocking::open(host, || Ok(options.open()?.into_async())).await)?;
    // It names the keys that go with a dropped queue, which no resumed watch could.
    held.outlasts_queues = true;
    held.supervise(async {
        let mut events = VecDeque::new();
        loop {
            out.send(Page::Events(Events { events, token: watch.get().token() })).await;
            events = held.verify(fill(watch.get(), tokens).await)?;
        }
    })
    .await
}

/// A page ends with `CaughtUp`, if it has that.
async fn fill(
    watch: &mut AsyncWatch,
    tokens: Tokens,
) -> lastword::Result<VecDeque<(TableEvent, Option<WatchToken>)>> {
    let (mut events, mut bytes) = (VecDeque::new(), 0);
    let mut next = timeout(HEARTBEAT, watch.next()).await.ok();
    while let Some(event) = next.transpose()? {
        bytes += match &event {
            TableEvent::Put(message) => size_of_row(message),
            TableEvent::Removed { key, .. } => size_of::<TableEvent>() + key.len(),
            _ => PAGE_BYTES,
        };
        events.push_back((event, (tokens == Tokens::ForEachEvent).then(|| watch.token())));
        next = if bytes < PAGE_BYTES { watch.try_next() } else { None };
    }
    Ok(events)
}
