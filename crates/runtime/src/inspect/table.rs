//! A profile as a table, with the costliest kernel first.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use serde::Serialize;

use super::printable;

#[derive(Clone, Debug, Serialize)]
pub struct Table {
    pub program: String,
    pub runs: u64,
    pub peak_flops: Option<f64>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub label: String,
    pub source: String,
    /// For one call.
    pub flops: u64,
    pub bytes: u64,
    /// Over all runs.
    pub calls: u64,
    pub seconds: f64,
}

/// A label without the `(2/3)` of a launch that does only a part of its op.
pub(super) fn whole_of(label: &str) -> Option<&str> {
    let (whole, part) = label.strip_suffix(')')?.rsplit_once(" (")?;
    part.split('/').all(|number| number.parse::<u32>().is_ok()).then_some(whole)
}

/// Nothing tells how much of an op each of its launches does, so all are given the op's own speed.
pub(super) fn share_work(rows: &mut [Row]) {
    let keyed = rows
        .iter_mut()
        .filter_map(|row| Some(((whole_of(&row.label)?.to_owned(), row.flops, row.bytes), row)));
    for ((_, flops, bytes), parts) in keyed.into_group_map() {
        let seconds: f64 = parts.iter().map(|part| part.seconds).sum();
        let calls: f64 = parts.iter().map(|part| part.calls as f64).sum();
        for part in parts.into_iter().filter(|_| seconds > 0.0) {
            let weight = part.seconds / seconds * calls / part.calls as f64;
            [part.flops, part.bytes] = [flops, bytes].map(|it| (it as f64 * weight).round() as u64);
        }
    }
}

impl Table {
    /// Commands that do the same work share a row.
    pub(super) fn new(program: &str, runs: u64, rows: impl IntoIterator<Item = Row>) -> Self {
        let mut merged = BTreeMap::new();
        for row in rows {
            let empty = Row { calls: 0, seconds: 0.0, ..row.clone() };
            let sum = merged.entry((row.label, row.flops, row.bytes)).or_insert(empty);
            sum.calls = sum.calls.saturating_add(row.calls);
            sum.seconds += row.seconds;
        }
        let mut rows: Vec<_> = merged.into_values().collect();
        share_work(&mut rows);
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Self { program: program.into(), runs, peak_flops: None, rows }
    }

    /// In all commands, over all runs.
    pub fn seconds(&self) -> f64 {
        self.rows.iter().map(|row| row.seconds).sum()
    }
}

/// The precision, if there is one, is the most rows to show.
impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (runs, total) = (self.runs.max(1) as f64, self.seconds());
        let commands = self.rows.iter().map(|row| row.calls as f64).sum::<f64>() / runs;
        let (name, milliseconds) = (printable(&self.program), total / runs * 1e3);
        write!(f, "{name}: {milliseconds:.3} ms in {commands:.0} commands, mean of {runs} runs")?;
        if let Some(peak) = self.peak_flops {
            write!(f, "; the f32 peak is {:.0} GFLOP/s", peak / 1e9)?;
        }
        writeln!(f, "\n   ms/run  share  calls    us/call  GFLOP/s  peak    GB/s  kernel")?;
        let shown = f.precision().unwrap_or(usize::MAX).min(self.rows.len());
        for row in &self.rows[..shown] {
            let each = (row.seconds / row.calls as f64).max(1e-9);
            let (flops, bytes) = (row.flops as f64 / each, row.bytes as f64 / each);
            let peak =
                self.peak_flops.map_or("-".into(), |peak| format!("{:.0}%", flops / peak * 1e2));
            let line = format!(
                "{:9.3} {:5.1}% {:6.0} {:10.2} {:8.1} {peak:>5} {:7.1}  {}  {}",
                row.seconds / runs * 1e3,
                row.seconds / total * 1e2,
                row.calls as f64 / runs,
                each * 1e6,
                flops / 1e9,
                bytes / 1e9,
                printable(&row.label),
                printable(&row.source),
            );
            writeln!(f, "{}", line.trim_end())?;
        }
        if let rest @ [_, ..] = &self.rows[shown..] {
            let seconds: f64 = rest.iter().map(|row| row.seconds).sum();
            let (milliseconds, share) = (seconds / runs * 1e3, seconds / total * 1e2);
            writeln!(f, "{milliseconds:9.3} {share:5.1}% in {} more", rest.len())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_launches_of_an_op_have_one_speed() {
        let row = |label: &str, seconds| Row {
            label: label.into(),
            source: String::new(),
            flops: 500,
            bytes: 50,
            calls: 1,
            seconds,
        };
        let rows = [row("dot (1/2)", 1.0), row("dot (2/2)", 9.0), row("add", 2.0)];
        let work =
            Table::new("p", 1, rows).rows.iter().map(|it| (it.flops, it.bytes)).collect_vec();
        assert_eq!(work, [(900, 90), (500, 50), (100, 10)]);
    }
}
