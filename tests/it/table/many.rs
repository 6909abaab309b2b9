//! Many keys at once.

use lastword::{ErrorKind, NewMessage};

use super::churn;
use crate::support::rig::*;

#[test]
fn many_keys_give_what_each_gives_alone_even_when_all_hashes_are_equal() {
    let keys: Vec<_> = (0..25).chain([7, 7]).map(|key: u32| key.to_string()).collect();
    for seed in 0..4 {
        let rig =
            Rig::with(|it| if seed % 2 == 0 { it.small_tuning() } else { it.constant_key_hash() });
        let (topic, mut random) = (rig.topic("queues=2"), fastrand::Rng::with_seed(seed));
        for _ in 0..10 {
            churn(&rig, &topic, &mut random);
            let each: Vec<_> = keys.iter().map(|key| topic.get(key).unwrap()).collect();
            assert_eq!(topic.get_many(&keys).unwrap(), each);
            assert_eq!(topic.snapshot().unwrap().get_many(&keys).unwrap(), each);
        }
    }
}

#[test]
fn thousands_of_keys_come_back_in_the_order_in_which_they_were_asked_for() {
    let mut rig = Rig::new();
    let mut expected = fill(&rig.topic("queues=3"), 0..3000, 0);
    let topic = rig.reopen();
    expected.extend(fill(&topic, 1000..2000, 1));
    let keys: Vec<_> = expected.keys().rev().collect();
    let found = topic.get_many(&keys).unwrap();
    assert!(found.iter().flatten().map(pair).eq(expected.clone().into_iter().rev()));
    assert!(topic.get_many(&[""; 0]).unwrap().is_empty());
}

#[test]
fn under_manual_routing_a_key_in_two_queues_is_an_error() {
    let topic = Rig::new().topic("routing=manual queues=0");
    assert_eq!(topic.get_many(&["a"]).unwrap(), [None]);
    let [first, second] = [3, 8].map(|number| topic.add_queue(number).unwrap());
    second.append(NewMessage::new("a", "1")).unwrap();
    assert_eq!(topic.get_many(&["a"]).unwrap()[0].as_ref().unwrap().queue(), 8);
    first.append(NewMessage::new("a", "2")).unwrap();
    refused(topic.get_many(&["b", "a"]), ErrorKind::InvalidInput, "queues 3 and 8");
}
