//! A transaction's share of one queue: its writes there, and its conditions.

use std::sync::Arc;

use super::conditions::{Unmet, latest_written};
use super::{Layout, TopicInner};
use crate::config::TopicConfig;
use crate::error::Result;
use crate::log::{AppendOptions, Log};
use crate::message::NewMessage;

pub(crate) struct QueuePart<'a> {
    pub topic: &'a TopicInner,
    pub layout: Arc<Layout>,
    pub config: TopicConfig,
    index: usize,
    /// Its writes and checks, and the place of each in the transaction.
    pub messages: Vec<NewMessage<'a>>,
    pub places: Vec<usize>,
}

impl<'a> QueuePart<'a> {
    /// The index of the queue that a message goes to. `named` is the caller's choice.
    pub(crate) fn route(
        topic: &TopicInner,
        layout: &Layout,
        named: Option<&Log>,
        message: NewMessage<'_>,
    ) -> Result<usize> {
        let named = named.map(|log| layout.index_of_log(log)).transpose()?;
        topic.router.route(layout, named, &[message], &AppendOptions::default())
    }

    pub(crate) fn new(topic: &'a TopicInner, layout: Arc<Layout>, index: usize) -> Self {
        let (config, messages, places) = (topic.config(), Vec::new(), Vec::new());
        Self { topic, layout, config, index, messages, places }
    }

    pub(crate) fn log(&self) -> &Arc<Log> {
        &self.layout.logs[self.index]
    }

    /// The first condition that does not hold at wall time `now`, by its place in the transaction.
    pub(crate) fn unmet(&self, now: i64) -> Result<Option<Unmet>> {
        let mut unmet = Unmet::find(&self.layout, self.index, &self.messages, now)?;
        unmet.iter_mut().for_each(|unmet| unmet.message = self.places[unmet.message]);
        Ok(unmet)
    }

    /// The end of the messages that its conditions were judged by, unless those are stable.
    pub(crate) fn unstable_end(&self) -> Result<Option<u64>> {
        let (ends, mut end) = (&self.log().ends, None);
        let keys = self.messages.iter().filter_map(|it| it.condition.and(it.key));
        for key in keys.filter(|_| ends.stable() < ends.written()) {
            let latest = latest_written(&self.layout, self.index, key)?;
            let own = latest.filter(|(holder, _)| *holder == self.index);
            end = end.max(own.map(|(_, message)| message.offset() + 1));
        }
        Ok(end.filter(|end| *end > ends.stable()))
    }
}
