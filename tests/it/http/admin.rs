//! Topics, queues, groups, settings and jobs, and the description of all routes.

use super::*;

#[test]
fn a_topic_is_created_with_the_librarys_defaults_altered_and_deleted() {
    let server = Server::start("");
    server.put("t", "").is(201);
    server.put("t", "").problem(409, "already_exists", &[]);
    let topic = server.get("t").json();
    assert!(
        topic["settings"]["cleanup.policy"] == "compact" && topic["settings"]["routing"] == "key"
    );
    assert_eq!(topic["queues"].as_array().unwrap().len(), 1);

    server.patch("t", json!({"set": {"segment.bytes": "1MiB", "index.ordered": true}})).is(204);
    server.patch("t", json!({"set": {"flush.ms": 5, "colour": "red"}})).invalid(&["colour"]);
    server.patch("t", json!({"unset": ["index.ordered"]})).is(204);
    let topic = server.get("t").json();
    assert!(
        topic["set"] == json!(["segment.bytes"]) && topic["settings"]["segment.bytes"] == "1048576"
    );

    server.set("k", "v");
    let listed = server.get("/v1/topics").json()["topics"][0].take();
    assert!(listed["topic"] == "t" && listed["messages"] == 1, "{listed}");
    server.delete("t").is(204);
    server.delete("t").problem(404, "not_found", &[]);
}

