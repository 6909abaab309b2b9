//! All routes, and what every request and response goes through.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use lastword::ErrorKind;

use super::body::FromOperator;
use super::metrics::RouteLabels;
use super::session::Session;
use super::{App, Result, console, openapi, origin, routes};
use crate::model::{Kind, Problem};

type Request = hyper::Request<hyper::body::Incoming>;

const KEY_PATH: &str = "/v1/topics/{topic}/keys/{key}";
const MAX_HEAD_BYTES: usize = 60 << 10;
/// A server with users must read a request's head to learn whose it is.
pub const MAX_HEAD_BYTES_BEFORE_LOGIN: usize = 16 << 10;

/// Whatever a response holds, a browser neither runs it nor lets another site load it.
pub const SAFETY_HEADERS: [(HeaderName, &str); 4] = [
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'; sandbox"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Who can reach a listener.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Any program, browsers included.
    Network,
    /// Scrapers, which name the server in ways that it cannot know.
    AnyHost,
    /// Whoever can open the store's directory.
    Operator,
}

/// It wraps the router, since a layer inside it would cost each request several allocations.
#[derive(Clone)]
pub struct Routes {
    gate: Arc<Gate>,
    /// `None` on the store's own socket.
    session: Option<Arc<Session>>,
}

struct Gate {
    app: Arc<App>,
    access: Access,
    router: TowerToHyperService<Router>,
    /// The paths of the description, whose requests are measured.
    patterns: Vec<&'static str>,
    /// States the idle timeout, so that clients send nothing on a connection that is being closed.
    keep_alive: Option<HeaderValue>,
}

pub fn all(app: &Arc<App>, access: Access, idle_timeout: Option<Duration>) -> Routes {
    let (router, description) = openapi::describe(routes::all());
    let mut patterns = Vec::from_iter(description.paths.paths.keys().map(|it| &*it.clone().leak()));
    // They are tried in order, and most requests are for a key.
    patterns.sort_by_key(|it| *it != KEY_PATH);
    let router = router.merge(openapi::route(&description)).merge(console::routes());
    let keep_alive = idle_timeout.map(|it| format!("timeout={}", it.as_secs()));
    let keep_alive = keep_alive.map(|it| it.try_into().expect("it is ASCII"));
    let gate = Arc::new(Gate { patterns, keep_alive, ..Gate::new(app, access, router) });
    Routes { gate, session: None }
}

pub fn monitoring(app: &Arc<App>, access: Access) -> Routes {
    Routes { gate: Arc::new(Gate::new(app, access, routes::monitoring())), session: None }
}

impl Routes {
    /// The same routes for the client of one network connection.
    pub fn for_session(&self, session: Session) -> Self {
        Self { gate: Arc::clone(&self.gate), session: Some(Arc::new(session)) }
    }

    /// The most bytes of a request's target and headers together.
    pub fn max_head_bytes(&self) -> usize {
        let Gate { app, access, .. } = &*self.gate;
        let is_trusted = *access == Access::Operator || app.authenticator.logins.admits_anonymous();
        if is_trusted { MAX_HEAD_BYTES } else { MAX_HEAD_BYTES_BEFORE_LOGIN }
    }

    /// Resolves when the connection must close because its login has ended.
    pub async fn logged_out(&self) {
        match &self.session {
            Some(session) => session.ended().await,
            None => std::future::pending().await,
        }
    }

    /// Gives a request its caller, which is the only way for its handler to reach the service.
    async fn admit(&self, request: &mut Request) -> Result<()> {
        let gate = &self.gate;
        check_head(request, self.max_head_bytes())?;
        check_preconditions(request)?;
        // Probes name the server in many ways, and learn nothing about the store.
        if request.uri().path() == "/healthz" {
            return Ok(());
        }
        if gate.access == Access::Network {
            origin::check(request, &gate.app.config.hosts)?;
        }
        let caller = match (&self.session, gate.access) {
            (Some(session), _) => {
                let header = request.headers_mut().remove(header::AUTHORIZATION);
                session.caller(&gate.app, header).await?
            }
            (None, Access::Operator) => {
                request.extensions_mut().insert(FromOperator);
                Arc::clone(&gate.app)
            }
            (None, _) => return Err(Problem::new(Kind::Unauthenticated, "there is no session")),
        };
        request.extensions_mut().insert(caller);
        Ok(())
    }

