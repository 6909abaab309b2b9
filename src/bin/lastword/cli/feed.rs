//! The messages of `consume`, from a consumer in this process or on a server.

use hyper::Method;
use lastword::Checkpoint;

use super::backend::{Backend, topic_path};
use crate::client::{Client, JSON_LINES, Next, Response};
use crate::model::{BatchEnd, CommitParams, ConsumeParams, ReceivedMessage};
use crate::output::{Printer, Row};
use crate::process::failure::Result;
use crate::process::interrupt::POLL;
use crate::server::service::{ConsumerHandle, Step};

pub enum Fed {
    /// A batch is complete. Once it has left the process, save this and commit.
    Batch(Option<Checkpoint>),
    /// More messages are arriving, which belong to a batch that is not complete.
    Partial,
    /// Nothing more has come for now.
    Pause,
    End,
}

pub trait Feed {
    /// Gives the next messages to `printer`. It waits only for a moment.
    fn feed(&mut self, printer: &mut Printer) -> Result<Fed>;

    /// Whether the next call of [`Self::feed`] would find the end. None may follow this call.
    fn is_finished(&mut self) -> Result<bool>;

    /// Commits the last batch to the group.
    fn commit(&mut self) -> Result;

    /// Returns once it has left its group.
    fn close(&mut self) -> Result;
}

pub fn open<'a>(
    backend: &'a Backend,
    topic: &str,
    params: &ConsumeParams,
) -> Result<Box<dyn Feed + 'a>> {
    Ok(match backend {
        Backend::Local(service) => {
            Box::new(ConsumerHandle::open(&service.topics, topic, params, usize::MAX)?)
        }
        Backend::Remote(client) => {
            let response = client.query(topic_path(topic, "/consume")?, params).send(JSON_LINES)?;
            let has_batches = params.checkpoints || params.group.is_some();
            Box::new(RemoteFeed {
                client,
                response,
                has_batches,
                is_mid_batch: false,
                left: params.max,
                member: None,
            })
        }
    })
}

impl Feed for ConsumerHandle {
    fn feed(&mut self, printer: &mut Printer) -> Result<Fed> {
        match self.poll()? {
            Step::Batch(polled, checkpoint) => {
                polled.iter().try_for_each(|message| printer.print(Row::of(message)))?;
                Ok(Fed::Batch(Some(checkpoint)))
            }
            Step::Wait => {
                std::thread::sleep(POLL);
                Ok(self.refresh().map(|()| Fed::Pause)?)
            }
            Step::End => Ok(Fed::End),
        }
    }

    fn is_finished(&mut self) -> Result<bool> {
        Ok(self.is_exhausted() && matches!(self.poll()?, Step::End))
    }

    fn commit(&mut self) -> Result {
        Ok(ConsumerHandle::commit(self)?)
    }

    fn close(&mut self) -> Result {
        Ok(ConsumerHandle::close(self)?)
    }
}

struct RemoteFeed<'a> {
    client: &'a Client,
    response: Response<'a>,
    /// Whether the server marks the ends of its batches.
    has_batches: bool,
    /// A signal waits for the end of the batch, so that what was printed is also saved.
    is_mid_batch: bool,
    /// What is left of `--max`.
    left: Option<usize>,
    /// While it is in a group, its path on the server and its last batch.
    member: Option<(String, CommitParams)>,
}

impl Feed for RemoteFeed<'_> {
    fn feed(&mut self, printer: &mut Printer) -> Result<Fed> {
        let line = match self.response.line() {
            Ok(Next::Arrived(line)) => line,
            Ok(Next::Silence) if self.is_mid_batch => return Ok(Fed::Partial),
            Ok(Next::Silence) => return Ok(Fed::Pause),
            ended => {
                self.member = None;
                return Ok(ended.map(|_| Fed::End)?);
            }
        };
        let is_message = line.starts_with(b"{\"queue\":");
        self.is_mid_batch = is_message && self.has_batches;
        if is_message {
            self.left = self.left.map(|left| left.saturating_sub(1));
            printer.print(self.response.parse::<ReceivedMessage>(&line)?.row())?;
            return Ok(if !self.has_batches && self.response.is_drained() {
                Fed::Pause
            } else {
                Fed::Partial
            });
        }
        match self.response.parse(&line)? {
            BatchEnd::Checkpoint(checkpoint) => Ok(Fed::Batch(Some(checkpoint.0))),
            BatchEnd::Commit { consumer, batch } => {
                self.member = Some((format!("/v1/consumers/{consumer}"), CommitParams { batch }));
                Ok(Fed::Batch(None))
            }
        }
    }

    fn is_finished(&mut self) -> Result<bool> {
        Ok(self.left == Some(0) || matches!(self.response.line()?, Next::End))
    }

    fn commit(&mut self) -> Result {
        let Some((path, batch)) = &self.member else { return Ok(()) };
        Ok(self.client.request(Method::POST, format!("{path}/commit")).params(batch).run()?)
    }

    fn close(&mut self) -> Result {
        // If this fails, it has ended already, or it leaves when its connection closes.
        self.member
            .take()
            .into_iter()
            .for_each(|(path, _)| _ = self.client.request(Method::DELETE, path).run());
        Ok(())
    }
}
