//! Where a setting's value came from, and what a host keeps beside the settings.

use lastword::{
    CleanupPolicy, ErrorKind, GroupNames, Properties, Routing, StoreConfig, TopicConfig,
};

use crate::support::rig::{Rig, refused};

fn set_names(config: TopicConfig) -> Vec<&'static str> {
    let names = config.settings().into_iter().map(|(name, _)| name);
    names.filter(|name| config.is_set(name)).collect()
}

#[test]
fn a_setting_remembers_that_it_was_set_even_to_its_default_until_it_is_unset() {
    let mut rig = Rig::new();
    rig.topic("cleanup.policy=compact segment.bytes=4096");
    let topic = rig.cut_power();
    assert_eq!(set_names(topic.config()), ["cleanup.policy", "segment.bytes"]);

    topic.alter(|config| config.unset("segment.bytes")).unwrap();
    refused(topic.alter(|config| config.unset("no.such")), ErrorKind::InvalidInput, "no.such");
    let config = rig.cut_power().config();
    assert_eq!((set_names(config), config), (vec!["cleanup.policy"], TopicConfig::default()));
}

#[test]
fn a_hosts_defaults_are_stored_and_do_not_count_as_set() {
    let mut rig = Rig::new();
    let defaults = TopicConfig::default().routing(Routing::Manual).retention(None);
    let own = TopicConfig::default().cleanup_policy(CleanupPolicy::Compact);
    let config = own.with_defaults(defaults.cleanup_policy(CleanupPolicy::Delete));
    rig.store.create_topic("t", config).unwrap();

    let config = rig.cut_power().config();
    assert_eq!((config, set_names(config)), (defaults, vec!["cleanup.policy"]));
}

#[test]
fn a_store_setting_that_was_turned_on_and_off_again_overrides_a_hosts_default() {
    let mut rig = Rig::new();
    rig.topic("");
    let host = StoreConfig::default().group_auto_create(true).group_names(GroupNames::Any);
    assert!(rig.store.config().with_defaults(host).group_auto_create);
    for on in [true, false] {
        let assign = |config: &mut StoreConfig| {
            config.group_auto_create = on;
            Ok(())
        };
        rig.store.alter(assign).unwrap();
    }
    rig.cut_power();
    let config = rig.store.config().with_defaults(host);
    assert_eq!((config.group_auto_create, config.group_names), (false, GroupNames::Any));
}

#[test]
fn properties_change_with_the_settings_or_not_at_all_and_are_backed_up() {
    let mut rig = Rig::new();
    let first = Properties::from([("owner".into(), "billing".into())]);
    rig.store.create_topic_with_properties("t", TopicConfig::default(), first.clone()).unwrap();
    let topic = rig.cut_power();
    let change = |value: &str, size: &str| {
        topic.alter_with_properties(|config, properties| {
            properties.insert("owner".into(), value.into());
            config.set("segment.bytes", size)
        })
    };
    refused(change("shop", "1"), ErrorKind::InvalidInput, "segment.bytes");
    refused(change(&"x".repeat(64 << 10), "4096"), ErrorKind::TooLarge, "properties");
    assert_eq!((&*topic.properties(), topic.config()), (&first, TopicConfig::default()));

    change("shop", "4096").unwrap();
    topic.split(0).unwrap();
    rig.store.backup("copy").unwrap();
    let copy = rig.options.open("copy").unwrap().topic("t").unwrap();
    assert_eq!((&*copy.properties()["owner"], copy.config().segment_bytes), ("shop", 4096));
}

#[test]
fn the_stored_settings_lack_this_runs_overrides() {
    let rig = Rig::new();
    assert_eq!(rig.store.stored_config(), StoreConfig::default());
    rig.store.alter(|config| config.set("compaction.threads", "3")).unwrap();
    let threads = [rig.store.stored_config(), rig.store.config()].map(|it| it.compaction_threads);
    assert_eq!(threads, [3, 0]);
}
