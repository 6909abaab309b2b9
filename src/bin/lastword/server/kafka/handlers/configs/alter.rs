//! IncrementalAlterConfigs, and AlterConfigs, which also resets the settings that it leaves out.

use super::super::{Broker, repeated_items::Duplicates};
use super::Owner;
use crate::model::Operation::AlterConfigs;
use crate::server::kafka::protocol::*;
use crate::server::service::settings::{Change, Omitted, Update};

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

pub fn alter(
    broker: &Broker,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let resources = alter_all(broker, request, Omitted::Kept);
    IncrementalAlterConfigsResponse { resources, ..Default::default() }
}

pub fn replace(broker: &Broker, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let set = |ConfigEntry { name, value }| ConfigChange { name, config_operation: SET, value };
    let changes = |ResourceConfigs { resource_type, resource_name, configs }| ResourceChanges {
        resource_type,
        resource_name,
        configs: configs.into_iter().map(set).collect(),
    };
    let resources = request.resources.into_iter().map(changes).collect();
    let request =
        IncrementalAlterConfigsRequest { resources, validate_only: request.validate_only };
    AlterConfigsResponse {
        resources: alter_all(broker, request, Omitted::Reset),
        ..Default::default()
    }
}

fn alter_all(
    broker: &Broker,
    request: IncrementalAlterConfigsRequest,
    omitted: Omitted,
) -> Vec<AlteredResource> {
    let key = |changes: &ResourceChanges| (changes.resource_type, changes.resource_name.clone());
    let duplicates = Duplicates::new("a resource", request.resources.iter().map(key));
    let resources = request.resources.into_iter().map(|changes| {
        let alter = || alter_one(broker, &changes, omitted, request.validate_only);
        let (error_code, error_message) = duplicates.apply(&key(&changes), alter);
        let ResourceChanges { resource_type, resource_name, .. } = changes;
        AlteredResource { error_code, error_message, resource_type, resource_name }
    });
    resources.collect()
}

fn alter_one(
    broker: &Broker,
    resource: &ResourceChanges,
    omitted: Omitted,
    validate_only: bool,
) -> ApiResult {
    let owner =
        Owner::admit(broker, AlterConfigs, resource.resource_type, &resource.resource_name)?;
    let duplicates =
        Duplicates::new("a setting", resource.configs.iter().map(|change| &change.name));
    resource.configs.iter().try_for_each(|change| duplicates.check(&&change.name))?;
    let changes = resource.configs.iter().map(parse_change).collect::<Result<_, _>>()?;
    let (update, topics, admin) =
        (Update { changes, omitted }, &broker.service.topics, &broker.service.admin);
    Ok(match owner {
        Owner::Topic(name) if validate_only => topics.check_settings(name, &update),
        Owner::Topic(name) => topics.alter_settings(name, &update),
        Owner::Broker | Owner::AllBrokers if validate_only => admin.plan(&update).map(drop),
        Owner::Broker | Owner::AllBrokers => admin.alter(&admin.plan(&update)?).map(drop),
        Owner::Group => {
            let text = "a group has no settings of its own; change the broker's group.consumer.*";
            return Err(Code::INVALID_CONFIG.error(text));
        }
    }?)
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
