//! Ranges, scans, histories and pages by offset.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;

use lastword::{ErrorKind, Message, Queue, Routing, Topic};
use serde::{Deserialize, Serialize};

use super::super::{Error, Host, Result};
use super::cursors::{Page, Query};
use super::held::Held;
use super::pages::{Blocking, PAGE_BYTES, PageSender, Pages, size_of_row};
use super::parts::{self, Part};
use super::queries::{OffsetQuery, RangeQuery, Rows};
use super::route::{Failure, Route, Scope};
use super::{Consistency, Reads, Wanted};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum RowQuery {
    Sorted(RangeQuery),
    Unsorted {
        prefix: Vec<u8>,
    },
    /// A key's offsets only ever rise, so `below` says how far it has been read.
    History {
        key: Vec<u8>,
        below: u64,
        limit: usize,
    },
    Offsets(OffsetQuery),
}

impl Reads {
    /// As [`Snapshot::sorted`](lastword::Snapshot::sorted), with a snapshot at each member.
    pub fn range(
        self: &Arc<Self>,
        topic: &Topic,
        query: RangeQuery,
        consistency: Consistency,
    ) -> Pages<Vec<Message>> {
        self.rows(topic, None, RowQuery::Sorted(query), consistency)
    }

    /// As [`Snapshot::scan`](lastword::Snapshot::scan). It cannot move to another replica midway.
    pub fn scan(
        self: &Arc<Self>,
        topic: &Topic,
        prefix: Vec<u8>,
        consistency: Consistency,
    ) -> Pages<Vec<Message>> {
        self.rows(topic, None, RowQuery::Unsorted { prefix }, consistency)
    }

    /// As [`Topic::history`], or [`Queue::history`].
    pub fn history(
        self: &Arc<Self>,
        topic: &Topic,
        queue: Option<u32>,
        key: Vec<u8>,
        limit: usize,
        consistency: Consistency,
    ) -> Pages<Vec<Message>> {
        self.rows(topic, queue, RowQuery::History { key, below: u64::MAX, limit }, consistency)
    }

    /// Committed messages of one queue, in order.
    pub fn read(
        self: &Arc<Self>,
        topic: &Topic,
        queue: u32,
        query: OffsetQuery,
        consistency: Consistency,
    ) -> Pages<Vec<Message>> {
        self.rows(topic, Some(queue), RowQuery::Offsets(query), consistency)
    }

    /// No page is empty.
    fn rows(
        self: &Arc<Self>,
        topic: &Topic,
        queue: Option<u32>,
        query: RowQuery,
        consistency: Consistency,
    ) -> Pages<Vec<Message>> {
        let (reads, topic) = (Arc::clone(self), topic.clone());
        Pages::make(&self.replicas.host, |out| async move {
            let (mut queue, asked) = (queue, query.clone());
            let is_manual = topic.config().routing == Routing::Manual;
            if let (RowQuery::History { key, .. }, None, true) = (&asked, queue, is_manual) {
                let latest = reads.look_up(&topic, None, key, Wanted::Latest, consistency).await?;
                let Some(latest) = latest else { return Ok(()) };
                queue = Some(latest.queue());
            }
            let scope = match (&asked, queue) {
                (RowQuery::History { key, .. }, _) => {
                    reads.scope_of(&topic, &queue, key, consistency).await?
                }
                (_, Some(number)) => {
                    reads.find_queue(&topic, number, consistency).await?;
                    Some(Scope::Queues(queue.as_slice()))
                }
                (_, None) if is_manual => {
                    reads.learn_queues(consistency).await.map(|()| Some(Scope::Topic))?
                }
                (_, None) => Some(Scope::Topic),
            };
            let Some(scope) = scope else { return Ok(()) };
            let route = Route::new(&reads.replicas, &topic, consistency);
            Merge { reads: &reads, route, scope, query, can_resume: true, out }.run().await
        })
    }
}

struct Merge<'a> {
    reads: &'a Arc<Reads>,
    route: Route<'a>,
    scope: Scope<'a>,
    /// For the rows that were not sent yet.
    query: RowQuery,
    can_resume: bool,
    out: PageSender<Vec<Message>>,
}

