//! The options of a run, and their checks.

use std::num::NonZeroU64;
use std::time::Duration;

use clap::value_parser;
use lastword::{Routing, StoreConfig, TopicConfig};
use serde::Serialize;

use crate::output::text;
use crate::process::failure::{Failure, Result};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// The run keeps one bit for each key.
const MAX_KEYS: u64 = 1_000_000_000;
const MAX_THREADS: i64 = 1024;
/// The engine's limit, checked here before the memory for a batch is taken.
const MAX_BATCH_BYTES: u64 = 128 << 20;

#[derive(Clone, clap::Args, Serialize)]
#[command(next_help_heading = "Load")]
pub struct LoadOptions {
    /// Stop after this long [default: 10s, unless --messages is given]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    #[serde(skip)]
    duration: Option<Duration>,

    /// Stop after this many messages, such as 5000 or 50M
    #[arg(long, value_name = "N", value_parser = count(u64::MAX / 2))]
    #[serde(skip)]
    pub messages: Option<u64>,

    /// Messages in each append
    #[arg(long, value_name = "N", default_value = "100", value_parser = count(1_000_000))]
    pub batch: u64,

    /// Messages a second from all producers together, or `max`
    #[arg(long, value_name = "N", default_value = "max", value_parser = rate)]
    pub rate: Rate,

    /// Lookups a second from all threads together, or `max`
    #[arg(long, value_name = "N", default_value = "1000", value_parser = rate)]
    pub lookup_rate: Rate,

    /// Threads that append
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_THREADS))]
    pub producers: u32,

    /// Threads that follow the queues, which they share out
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(..=MAX_THREADS))]
    pub consumers: u32,

    /// Threads that look keys up
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(..=MAX_THREADS))]
    pub lookups: u32,

    /// Threads that compact in the background
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub compactors: u32,
}

#[derive(Clone, Copy, clap::Args, Serialize)]
#[command(next_help_heading = "Messages")]
pub struct MessageShape {
    /// The number of distinct keys
    #[arg(long, value_name = "N", default_value = "500k", value_parser = count(MAX_KEYS))]
    pub keys: u64,

    /// The order in which keys are written
    #[arg(long, value_enum, default_value_t = Order::Random)]
    pub order: Order,

    /// Draw the nth key with a weight of about 1/n^S: 0 is uniform, and 1 is Zipf's law
    #[arg(long, value_name = "S", default_value_t = 0.0, value_parser = number(10.0))]
    pub skew: f64,

    /// The bytes in a key, from 8
    #[arg(long, value_name = "SIZE", default_value = "16", value_parser = size(64 << 10))]
    pub key_size: u64,

    /// The bytes in a value, from 8
    #[arg(long, value_name = "SIZE", default_value = "100", value_parser = size(64 << 20))]
    pub value_size: u64,

    /// The share of each value that is zeros rather than random, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = number(1.0))]
    pub compressible: f64,

    /// Which keys are drawn
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// Each is drawn at random
    Random,
    /// One after another, and then again from the first
    Sequential,
}

/// Operations a second, or `None` for no limit.
#[derive(Clone, Copy, Serialize)]
pub struct Rate(pub Option<NonZeroU64>);

/// Everything that defines a run.
pub struct BenchPlan {
    pub load: LoadOptions,
    pub shape: MessageShape,
    pub topic: TopicConfig,
    pub store: StoreConfig,
    /// How often disk and memory use are sampled.
    pub sample_interval: Duration,
    /// Whether the run ends with an explicit compaction.
    pub compact: bool,
}

impl LoadOptions {
    pub fn duration(&self) -> Option<Duration> {
        self.duration.or(self.messages.is_none().then_some(DEFAULT_DURATION))
    }
}

impl MessageShape {
    pub fn message_size(&self) -> u64 {
        self.key_size + self.value_size
    }
}

impl BenchPlan {
    /// How many shards the keys are divided into. A batch takes all its keys from one shard.
    pub fn shards(&self) -> u64 {
        if self.topic.routing == Routing::Manual { self.topic.queues.into() } else { 1 }
    }

    pub fn check(&self) -> Result {
        self.topic.validate()?;
        self.store.validate()?;
        let (size, max) = (self.shape.message_size(), self.topic.max_message_bytes);
        let problem = if size > max {
            format!(
                "a message of {size} bytes is over max.message.bytes, which is {max}; \
                 raise that with --set"
            )
        } else if size * self.load.batch > MAX_BATCH_BYTES {
            let [batch, limit] = [size * self.load.batch, MAX_BATCH_BYTES].map(text::bytes);
            format!("a batch of {batch} is over the limit of {limit}; lower --batch")
        } else if self.shape.order == Order::Sequential && self.shape.skew != 0.0 {
            "--skew needs --order random".to_owned()
        } else if self.shape.keys < self.shards() {
            "manual routing needs a key for every queue; raise --keys".to_owned()
        } else {
            return Ok(());
        };
        Err(Failure::usage(problem))
    }
}

/// A parser for a number from 1 to `max`, which may end in `k`, `M` or `G`.
fn count(max: u64) -> impl Fn(&str) -> Result<u64, String> + Clone {
    move |text| {
        let units = [('k', 1_000), ('M', 1_000_000), ('G', 1_000_000_000)];
        let scaled = units.into_iter().find_map(|(unit, by)| Some((text.strip_suffix(unit)?, by)));
        let (digits, by) = scaled.unwrap_or((text, 1));
        let number = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(by));
        number.filter(|number| (1..=max).contains(number)).ok_or_else(|| {
            format!("expected a whole number from 1 to {}, such as 500 or 20k", text::count(max))
        })
    }
}

fn rate(text: &str) -> Result<Rate, String> {
    let limit = (text != "max").then(|| count(1_000_000_000)(text)).transpose();
    limit.map(|limit| Rate(limit.and_then(NonZeroU64::new))).map_err(|why| why + ", or max")
}

/// A parser for the size of a key or a value. Each starts with 8 bytes that the checks rely on.
fn size(max: u64) -> impl Fn(&str) -> Result<u64, String> + Clone {
    move |text| match lastword::parse_size(text).map_err(|error| error.to_string())? {
        size if (8..=max).contains(&size) => Ok(size),
        _ => Err(format!("expected a size from 8 bytes to {}", text::bytes(max))),
    }
}

fn number(max: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (0.0..=max).contains(number));
        number.ok_or_else(|| format!("expected a number from 0 to {max}"))
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 60 * 60);
    let time = Some(lastword::parse_duration(text).map_err(|error| error.to_string())?)
        .filter(|time| range.contains(time));
    time.ok_or_else(|| "expected a length of time from 1ms to 365d".to_owned())
}
