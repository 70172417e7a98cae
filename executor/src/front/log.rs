//! Shows Oarlock's `tracing` events on standard error, for programs that have no subscriber of their own.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::time::Instant;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use super::text::escape_line;

/// Shows the log on standard error from now on, if the environment variable `OARLOCK_LOG` is `warn`, `info` or `debug`.
///
/// The command and the Python package call this. It does nothing in a process that has a `tracing` subscriber already,
/// which gets the same events.
pub fn show_log() {
    let Some(setting) = std::env::var_os("OARLOCK_LOG").filter(|setting| !setting.is_empty()) else { return };
    match setting.to_string_lossy().trim().parse() {
        Ok(level) => _ = tracing::subscriber::set_global_default(Printer { level, start: Instant::now() }),
        Err(_) => print_line(&format!("note: OARLOCK_LOG is {setting:?}, but must be off, warn, info or debug")),
    }
}

fn print_line(line: &str) {
    // One write, so that the lines of several threads or processes do not mix. There is nowhere to report a failure.
    let _ = std::io::stderr().write_all((escape_line(line) + "\n").as_bytes());
}

/// Prints a line for each event. Oarlock has no spans, and so this keeps no state.
struct Printer {
    level: LevelFilter,
    start: Instant,
}

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level && metadata.target().starts_with("oarlock")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        let mut fields = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let seconds = self.start.elapsed().as_secs_f64();
        let level = event.metadata().level().as_str().to_ascii_lowercase();
        print_line(&format!("oarlock {seconds:.3}s {level}: {message}{fields}"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