impl Merge<'_> {
    async fn run(mut self) -> Result {
        while let Err(failure) = self.attempt().await {
            if !self.can_resume {
                let text = "a replica has failed or moved during the scan; try again";
                return Err(Error::refused(ErrorKind::Interrupted, text));
            }
            self.route.retry(failure).await?;
        }
        Ok(())
    }

    /// A page of a range ends only between keys, so that the next attempt can go on behind it.
    async fn attempt(&mut self) -> Result<(), Failure> {
        let plan = self.route.plan(self.scope)?;
        let parts = parts::open(self.reads, plan, |_, _, _| Query::Rows(self.query.clone()));
        let mut heads = Vec::from_iter(parts.into_iter().map(|part| (part, VecDeque::new())));
        let (mut page, mut bytes) = (Vec::<Message>::new(), 0);
        while let Some(row) = next_row(&mut heads, &self.query).await? {
            let (may_end, limit) = match &self.query {
                RowQuery::Sorted(range) => {
                    (page.last().is_none_or(|last| last.key() != row.key()), range.limit)
                }
                _ => (true, None),
            };
            if may_end && limit.is_some_and(|limit| page.len() >= limit) {
                break;
            }
            if may_end && bytes >= PAGE_BYTES {
                bytes = 0;
                self.send(std::mem::take(&mut page)).await;
            }
            bytes += size_of_row(&row);
            page.push(row);
        }
        drop(heads);
        self.send(page).await;
        Ok(())
    }

    async fn send(&mut self, page: Vec<Message>) {
        let Some(last) = page.last() else { return };
        match &mut self.query {
            RowQuery::Sorted(range) => {
                let bound = if range.is_reverse { &mut range.before } else { &mut range.after };
                *bound = last.key().map(Vec::from);
                range.limit = range.limit.map(|limit| limit.saturating_sub(page.len()));
            }
            RowQuery::Unsorted { .. } => self.can_resume = false,
            RowQuery::History { below, limit, .. } => {
                (*below, *limit) = (last.offset(), limit.saturating_sub(page.len()));
            }
            RowQuery::Offsets(OffsetQuery { offset, limit, .. }) => {
                (*offset, *limit) = (Some(last.offset() + 1), limit.saturating_sub(page.len()));
            }
        }
        self.out.send(page).await;
        self.route.reset();
    }
}

/// Each part has what is left of its last page. Those that have ended are removed.
async fn next_row(
    heads: &mut Vec<(Part, VecDeque<Message>)>,
    query: &RowQuery,
) -> Result<Option<Message>, Failure> {
    while let Some(index) = heads.iter().position(|(_, rows)| rows.is_empty()) {
        let rows = |page| if let Page::Rows(rows) = page { Some(rows) } else { None };
        match heads[index].0.next(rows).await? {
            Some(rows) => heads[index].1 = rows.into(),
            None => _ = heads.remove(index),
        }
    }
    let order = |a: &Message, b: &Message| match query {
        RowQuery::Sorted(range) => {
            let by_key = a.key().cmp(&b.key());
            if range.is_reverse { by_key.reverse() } else { by_key }.then(a.queue().cmp(&b.queue()))
        }
        _ => Ordering::Equal,
    };
    let first = heads.iter_mut().map(|(_, rows)| rows).min_by(|a, b| order(&a[0], &b[0]));
    Ok(first.and_then(VecDeque::pop_front))
}

pub(super) async fn read_here(
    host: &Host,
    held: Held<'_>,
    query: RowQuery,
    out: PageSender<Page>,
) -> Result {
    let (topic, queues) = (held.topic.clone(), held.queues());
    let is_pinned = !matches!(query, RowQuery::Offsets(_));
    let mut rows = held.verify(Blocking::open(host, move || open(&topic, queues, query)).await)?;
    loop {
        // A snapshot keeps what it has, whatever becomes of its queues.
        let (page, is_last) = match rows.with(fill).await {
            Ok(page) if is_pinned => page,
            page => held.verify(page)?,
        };
        out.send(Page::Rows(page)).await;
        if is_last {
            return Ok(());
        }
    }
}

fn open(topic: &Topic, mut queues: Vec<Queue>, query: RowQuery) -> lastword::Result<Rows> {
    let selection = topic.select(queues.iter().map(Queue::number));
    Ok(match (query, queues.pop()) {
        (RowQuery::Sorted(range), _) => range.read(selection.sorted()?),
        (RowQuery::Unsorted { prefix }, _) => Box::new(selection.scan()?.prefix(prefix)),
        (RowQuery::History { key, below, limit }, Some(queue)) => {
            let is_due = move |row: &lastword::Result<Message>| {
                !row.as_ref().is_ok_and(|it| it.offset() >= below)
            };
            Box::new(queue.history(key)?.filter(is_due).take(limit))
        }
        (RowQuery::Offsets(query), Some(queue)) => query.read(queue)?,
        (_, None) => Box::new(std::iter::empty()),
    })
}

/// A page, and whether it is the last.
fn fill(rows: &mut Rows) -> lastword::Result<(Vec<Message>, bool)> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    while bytes < PAGE_BYTES {
        let Some(row) = rows.next().transpose()? else { return Ok((page, true)) };
        bytes += size_of_row(&row);
        // A message would keep all of its batch in memory.
        page.push(row.detach());
    }
    Ok((page, false))
}
