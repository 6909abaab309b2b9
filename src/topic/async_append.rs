//! An append for an async host. The store's threads write it, and then nothing waits for its sync.

use std::sync::Arc;

use super::write::SubmittedBatch;
use super::{Appended, TopicInner};
use crate::error::Result;
use crate::log::{Pending, PreparedBatch};
use crate::message::{NewMessage, OwnedMessage};

/// It copies the messages now, and writes them when it is first polled.
pub(crate) fn append_async(
    topic: &Arc<TopicInner>,
    messages: &[NewMessage<'_>],
) -> impl Future<Output = Result<Vec<Appended>>> + Send + use<> {
    let valid = PreparedBatch::validate(messages, &topic.config());
    let valid = valid.map_err(|error| error.context(&topic.dir.owner));
    let messages = valid.map(|()| messages.iter().map(OwnedMessage::new).collect::<Vec<_>>());
    let topic = topic.clone();
    async move {
        let (messages, pool, appends) =
            (messages?, topic.dir.env.blocking.clone(), topic.appends.clone());
        let write = move || {
            let submitted =
                OwnedMessage::lend_all(&messages, |messages| topic.submit_batch(messages));
            let SubmittedBatch { appended, pending } = submitted?;
            // This asks for the sync, which so happens even if the future is dropped.
            let synced: Vec<_> = pending.iter().map(Pending::synced).collect();
            Ok((appended, synced))
        };
        let (appended, synced) = pool.call(&appends, write).await?;
        let mut outcome = Ok(appended);
        for synced in synced {
            let synced = synced.await;
            outcome = outcome.and_then(|appended| synced.map(|_| appended));
        }
        outcome
    }
}
