//! Messages by offset, and batches.

use std::time::Duration;

use lastword::{NewMessage, TopicConfig};

use super::*;

/// The offsets of all of `t`, read in pages of 7 from the start. From the end they must be the same.
fn paged(server: &Server) -> Vec<u64> {
    let page = |query: String| offsets(&server.get(&format!("t/messages?limit=7&{query}")).rows());
    let forward = std::iter::successors(Some(page("".into())), |last| {
        last.last().map(|offset| page(format!("offset={}", offset + 1)))
    });
    let backward = std::iter::successors(Some(page(format!("before={}", u64::MAX))), |last| {
        last.first().map(|offset| page(format!("before={offset}")))
    });
    let (forward, mut backward) = (Vec::from_iter(forward), Vec::from_iter(backward));
    for pages in [&forward, &backward] {
        assert!(pages.iter().rev().skip(2).all(|page| page.len() == 7), "{pages:?}");
    }
    backward.reverse();
    assert_eq!(forward.concat(), backward.concat());
    forward.concat()
}

#[test]
fn pages_are_full_over_gaps_in_both_directions() {
    let server = Server::with_topic(json!({"set": {"segment.bytes": "4KiB"}}));
    history(2000, 60).chunks(100).for_each(|batch| server.append(batch));
    assert_eq!(offsets(&server.get("t/messages").rows()), Vec::from_iter(0..100));
    assert_eq!(server.get("t/messages?limit=100000").rows().len(), 2000);
    server.compact();
    let survivors = offsets(&server.get("t/consume").rows());
    assert_eq!((survivors.len(), paged(&server)), (60, survivors.clone()));

    server.post("t/queues/0/trim", json!({"before": survivors[20]})).ok();
    assert_eq!(paged(&server), survivors[20..]);
    assert_eq!(server.get("t/messages?offset=2001").problem(400, "beyond_end", &[])["end"], 2000);
    server.get("t/messages?offset=1&before=5").invalid(&["either"]);
}

#[test]
fn nothing_shows_an_aborted_or_an_undecided_message() {
    let server = Server::prepared("", |store| {
        let queue = store.create_topic("t", TopicConfig::default()).unwrap().queue(0).unwrap();
        let producer = store.init_producer("p", Duration::from_secs(900), None).unwrap();
        for round in 0..21 {
            queue.append(NewMessage::new(&format!("k{round}"), "plain")).unwrap();
            producer.add_queues([&queue]).unwrap();
            let hidden = [NewMessage::new("hidden", "v"); 10];
            producer.submit(&queue, &hidden, round * 10).unwrap().wait().unwrap();
            if round < 20 {
                producer.abort().unwrap();
            }
        }
    });
    let later = server.put("t/keys/later", "v").json()["offset"].clone();
    let consumed = server.get("t/consume").rows();
    assert_eq!(column(&consumed, "value"), ["plain"; 21]);
    assert_eq!(paged(&server), offsets(&consumed));
    assert!(server.get(&format!("t/messages?offset={later}")).rows().is_empty());
    assert_eq!((server.value("hidden"), server.table().len()), (None, 22));
    for header in ["if-none-match", "if-match"] {
        let reply = server.send("PUT", "t/keys/hidden", &[(header, "*")], "v");
        assert!([409, 412].contains(&reply.status), "{}", reply.text());
    }
}

#[test]
fn a_topic_with_several_queues_is_paged_by_queue() {
    let server = Server::with_topic(json!({"queues": 2, "set": {"routing": "manual"}}));
    let message = json!({"key": "k", "value": "v"});
    server.post("t/messages", &message).invalid(&["?queue="]);
    assert_eq!(
        server.post("t/messages?queue=1", &message).rows(),
        [json!({"queue": 1, "offset": 0})]
    );
    server.get("t/messages").invalid(&["?queue="]);
    assert_eq!([0, 1].map(|n| server.get(&format!("t/messages?queue={n}")).rows().len()), [0, 1]);
}

