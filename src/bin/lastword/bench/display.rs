//! Lays a report out for people.

use std::fmt::{self, Display};

use super::plan::{Order, Rate};
use super::report::{BenchReport, TimelineSample, WorkReport, per_second, ratio};
use crate::output::text::{TextTable, bytes, count, counted};

/// A longer timeline is merged into this many rows, each with the peak disk and memory use.
const MAX_TIMELINE_ROWS: usize = 20;

impl Display for BenchReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (setup, work, timeline) = (self.setup(), self.work(), self.over_time());
        write!(f, "{setup}\n\n{work}\n\n{timeline}\n")?;
        self.totals().iter().try_for_each(|(name, figure)| write!(f, "\n{name:<21}{figure}"))?;
        self.notes().iter().try_for_each(|note| write!(f, "\n\n{note}"))
    }
}

impl BenchReport {
    fn setup(&self) -> String {
        let Self { load, shape, .. } = self;
        let setting = |name| self.settings.get(name).map_or("", String::as_str);
        let order = match shape.order {
            Order::Sequential => "in sequence".to_owned(),
            Order::Random if shape.skew == 0.0 => "drawn uniformly".to_owned(),
            Order::Random => format!("drawn with skew {}", shape.skew),
        };
        let lookup_rate = if load.lookups == 0 { "".into() } else { rate_text(load.lookup_rate) };
        let threads = [
            counted(load.producers.into(), "producer") + &rate_text(load.rate),
            counted(load.consumers.into(), "consumer"),
            counted(load.lookups.into(), "lookup thread") + &lookup_rate,
            counted(load.compactors.into(), "compactor"),
        ];
        format!(
            "{} of {} bytes {order}, values of {} bytes, {} a batch\n\
             {}, routing {}, durability {}, compression {}\n{}\nin {}",
            counted(shape.keys, "key"),
            count(shape.key_size),
            count(shape.value_size),
            count(load.batch),
            counted(self.queues.into(), "queue"),
            setting("routing"),
            setting("durability"),
            setting("compression.type"),
            threads.join(", "),
            self.dir,
        )
    }

    fn work(&self) -> TextTable {
        let titles = ["", "count", "a second", "bytes/s", "p50", "p90", "p99", "p99.9", "max"];
        let mut table = TextTable::new(&titles);
        let kinds = [
            ("append", Some(&self.append.work)),
            ("consume", self.consume.as_ref()),
            ("look up", self.lookup.as_ref()),
        ];
        for (name, work) in kinds {
            let Some(work) = work else { continue };
            let micros =
                work.latency_us.as_ref().map(|it| [it.p50, it.p90, it.p99, it.p999, it.max]);
            let shown = micros.map(|all| all.map(|micros| time(micros / 1e6)));
            let [p50, p90, p99, p999, max] = shown.unwrap_or_default();
            let rate = count(work.per_second.round() as u64);
            let (done, moved) = (count(work.count), bytes(work.bytes_per_second as u64));
            table.row(&[&name, &done, &rate, &moved, &p50, &p90, &p99, &p999, &max]);
        }
        table
    }

    fn over_time(&self) -> TextTable {
        let mut table = TextTable::new(&["time", "messages", "a second", "keys", "disk", "memory"]);
        let mut before = TimelineSample::default();
        for step in self.timeline.chunks(self.timeline.len().div_ceil(MAX_TIMELINE_ROWS).max(1)) {
            let Some(&last) = step.last() else { continue };
            let rate = per_second(last.messages - before.messages, last.seconds - before.seconds);
            let disk = step.iter().map(|sample| sample.disk_bytes).max().unwrap_or(0);
            let memory = step.iter().filter_map(|sample| sample.anonymous_bytes).max();
            let [sent, keys] = [last.messages, last.written_keys].map(count);
            let (at, rate) = (format!("{:.1} s", last.seconds), count(rate.round() as u64));
            table.row(&[&at, &sent, &rate, &keys, &bytes(disk), &memory.map_or("".into(), bytes)]);
            before = last;
        }
        table
    }

    fn totals(&self) -> Vec<(&'static str, String)> {
        let Self { append, disk, memory, .. } = self;
        let (size, queues) = (bytes(disk.appended_bytes), counted(append.queues_written, "queue"));
        let [took, synced] = [append.work.seconds, append.flush_seconds].map(time);
        let appended = format!("{size} to {queues} in {took}, and {synced} for the last sync");
        let multiple = |part, whole, of_what| {
            let times = ratio(part, whole).map_or("n/a".into(), |ratio| format!("{ratio:.2}"));
            format!("{times} × {of_what} ({})", bytes(part))
        };
        let written = |written| multiple(written, disk.appended_bytes, "what was appended");
        let held = |held| multiple(held, disk.live_bytes, "the live data");
        let compaction = self.compaction.as_ref().map(|done| {
            let (took, removed) = (time(done.seconds), counted(done.messages_removed, "message"));
            format!("{took} to remove {removed}, leaving {}", held(done.disk_bytes))
        });
        let peak = memory.peak_anonymous_bytes.zip(memory.peak_resident_bytes).map(|(own, all)| {
            format!("{} anonymous, {} with mapped files", bytes(own), bytes(all))
        });
        let check = (self.check.as_ref())
            .map(|check| format!("{} in {}", counted(check.rows, "row"), time(check.seconds)));
        let absent =
            |work: &Option<WorkReport>| work.as_ref()?.absent.filter(|absent| *absent != 0);
        let lines = [
            ("Appended", Some(appended)),
            ("Gone before read", absent(&self.consume).map(|gone| counted(gone, "message"))),
            ("Keys not found", absent(&self.lookup).map(|misses| counted(misses, "lookup"))),
            ("Write amplification", disk.device_bytes.map(written)),
            ("Compactor wrote", disk.rewritten_bytes.map(written)),
            ("Live data", Some(bytes(disk.live_bytes))),
            ("Space amplification", Some(held(disk.bytes))),
            ("Peak disk", Some(held(disk.peak_bytes))),
            ("Explicit compaction", compaction),
            ("Peak memory", peak),
            ("Table checked", check),
        ];
        lines.into_iter().filter_map(|(name, figure)| Some((name, figure?))).collect()
    }

    fn notes(&self) -> Vec<String> {
        let unsent = format!(
            "The rate was not kept: {} had not been sent when the time was up.",
            counted(self.append.unsent, "message")
        );
        let notes = [
            (self.interrupted, "The run was interrupted, so the table was not checked."),
            (self.append.unsent != 0, &unsent),
            (
                self.load.rate.0.is_none(),
                "Flat out, a stall delays only one batch. For the latency under a steady load, \
                 give --rate.",
            ),
            (cfg!(debug_assertions), "This is a debug build, which is many times slower."),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect()
    }
}

fn rate_text(rate: Rate) -> String {
    rate.0.map_or(" flat out".into(), |rate| format!(" at {} a second", count(rate.get())))
}

/// Formats a time to three significant figures, down to nanoseconds.
fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (unit, name) = units.into_iter().find(|(unit, _)| seconds >= *unit).unwrap_or((1e-9, "ns"));
    let figure = seconds / unit;
    let decimals = usize::from(figure < 100.0) + usize::from(figure < 10.0);
    format!("{figure:.decimals$} {name}")
}