    async fn answer(self, mut request: Request) -> Result<Response, Infallible> {
        let gate = &self.gate;
        let (arrived, route) = (Instant::now(), gate.labels(&request));
        let mut response = match self.admit(&mut request).await {
            Ok(()) => gate.router.call(request).await?,
            Err(problem) => problem.into_response(),
        };
        let headers = response.headers_mut();
        for (name, value) in SAFETY_HEADERS {
            headers.entry(name).or_insert(HeaderValue::from_static(value));
        }
        if self.session.as_ref().is_some_and(|session| !session.has_logged_in()) {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        } else if let Some(value) = &gate.keep_alive {
            headers.insert(HeaderName::from_static("keep-alive"), value.clone());
        }
        if let Some(route @ [(_, method), (_, path)]) = route {
            let (status, latency) = (response.status(), arrived.elapsed());
            tracing::debug!(status = status.as_u16(), ?latency, "answered {method} {path}");
            gate.app.metrics.record_request(route, status, latency);
        }
        Ok(response)
    }
}

impl Service<Request> for Routes {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn call(&self, request: Request) -> Self::Future {
        Box::pin(self.clone().answer(request))
    }
}

impl Gate {
    fn new(app: &Arc<App>, access: Access, router: Router) -> Self {
        let router = router.fallback(no_route).method_not_allowed_fallback(wrong_method);
        // This builds each route once, and not for each request.
        let router = TowerToHyperService::new(router.with_state(()));
        Self { app: Arc::clone(app), access, router, patterns: Vec::new(), keep_alive: None }
    }

    fn labels(&self, request: &Request) -> Option<RouteLabels> {
        const METHODS: [&str; 5] = ["GET", "PUT", "POST", "DELETE", "PATCH"];
        let method = METHODS.into_iter().find(|it| *it == request.method())?;
        let pattern = self.patterns.iter().find(|it| openapi::matches(it, request.uri().path()))?;
        Some([("method", method), ("route", pattern)])
    }
}

fn check_head(request: &Request, limit: usize) -> Result<()> {
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    let target = request.uri().path_and_query().map_or(0, |it| it.as_str().len());
    match target + headers.sum::<usize>() {
        _ if target > limit => Err(head_too_large(StatusCode::URI_TOO_LONG, limit)),
        size if size > limit => {
            Err(head_too_large(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, limit))
        }
        _ => Ok(()),
    }
}

/// Only a key has an ETag. Any other change must not be made as if its condition held.
fn check_preconditions(request: &Request) -> Result<()> {
    let is_exempt =
        || request.method().is_safe() || openapi::matches(KEY_PATH, request.uri().path());
    match [header::IF_MATCH, header::IF_NONE_MATCH]
        .iter()
        .find(|it| request.headers().contains_key(*it))
    {
        Some(name) if !is_exempt() => Err(Problem::invalid(format_args!(
            "only a request for one key takes the header {name}; messages carry their own conditions"
        ))),
        _ => Ok(()),
    }
}

pub fn head_too_large(status: StatusCode, limit: usize) -> Problem {
    let text = format_args!(
        "the target and headers are over the limit of {limit} bytes or 100 headers; POST long keys in a body"
    );
    Problem::new(ErrorKind::TooLarge, text).with_status(status)
}

async fn no_route(uri: Uri) -> Problem {
    let text = format_args!(
        "there is nothing at {}; /v1/openapi.json of serve --http lists all requests",
        uri.path()
    );
    Problem::new(ErrorKind::NotFound, text)
}

async fn wrong_method(method: Method, uri: Uri) -> Problem {
    let problem = Problem::invalid(format_args!("{} does not take {method}", uri.path()));
    problem.with_status(StatusCode::METHOD_NOT_ALLOWED)
}
