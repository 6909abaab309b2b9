//! A cursor at the member that holds its queues, and the calls that page through it.
//!
//! No call waits for long, so a member that is silent has failed. A cursor whose reader has been
//! silent expires. No page is sent twice: after a lost reply the reader opens another cursor. Only
//! the reader closes a cursor, so a member that is stopping knows when its last reply has arrived.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use lastword::Message;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch::{Receiver, Sender};
use tokio::sync::{Mutex as AsyncMutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::super::{Error, MemberId, Result};
use super::Reads;
use super::consumer::{self, Batch};
use super::held::{Held, Share};
use super::pages::{PAGE_BYTES, PageSender, Pages};
use super::queries::{ConsumeQuery, WatchQuery};
use super::rows::{self, RowQuery};
use super::watch::{self, Events, Tokens};

/// The longest that a call waits for a page, and that a reader goes without a call.
const CALL_INTERVAL: Duration = Duration::from_secs(2);
const CALL_TIME: Duration = Duration::from_secs(10);
const EXPIRY: Duration = Duration::from_secs(10);
/// A cursor that waits for changes sends a page this often, even if it is empty.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);
/// For the cursors of other nodes' clients. Those nodes have counted them in their own budgets.
const BUDGET_BYTES: usize = 256 << 20;
/// What a scan holds is the store's, so this only bounds their number.
const SCAN_BYTES: usize = 4 << 20;
const QUEUE_BYTES: usize = 512;

#[derive(Serialize, Deserialize)]
pub(super) enum Query {
    Rows(RowQuery),
    Watch(WatchQuery, Tokens),
    Consume(ConsumeQuery),
}

#[derive(Serialize, Deserialize)]
pub enum Page {
    Rows(Vec<Message>),
    Events(Events),
    Batch(Batch),
}

#[derive(Serialize, Deserialize)]
pub struct CursorCall {
    /// The reader chooses it, so that it can close a cursor whose first reply it has not seen.
    cursor: u64,
    step: Step,
}

#[derive(Serialize, Deserialize)]
enum Step {
    /// It also asks for the first page.
    Open(Box<(Share, Query)>),
    Next,
    KeepAlive,
    Close,
}

#[derive(Serialize, Deserialize)]
pub enum CursorReply {
    Page(Page),
    NoneYet,
    End,
}

type CursorId = (MemberId, u64);

/// Those that other nodes have open here.
pub(super) struct Cursors {
    open: Mutex<BTreeMap<CursorId, Cursor>>,
    budget: Arc<Semaphore>,
    /// Each cursor of a read that ends by itself holds a receiver.
    finite: Sender<()>,
}

struct Cursor {
    pages: Arc<AsyncMutex<Pages<Page>>>,
    last_call: Instant,
    _share: OwnedSemaphorePermit,
    _finite: Option<Receiver<()>>,
}

impl Default for Cursors {
    fn default() -> Self {
        let budget = Arc::new(Semaphore::new(BUDGET_BYTES));
        Self { open: Mutex::default(), budget, finite: Sender::new(()) }
    }
}

pub(super) fn serve(reads: &Arc<Reads>) {
    let (served, swept) = (Arc::clone(reads), Arc::clone(reads));
    reads.replicas.consensus.peers().serve(move |from, CursorCall { cursor, step }| {
        answer(Arc::clone(&served), (from, cursor), step)
    });
    reads.replicas.host.spawn(async move {
        loop {
            sleep(CALL_INTERVAL).await;
            swept.cursors.open.lock().retain(|_, it| it.last_call.elapsed() < EXPIRY);
        }
    });
}

async fn answer(reads: Arc<Reads>, id: CursorId, step: Step) -> Result<CursorReply> {
    let cursors = &reads.cursors;
    let pages = match step {
        Step::Open(request) => {
            cursors.add(&reads, id, *request).and_then(|()| cursors.touch(id))?
        }
        Step::Next => cursors.touch(id)?,
        Step::KeepAlive => return cursors.touch(id).map(|_| CursorReply::NoneYet),
        Step::Close => return Ok(cursors.close(id)),
    };
    match timeout(CALL_INTERVAL, async { pages.lock().await.next().await }).await {
        Err(_) => Ok(CursorReply::NoneYet),
        Ok(page) => Ok(page?.map_or(CursorReply::End, CursorReply::Page)),
    }
}

impl Cursors {
    pub(super) async fn drained(&self) {
        self.finite.closed().await;
    }

    fn add(&self, reads: &Arc<Reads>, id: CursorId, (share, query): (Share, Query)) -> Result {
        let kept = match &query {
            Query::Rows(RowQuery::Offsets(_)) => PAGE_BYTES,
            Query::Rows(_) => SCAN_BYTES,
            Query::Watch(query, _) => query.max_memory_bytes,
            Query::Consume(query) => query.max_poll_bytes,
        };
        let bytes = kept.saturating_add(PAGE_BYTES + QUEUE_BYTES * share.queues.len());
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        let _share = Arc::clone(&self.budget).try_acquire_many_owned(bytes).map_err(|_| {
            Error::unavailable(format_args!("{} has too many reads open", reads.replicas.me))
        })?;
        let is_finite =
            matches!(query, Query::Rows(_) | Query::Consume(ConsumeQuery { follows: false, .. }));
        let _finite = is_finite.then(|| self.finite.subscribe());
        let pages = Arc::new(AsyncMutex::new(open_here(reads, share, query)));
        self.open.lock().insert(id, Cursor { pages, last_call: Instant::now(), _share, _finite });
        Ok(())
    }

    fn touch(&self, id: CursorId) -> Result<Arc<AsyncMutex<Pages<Page>>>> {
        let mut open = self.open.lock();
        let cursor = open.get_mut(&id).ok_or(Error::Moved)?;
        cursor.last_call = Instant::now();
        Ok(Arc::clone(&cursor.pages))
    }

    fn close(&self, id: CursorId) -> CursorReply {
        self.open.lock().remove(&id);
        CursorReply::End
    }
}

pub(super) fn open(
    reads: &Arc<Reads>,
    member: MemberId,
    share: Share,
    query: Query,
) -> Pages<Page> {
    if member == reads.replicas.me {
        return open_here(reads, share, query);
    }
    let step = Step::Open(Box::new((share, query)));
    Pages::make(&reads.replicas.host, |out| fetch(Arc::clone(reads), member, step, out))
}

fn open_here(reads: &Arc<Reads>, share: Share, query: Query) -> Pages<Page> {
    let own = Arc::clone(reads);
    Pages::make(&reads.replicas.host, |out| async move {
        let (held, host) = (Held::take(&own, &share).await?, &own.replicas.host);
        match query {
            Query::Rows(query) => rows::read_here(host, held, query, out).await,
            Query::Watch(query, tokens) => watch::read_here(host, held, query, tokens, out).await,
            Query::Consume(query) => consumer::read_here(host, held, query, out).await,
        }
    })
}

async fn fetch(
    reads: Arc<Reads>,
    member: MemberId,
    mut step: Step,
    out: PageSender<Page>,
) -> Result {
    let cursor = reads.replicas.host.random();
    let call = |step| {
        let peers = reads.replicas.consensus.peers().clone();
        async move { peers.call(member, CursorCall { cursor, step }, CALL_TIME).await }
    };
    let _open = scopeguard::guard((), |()| {
        let close = call(Step::Close);
        reads.replicas.host.spawn(async { _ = close.await });
    });
    loop {
        match call(std::mem::replace(&mut step, Step::Next)).await? {
            CursorReply::Page(page) => {
                let mut sent = pin!(out.send(page));
                while timeout(CALL_INTERVAL, &mut sent).await.is_err() {
                    call(Step::KeepAlive).await?;
                }
            }
            CursorReply::NoneYet => {}
            CursorReply::End => return Ok(()),
        }
    }
}
