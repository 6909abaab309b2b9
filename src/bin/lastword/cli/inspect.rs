//! `inspect`: the batches of one segment.

use std::path::PathBuf;

use lastword::{BatchInfo, SegmentFile};
use serde_json::json;

use crate::output::{self, text};
use crate::process::failure::Result;

const TITLES: [&str; 7] = ["at", "offsets", "messages", "tombstones", "bytes", "codec", "appended"];

/// List and check the batches of a segment
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  find lastword-data -name '*.seg' -exec lastword inspect {} \\;"
)]
pub struct InspectArgs {
    /// A file named *.seg, or one that a repair set aside
    file: PathBuf,

    /// Print one JSON object for each batch
    #[arg(long)]
    json: bool,
}

/// Lists all that can be read, and fails if anything cannot.
pub fn run(args: &InspectArgs) -> Result {
    let segment = SegmentFile::open(&args.file)?;
    if !args.json {
        output::print(row(TITLES))?;
    }
    let mut damage = None;
    for batch in segment {
        match batch {
            Ok(batch) if args.json => output::print(as_json(&batch))?,
            Ok(batch) => output::print(as_row(&batch))?,
            Err(error) => {
                if let Some(earlier) = damage.replace(error) {
                    output::eprint(format_args!("error: {earlier}"));
                }
            }
        }
    }
    damage.map_or(Ok(()), |error| Err(error.into()))
}

/// The widths are fixed, so that a segment of any size is listed as it is read.
fn row([at, offsets, messages, tombstones, bytes, codec, rest]: [&str; 7]) -> String {
    format!(
        "{at:>10}  {offsets:>22}  {messages:>8}  {tombstones:>10}  {bytes:>8}  {codec:<5}  {rest}"
    )
}

fn codec(batch: &BatchInfo) -> String {
    format!("{:?}", batch.compression).to_lowercase()
}

fn marker(batch: &BatchInfo) -> Option<String> {
    batch.marker.map(|outcome| format!("{outcome:?}").to_lowercase())
}

fn as_row(batch: &BatchInfo) -> String {
    let mut rest = text::time(batch.appended);
    rest.extend((batch.epoch != 0).then(|| format!(", epoch {}", batch.epoch)));
    rest.extend(batch.producer.map(|p| format!(", producer {} sequence {}", p.id, p.sequence)));
    rest.extend(batch.transaction.map(|id| format!(", transaction {id}")));
    rest.extend(marker(batch).map(|outcome| format!(" {outcome}")));
    rest.extend(batch.continued.then_some(", continued"));
    let [at, messages, tombstones, bytes] =
        [batch.at, batch.messages, batch.tombstones, batch.bytes].map(|n| n.to_string());
    let offsets = format!("{:?}", batch.offsets);
    row([&at, &offsets, &messages, &tombstones, &bytes, &codec(batch), &rest])
}

fn as_json(batch: &BatchInfo) -> serde_json::Value {
    json!({
        "at": batch.at,
        "start": batch.offsets.start,
        "end": batch.offsets.end,
        "messages": batch.messages,
        "tombstones": batch.tombstones,
        "bytes": batch.bytes,
        "codec": codec(batch),
        "appended": batch.appended,
        "epoch": batch.epoch,
        "producer": batch.producer.map(|p| json!({"id": p.id, "epoch": p.epoch, "sequence": p.sequence})),
        "transaction": batch.transaction.map(|id| id.to_string()),
        "marker": marker(batch),
        "continued": batch.continued,
    })
}
