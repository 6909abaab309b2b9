//! Text diagrams of a queue's segments and of a topic's lineage.

use console::style;

use crate::model::{QueueDescription, SegmentReport};
use crate::output::text::TextTable;

/// The most cells that a queue's bar takes, and the most parts that it is cut into.
const BAR_CELLS: u64 = 48;
const BAR_PARTS: usize = 12;

pub const LEGEND: &str = "█ live  ░ dead  │ between segments, or between runs of them";

/// A bar with a part for each segment, or for each run of them if they are many. A part's length
/// shows its bytes, on a scale where `full` bytes fill the bar.
pub fn segments(segments: &[SegmentReport], full: u64) -> String {
    let parts = segments.chunks(segments.len().div_ceil(BAR_PARTS).max(1)).map(|run| {
        let bytes = run.iter().map(|segment| segment.bytes).sum::<u64>().max(1);
        let garbage = run.iter().map(|segment| segment.garbage_bytes).sum::<u64>();
        let cells = (bytes * BAR_CELLS / full.max(1)).max(1);
        let dead = ((garbage * cells + bytes / 2) / bytes).min(cells);
        let [live, dead] =
            [("█", cells - dead), ("░", dead)].map(|(cell, n)| cell.repeat(n as usize));
        format!("{}{}", style(live).green(), style(dead).red())
    });
    parts.collect::<Vec<_>>().join("│")
}

/// A tree of each original queue and its descendants. A merged queue is under its last parent.
pub fn lineage(nodes: &[QueueDescription]) -> TextTable {
    let space = nodes.iter().map(|node| node.hash_range[1]).max().unwrap_or(0);
    let mut table = TextTable::new(&["queue", "state", "first offset", "keys", ""]).names_first();
    let mut drawn_parents = vec![0; nodes.len()];
    // Each entry has a node's index, the prefix of its own line, and that of its children's.
    let roots = (0..nodes.len()).rev().filter(|index| nodes[*index].parents.is_empty());
    let mut stack: Vec<_> = roots.map(|index| (index, String::new(), String::new())).collect();
    while let Some((index, branch, indent)) = stack.pop() {
        let node = &nodes[index];
        let name = format!("{branch}{}", node.queue);
        drawn_parents[index] += 1;
        if drawn_parents[index] < node.parents.len() {
            table.row(&[&name, &"see below"]);
            continue;
        }
        let state = if node.children.is_empty() { "open" } else { "sealed" };
        let keys = hash_range_text(node, space);
        table.row(&[&name, &state, &node.first_offset, &keys, &origin(node)]);
        for (from_last, child) in node.children.iter().rev().enumerate() {
            let (branch, line) =
                if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            if let Ok(index) = nodes.binary_search_by_key(child, |node| node.queue) {
                stack.push((index, format!("{indent}{branch}"), format!("{indent}{line}")));
            }
        }
    }
    table
}

/// Which part of the hash space a queue owns. Queues can merge where one ends and another starts.
fn hash_range_text(node: &QueueDescription, space: u64) -> String {
    let percent = |point: u64| (point as f64 / space as f64 * 100_000.0).round() / 1000.0;
    let [from, to] = node.hash_range.map(percent);
    if space == 0 { "any".to_owned() } else { format!("from {from}% to {to}%") }
}

fn origin(node: &QueueDescription) -> String {
    match node.parents[..] {
        [parent] => format!("split from {parent}"),
        [one, other] => format!("merged from {one} and {other}"),
        _ => String::new(),
    }
}
