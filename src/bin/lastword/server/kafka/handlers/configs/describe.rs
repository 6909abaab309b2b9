//! DescribeConfigs.

use super::super::{Broker, RequestContext, brokers, repeated_items::distinct};
use super::{GROUP, Owner};
use crate::model::Operation::DescribeConfigs;
use crate::server::cluster::admin::DEFAULT_REPLICAS;
use crate::server::kafka::coordinator::{MAX_MEMBERS, SESSION_TIMEOUTS_MS};
use crate::server::kafka::protocol::*;
use crate::server::service::MAX_OFFSET_METADATA_BYTES;
use crate::server::service::settings::store::{self, fixed};
use crate::server::service::settings::{Level, SettingInfo, SettingValue, ValueType};

/// The source of a value that was set for all brokers.
const DEFAULT_OF_BROKERS: i8 = 3;
/// Any name is a group's, so what is stored does not bound their answers.
const MAX_GROUPS: usize = 1000;

pub fn describe(cx: &RequestContext, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let queries = distinct(request.resources, |it| (it.resource_type, it.resource_name.clone()));
    let mut groups = 0;
    let resources = queries.into_iter().map(|query| {
        groups += usize::from(query.resource_type == GROUP);
        let found = match query.resource_type {
            GROUP if groups > MAX_GROUPS => {
                Err(Code::INVALID_REQUEST.error("it names too many groups"))
            }
            _ => configs(&cx.broker, &query, request.include_synonyms),
        };
        let (configs, error_code, error_message) = match found {
            Ok(all) => (all, Code::NONE, None),
            Err(error) => (Vec::new(), error.code, Some(error.message)),
        };
        let ConfigQuery { resource_type, resource_name, .. } = query;
        DescribedResource { error_code, error_message, resource_type, resource_name, configs }
    });
    DescribeConfigsResponse { resources: resources.collect(), ..Default::default() }
}

fn configs(
    broker: &Broker,
    query: &ConfigQuery,
    with_synonyms: bool,
) -> ApiResult<Vec<DescribedConfig>> {
    let owner = Owner::admit(broker, DescribeConfigs, query.resource_type, &query.resource_name)?;
    let mut all = match owner {
        Owner::Topic(name) => broker.service.topics.settings(name)?.describe(),
        Owner::Broker | Owner::AllBrokers => broker_settings(broker)?,
        Owner::Group => store::describe_for_group(broker.service.store_config()),
    };
    let keys = query.configuration_keys.as_deref().unwrap_or_default();
    all.retain(|it| keys.is_empty() || keys.iter().any(|key| key == it.entry.name));
    let describe = |setting: SettingInfo| match (owner, setting.entry.source) {
        (Owner::AllBrokers, Level::Store) => Some(DescribedConfig {
            config_source: DEFAULT_OF_BROKERS,
            ..to_config(setting, with_synonyms)
        }),
        (Owner::AllBrokers, _) => None,
        _ => Some(to_config(setting, with_synonyms)),
    };
    Ok(all.into_iter().filter_map(describe).collect())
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

pub fn source_code(source: Level) -> i8 {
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
    let (me, nodes) = (brokers::own_id(&broker.service), brokers::all_ids(&broker.service).len());
    let constants = [
        fixed("broker.id", me),
        fixed("node.id", me),
        fixed("default.replication.factor", nodes.min(DEFAULT_REPLICAS.into())),
        // Every node has the groups' offsets and the transactions' state.
        fixed("offsets.topic.replication.factor", nodes),
        fixed("transaction.state.log.replication.factor", nodes),
        fixed("transaction.state.log.min.isr", nodes / 2 + 1),
        fixed("delete.topic.enable", true),
        fixed("log.cleaner.enable", true),
        fixed("offsets.retention.minutes", store.group_offsets_retention.as_secs() / 60),
        fixed("offset.metadata.max.bytes", MAX_OFFSET_METADATA_BYTES),
        fixed("group.min.session.timeout.ms", SESSION_TIMEOUTS_MS.start()),
        fixed("group.max.session.timeout.ms", SESSION_TIMEOUTS_MS.end()),
        fixed("group.max.size", MAX_MEMBERS),
        fixed("group.consumer.max.size", MAX_MEMBERS),
        fixed("socket.request.max.bytes", broker.config.max_request_bytes),
        fixed("connections.max.idle.ms", broker.config.idle_timeout.as_millis()),
    ];
    Ok(store::describe(store).into_iter().chain(constants).collect())
}
