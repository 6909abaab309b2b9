//! A page on another site can neither read nor write, and what is stored is never served as a page.

use super::*;

#[test]
fn a_request_from_another_site_is_refused() {
    let server = Server::with_topic(json!({}));
    let own = format!("http://{}", server.address);
    let foreign: [&[(&str, &str)]; 7] = [
        &[("origin", "http://other.example")],
        &[("origin", "null")],
        &[("origin", "http://127.0.0.1:1")],
        &[("origin", &format!("{own}.other.example"))],
        &[("sec-fetch-site", "cross-site")],
        &[("sec-fetch-site", "same-site")],
        &[("sec-fetch-site", "cross-site"), ("origin", &own)],
    ];
    let requests = [
        ("PUT", "t/keys/k"),
        ("POST", "t/messages"),
        ("OPTIONS", "t/keys/k"),
        ("DELETE", "t"),
        ("GET", "t/keys"),
        ("GET", "t/watch"),
        ("GET", "/metrics"),
        ("POST", "/"),
    ];
    for headers in foreign {
        for (method, target) in requests {
            let reply = server.send(method, target, headers, r#"{"key":"k","value":"v"}"#);
            reply.problem(403, "invalid_input", &["another site"]);
            assert!(!reply.headers.keys().any(|name| name.as_str().starts_with("access-control")));
        }
        assert_ne!(server.send("GET", "/", headers, "").status, 403);
    }
    assert_eq!(server.value("k"), None);
    for header in [("origin", &*own), ("sec-fetch-site", "same-origin"), ("sec-fetch-site", "none")]
    {
        server.send("PUT", "t/keys/k", &[header], "v").ok();
    }
}

#[test]
fn a_name_that_was_not_allowed_is_refused_even_on_its_own_origin() {
    let server = Server::start("--http-host=db.example");
    let get = |target, host: &str| {
        server.send("GET", target, &[("host", host), ("sec-fetch-site", "same-origin")], "")
    };
    for host in ["localhost", "LOCALHOST:80", "127.0.0.1:8080", "[::1]:8080", "DB.example:443"] {
        get("/v1/topics", host).ok();
    }
    for host in
        ["other.example", "localhost.other.example", "127.0.0.1.other.example", "x.db.example"]
    {
        for target in ["/v1/topics", "/"] {
            get(target, host).problem(403, "invalid_input", &["--http-host"]);
        }
        get("/healthz", host).ok();
    }
}

#[test]
fn nothing_that_is_stored_or_quoted_is_served_as_a_page() {
    let server = Server::with_topic(json!({}));
    let (page, html) =
        ("<script>alert(1)</script>", [("content-type", "text/html"), ("accept", "text/html")]);
    server.send("PUT", "t/keys/index.html", &html, page).ok();
    let get = |target: &str| server.send("GET", target, &html, "");
    for (reply, content_type) in [
        (get("t/keys/index.html"), "application/octet-stream"),
        (get("t/lookup?key=index.html"), "application/json"),
        (get("t/keys"), "application/jsonl"),
        (get("t/watch?follow=false"), "text/event-stream"),
        (get(&escape(page)), "application/problem+json"),
        (get("/nothing"), "application/problem+json"),
        (Socket::connect(&server).write(page).reply(), "application/problem+json"),
    ] {
        assert_eq!(reply.header("content-type"), Some(content_type));
        assert_eq!(reply.header("x-content-type-options"), Some("nosniff"));
        assert_eq!(reply.header("cross-origin-resource-policy"), Some("same-origin"));
        assert_eq!(reply.header("cache-control"), Some("no-store"));
        let policy = reply.header("content-security-policy").unwrap();
        assert_has(policy, &["default-src 'none'", "frame-ancestors 'none'", "sandbox"]);
    }
}
