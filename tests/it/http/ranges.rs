//! Rows in the order of their keys.

use super::*;

#[test]
fn pages_in_either_direction_give_each_row_once() {
    for is_indexed in [false, true] {
        let server = Server::with_topic(json!({"queues": 3, "set": {"index.ordered": is_indexed}}));
        let messages = history(3000, 400);
        server.append(&messages[..2000]);
        server.post("t/queues/1/split", "").ok();
        server.append(&messages[2000..]);
        let table = replay(&messages);
        assert_eq!(server.table(), table);
        assert_eq!(replay(&server.get("t/keys?unsorted=true").rows()), table);

        for (prefix, is_reverse) in [("", false), ("", true), ("key-2", false), ("key-2", true)] {
            let (mut keys, mut bound) = (Vec::new(), String::new());
            loop {
                let target = format!("t/keys?prefix={prefix}&reverse={is_reverse}&limit=37{bound}");
                let page = column(&server.get(&target).rows(), "key");
                let Some(last) = page.last() else { break };
                assert!(page.len() <= 37);
                bound = format!("&{}={last}", if is_reverse { "before" } else { "after" });
                keys.extend(page);
            }
            if is_reverse {
                keys.reverse();
            }
            assert!(keys.iter().eq(table.keys().filter(|key| key.starts_with(prefix))));
        }
    }
}

#[test]
fn bounds_are_exclusive_and_compare_bytes() {
    let server = Server::with_topic(json!({"queues": 2}));
    for key in ["", "10", "9", "B", "a", "a%00", "%FF"] {
        server.set(key, key);
    }
    let values = |query| column(&server.get(&format!("t/keys?{query}")).rows(), "value");
    assert_eq!(values(""), ["", "10", "9", "B", "a", "a%00", "%FF"]);
    assert_eq!(values("after=&before=B"), ["10", "9"]);
    assert_eq!(values("after=10&before=a&reverse=true"), ["B", "9"]);
    assert_eq!(values("after=a"), ["a%00", "%FF"]);
    assert_eq!(values("prefix=%FF"), ["%FF"]);
    for query in ["after=b&before=a", "before=", "limit=0", "prefix=z"] {
        assert!(values(query).is_empty(), "{query}");
    }
    server.get("t/keys?unsorted=true&limit=1").invalid(&["sorted"]);
}

#[test]
fn a_listing_is_one_snapshot_however_slowly_it_is_read() {
    let server = Server::with_topic(json!({}));
    let all =
        |value: String| Vec::from_iter((0..200).map(|key| json!({"key": key, "value": value})));
    server.append(&all("o".repeat(100_000)));
    let mut rows = server.stream("GET", "t/keys", &[], "");
    server.append(&all("new".into()));
    server.compact();
    assert!((0..200).all(|_| rows.row()["value"].as_str().unwrap().len() == 100_000));
    assert_eq!(rows.line().unwrap(), None);
}
