//! The results as tables, as JSON, and as a chart.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use serde_json::{Value, json};

use crate::contenders::Who;
use crate::results::{Measure, Results, Spread};
use crate::targets::Verdict;

/// Three significant digits.
fn short(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(1e-3).log10().floor()).max(0.0);
    format!("{value:.*}", decimals as usize)
}

fn cell(Spread { median, low, high }: Spread) -> String {
    if low == high {
        short(median)
    } else {
        format!("{} ({}–{})", short(median), short(low), short(high))
    }
}

/// Prints Markdown.
pub fn print(results: &Results, verdicts: &[Verdict]) {
    println!("| Work | Unit | lastword | Others |\n| --- | --- | --- | --- |");
    for &measure in Measure::ALL.iter().filter(|measure| !results.row(**measure).is_empty()) {
        let own = results.get(measure, Who::Lastword).map(cell).unwrap_or_default();
        let others = results.row(measure).into_iter().filter(|(who, _)| *who != Who::Lastword);
        let others: Vec<_> =
            others.map(|(who, spread)| format!("{} {}", who.name(), cell(spread))).collect();
        println!("| {} | {} | {own} | {} |", measure.title(), measure.unit(), others.join("; "));
    }
    println!("\n| # | Target | Wanted | Measured | |\n| --- | --- | --- | --- | --- |");
    for Verdict { number, what, wanted, outcome } in verdicts {
        let (figure, word) = outcome.map_or((String::new(), "not measured"), |(figure, met)| {
            (short(figure), if met { "met" } else { "**missed**" })
        });
        println!("| {number} | {what} | {wanted} | {figure} | {word} |");
    }
}

pub fn json(machine: &str, scale: f64, results: &Results, verdicts: &[Verdict]) -> Value {
    let measured = Measure::ALL.iter().flat_map(|measure| {
        results.row(*measure).into_iter().map(|(who, Spread { median, low, high })| {
            json!({"work": measure.title(), "unit": measure.unit(), "contender": who.name(), "median": median, "low": low, "high": high})
        })
    });
    let targets = verdicts.iter().map(|Verdict { number, what, wanted, outcome }| {
        let (measured, met) = outcome.unzip();
        json!({"number": number, "target": what, "wanted": wanted, "measured": measured, "met": met})
    });
    json!({"machine": machine, "scale": scale, "results": measured.collect::<Vec<_>>(), "targets": targets.collect::<Vec<_>>()})
}

/// One panel of bars for each headline rate.
pub fn chart(path: &Path, results: &Results) -> Result<()> {
    use Measure::*;
    const PANELS: [Measure; 9] = [
        AppendBatched,
        AppendSingle,
        SyncedSixteen,
        Batches64,
        GetBefore,
        GetAfter,
        ScanBefore,
        ScanAfter,
        Read,
    ];
    const LABELS: i32 = 80;
    const LONGEST: f64 = 230.0;
    let area = SVGBackend::new(path, (760, 750)).into_drawing_area();
    area.fill(&WHITE)?;
    for (panel, measure) in area.split_evenly((5, 2)).iter().zip(PANELS) {
        let is_engine = |(who, _): &(Who, Spread)| !matches!(who, Who::Bare | Who::BareMapped);
        let row: Vec<_> = results.row(measure).into_iter().filter(is_engine).collect();
        let most = row.iter().map(|(_, spread)| spread.median).fold(f64::MIN_POSITIVE, f64::max);
        panel.draw(&Text::new(
            format!("{} ({})", measure.title(), measure.unit()),
            (10, 10),
            ("sans-serif", 18),
        ))?;
        for ((who, spread), top) in row.into_iter().zip((34..).step_by(22)) {
            let right = LABELS + (spread.median / most * LONGEST).max(1.0) as i32;
            let colour =
                if who == Who::Lastword { RGBColor(31, 111, 178) } else { RGBColor(170, 176, 184) };
            panel.draw(&Text::new(who.name(), (10, top + 3), ("sans-serif", 15)))?;
            panel.draw(&Rectangle::new([(LABELS, top), (right, top + 16)], colour.filled()))?;
            panel.draw(&Text::new(
                short(spread.median),
                (right + 6, top + 3),
                ("sans-serif", 15),
            ))?;
        }
    }
    Ok(area.present()?)
}
