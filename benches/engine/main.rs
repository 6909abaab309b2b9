//! A quick guard for each hot path, on a share of [workload W](workload).
//!
//! ```text
//! cargo bench --bench engine                            # a fifth of W
//! LASTWORD_BENCH_SCALE=1 cargo bench --bench engine get # all of W, lookups only
//! cargo test --bench engine                             # only checks that they work
//! ```
//!
//! Every benchmark checks its answers, so none can get faster by being wrong.

#![allow(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod workload;

use std::hint::black_box;
use std::sync::LazyLock;
use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BatchSize, Bencher, BenchmarkGroup, Criterion, SamplingMode, Throughput};
use lastword::{Durability, MessageRef, Queue, ReadOptions};

use workload::{Fixture, Key, Workload, shuffled};

static W: LazyLock<Workload> = LazyLock::new(Workload::generate);

/// Syncs are so much slower that one message in this many is enough.
const SYNCED_SHARE: u64 = 2000;

/// W before or after compaction. It is loaded only if the filter leaves a benchmark that needs it.
struct Stored {
    name: &'static str,
    messages: u64,
    fixture: LazyLock<Fixture>,
}

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .nresamples(10_000)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(3))
        .configure_from_args();
    append(&mut criterion);
    compact(&mut criterion);

    let raw =
        Stored { name: "raw", messages: W.end(), fixture: LazyLock::new(|| Fixture::loaded(&W)) };
    let compacted = Stored {
        name: "compacted",
        messages: W.survivors.len() as u64,
        fixture: LazyLock::new(|| {
            let fixture = Fixture::loaded(&W);
            fixture.compact(&W);
            fixture
        }),
    };
    read(&mut criterion, [&raw, &compacted]);
    seek(&mut criterion, &raw, &compacted);
    get(&mut criterion, [&raw, &compacted]);
    scan(&mut criterion, [&raw, &compacted]);
    criterion.final_summary();
}

/// A group whose iterations each handle so many messages.
fn group<'a>(
    criterion: &'a mut Criterion,
    name: &str,
    messages: u64,
) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(messages));
    group
}

/// Times `work` on a new store each time. Making, syncing and deleting the store are left out, and
/// each run follows the deletion of the last one's files, which keeps the page cache in one state.
fn on_new(bencher: &mut Bencher, make: impl FnMut() -> Fixture, work: impl Fn(&Fixture)) {
    bencher.iter_batched_ref(make, |fixture| work(fixture), BatchSize::PerIteration);
}

/// Times `work` on one input after another, round and round.
fn on_each<T>(bencher: &mut Bencher, inputs: &[T], work: impl Fn(&T)) {
    // A sample that began where the last one did would find its inputs in the processor's cache.
    let mut inputs = inputs.iter().cycle().skip(fastrand::usize(..inputs.len()));
    bencher.iter(|| work(inputs.next().unwrap()));
}

fn append(criterion: &mut Criterion) {
    let buffered = || Fixture::empty(Durability::Buffered);
    let mut group = group(criterion, "append", W.end());
    group.bench_function("single", |bencher| {
        on_new(bencher, buffered, |new| W.append_singly(&new.queue, 0..W.end()));
    });
    group.bench_function("batched", |bencher| {
        on_new(bencher, buffered, |new| W.append_in_batches(&new.queue));
    });
    let few = W.end().div_ceil(SYNCED_SHARE);
    group.throughput(Throughput::Elements(few)).bench_function("synced", |bencher| {
        let synced = || Fixture::empty(Durability::Sync);
        on_new(bencher, synced, |new| W.append_singly(&new.queue, 0..few));
    });
}

fn compact(criterion: &mut Criterion) {
    group(criterion, "compact", W.end()).bench_function("whole", |bencher| {
        on_new(bencher, || Fixture::loaded(&W), |loaded| loaded.compact(&W));
    });
}

/// Reads both ends of the key and of the value, as any real reader would at the least.
fn touch(message: MessageRef<'_>) {
    let ends = |bytes: &[u8]| bytes[0] ^ bytes[bytes.len() - 1];
    black_box(ends(message.key().unwrap()) ^ ends(message.value().unwrap()));
}

fn read_all(queue: &Queue) -> u64 {
    let (mut next, mut count) = (0, 0);
    while next < W.end() {
        let read = queue.read(next, ReadOptions::default()).unwrap();
        read.iter().for_each(touch);
        (next, count) = (read.next_offset(), count + read.len() as u64);
    }
    count
}

fn read(criterion: &mut Criterion, stores: [&Stored; 2]) {
    for stored in stores {
        group(criterion, "read", stored.messages).bench_function(stored.name, |bencher| {
            let queue = &stored.fixture.queue;
            bencher.iter(|| assert_eq!(read_all(queue), stored.messages));
        });
    }
}

/// Reads one message at a random offset. Each case pairs offsets with where they must land.
fn seek(criterion: &mut Criterion, raw: &Stored, compacted: &Stored) {
    type Seeks = LazyLock<Vec<(u64, u64)>>;
    let anywhere = Seeks::new(|| shuffled((0..W.end()).map(|offset| (offset, offset))));
    let survivors = Seeks::new(|| shuffled(W.survivors.iter().map(|&offset| (offset, offset))));
    let gaps = Seeks::new(|| {
        let landing = |offset| W.survivors[W.survivors.partition_point(|&kept| kept < offset)];
        shuffled(W.removed().map(|offset| (offset, landing(offset))))
    });
    let mut group = group(criterion, "seek", 1);
    let cases =
        [("raw", raw, anywhere), ("survivor", compacted, survivors), ("gap", compacted, gaps)];
    for (name, stored, seeks) in cases {
        group.bench_function(name, |bencher| {
            let queue = &stored.fixture.queue;
            on_each(bencher, &seeks, |&(offset, landing)| {
                let read = queue.read(offset, ReadOptions::default().max_messages(1)).unwrap();
                assert_eq!(read.get(0).unwrap().offset(), landing);
            });
        });
    }
}

fn get(criterion: &mut Criterion, stores: [&Stored; 2]) {
    type Keys = LazyLock<Vec<Key>>;
    let cases = [
        ("hit", Keys::new(|| W.present_keys()), true),
        ("miss", Keys::new(|| W.absent_keys()), false),
    ];
    let mut group = group(criterion, "get", 1);
    for stored in stores {
        for (name, keys, present) in &cases {
            group.bench_function(format!("{name}/{}", stored.name), |bencher| {
                let topic = stored.fixture.queue.topic();
                on_each(bencher, keys, |key| {
                    let found = topic.get(key).unwrap().map(|message| touch(message.as_ref()));
                    assert_eq!(found.is_some(), *present);
                });
            });
        }
    }
}

fn scan(criterion: &mut Criterion, stores: [&Stored; 2]) {
    let mut group = group(criterion, "scan", W.survivors.len() as u64);
    for stored in stores {
        group.bench_function(stored.name, |bencher| {
            let topic = stored.fixture.queue.topic();
            bencher.iter(|| {
                let rows = topic.snapshot().unwrap().scan().map(Result::unwrap);
                assert_eq!(rows.inspect(|row| touch(row.as_ref())).count(), W.survivors.len());
            });
        });
    }
}
