//! Describes kernels in the model's names, and saves their times as a trace for Perfetto.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use oarlock_executor::{Span, Step};
use serde_json::json;

use crate::output;
use crate::units::milliseconds;

/// The names of the nodes that a kernel computes.
pub fn node_names(step: &Step) -> Vec<&str> {
    step.sources.iter().map(|source| source.name()).collect()
}

/// The name of the first node that a kernel computes.
pub fn node_name(step: &Step) -> &str {
    step.sources.first().map_or("", |source| source.name())
}

pub fn result_text(step: &Step) -> String {
    step.result.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// Writes spans in Chrome's trace format.
pub fn write_trace(path: &Path, spans: &[Span]) -> Result<()> {
    let event = |Span { step, thread, start, duration, .. }: &Span| {
        json!({
            "name": step.operation,
            "ph": "X",
            "pid": 0,
            "tid": thread,
            "ts": milliseconds(*start) * 1e3,
            "dur": milliseconds(*duration) * 1e3,
            "args": { "nodes": node_names(step), "result": result_text(step), "operations": step.operations, "bytes": step.bytes },
        })
    };
    let trace = json!({ "traceEvents": spans.iter().map(event).collect::<Vec<_>>() });
    output::write_whole(path, |file| Ok(file.write_all(output::json_text(&trace).as_bytes())?))
}
