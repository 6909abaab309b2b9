//! Who the client of a network connection is.
//!
//! Every request names its user with Basic (RFC 7617), since a proxy may send those of many users on
//! one connection. The last login is kept, so that the same header is not checked again.

use std::net::IpAddr;
use std::sync::Arc;

use axum::http::{HeaderValue, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use super::{App, Result};
use crate::model::{Kind, Problem};
use crate::server::{login::LoginError, net::Slot, service::Guard};

pub struct Session {
    ip: IpAddr,
    slot: Option<Arc<Slot>>,
    last: watch::Sender<Option<Login>>,
}

struct Login {
    /// `None` on a server that demands no login, where the header is ignored.
    header: Option<HeaderValue>,
    app: Arc<App>,
}

impl Session {
    pub fn new(app: &App, ip: IpAddr, slot: Option<Arc<Slot>>, anonymous: Option<Guard>) -> Self {
        let login = anonymous.map(|guard| Login { header: None, app: app.with_guard(guard) });
        Self { ip, slot, last: watch::Sender::new(login) }
    }

    pub fn has_logged_in(&self) -> bool {
        self.last.borrow().is_some()
    }

    /// The server as the caller with this `Authorization` header may use it.
    pub async fn caller(&self, app: &App, header: Option<HeaderValue>) -> Result<Arc<App>> {
        if let Some(caller) = self.same_as_last(header.as_ref()) {
            return Ok(caller);
        }
        let Some((user, password)) = header.as_ref().and_then(parse_basic) else {
            let text = "the server needs a user and a password, by HTTP's Basic scheme";
            return Err(Problem::new(Kind::Unauthenticated, text));
        };
        let guard = app.authenticator.with_password(&user, password.as_bytes(), self.ip).await;
        let caller = app.with_guard(guard.map_err(refusal)?);
        self.slot.iter().for_each(|slot| slot.logged_in());
        // A copy, since the header shares the buffer of its whole request.
        let header = header.and_then(|it| HeaderValue::from_bytes(it.as_bytes()).ok());
        self.last.send_replace(Some(Login { header, app: Arc::clone(&caller) }));
        Ok(caller)
    }

    fn same_as_last(&self, header: Option<&HeaderValue>) -> Option<Arc<App>> {
        let last = self.last.borrow();
        let Login { header: known, app } = last.as_ref()?;
        let is_same = |known: &HeaderValue| {
            header.is_some_and(|it| it.as_bytes().ct_eq(known.as_bytes()).into())
        };
        let is_valid = known.as_ref().is_none_or(is_same) && app.service.guard.is_logged_in();
        is_valid.then(|| Arc::clone(app))
    }

    /// Resolves when the last login has ended.
    pub async fn ended(&self) {
        let mut last = self.last.subscribe();
        loop {
            let revoked =
                last.borrow_and_update().as_ref().map(|it| it.app.service.guard.revoked());
            tokio::select! {
                biased;
                _ = last.changed() => {}
                Some(_) = async { Some(revoked?.await) } => return,
            }
        }
    }
}

fn parse_basic(header: &HeaderValue) -> Option<(String, String)> {
    let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok();
    let text = String::from_utf8(decoded.filter(|_| scheme.eq_ignore_ascii_case("Basic"))?).ok()?;
    text.split_once(':').map(|(user, password)| (user.into(), password.into()))
}

fn refusal(error: LoginError) -> Problem {
    let problem = Problem::new(Kind::Unauthenticated, error);
    match error {
        LoginError::Wrong => problem,
        LoginError::Throttled => problem.with_status(StatusCode::TOO_MANY_REQUESTS),
    }
}
