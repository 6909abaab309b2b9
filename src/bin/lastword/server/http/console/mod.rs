//! The console: static files inside the binary, which read the store through the routes of `/v1`.
//!
//! ```text
//! main.js      shows the page that the address names, and moves the focus
//! pages/       one file for each page
//! message.js   messages in a table, and one in full
//! segments.js  the picture of a queue's segments
//! list.js      a table that is filtered, sorted and paged in the browser
//! viewer.js    a whole key or value, as JSON, text or hex
//! preview.js   the start of a key, a value or a name, with nothing in it hidden
//! widgets.js   tables, pagers, forms and notices
//! api.js       requests and their errors
//! route.js     addresses
//! format.js    numbers, sizes and times
//! bytes.js     bytes to and from text, hex and queries
//! dom.js       elements
//! ```

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;

/// With no Trusted Types policy allowed, the browser refuses to parse any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

struct Asset {
    path: &'static str,
    content_type: &'static str,
    body: &'static str,
}

macro_rules! assets {
    ($($content_type:literal: $($name:literal),+;)+) => {
        &[$($(Asset {
            path: concat!("/console/", $name),
            content_type: concat!($content_type, "; charset=utf-8"),
            body: include_str!(concat!("assets/", $name)),
        }),+),+]
    };
}

const PAGE: Asset = Asset {
    path: "/",
    content_type: "text/html; charset=utf-8",
    body: include_str!("assets/index.html"),
};

const ASSETS: &[Asset] = assets! {
    "image/svg+xml": "icon.svg";
    "text/css": "style.css";
    "text/javascript":
        "api.js", "bytes.js", "dom.js", "format.js", "list.js", "main.js", "message.js",
        "preview.js", "route.js", "segments.js", "viewer.js", "widgets.js",
        "pages/cluster.js", "pages/group.js", "pages/groups.js", "pages/key.js", "pages/message.js",
        "pages/messages.js", "pages/queue.js", "pages/queues.js", "pages/settings.js",
        "pages/table.js", "pages/tail.js", "pages/topic.js", "pages/topics.js";
};

pub fn routes() -> Router {
    ASSETS.iter().chain([&PAGE]).fold(Router::new(), |router, asset| {
        let headers = [(CONTENT_TYPE, asset.content_type), (CONTENT_SECURITY_POLICY, POLICY)];
        router.route(asset.path, get((headers, asset.body)))
    })
}