#[test]
fn a_batch_is_taken_in_the_forms_that_tools_write() {
    let server = Server::with_topic(json!({}));
    let (a, b) = (r#"{"key":"a","value":"é"}"#, r#"{"key":7,"value":{"n": 1.0}}"#);
    let utf16 = format!("\u{feff}{a}\r\n{b}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("{a}\n{b}\n"),
        format!("\u{feff}{a}\r\n\r\n{b}"),
        // `curl -d @file` drops the line ends.
        format!("{a}{b}"),
        format!(" [\n  {a},\n  {b}\n]\n"),
    ];
    for (round, body) in (0..).zip(texts.map(String::into_bytes).into_iter().chain([utf16])) {
        let form = [("content-type", "application/x-www-form-urlencoded")];
        let acks = server.send("POST", "t/messages", &form, body).rows();
        assert_eq!(offsets(&acks), [2 * round, 2 * round + 1]);
        let stored = server.get(&format!("t/messages?offset={}", 2 * round)).rows();
        assert_eq!(
            [column(&stored, "key"), column(&stored, "value")],
            [["a", "7"], ["é", "{\"n\": 1.0}"]]
        );
    }
    assert!(["", "[]", "\n"].iter().all(|body| server.post("t/messages", body).rows().is_empty()));
}

#[test]
fn a_bad_message_is_named_and_nothing_of_its_batch_is_stored() {
    let server = Server::with_topic(json!({"queues": 4}));
    let good = lines(&history(2, 100));
    for (bad, cause) in [
        (r#"{"key":"k"}"#, "no \"value\""),
        (r#"{"key":"k","value":"v","if_ofset":1}"#, "if_ofset"),
        (r#"{"key":"k","value":"v","value":"w"}"#, "duplicate"),
        (r#"{"key":"k","value":"v","timestamp":"now"}"#, "timestamp"),
        (r#"{"key":"k","value":"v","ttl":"soon"}"#, "ttl"),
        (r#"{"key":"k","value":"v","expires":1800000000}"#, "not seconds"),
        (r#"{"key":"k","value_base64":"!"}"#, "value_base64"),
        (r#"{"key":"k","value":"v","headers":7}"#, "headers"),
        (r#"{"key":"k","value":"v","if_absent":true,"if_offset":1}"#, "one condition"),
        (r#"{"key":"k","value":"v","if_offset":null}"#, "cannot be null"),
        (r#"{"key":"k","value":"v","if_match":null}"#, "cannot be null"),
        (r#"{"key":"k","value":"v","topic":"u"}"#, "transaction"),
        ("7", "object"),
    ] {
        let reply = server.post("t/messages", format!("{good}\n{bad}\n{good}"));
        assert_eq!(reply.invalid(&["message 2, on line 4", cause])["index"], 2);
    }
    server.post("t/messages", format!("{good}{{\"key\":}}")).invalid(&["invalid JSON", "line 3"]);
    server
        .post("t/messages", format!("{good}{{\"value\":1}}"))
        .invalid(&["message 2", "needs a key"]);
    let large = json!({"key": "k", "value": "v".repeat(MIB)});
    server.post("t/messages", format!("{good}{large}")).problem(413, "too_large", &["message 2"]);
    server.send("POST", "t/messages", &[], b"{\"key\":\"\xff\",\"value\":1}").invalid(&["UTF-8"]);
    assert!(server.get("t/consume").rows().is_empty());
}

#[test]
fn what_was_read_can_be_appended_as_it_is() {
    let server = Server::with_topic(json!({"set": {"cleanup.policy": "delete"}}));
    server.append(&[
        json!({"key": "k", "value": "v", "tag": "x", "ttl": "1h", "timestamp": 5}),
        json!({"key_base64": "/w==", "value_base64": "/gA="}),
        json!({"value": "", "headers": [["a", "1"], ["a", null], [{"base64": "/w=="}, {"base64": "/g=="}]]}),
        json!({"key": "gone", "value": null}),
    ]);
    let read = server.get("t/messages");
    server.create("copy", json!({"set": {"cleanup.policy": "delete"}}));
    server.post("copy/messages", read.text()).ok();
    assert_eq!(server.get("copy/messages").rows(), read.rows());
    assert_eq!(server.shell.run("consume t").rows(), read.rows());
}

#[test]
fn a_batch_has_conditions_or_skips_what_is_stale() {
    let server = Server::with_topic(json!({}));
    let etag = server.set("a", "v");
    let batch = |offset| {
        lines(&[
            json!({"key": "b", "value": 1, "if_absent": true}),
            json!({"key": "a", "value": 1, "if_offset": offset}),
        ])
    };
    let failed = server.post("t/messages", batch(9)).problem(412, "condition_failed", &[]);
    assert!(failed["index"] == 1 && failed["etag"] == etag, "{failed}");
    assert_eq!(offsets(&server.post("t/messages", batch(0)).rows()), [1, 2]);

    let versions = [20, 10].map(|it| json!({"key": "c", "value": it, "timestamp": it}));
    let acks = server.post("t/messages?if_newer=true", lines(&versions)).rows();
    assert_eq!(acks, [json!({"queue": 0, "offset": 3}), json!({"stale": true})]);
}
