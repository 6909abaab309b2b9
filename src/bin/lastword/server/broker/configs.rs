//! Topics' and the store's settings. To Kafka's clients the store is the broker.

use std::collections::HashSet;

use lastword::Store;

use super::errors::invalid_as;
use super::repeats::Repeats;
use super::{Broker, NODE, offsets};
use crate::server::coordinator::{MAX_MEMBERS, SESSION_TIMEOUTS_MS};
use crate::server::settings::store::fixed;
use crate::server::settings::{self, Described, Entry, Source, TopicSettings};
use crate::server::wire::admin::*;
use crate::server::wire::code::{Code, Refusal};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

enum Resource {
    Topic,
    Broker,
    /// What is set for all of a cluster's brokers at once. Nothing can be, here.
    AllBrokers,
}

fn resource(kind: i8, name: &str) -> Result<Resource, Refusal> {
    match kind {
        TOPIC => {
            Store::validate_topic_name(name).map_err(invalid_as(Code::INVALID_TOPIC))?;
            Ok(Resource::Topic)
        }
        BROKER if name.is_empty() => Ok(Resource::AllBrokers),
        BROKER if name.parse() == Ok(NODE) => Ok(Resource::Broker),
        _ => {
            Err(Code::INVALID_REQUEST
                .because(format!("only topics and broker {NODE} have settings")))
        }
    }
}

pub fn describe(broker: &Broker, mut request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    // A repeat would make the response far larger than the request.
    let mut seen = HashSet::new();
    request
        .resources
        .retain(|query| seen.insert((query.resource_type, query.resource_name.clone())));

    let answer = |query: ConfigQuery| {
        let mut configs = Vec::new();
        let found =
            describe_one(broker, &query, request.include_synonyms).map(|found| configs = found);
        let (error_code, error_message) = Refusal::fields(found);
        let ConfigQuery { resource_type, resource_name, .. } = query;
        DescribedResource { error_code, error_message, resource_type, resource_name, configs }
    };
    let resources = request.resources.into_iter().map(answer).collect();
    DescribeConfigsResponse { resources, ..Default::default() }
}

fn describe_one(
    broker: &Broker,
    query: &ConfigQuery,
    with_synonyms: bool,
) -> Result<Vec<DescribedSetting>, Refusal> {
    let store = broker.store.config();
    let all = match resource(query.resource_type, &query.resource_name)? {
        Resource::Topic => {
            TopicSettings::of(store, &broker.topic(&query.resource_name)?).describe()
        }
        Resource::Broker => {
            settings::store::describe(store).into_iter().chain(facts(broker)).collect()
        }
        Resource::AllBrokers => Vec::new(),
    };
    let keys = query.configuration_keys.as_deref().unwrap_or_default();
    let wanted = |it: &Described| keys.is_empty() || keys.iter().any(|key| key == it.entry.name);
    let synonym = |Entry { name, value, source }| Synonym {
        name: name.into(),
        value: Some(value),
        source: source as i8,
    };
    let describe = |Described { entry, kind, read_only, synonyms }| DescribedSetting {
        name: entry.name.into(),
        value: Some(entry.value),
        read_only,
        is_default: entry.source == Source::Default,
        config_source: entry.source as i8,
        synonyms: synonyms.into_iter().filter(|_| with_synonyms).map(synonym).collect(),
        config_type: kind.code(),
        ..Default::default()
    };
    Ok(all.into_iter().filter(wanted).map(describe).collect())
}

/// What is true of this server, under the names of the broker settings that tools look for.
fn facts(broker: &Broker) -> Vec<Described> {
    let (limits, store) = (&broker.args.limits, broker.store.config());
    vec![
        fixed("broker.id", NODE),
        fixed("node.id", NODE),
        fixed("default.replication.factor", 1),
        fixed("offsets.topic.replication.factor", 1),
        fixed("delete.topic.enable", true),
        fixed("log.cleaner.enable", true),
        fixed("offsets.retention.minutes", store.group_offsets_retention.as_secs() / 60),
        fixed("offset.metadata.max.bytes", offsets::MAX_METADATA_BYTES),
        fixed("group.initial.rebalance.delay.ms", 0),
        fixed("group.min.session.timeout.ms", SESSION_TIMEOUTS_MS.start()),
        fixed("group.max.session.timeout.ms", SESSION_TIMEOUTS_MS.end()),
        fixed("group.max.size", MAX_MEMBERS),
        fixed("socket.request.max.bytes", limits.max_request_bytes),
        fixed("connections.max.idle.ms", limits.idle_timeout.as_millis()),
    ]
}

pub fn alter(
    broker: &Broker,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let key = |changes: &ResourceChanges| (changes.resource_type, changes.resource_name.clone());
    let repeats = Repeats::among(request.resources.iter().map(key));
    let answer = |changes: ResourceChanges| {
        let altered = repeats
            .check(&key(&changes), "a resource")
            .and_then(|()| alter_one(broker, &changes, request.validate_only));
        let (error_code, error_message) = Refusal::fields(altered);
        let ResourceChanges { resource_type, resource_name, .. } = changes;
        AlteredResource { error_code, error_message, resource_type, resource_name }
    };
    let resources = request.resources.into_iter().map(answer).collect();
    IncrementalAlterConfigsResponse { resources, ..Default::default() }
}

fn alter_one(broker: &Broker, asked: &ResourceChanges, dry_run: bool) -> Result<(), Refusal> {
    let repeats = Repeats::among(asked.configs.iter().map(|change| &change.name));
    asked.configs.iter().try_for_each(|change| repeats.check(&&change.name, "a setting"))?;
    let Resource::Topic = resource(asked.resource_type, &asked.resource_name)? else {
        let text = "stop the server, and change the store's settings with \"lastword config\"";
        return Err(Code::INVALID_REQUEST.because(text));
    };
    let (store, topic) = (broker.store.config(), broker.topic(&asked.resource_name)?);
    // The default retention depends on the policy, so that changes first.
    let mut changes: Vec<_> = asked.configs.iter().collect();
    changes.sort_by_key(|change| change.name != "cleanup.policy");
    let apply = |settings: &mut TopicSettings| {
        changes.iter().try_for_each(|change| apply(settings, change))?;
        settings.validate()
    };
    if dry_run {
        apply(&mut TopicSettings::of(store, &topic))
    } else {
        TopicSettings::alter(store, &topic, apply)
    }
}

fn apply(settings: &mut TopicSettings, change: &SettingChange) -> Result<(), Refusal> {
    let SettingChange { name, config_operation, value } = change;
    let (code, fault) = match (*config_operation, value) {
        _ if name == "routing" => (Code::INVALID_CONFIG, "cannot be changed"),
        (DELETE, _) => return settings.unset(name),
        (SET | APPEND | SUBTRACT, None) => (Code::INVALID_REQUEST, "needs a value"),
        (SET, Some(value)) => return settings.set(name, value),
        (APPEND, Some(items)) => return settings.append(name, items),
        (SUBTRACT, Some(items)) => return settings.subtract(name, items),
        _ => (Code::INVALID_REQUEST, "has an unknown operation"),
    };
    Err(code.because(format_args!("{name} {fault}")))
}
