//! Each operation of the service, called in this process or through a server's HTTP interface.

mod access;
mod cluster;

use hyper::Method;
use lastword::{ErrorKind, Message};

use crate::client::{self, Client, JSON_LINES};
use crate::model::*;
use crate::output::{Printer, Row};
use crate::process::failure::Result;
use crate::process::interrupt::Interrupt;
use crate::server::service::{self, Service};
use Backend::{Local, Remote};

pub enum Backend {
    Local(Service),
    Remote(Client),
}

/// A message from either kind of backend.
pub enum Fetched {
    Local(Message),
    Remote(ReceivedMessage),
}

impl Fetched {
    pub fn key(&self) -> Option<&[u8]> {
        match self {
            Self::Local(message) => message.key(),
            Self::Remote(message) => message.row().key,
        }
    }

    pub fn value(&self) -> Option<&[u8]> {
        match self {
            Self::Local(message) => message.value(),
            Self::Remote(message) => message.row().value,
        }
    }

    pub fn print(&self, printer: &mut Printer) -> Result {
        match self {
            Self::Local(message) => printer.print(Row::of(message.as_ref())),
            Self::Remote(message) => printer.print(message.row()),
        }
    }
}

pub type Rows<'a> = Box<dyn Iterator<Item = Result<Fetched>> + 'a>;

impl Backend {
    pub fn settings(&self) -> Result<StoreSettings> {
        match self {
            Local(service) => Ok(service.admin.settings()?),
            Remote(client) => Ok(client.request(Method::GET, "/v1/config").fetch()?),
        }
    }

    pub fn alter_settings(&self, changes: &SettingChanges) -> Result<StoreSettings> {
        match self {
            Local(service) => Ok(service.admin.alter(changes)?),
            Remote(client) => {
                Ok(client.request(Method::PATCH, "/v1/config").json(changes).fetch()?)
            }
        }
    }

    pub fn store_stats(&self, params: StatsParams) -> Result<StoreReport> {
        match self {
            Local(service) => Ok(service.topics.stats(params)?),
            Remote(client) => {
                Ok(client.request(Method::GET, "/v1/stats").params(&params).fetch()?)
            }
        }
    }

    pub fn topics(&self) -> Result<TopicList> {
        match self {
            Local(service) => Ok(service.topics.list(StaleParams::default())?),
            Remote(client) => Ok(client.request(Method::GET, "/v1/topics").fetch()?),
        }
    }

    pub fn create_topic(&self, topic: &str, new: &NewTopic) -> Result {
        match self {
            Local(service) => Ok(service.topics.create_table(topic, new)?),
            Remote(client) => {
                Ok(client.request(Method::PUT, topic_path(topic, "")?).json(new).run()?)
            }
        }
    }

    pub fn describe_topic(&self, topic: &str, params: StaleParams) -> Result<TopicDescription> {
        match self {
            Local(service) => Ok(service.topics.named(topic).describe(params)?),
            Remote(client) => {
                Ok(client.request(Method::GET, topic_path(topic, "")?).params(&params).fetch()?)
            }
        }
    }

    pub fn alter_topic(&self, topic: &str, changes: &SettingChanges) -> Result {
        match self {
            Local(service) => Ok(service.topics.named(topic).alter(changes)?),
            Remote(client) => {
                Ok(client.request(Method::PATCH, topic_path(topic, "")?).json(changes).run()?)
            }
        }
    }

    pub fn delete_topic(&self, topic: &str) -> Result {
        match self {
            Local(service) => Ok(service.topics.delete(topic)?),
            Remote(client) => Ok(client.request(Method::DELETE, topic_path(topic, "")?).run()?),
        }
    }

    pub fn topic_stats(&self, topic: &str, params: StatsParams) -> Result<TopicReport> {
        match self {
            Local(service) => Ok(service.topics.named(topic).stats(params)?),
            Remote(client) => Ok(client
                .request(Method::GET, topic_path(topic, "/stats")?)
                .params(&params)
                .fetch()?),
        }
    }

    pub fn split(&self, topic: &str, queue: u32) -> Result<Children> {
        match self {
            Local(service) => Ok(service.topics.named(topic).split(queue)?),
            Remote(client) => Ok(client
                .request(Method::POST, topic_path(topic, &format!("/queues/{queue}/split"))?)
                .fetch()?),
        }
    }

    pub fn merge(&self, topic: &str, queue: u32, with: u32) -> Result<Children> {
        match self {
            Local(service) => Ok(service.topics.named(topic).merge(queue, with)?),
            Remote(client) => Ok(client
                .request(Method::POST, topic_path(topic, &format!("/queues/{queue}/merge"))?)
                .json(&Merge { with })
                .fetch()?),
        }
    }

    pub fn trim(&self, topic: &str, queue: u32, before: u64) -> Result<Trimmed> {
        match self {
            Local(service) => Ok(service.topics.named(topic).trim(queue, before)?),
            Remote(client) => Ok(client
                .request(Method::POST, topic_path(topic, &format!("/queues/{queue}/trim"))?)
                .json(&Trim { before })
                .fetch()?),
        }
    }

    pub fn add_queue(&self, topic: &str, queue: u32) -> Result {
        match self {
            Local(service) => Ok(service.topics.named(topic).add_queue(queue)?),
            Remote(client) => Ok(client
                .request(Method::PUT, topic_path(topic, &format!("/queues/{queue}"))?)
                .run()?),
        }
    }

