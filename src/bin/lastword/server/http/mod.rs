//! HTTP, on top of the service. The store's own socket speaks it too, to the command line.
//!
//! ```text
//! listener    accepts connections, up to a limit, until shutdown
//! connection  one client on any byte stream: its timeouts, and its size limits
//! router      all routes, and what every request and response goes through
//! routes/     each request as calls to the service
//! console/    the pages of the console
//! openapi     the description of the routes
//! session     who the client of a connection is
//! origin      keeps the pages of other sites out
//! stream      responses that are sent as they are made, within the memory budget
//! body        the bodies of requests, within the memory budget
//! extract     paths, parameters and headers as types
//! app         the server as one caller uses it, and the state that all connections share
//! metrics     the counters of connections and requests
//! ```

mod app;
mod body;
mod connection;
mod console;
mod extract;
mod listener;
mod metrics;
mod openapi;
mod origin;
mod router;
mod routes;
mod session;
mod stream;

pub use app::App;
pub use connection::answer_unready;
pub use listener::{serve_metrics, serve_network, serve_store};

type Result<T = axum::response::Response, E = crate::model::Problem> = std::result::Result<T, E>;
