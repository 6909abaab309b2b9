//! Keeps the pages of other sites from using the server through a user's browser.
//!
//! Such a page can send a request across sites, which `Origin` and `Sec-Fetch-Site` show. Or it can
//! point its own name at the server's address (DNS rebinding), which `Host` shows.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{Method, Request, StatusCode, header};

use super::Result;
use crate::model::Problem;

/// `hosts` are the names that the operator has allowed.
pub fn check<B>(request: &Request<B>, hosts: &[String]) -> Result<()> {
    let get = |name| request.headers().get(name).map(|it| it.to_str().unwrap_or_default());
    // Every browser sends this header, so a client that leaves it out is none.
    let host = get(header::HOST.as_str());
    if let Some(host) = host.filter(|host| !is_address(host) && !is_among(host, hosts)) {
        return Err(forbidden(format_args!(
            "the server does not answer to the name in {host:?}; allow it with serve --http-host"
        )));
    }
    // Browsers send `Sec-Fetch-Site` only to loopback and over TLS. Elsewhere `Origin` must do: a
    // page can leave that out only of a GET whose answer it cannot read.
    let is_own = |origin: &str| {
        origin
            .split_once("://")
            .is_some_and(|(_, origin)| host.is_some_and(|host| host.eq_ignore_ascii_case(origin)))
    };
    let is_foreign = match get("sec-fetch-site") {
        Some(site) => !matches!(site, "same-origin" | "none"),
        None => get(header::ORIGIN.as_str()).is_some_and(|origin| !is_own(origin)),
    };
    // A link to the console gives the linking page nothing.
    let is_link = request.method() == Method::GET && request.uri().path() == "/";
    if is_foreign && !is_link {
        return Err(forbidden("the request comes from a page of another site"));
    }
    Ok(())
}

/// Whether no DNS server has a say in where `authority` leads.
fn is_address(authority: &str) -> bool {
    let is_fixed = |name: &str| {
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    authority.parse::<Authority>().is_ok_and(|it| is_fixed(it.host()))
}

fn is_among(authority: &str, hosts: &[String]) -> bool {
    authority
        .parse::<Authority>()
        .is_ok_and(|it| hosts.iter().any(|host| host.eq_ignore_ascii_case(it.host())))
}

fn forbidden(cause: impl std::fmt::Display) -> Problem {
    Problem::invalid(cause).with_status(StatusCode::FORBIDDEN)
}
