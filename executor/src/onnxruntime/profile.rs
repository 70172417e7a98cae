//! A session's profile, in the layout that ONNX Runtime's tools read.
//!
//! That is a list of events in Chrome's trace format, with times in whole microseconds. Those of the category `Session` are
//! the session's start and its runs. Those of the category `Node` are kernels, each under the first node that it computes.

use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use oarlock_device::Place;
use oarlock_import::files::write_whole;
use oarlock_ir::{DType, Type};
use serde_json::{Value, json};

use super::{Reason, Status};
use crate::text::escape_json;
use crate::{Profile, Span};

/// Collects the times of a session and of its runs. Its clock starts when it is made.
#[derive(Debug)]
pub struct SessionProfile {
    prefix: PathBuf,
    /// Since 1970.
    start: Duration,
    /// When the session was ready, since the start.
    ready: OnceLock<Duration>,
    collector: Arc<Profile>,
}

impl SessionProfile {
    /// An empty profile, whose file's name will start with `prefix`.
    pub fn new(prefix: impl Into<PathBuf>) -> Self {
        let start = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { prefix: prefix.into(), start, ready: OnceLock::new(), collector: Arc::default() }
    }

    /// Notes that the model has been loaded and compiled.
    pub fn note_ready(&self) {
        self.ready.get_or_init(|| self.collector.elapsed());
    }

    /// What to [give each run](crate::RunOptions::profile).
    pub fn collector(&self) -> &Arc<Profile> {
        &self.collector
    }

    /// When it was made, in nanoseconds since 1970.
    pub fn start_nanoseconds(&self) -> u64 {
        self.start.as_nanos() as u64
    }

    /// Takes out what has been collected, writes it to a file that is named after the start, and gives that file's path.
    pub fn save(&self) -> Result<PathBuf, Status> {
        let mut events = Vec::new();
        if let Some(&ready) = self.ready.get() {
            events.push(event("Session", "session_initialization", Duration::ZERO..ready, 0, json!({})));
        }
        let runs = self.collector.take_runs();
        events.extend(self.collector.take_spans().iter().map(kernel_event));
        events.extend(runs.into_iter().map(|run| event("Session", "model_run", run, 0, json!({}))));
        let lines: Vec<String> = events.iter().map(|event| escape_json(&event.to_string())).collect();

        let mut name = self.prefix.clone().into_os_string();
        name.push(format!("_{}.json", timestamp(self.start)));
        let path = PathBuf::from(name);
        match write_whole(&path, |file| writeln!(file, "[\n{}\n]", lines.join(",\n"))) {
            Ok(()) => Ok(path),
            Err(cause) => Err(Status::new(Reason::Other, format!("cannot write {path:?}: {cause}"))),
        }
    }
}

fn event(category: &str, name: &str, time: Range<Duration>, thread: usize, arguments: Value) -> Value {
    let start = time.start.as_micros() as u64;
    json!({
        "cat": category,
        "pid": std::process::id(),
        "tid": thread,
        "dur": time.end.as_micros() as u64 - start,
        "ts": start,
        "ph": "X",
        "name": name,
        "args": arguments,
    })
}

fn kernel_event(span: &Span) -> Value {
    let step = &span.step;
    let first = step.sources.first();
    let name = first.map_or(step.operation, |source| source.name());
    let result_bytes = step.result.as_ref().and_then(|ty| Some(ty.element_count()? * ty.dtype().size()));
    let arguments = json!({
        "op_name": first.map_or(step.operation, |source| source.operator()),
        "provider": if matches!(step.place, Place::Cuda(_)) { "CUDAExecutionProvider" } else { "CPUExecutionProvider" },
        "output_size": result_bytes.unwrap_or(0).to_string(),
        "output_type_shape": Vec::from_iter(step.result.as_ref().map(type_and_shape)),
        "nodes": Vec::from_iter(step.sources.iter().map(|source| source.name())),
    });
    event("Node", &format!("{name}_kernel_time"), span.start..span.start + span.duration, span.thread, arguments)
}

/// Such as `{"float": [2, 3]}`.
fn type_and_shape(ty: &Type) -> Value {
    let name = match ty.dtype() {
        DType::F32 => "float".into(),
        DType::F64 => "double".into(),
        DType::BF16 => "bfloat16".into(),
        DType::Char | DType::PackedChar => "string".into(),
        other => match other.name().split_at(1) {
            ("f", rest) => format!("float{rest}"),
            ("i", rest) => format!("int{rest}"),
            ("u", rest) => format!("uint{rest}"),
            _ => other.name().to_owned(),
        },
    };
    json!({ name: ty.shape().unwrap_or_default() })
}

/// A time since 1970 in UTC, such as `2024-02-29_23-59-01_000000500`, which ends with its nanoseconds.
fn timestamp(time: Duration) -> String {
    const DAY: u64 = 24 * 60 * 60;
    let mut days = time.as_secs() / DAY;
    let mut year = 1970_u64;
    let mut month = 1;
    loop {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = match month {
            2 => 28 + u64::from(is_leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            break;
        }
        days -= length;
        year += month / 12;
        month = month % 12 + 1;
    }
    let seconds = time.as_secs() % DAY;
    let clock = format!("{:02}-{:02}-{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{:02}_{clock}_{:09}", days + 1, time.subsec_nanos())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_follows_the_calendar() {
        assert_eq!(timestamp(Duration::ZERO), "1970-01-01_00-00-00_000000000");
        assert_eq!(timestamp(Duration::new(1_709_251_141, 500)), "2024-02-29_23-59-01_000000500");
        assert_eq!(timestamp(Duration::from_secs(1_798_761_599)), "2026-12-31_23-59-59_000000000");
    }
}
