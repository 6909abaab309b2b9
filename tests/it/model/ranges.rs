//! Ranges of keys, and many keys at once, each of which must agree with the model's table.

use lastword::{ErrorKind, Message, Result, Snapshot, SortedScan};

use super::content::{Content, Key};
use super::oracle::{Place, Table};

type Row = (Place, Content);

pub fn row(message: Message) -> Row {
    ((message.queue(), message.offset()), Content::of(message.as_ref()))
}

fn key_of((_, content): &Row) -> &Key {
    content.key.as_ref().unwrap()
}

/// Reads a range in pages, each of which resumes after the one before.
fn paged(range: impl Fn() -> SortedScan, limit: usize) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    loop {
        let scan =
            rows.last().into_iter().fold(range(), |scan, last| scan.resume_after(key_of(last)));
        let page = scan.limit(limit).map(|it| it.map(row)).collect::<Result<Vec<_>>>()?;
        let (is_last, beyond) = (page.len() < limit, page.iter().skip(limit));
        assert!(beyond.map(key_of).all(|key| key == key_of(&page[limit - 1])), "{page:?}");
        rows.extend(page);
        if is_last {
            return Ok(rows);
        }
    }
}

/// `variant` picks the bounds.
pub fn check_ranges(snapshot: &Snapshot, table: &Table, variant: usize) -> Result<()> {
    let mut all: Vec<&Row> = table.values().collect();
    all.sort_by_key(|row| (key_of(row), std::cmp::Reverse(row.0)));
    let some_key =
        |at: usize| all.get(at % (all.len() + 1)).map_or(b"k2".to_vec(), |it| key_of(it).clone());
    let (low, high, limit) = (some_key(variant / 2), some_key(variant * 7), 1 + all.len() / 3);
    let sorted = || snapshot.sorted();
    type RangeAndTest<'a> = (&'a dyn Fn() -> SortedScan, &'a dyn Fn(&Key) -> bool);
    let ranges: [RangeAndTest<'_>; 4] = [
        (&sorted, &|_| true),
        (&|| sorted().prefix(&low), &|key| key.starts_with(&low)),
        (&|| sorted().after(&low).at_or_before(&high), &|key| low < *key && *key <= high),
        (&|| sorted().at_or_after(&low).before(&high), &|key| low <= *key && *key < high),
    ];
    let (range, is_within) = ranges[variant % 4];
    let mut expected: Vec<Row> =
        all.iter().filter(|it| is_within(key_of(it))).map(|it| (*it).clone()).collect();
    assert_eq!(paged(range, limit)?, expected, "range {} of {low:?} and {high:?}", variant % 4);
    expected.sort_by(|a, b| key_of(b).cmp(key_of(a)));
    assert_eq!(paged(|| range().reverse(), limit)?, expected, "that range in reverse");
    Ok(())
}

/// `get_many` looks up some of the table's keys, and one that it lacks.
pub fn check_many(
    table: &Table,
    get_many: impl FnOnce(&[&[u8]]) -> Result<Vec<Option<Message>>>,
) -> Result<()> {
    let rows: Vec<_> = table.values().take(40).collect();
    let keys: Vec<_> = rows.iter().map(|it| &key_of(it)[..]).chain([&b"absent"[..]]).collect();
    let is_ambiguous =
        keys.iter().any(|key| table.keys().filter(|cell| cell.1 == *key).count() > 1);
    match get_many(&keys) {
        Err(error) if is_ambiguous && error.kind() == ErrorKind::InvalidInput => {}
        found => {
            let found: Vec<_> = found?.into_iter().map(|it| it.map(row)).collect();
            let expected: Vec<_> = rows.into_iter().cloned().map(Some).chain([None]).collect();
            assert_eq!((found, is_ambiguous), (expected, false));
        }
    }
    Ok(())
}