    pub fn drop_queue(&self, topic: &str, queue: u32) -> Result {
        match self {
            Local(service) => Ok(service.topics.named(topic).drop_queue(queue)?),
            Remote(client) => Ok(client
                .request(Method::DELETE, topic_path(topic, &format!("/queues/{queue}"))?)
                .run()?),
        }
    }

    pub fn compact(
        &self,
        topic: &str,
        interrupt: &Interrupt,
        progress: OnProgress<'_>,
    ) -> Result<Compacted> {
        match self {
            Local(service) => Ok(service.topics.named(topic).compact(progress)?),
            Remote(client) => Ok(client
                .request(Method::POST, topic_path(topic, "/compact")?)
                .until(interrupt)
                .send(JSON_LINES)?
                .job(progress)?),
        }
    }

    pub fn groups(&self, params: &GroupListParams) -> Result<GroupList> {
        match self {
            Local(service) => Ok(service.groups.summaries(params)?),
            Remote(client) => {
                Ok(client.request(Method::GET, "/v1/groups").params(params).fetch()?)
            }
        }
    }

    pub fn create_group(&self, group: &str) -> Result {
        match self {
            Local(service) => Ok(service.groups.create(group)?),
            Remote(client) => Ok(client.request(Method::PUT, group_path(group, "")).run()?),
        }
    }

    pub fn describe_group(&self, group: &str) -> Result<GroupReport> {
        match self {
            Local(service) => Ok(service.groups.describe(group)?),
            Remote(client) => Ok(client.request(Method::GET, group_path(group, "")).fetch()?),
        }
    }

    pub fn reset_group(&self, group: &str, reset: &Reset) -> Result<ResetReport> {
        match self {
            Local(service) => Ok(service.groups.reset(group, reset)?),
            Remote(client) => {
                Ok(client.request(Method::POST, group_path(group, "/reset")).json(reset).fetch()?)
            }
        }
    }

    pub fn delete_group(&self, group: &str) -> Result {
        match self {
            Local(service) => Ok(service.groups.delete(group)?),
            Remote(client) => Ok(client.request(Method::DELETE, group_path(group, "")).run()?),
        }
    }

    /// Returns once the messages are acknowledged. An empty batch only checks the destination.
    pub fn append(
        &self,
        topic: &str,
        params: AppendParams,
        writes: &[Write<'_>],
    ) -> Result<Vec<Ack>> {
        let client = match self {
            Local(service) => return Ok(service.writer.append(topic, params, writes)?),
            Remote(client) => client,
        };
        let mut lines = Vec::new();
        writes.iter().for_each(|write| write.write_json(&mut lines));
        let call = client.request(Method::POST, topic_path(topic, "/messages")?).params(&params);
        Ok(call.lines(lines).send(JSON_LINES)?.exactly(writes.len())?)
    }

    pub fn get(&self, topic: &str, params: &LookupParams) -> Result<Option<Fetched>> {
        match self {
            Local(service) => Ok(service.topics.table(topic)?.get(params)?.map(Fetched::Local)),
            Remote(client) => {
                Ok(unless_absent(client.query(topic_path(topic, "/lookup")?, params).fetch())?
                    .map(Fetched::Remote))
            }
        }
    }

    pub fn history(&self, topic: &str, params: &HistoryParams) -> Result<Rows<'_>> {
        match self {
            Local(service) => Ok(local_rows(service.topics.table(topic)?.history(params)?)),
            Remote(client) => Ok(remote_rows(unless_absent(
                client.query(topic_path(topic, "/history")?, params).send(JSON_LINES),
            )?)),
        }
    }

    pub fn range(&self, topic: &str, params: &RangeParams) -> Result<Rows<'_>> {
        match self {
            Local(service) => Ok(local_rows(service.topics.table(topic)?.range(params)?)),
            Remote(client) => Ok(remote_rows(Some(
                client.query(topic_path(topic, "/keys")?, params).send(JSON_LINES)?,
            ))),
        }
    }

    /// A writer that recovers from a kill moves unsynced messages out of the files that a reader in
    /// another process holds.
    pub fn may_go_stale(&self, topic: &str) -> Result<bool> {
        match self {
            Local(service) => Ok(service.topics.table(topic)?.has_unsynced_messages()?),
            Remote(_) => Ok(false),
        }
    }

    pub fn maintain_if_unattended(&self) {
        if let Local(service) = self {
            service.admin.maintain_if_unattended();
        }
    }
}

/// A name that no topic can have might be taken for another path, so it is answered here.
pub fn topic_path(topic: &str, rest: &str) -> Result<String> {
    let unknown = |_| {
        let quoted = format!("{topic:.*}", service::MAX_TOPIC_NAME + 1);
        Problem::new(ErrorKind::NotFound, format_args!("there is no topic {quoted:?}"))
    };
    service::check_topic_name(topic).map_err(unknown)?;
    Ok(format!("/v1/topics/{topic}{rest}"))
}

fn group_path(group: &str, rest: &str) -> String {
    format!("/v1/groups/-{rest}?name={}", client::escape(group))
}

fn unless_absent<T>(result: client::Result<T>) -> client::Result<Option<T>> {
    result.map(Some).or_else(|problem| if problem.key_absent { Ok(None) } else { Err(problem) })
}

fn local_rows(rows: service::Rows) -> Rows<'static> {
    Box::new(rows.map(|row| Ok(Fetched::Local(row?))))
}

fn remote_rows(response: Option<client::Response<'_>>) -> Rows<'_> {
    Box::new(
        response
            .into_iter()
            .flat_map(client::Response::values)
            .map(|row| Ok(Fetched::Remote(row?))),
    )
}
