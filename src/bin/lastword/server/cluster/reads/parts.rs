//! The cursors of one read, at the node that the client talks to.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use lastword::Topic;
use tokio::sync::watch;

use super::super::metadata::{TopicState, Topology};
use super::super::{Error, MemberId, QueueId, Result};
use super::cursors::{self, Page, Query};
use super::held::Share;
use super::pages::Pages;
use super::route::{Failure, Plan, Route, Scope};
use super::{Consistency, Reads};

/// One member's cursor.
pub(super) struct Part {
    member: MemberId,
    pages: Pages<Page>,
}

impl Part {
    /// `None` at the end. `kind` takes the pages that its query gives.
    pub(super) async fn next<T>(&mut self, kind: Kind<T>) -> Result<Option<T>, Failure> {
        poll_fn(|context| self.poll_next(context, kind)).await
    }

    fn poll_next<T>(
        &mut self,
        context: &mut Context<'_>,
        kind: Kind<T>,
    ) -> Poll<Result<Option<T>, Failure>> {
        let take = |page| kind(page).ok_or_else(|| Error::unavailable("a peer's page is invalid"));
        let page = self.pages.poll_next(context).map(|page| page?.map(take).transpose());
        page.map_err(|error| Failure::at(self.member, error))
    }
}

pub(super) type Kind<T> = fn(Page) -> Option<T>;

/// `query` is given the topic, the member's share and its place among the parts.
pub(super) fn open(
    reads: &Arc<Reads>,
    Plan { state, shares }: Plan,
    query: impl Fn(&TopicState, &Share, usize) -> Query,
) -> Vec<Part> {
    let open = |(index, (member, share))| {
        let query = query(&state, &share, index);
        Part { member, pages: cursors::open(reads, member, share, query) }
    };
    shares.into_iter().enumerate().map(open).collect()
}

/// The parts of a watch or a consumer, whose pages are taken as they come.
pub(super) struct Streams<'a, T> {
    reads: &'a Reads,
    topic: &'a Topic,
    consistency: Consistency,
    kind: Kind<T>,
    /// `None` once it has ended.
    parts: Vec<Option<Part>>,
    /// The one that is tried first, so that none starves.
    turn: usize,
    /// For a read of the whole topic, its newest queue, and news of later ones.
    growth: Option<(Option<QueueId>, watch::Receiver<Arc<Topology>>)>,
}

impl<'a, T> Streams<'a, T> {
    /// Also returns each part's first page, which says where it begins.
    pub(super) async fn open(
        reads: &'a Arc<Reads>,
        route: &Route<'a>,
        (scope, kind): (Scope<'_>, Kind<T>),
        query: impl Fn(&TopicState, &Share, usize) -> Query,
    ) -> Result<(Self, Vec<T>), Failure> {
        let changes = reads.replicas.reconciled();
        let plan = route.plan(scope)?;
        let growth = matches!(scope, Scope::Topic).then(|| (newest_queue(&plan.state), changes));
        let (mut parts, mut firsts) = (open(reads, plan, query), Vec::new());
        for part in &mut parts {
            firsts.push(part.next(kind).await?.ok_or(Error::Moved)?);
        }
        let (topic, consistency) = (route.topic(), route.consistency());
        let parts = parts.into_iter().map(Some).collect();
        Ok((Self { reads, topic, consistency, kind, parts, turn: 0, growth }, firsts))
    }

    /// The next page of any part that `is_wanted`, after the part's place. `None` once all of those
    /// have ended. It fails if the topic gains a queue, which no part covers.
    pub(super) async fn next(
        &mut self,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Result<Option<(usize, T)>, Failure> {
        let Self { reads, topic, consistency, kind, parts, turn, growth } = self;
        let grown = async {
            let Some((newest, changes)) = growth else { return std::future::pending().await };
            while changes.changed().await.is_ok() {
                if !reads.replicas.state_of(topic).is_ok_and(|it| newest_queue(&it) <= *newest) {
                    break;
                }
            }
        };
        let any_page = poll_fn(|context| {
            let (count, first, mut is_waiting) = (parts.len(), *turn, false);
            for index in (0..count).map(|it| (first + it) % count).filter(|it| is_wanted(*it)) {
                let Some(part) = &mut parts[index] else { continue };
                match part.poll_next(context, *kind)? {
                    Poll::Ready(Some(page)) => {
                        *turn = index + 1;
                        return Poll::Ready(Ok::<_, Failure>(Some((index, page))));
                    }
                    Poll::Ready(None) => parts[index] = None,
                    Poll::Pending => is_waiting = true,
                }
            }
            if is_waiting { Poll::Pending } else { Poll::Ready(Ok(None)) }
        });
        let page = tokio::select! {
            biased;
            () = grown => return Err(Error::Moved.into()),
            page = any_page => page?,
        };
        // Without a majority it would not hear of a new queue.
        if *consistency == Consistency::Linearizable {
            reads.replicas.check_quorum()?;
        }
        Ok(page)
    }
}

fn newest_queue(topic: &TopicState) -> Option<QueueId> {
    topic.queues.values().map(|queue| queue.id).max()
}