#[test]
fn a_bad_topic_is_refused_with_the_field_that_is_wrong() {
    let server = Server::start("");
    for (name, body, cause) in [
        ("a%2Fb", "", "name"),
        ("%2E%2E", "", "name"),
        ("%FF", "", "UTF-8"),
        ("t", r#"{"queues":0}"#, "queue"),
        ("t", r#"{"queues":"many"}"#, "queues: invalid type"),
        ("t", r#"{"partitions":2}"#, "partitions"),
        ("t", r#"{"set":{"routing":["key"]}}"#, "set.routing"),
        ("t", "{} {}", "trailing"),
        ("t", "queues=2", "JSON object"),
    ] {
        server.put(name, body).invalid(&[cause]);
    }
    assert_eq!(server.get("/v1/topics").json()["topics"], json!([]));
}

#[test]
fn queues_are_split_merged_added_dropped_and_trimmed() {
    let server = Server::with_topic(json!({}));
    server.append(&[json!({"key": "a", "value": 1}), json!({"key": "b", "value": 2})]);
    let trimmed = server.post("t/queues/0/trim", json!({"before": 1})).json();
    assert!(trimmed["start"] == 1 && trimmed["live_keys"] == 1, "{trimmed}");
    assert_eq!(server.post("t/queues/0/split", "").json(), json!({"children": [1, 2]}));
    server.post("t/queues/0/split", "").invalid(&["sealed"]);
    assert_eq!(
        server.post("t/queues/1/merge", json!({"with": 2})).json(),
        json!({"children": [3]})
    );
    assert_eq!(server.get("t").json()["queues"][3]["parents"], json!([1, 2]));
    assert_eq!(server.table(), [("b".into(), "2".into())].into());
    server.post("t/queues/x/split", "").invalid(&["number"]);

    server.create("m", json!({"set": {"routing": "manual"}}));
    server.put("m/queues/7", "").is(201);
    server.put("m/queues/7", "").problem(409, "already_exists", &[]);
    server.delete("m/queues/0").is(204);
    assert_eq!(column(server.get("m").json()["queues"].as_array().unwrap(), "queue"), ["7"]);
}

#[test]
fn groups_are_created_reset_listed_and_deleted_under_any_name() {
    let server = Server::with_topic(json!({}));
    server.append(&history(10, 10));
    for (name, path, query) in
        [("billing", "billing", ""), ("a/b c", "a%2Fb%20c", ""), ("..", "-", "?name=..")]
    {
        let (group, reset) =
            (format!("/v1/groups/{path}{query}"), format!("/v1/groups/{path}/reset{query}"));
        server.put(&group, "").is(201);
        server.post(&reset, json!({"topic": "t", "to": 4})).ok();
        let planned = server.post(&reset, json!({"topic": "t", "to": "latest", "dry_run": true}));
        assert_eq!(planned.json()["queues"], json!([{"queue": 0, "from": 4, "to": 10}]));
        assert_eq!(server.get(&group).json()["queues"][0]["offset"], 4);
        let listed = server.get("/v1/groups?topic=t&lag=true").json()["groups"][0].take();
        assert!(listed["group"] == name && listed["lag"] == 6, "{listed}");
        server.delete(&group).is(204);
        server.get(&group).problem(404, "not_found", &[]);
    }
}

#[test]
fn the_stores_settings_change_all_or_none() {
    let server = Server::start("");
    let changed = server.patch("/v1/config", json!({"set": {"num.partitions": 3}})).json();
    assert_eq!(changed["settings"]["num.partitions"], "3");
    server
        .patch("/v1/config", json!({"set": {"num.partitions": 5, "group.names": 1}}))
        .invalid(&["group.names"]);
    assert_eq!(server.get("/v1/config").json(), changed);
    server.create_by_kafka();
    assert_eq!(server.get("/v1/topics").json()["topics"][0]["queues"], 3);
}

#[test]
fn a_topic_is_compacted_counted_verified_and_backed_up() {
    let server = Server::with_topic(json!({"queues": 2}));
    let messages = history(500, 20);
    server.append(&messages);
    assert_eq!(server.compact()["messages_removed"], 480);
    let stats = server.get("t/stats?segments=true").json();
    assert!(stats["messages"] == 20 && stats["queues"][0]["segment_list"].is_array(), "{stats}");
    assert_eq!(server.get("/v1/stats").json()["topics"][0]["messages"], 20);
    let verified = server.post("/v1/verify?topic=t", "").rows().pop().unwrap()["result"].take();
    assert!(verified["messages"] == 20 && verified["damage"] == json!([]), "{verified}");

    let (backup, restored) = (server.post("/v1/backup", ""), Shell::new());
    assert_eq!(backup.ok().header("lastword-backup-topics"), Some("1"));
    tar::Archive::new(&backup.body[..]).unpack(restored.path("store")).unwrap();
    assert_eq!(restored.table(), replay(&messages));
}

#[test]
fn requests_are_counted_by_route_and_never_by_key() {
    let server = Server::with_topic(json!({}));
    server.set("secret/key", "v");
    server.set("", "v");
    assert_eq!(server.get("/healthz").ok().text(), "ok\n");
    let page = server.get("/metrics").ok().text();
    assert_has(&page, &[r#"_count{method="PUT",route="/v1/topics/{topic}/keys/{key}"} 2"#]);
    assert!(!page.contains("secret"));
}

#[test]
fn every_route_and_parameter_of_the_description_is_in_the_manual() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/http.md")).unwrap();
    let description = Server::start("").get("/v1/openapi.json").json();
    let paths = description["paths"].as_object().unwrap();
    assert!(paths.len() >= 27);
    for (path, operations) in paths {
        let row = manual
            .lines()
            .find(|line| line.starts_with('|') && line.contains(&format!("`{path}`")));
        for (method, operation) in operations.as_object().unwrap() {
            assert!(row.is_some_and(|row| row.contains(&method.to_uppercase())), "{method} {path}");
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            for name in
                parameters.filter(|it| it["in"] != "path").map(|it| it["name"].as_str().unwrap())
            {
                assert!(manual.contains(&format!("`{name}")), "{name} of {method} {path}");
            }
        }
    }
    for field in
        ["NewMessage", "Problem"].map(|it| &description["components"]["schemas"][it]["properties"])
    {
        for name in field.as_object().unwrap().keys() {
            assert!(manual.contains(&format!("`{name}`")), "the field {name}");
        }
    }
}
