//! A table for a caller that must not block, on a single node or in a cluster.

use std::sync::Arc;

use lastword::Message;

use super::super::{Result, Topics};
use super::{Rows, Table, Watch, range_query};
use crate::model::{ETag, HistoryParams, LookupParams, Operation, PageParams, RangeParams};
use crate::server::blocking::{self, Offloaded};
use crate::server::cluster::reads::queries::WatchQuery;
use crate::server::cluster::reads::{Consistency, Pages, Reads, Wanted};
use crate::server::short_calls::ShortCalls;

pub enum Reader {
    /// The topic is opened by each call, on a thread that may block.
    Local(Topics, Arc<str>),
    /// The table has only the topic's settings. Its queues may be placeholders.
    Replicated(Table, Arc<Reads>, Consistency),
}

/// What decides the memory of a watch or a consumer.
pub struct Shape {
    pub queues: usize,
    /// How many nodes read for it.
    pub nodes: usize,
    pub has_retention: bool,
}

/// Rows, of which some may be still on other nodes. Each page may block as it is read.
pub struct RowPages {
    next: Option<Rows>,
    later: Option<Pages<Vec<Message>>>,
}

pub fn consistency(is_stale: bool) -> Consistency {
    if is_stale { Consistency::Stale } else { Consistency::Linearizable }
}

impl Topics {
    /// On a single node `is_stale` changes nothing.
    pub async fn reader(&self, name: &str, is_stale: bool) -> Result<Reader> {
        let guard = self.0.clone();
        let Some(reads) = guard.cluster().map(|node| Arc::clone(&node.reads)) else {
            return Ok(Reader::Local(Self(guard), name.into()));
        };
        let topic = match is_stale {
            true => guard.topic(Operation::Read, name)?,
            false => guard.find_topic(Operation::Read, name).await?,
        };
        Ok(Reader::Replicated(Table { topic, guard }, reads, consistency(is_stale)))
    }
}

impl Reader {
    pub async fn get(
        &self,
        params: &Arc<LookupParams>,
        calls: &ShortCalls,
    ) -> Result<Option<(ETag, Message)>> {
        match self {
            Self::Local(topics, name) => {
                let params = Arc::clone(params);
                let get = move |table: Table| Ok(table.get(&params)?.map(|it| table.with_etag(it)));
                calls.run(on_table(topics, name, get)).await
            }
            Self::Replicated(table, reads, consistency) => {
                let wanted = table.time_of(params).map_or(Wanted::Value, Wanted::ValueAt);
                let LookupParams { key, queue, .. } = &**params;
                let found = reads.look_up(&table.topic, *queue, &key.0, wanted, *consistency);
                Ok(found.await?.map(|it| table.with_etag(it)))
            }
        }
    }

    /// `None` if the key has no message.
    pub async fn history(&self, params: HistoryParams) -> Result<Option<RowPages>> {
        match self {
            Self::Local(topics, name) => {
                let read = move |table: Table| {
                    let mut rows = table.history(&params)?.peekable();
                    Ok(rows.peek().is_some().then(|| RowPages::from(Box::new(rows) as Rows)))
                };
                blocking::run(on_table(topics, name, read)).await
            }
            Self::Replicated(table, reads, consistency) => {
                let (key, limit) = (params.key.0, params.limit.map_or(usize::MAX, usize::from));
                let pages = reads.history(&table.topic, params.queue, key, limit, *consistency);
                let mut pages = RowPages::from(pages);
                pages.next = pages.next().await?;
                Ok(pages.next.is_some().then_some(pages))
            }
        }
    }

    pub async fn range(&self, params: RangeParams) -> Result<RowPages> {
        Ok(match self {
            Self::Local(topics, name) => {
                blocking::run(on_table(topics, name, move |it| it.range(&params))).await?.into()
            }
            Self::Replicated(table, reads, consistency) => match range_query(&params)? {
                range if params.unsorted => reads.scan(&table.topic, range.prefix, *consistency),
                range => reads.range(&table.topic, range, *consistency),
            }
            .into(),
        })
    }

    /// Consecutive messages of one queue, however wide the gaps between them.
    pub async fn page(&self, params: PageParams) -> Result<RowPages> {
        Ok(match self {
            Self::Local(topics, name) => {
                blocking::run(on_table(topics, name, move |it| it.page(&params))).await?.into()
            }
            Self::Replicated(table, reads, consistency) => {
                let (queue, query) = table.offset_query(&params)?;
                reads.read(&table.topic, queue, query, *consistency).into()
            }
        })
    }

    pub async fn watch(&self, query: WatchQuery) -> Result<Watch> {
        match self {
            Self::Local(topics, name) => {
                let open = |table: Table| {
                    let watch = query.apply(table.topic.watch()).open()?.into_async();
                    Ok(Watch::Local(Offloaded::new(watch)))
                };
                blocking::run(on_table(topics, name, open)).await
            }
            Self::Replicated(table, reads, consistency) => {
                Ok(Watch::Replicated(reads.watch(&table.topic, query, *consistency).await?))
            }
        }
    }

    pub async fn shape(&self) -> Result<Shape> {
        let of = |table: &Table, nodes| {
            let queues = table.topic.queues()?.len();
            Ok(Shape { queues, nodes, has_retention: table.has_retention() })
        };
        match self {
            Self::Local(topics, name) => {
                blocking::run(on_table(topics, name, move |table| of(&table, 1))).await
            }
            Self::Replicated(table, reads, _) => of(table, reads.readers(&table.topic)),
        }
    }
}

fn on_table<T, F: FnOnce(Table) -> Result<T>>(
    topics: &Topics,
    name: &Arc<str>,
    read: F,
) -> impl FnOnce() -> Result<T> + use<T, F> {
    let (topics, name) = (topics.clone(), Arc::clone(name));
    move || read(topics.table(&name)?)
}

impl RowPages {
    /// `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Rows>> {
        if self.next.is_none()
            && let Some(mut later) = self.later.take()
            && let Some(page) = later.next().await?
        {
            (self.next, self.later) = (Some(rows_of(page)), Some(later));
        }
        Ok(self.next.take())
    }

    pub fn may_have_more(&self) -> bool {
        self.next.is_some() || self.later.is_some()
    }
}

fn rows_of(messages: Vec<Message>) -> Rows {
    Box::new(messages.into_iter().map(Ok))
}

impl From<Rows> for RowPages {
    fn from(rows: Rows) -> Self {
        Self { next: Some(rows), later: None }
    }
}

impl From<Vec<Message>> for RowPages {
    fn from(messages: Vec<Message>) -> Self {
        rows_of(messages).into()
    }
}

impl From<Pages<Vec<Message>>> for RowPages {
    fn from(pages: Pages<Vec<Message>>) -> Self {
        Self { next: None, later: Some(pages) }
    }
}
