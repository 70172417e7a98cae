//! Saves the times of kernels as a trace that Perfetto opens.

use std::io::{self, Write};
use std::path::Path;

use oarlock_import::files::write_whole;
use serde_json::{Value, json};

use super::text::escape_json;
use crate::Span;

/// Writes the spans of a [`Profile`](crate::Profile) in Chrome's trace format, whole or not at all. If `path` is a
/// link, the file that it leads to is written.
pub fn save_trace(path: impl AsRef<Path>, spans: &[Span]) -> io::Result<()> {
    let path = path.as_ref();
    let trace = json!({ "traceEvents": spans.iter().map(event).collect::<Vec<_>>() });
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    write_whole(&target, |file| file.write_all(escape_json(&trace.to_string()).as_bytes()))
}

/// A "complete" event, whose times are in microseconds.
fn event(span: &Span) -> Value {
    let step = &span.step;
    json!({
        "name": step.operation,
        "ph": "X",
        "pid": 0,
        "tid": span.thread,
        "ts": span.start.as_secs_f64() * 1e6,
        "dur": span.duration.as_secs_f64() * 1e6,
        "args": {
            "nodes": step.sources.iter().map(|source| source.name()).collect::<Vec<_>>(),
            "result": step.result.as_ref().map(ToString::to_string).unwrap_or_default(),
            "operations": step.operations,
            "bytes": step.bytes,
            "chunks": step.chunks,
        },
    })
}
