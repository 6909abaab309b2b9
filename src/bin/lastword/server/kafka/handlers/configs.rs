//! DescribeConfigs and IncrementalAlterConfigs. To Kafka's clients the store is the broker.

use super::repeated_items::{Duplicates, distinct};
use super::{Broker, NODE_ID, RequestContext};
use crate::server::kafka::coordinator::{MAX_MEMBERS, SESSION_TIMEOUTS_MS};
use crate::server::kafka::protocol::*;
use crate::server::service::settings::store::{self, fixed};
use crate::server::service::settings::{Change, Level, SettingInfo, SettingValue, ValueType};
use crate::server::service::{MAX_OFFSET_METADATA_BYTES, check_topic_name};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// A broker with an empty name means the cluster-wide defaults, of which there are none.
fn check_resource(kind: i8, name: &str) -> ApiResult {
    match kind {
        TOPIC => Ok(check_topic_name(name)?),
        BROKER if name.is_empty() || name.parse() == Ok(NODE_ID) => Ok(()),
        _ => {
            let reason = format!("only topics and broker {NODE_ID} have settings");
            Err(Code::INVALID_REQUEST.error(reason))
        }
    }
}

pub fn describe(cx: &RequestContext, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let queries = distinct(request.resources, |it| (it.resource_type, it.resource_name.clone()));
    let describe = |setting| to_config(setting, request.include_synonyms);
    let resources = queries.into_iter().map(|query| {
        let (configs, error_code, error_message) = match settings(&cx.broker, &query) {
            Ok(all) => (all.map(describe).collect(), Code::NONE, None),
            Err(error) => (Vec::new(), error.code, Some(error.message)),
        };
        let ConfigQuery { resource_type, resource_name, .. } = query;
        DescribedResource { error_code, error_message, resource_type, resource_name, configs }
    });
    DescribeConfigsResponse { resources: resources.collect(), ..Default::default() }
}

fn settings(broker: &Broker, query: &ConfigQuery) -> ApiResult<impl Iterator<Item = SettingInfo>> {
    check_resource(query.resource_type, &query.resource_name)?;
    let all = match (query.resource_type, &*query.resource_name) {
        (TOPIC, name) => broker.service.topics.settings(name)?.describe(),
        (_, "") => Vec::new(),
        _ => broker_settings(broker)?,
    };
    let keys = query.configuration_keys.as_deref().unwrap_or_default();
    Ok(all.into_iter().filter(|it| keys.is_empty() || keys.iter().any(|key| key == it.entry.name)))
}

fn to_config(setting: SettingInfo, with_synonyms: bool) -> DescribedConfig {
    let SettingInfo { entry, kind, read_only, synonyms } = setting;
    let synonym = |SettingValue { name, value, source }| Synonym {
        name: name.into(),
        value: Some(value),
        source: source_code(source),
    };
    DescribedConfig {
        name: entry.name.into(),
        value: Some(entry.value),
        read_only,
        is_default: entry.source == Level::Default,
        config_source: source_code(entry.source),
        synonyms: synonyms.into_iter().filter(|_| with_synonyms).map(synonym).collect(),
        config_type: type_code(kind),
        ..Default::default()
    }
}

fn source_code(source: Level) -> i8 {
    match source {
        Level::Topic => 1,
        Level::Store => 2,
        Level::Default => 5,
    }
}

fn type_code(kind: ValueType) -> i8 {
    match kind {
        ValueType::Boolean => 1,
        ValueType::Choice(_) | ValueType::Text => 2,
        ValueType::Int(..) => 3,
        ValueType::Long(_) => 5,
        ValueType::Double => 6,
        ValueType::List => 7,
    }
}

/// The store's settings, and then fixed values under the broker names that tools look for.
fn broker_settings(broker: &Broker) -> ApiResult<Vec<SettingInfo>> {
    let store = broker.service.admin.config()?;
    let constants = [
        fixed("broker.id", NODE_ID),
        fixed("node.id", NODE_ID),
        fixed("default.replication.factor", 1),
        fixed("offsets.topic.replication.factor", 1),
        fixed("transaction.state.log.replication.factor", 1),
        fixed("transaction.state.log.min.isr", 1),
        fixed("delete.topic.enable", true),
        fixed("log.cleaner.enable", true),
        fixed("offsets.retention.minutes", store.group_offsets_retention.as_secs() / 60),
        fixed("offset.metadata.max.bytes", MAX_OFFSET_METADATA_BYTES),
        fixed("group.initial.rebalance.delay.ms", 0),
        fixed("group.min.session.timeout.ms", SESSION_TIMEOUTS_MS.start()),
        fixed("group.max.session.timeout.ms", SESSION_TIMEOUTS_MS.end()),
        fixed("group.max.size", MAX_MEMBERS),
        fixed("socket.request.max.bytes", broker.config.max_request_bytes),
        fixed("connections.max.idle.ms", broker.config.idle_timeout.as_millis()),
    ];
    Ok(store::describe(store).into_iter().chain(constants).collect())
}

pub fn alter(
    broker: &Broker,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let key = |changes: &ResourceChanges| (changes.resource_type, changes.resource_name.clone());
    let duplicates = Duplicates::new("a resource", request.resources.iter().map(key));
    let resources = request.resources.into_iter().map(|changes| {
        let (error_code, error_message) =
            duplicates.apply(&key(&changes), || alter_one(broker, &changes, request.validate_only));
        let ResourceChanges { resource_type, resource_name, .. } = changes;
        AlteredResource { error_code, error_message, resource_type, resource_name }
    });
    IncrementalAlterConfigsResponse { resources: resources.collect(), ..Default::default() }
}

fn alter_one(broker: &Broker, resource: &ResourceChanges, validate_only: bool) -> ApiResult {
    let duplicates =
        Duplicates::new("a setting", resource.configs.iter().map(|change| &change.name));
    resource.configs.iter().try_for_each(|change| duplicates.check(&&change.name))?;
    let (topics, name) = (&broker.service.topics, &resource.resource_name);
    check_resource(resource.resource_type, name)?;
    if resource.resource_type != TOPIC {
        let text = "change the store's settings with \"lastword config\"";
        return Err(Code::INVALID_REQUEST.error(text));
    }
    let changes = resource.configs.iter().map(parse_change).collect::<Result<_, _>>()?;
    if validate_only {
        Ok(topics.check_settings(name, changes)?)
    } else {
        Ok(topics.alter_settings(name, changes)?)
    }
}

fn parse_change(change: &ConfigChange) -> ApiResult<(&str, Change<'_>)> {
    let invalid = |why| Err(Code::INVALID_REQUEST.error(format_args!("{} {why}", change.name)));
    match (change.config_operation, &change.value) {
        (DELETE, _) => Ok((&change.name, Change::Unset)),
        (SET, Some(value)) => Ok((&change.name, Change::Set(value))),
        (APPEND, Some(items)) => Ok((&change.name, Change::Append(items))),
        (SUBTRACT, Some(items)) => Ok((&change.name, Change::Subtract(items))),
        (SET | APPEND | SUBTRACT, None) => invalid("needs a value"),
        _ => invalid("has an unknown operation"),
    }
}

pub fn replace(_: &Broker, _: AlterConfigsRequest) -> AlterConfigsResponse {
    Default::default()
}
