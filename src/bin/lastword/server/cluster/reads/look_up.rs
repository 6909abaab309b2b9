//! Looking one key up.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use lastword::{AsOf, Bytes, ErrorKind, Message, Queue, Routing, Topic};
use serde::{Deserialize, Serialize};

use super::super::{JobLength, MemberId, Result};
use super::held::{Held, Share};
use super::route::{Failure, Plan, Route, Scope};
use super::{Consistency, Reads};

/// A look-up in the past may read much. A member that is dead is noticed sooner, by its connection.
const LOOK_UP_TIME: Duration = Duration::from_secs(30);

/// Which of a key's messages is meant.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Wanted {
    Value,
    /// Also a tombstone, or a value that has expired.
    Latest,
    /// As of this time of append.
    ValueAt(i64),
}

#[derive(Serialize, Deserialize)]
pub struct LookUp {
    share: Share,
    key: Bytes,
    wanted: Wanted,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Found {
    /// Those that have such a message. Under manual routing there may be several.
    queues: Vec<u32>,
    message: Option<Message>,
}

pub(super) fn serve(reads: &Arc<Reads>) {
    let served = Arc::clone(reads);
    reads.replicas.consensus.peers().serve(move |_, request: LookUp| {
        let reads = Arc::clone(&served);
        async move { reads.look_up_here(request).await }
    });
}

impl Reads {
    /// As [`Topic::get`], [`Topic::latest`] or [`Topic::get_as_of`], or those of a queue.
    pub async fn look_up(
        &self,
        topic: &Topic,
        queue: Option<u32>,
        key: &[u8],
        wanted: Wanted,
        consistency: Consistency,
    ) -> Result<Option<Message>> {
        let Some(scope) = self.scope_of(topic, &queue, key, consistency).await? else {
            return Ok(None);
        };
        let mut route = Route::new(&self.replicas, topic, consistency);
        loop {
            match self.ask_all(&route, scope, Bytes::copy_from_slice(key), wanted).await {
                Ok(found) => return Ok(found),
                Err(failure) => route.retry(failure).await?,
            }
        }
    }

    /// Where a key may be. `None` if the queue that is named does not own it.
    pub(super) async fn scope_of<'a>(
        &self,
        topic: &Topic,
        queue: &'a Option<u32>,
        key: &'a [u8],
        consistency: Consistency,
    ) -> Result<Option<Scope<'a>>> {
        let is_keyed = topic.config().routing == Routing::Key;
        let Some(number) = *queue else {
            if !is_keyed {
                self.learn_queues(consistency).await?;
            }
            return Ok(Some(if is_keyed { Scope::Key(key) } else { Scope::Topic }));
        };
        let owns = self.find_queue(topic, number, consistency).await?.owns(key);
        Ok(owns.then_some(if is_keyed { Scope::Key(key) } else { Scope::Queues(queue.as_slice()) }))
    }

    /// The store's queue, which may be a placeholder, even if another node has only just made it.
    pub(super) async fn find_queue(
        &self,
        topic: &Topic,
        number: u32,
        consistency: Consistency,
    ) -> Result<Queue> {
        if topic.queue(number).is_err() && consistency == Consistency::Linearizable {
            self.replicas.sync().await?;
        }
        Ok(topic.queue(number)?)
    }

    async fn ask_all(
        &self,
        route: &Route<'_>,
        scope: Scope<'_>,
        key: Bytes,
        wanted: Wanted,
    ) -> Result<Option<Message>, Failure> {
        let Plan { state, shares } = route.plan(scope)?;
        let ask = |(member, share)| self.ask(member, LookUp { share, key: key.clone(), wanted });
        let all = try_join_all(Vec::from_iter(shares.into_iter().map(ask))).await?;
        let mut queues = Vec::from_iter(all.iter().flat_map(|it| &it.queues));
        if queues.len() > 1 {
            queues.sort_unstable();
            let queues = Vec::from_iter(queues.iter().map(ToString::to_string)).join(" and ");
            let text = format_args!("the key is in queues {queues}; get it from one of them");
            return Err(state.error(ErrorKind::InvalidInput, text).into());
        }
        Ok(all.into_iter().find_map(|it| it.message))
    }

    async fn ask(&self, member: MemberId, request: LookUp) -> Result<Found, Failure> {
        let found = match member == self.replicas.me {
            true => self.look_up_here(request).await,
            false => self.replicas.consensus.peers().call(member, request, LOOK_UP_TIME).await,
        };
        found.map_err(|error| Failure::at(member, error))
    }

    async fn look_up_here(&self, LookUp { share, key, wanted }: LookUp) -> Result<Found> {
        let held = Held::take(self, &share).await?;
        let queues = held.queues();
        let length = match (wanted, &queues[..]) {
            (Wanted::Value | Wanted::Latest, [_]) => JobLength::Short,
            _ => JobLength::ForClient,
        };
        held.verify(self.replicas.host.blocking(length, move || find(&queues, &key, wanted)).await)
    }
}

fn find(queues: &[Queue], key: &[u8], wanted: Wanted) -> lastword::Result<Found> {
    let mut found = Found::default();
    for queue in queues {
        let message = match wanted {
            Wanted::Value => queue.get(key),
            Wanted::Latest => queue.latest(key),
            Wanted::ValueAt(time) => queue.get_as_of(key, AsOf::Time(time)),
        };
        if let Some(message) = message? {
            found.queues.push(message.queue());
            found.message = Some(message);
        }
    }
    Ok(found)
}
