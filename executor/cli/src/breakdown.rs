//! `oarlock bench --by-operation`: the times of kernels, added up by operation and by node.

use std::time::Duration;

use indexmap::IndexMap;
use oarlock_executor::{Ceilings, Span, Step};
use serde_json::{Value, json};

use crate::output;
use crate::steps::{node_name, reference_kernels_text, result_text};
use crate::units::milliseconds;

/// How many nodes the text shows. JSON has them all.
const SHOWN_NODES: usize = 25;

#[derive(Clone, Default)]
struct Total {
    calls: u64,
    /// How many of the calls were of reference kernels.
    reference_calls: u64,
    time: Duration,
    operations: f64,
    bytes: f64,
}

impl Total {
    fn of(span: &Span) -> Self {
        Self {
            calls: 1,
            reference_calls: span.step.is_reference.into(),
            time: span.duration,
            operations: span.step.operations as f64,
            bytes: span.step.bytes as f64,
        }
    }

    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.reference_calls += other.reference_calls;
        self.time += other.time;
        self.operations += other.operations;
        self.bytes += other.bytes;
    }

    /// Thousands of millions a second.
    fn rate(&self, count: f64) -> f64 {
        count / self.time.as_nanos().max(1) as f64
    }
}

/// Each node in its fastest run, which a busy machine disturbs least. A row's key is the text of its first columns.
#[derive(Default)]
pub struct Breakdown {
    runs: u32,
    operations: IndexMap<[String; 1], Total>,
    nodes: IndexMap<[String; 3], Total>,
    /// The reference kernels of the last run.
    slow_steps: Vec<Step>,
}

fn slowest_first<K>(totals: &IndexMap<K, Total>) -> Vec<(&K, &Total)> {
    let mut rows: Vec<_> = totals.iter().collect();
    rows.sort_by_key(|(_, total)| std::cmp::Reverse(total.time));
    rows
}

impl Breakdown {
    pub fn add_run(&mut self, spans: Vec<Span>) {
        self.runs += 1;
        let mut nodes = IndexMap::<[String; 3], Total>::new();
        for span @ Span { step, .. } in &spans {
            nodes
                .entry([node_name(step).into(), step.operation.into(), result_text(step)])
                .or_default()
                .add(&Total::of(span));
        }
        self.operations.clear();
        for (key, total) in nodes {
            let operation = self.operations.entry([key[1].clone()]).or_default();
            let best = self.nodes.entry(key).or_insert_with(|| total.clone());
            if total.time < best.time {
                *best = total;
            }
            operation.add(best);
        }
        self.slow_steps = spans.into_iter().map(|span| span.step).filter(|step| step.is_reference).collect();
    }

    fn table<const KEYS: usize>(&self, titles: [&str; KEYS], rows: &[(&[String; KEYS], &Total)]) -> String {
        let whole: Duration = self.operations.values().map(|total| total.time).sum();
        let header = titles.into_iter().chain(["calls", "ms", "share", "GFLOP/s", "GB/s"]).map(String::from).collect();
        let row = |&(key, total): &(&[String; KEYS], &Total)| {
            let figures = [
                total.calls.to_string(),
                format!("{:.3}", milliseconds(total.time)),
                format!("{:.1}%", 100.0 * total.time.div_duration_f64(whole)),
                format!("{:.1}", total.rate(total.operations)),
                format!("{:.1}", total.rate(total.bytes)),
            ];
            [&key[..], &figures].concat()
        };
        output::table(&Vec::from_iter([header].into_iter().chain(rows.iter().map(row))), KEYS)
    }

    pub fn to_text(&self, ceilings: &Ceilings) -> String {
        let Ceilings { instruction_set, gigaflops, gigabytes, .. } = ceilings;
        let mut nodes = slowest_first(&self.nodes);
        nodes.truncate(SHOWN_NODES);
        format!(
            "\nOne core can do {gigaflops:.1} GFLOP/s with {instruction_set}, and read {gigabytes:.1} GB/s from memory.\n\
             \nBy operation, with each node in the fastest of {} runs:\n{}\nThe slowest {} of {} nodes:\n{}{}",
            self.runs,
            self.table(["operation"], &slowest_first(&self.operations)),
            nodes.len(),
            self.nodes.len(),
            self.table(["node", "operation", "result"], &nodes),
            reference_kernels_text(&self.slow_steps),
        )
    }

    fn rows_json<const KEYS: usize>(titles: [&str; KEYS], totals: &IndexMap<[String; KEYS], Total>) -> Value {
        let row = |(key, total): (&[String; KEYS], &Total)| {
            let mut row = json!({
                "calls": total.calls,
                "reference_calls": total.reference_calls,
                "ms": milliseconds(total.time),
                "gigaflops": total.rate(total.operations),
                "gigabytes_per_second": total.rate(total.bytes),
            });
            titles.into_iter().zip(key).for_each(|(title, text)| row[title] = text.as_str().into());
            row
        };
        slowest_first(totals).into_iter().map(row).collect()
    }

    pub fn to_json(&self, ceilings: &Ceilings) -> Value {
        let Ceilings { instruction_set, gigaflops, gigabytes, .. } = ceilings;
        json!({
            "ceilings": { "instruction_set": instruction_set, "gigaflops": gigaflops, "gigabytes_per_second": gigabytes },
            "operations": Self::rows_json(["operation"], &self.operations),
            "nodes": Self::rows_json(["node", "operation", "result"], &self.nodes),
        })
    }
}
