//! `lastword serve`: one node that speaks the Kafka protocol.
//!
//! ```text
//! listener     accepts connections, up to a limit, until a signal
//! connection   the order of requests, idle time
//! frames       requests and responses over a socket, and clients that stall
//! memory       the budget that all of them share
//! broker/      each request as calls to the store
//! coordinator/ the members of one group
//! settings/    settings by Kafka's names, and the server's defaults
//! wire/        bytes to requests, and responses to bytes
//! ```
//!
//! The reactor's threads never call the store where it can block: those calls go to a bounded
//! pool, and waits for a sync or for new messages are the store's futures, which hold no thread.

mod allocator;
mod broker;
mod connection;
mod coordinator;
mod descriptor_plan;
mod frames;
mod listener;
mod log;
mod memory;
mod metrics;
mod settings;
mod wire;

use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lastword::{OpenMode, StoreConfig};
use tokio::runtime::Builder;

use crate::cli::context::Context;
use crate::cli::parse;
use crate::output::tell;
use crate::process::descriptors;
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::Interrupt;
use broker::Broker;
use descriptor_plan::DescriptorPlan;
use memory::MemoryBudget;
pub use settings::store::defaults;
pub use settings::{has_servers_defaults, unset};

/// Serve the store to Kafka clients
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lastword serve
  kcat -b 127.0.0.1:9092 -C -t prices")]
pub struct Args {
    /// Where to listen. There is no authentication: whoever can connect can read and delete
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9092")]
    listen: String,

    /// The address that clients are told to use [default: the one that they connected to]
    #[arg(long, value_name = "HOST:PORT", value_parser = Address::parse)]
    advertise: Option<Address>,

    /// Make topics and groups on demand in this run, even if the store's settings turn that off
    #[arg(long)]
    auto_create: bool,

    /// Also serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,

    #[command(flatten)]
    limits: Limits,
}

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Limits")]
struct Limits {
    /// The most memory for all requests and responses together. At this bound clients wait
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = memory_size)]
    max_memory_bytes: usize,

    /// The largest request
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = positive_size)]
    max_request_bytes: usize,

    /// The most memory that one request's batches may take when unpacked
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = positive_size)]
    max_decompressed_bytes: usize,

    /// The most connections at once. Fewer are taken if `ulimit -Hn` leaves the store too little
    #[arg(long, value_name = "N", default_value = "768")]
    max_connections: NonZeroUsize,

    /// Close a connection that sends no whole request, or takes no response, for this long
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = positive_time)]
    idle_timeout: Duration,
}

fn positive_size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(parse::size(text)?).ok();
    size.filter(|&size| size > 0).ok_or_else(|| "it must be at least one byte".into())
}

fn memory_size(text: &str) -> Result<usize, String> {
    let size = Some(positive_size(text)?).filter(|&size| size >= MemoryBudget::LEAST);
    size.ok_or_else(|| "it must be at least 1MiB".into())
}

fn positive_time(text: &str) -> Result<Duration, String> {
    let time = Some(parse::duration(text)?);
    time.filter(|time| !time.is_zero()).ok_or_else(|| "it must be more than zero".into())
}

/// An address as clients are told it. The host may be a name that only they can resolve.
#[derive(Clone)]
struct Address {
    host: String,
    port: u16,
}

impl Address {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let address = text.rsplit_once(':').and_then(|(host, port)| {
            Some(Self { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
        });
        address
            .filter(|address| !address.host.is_empty() && address.port != 0)
            .ok_or("expected a host and a port, such as broker.example:9092")
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

pub fn run(context: &Context, args: Args) -> Result {
    allocator::release_large_buffers();
    let interrupt = Interrupt::catch()?;
    let plan = plan_descriptors(args.limits.max_connections.get())?;
    let kafka = bind(&args.listen)?;
    let metrics = args.metrics.as_deref().map(bind).transpose()?;
    let auto_create = args.auto_create;
    let options = context
        .running(OpenMode::Create)
        .config(move |stored| in_force(stored, auto_create))
        .max_open_files(plan.cached_files);
    context.with_store(options, |store| {
        let broker = Arc::new(Broker::new(store.clone(), args));
        listen(broker, plan, kafka, metrics, interrupt)
            .map_err(|error| Failure::other(format!("cannot serve: {error}")))
    })?;
    tell(format_args!("the store is closed"));
    Ok(())
}

/// The store's settings for this run.
fn in_force(stored: StoreConfig, auto_create: bool) -> StoreConfig {
    let mut config = stored.with_defaults(defaults());
    if auto_create {
        config = config.group_auto_create(true).auto_create_topics(true);
    }
    // With no threads the store would do none of the syncs that produces wait for.
    config.compaction_threads = config.compaction_threads.max(1);
    config
}

/// Serves until a signal. Dropping a runtime waits for its calls that are still inside the store.
fn listen(
    broker: Arc<Broker>,
    plan: DescriptorPlan,
    kafka: TcpListener,
    metrics: Option<TcpListener>,
    interrupt: Interrupt,
) -> std::io::Result<()> {
    // Scrapes have a thread of their own, so that they and the clients never wait for each other.
    let start_scrapes = |metrics| {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        runtime.block_on(async { listener::start_scrapes(Arc::clone(&broker), metrics) })?;
        std::io::Result::Ok(runtime)
    };
    let _scrapes = metrics.map(start_scrapes).transpose()?;
    let runtime = Builder::new_multi_thread()
        .max_blocking_threads(plan.blocking_threads)
        .enable_all()
        .build()?;
    runtime.block_on(listener::serve(broker, kafka, plan.connections, interrupt))
}

fn plan_descriptors(wanted: usize) -> Result<DescriptorPlan> {
    let limit = descriptors::raise_limit().unwrap_or(usize::MAX);
    let plan = DescriptorPlan::new(limit, wanted).ok_or_else(|| {
        Failure::other(format!(
            "only {limit} files may be open, and serving takes {}; raise \"ulimit -Hn\"",
            DescriptorPlan::LEAST
        ))
    })?;
    if plan.connections < wanted {
        log::warn(format_args!(
            "only {limit} files may be open, so at most {} connections are taken; raise \
             \"ulimit -Hn\"",
            plan.connections
        ));
    }
    Ok(plan)
}

fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        let text = format!("cannot listen on {address}: {error}");
        match error.kind() {
            std::io::ErrorKind::InvalidInput => Failure::usage(text + "; expected HOST:PORT"),
            _ => Failure::other(text),
        }
    })
}
