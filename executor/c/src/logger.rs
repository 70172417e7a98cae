//! The log that a program asks for through the interface. It is apart from the one that `OARLOCK_LOG` shows.

use std::ffi::{CString, c_char, c_int};
use std::io::Write;

use oarlock_executor::text::escape_lines;

use crate::pointers::{UserData, c_string};
use crate::status::{Result, Status};

/// `OrtLoggingLevel`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Severity {
    Verbose,
    Info,
    Warning,
    Error,
    Fatal,
}

impl Severity {
    pub fn from_level(level: c_int) -> Result<Self> {
        let all = [Self::Verbose, Self::Info, Self::Warning, Self::Error, Self::Fatal];
        let found = all.into_iter().find(|&severity| severity as c_int == level);
        found.ok_or_else(|| Status::invalid(format!("the log's severity is {level}, but must be from 0 to 4")))
    }
}

/// `OrtLoggingFunction`. Its strings are the category, the log's name, a place in the source, and the message.
pub type LoggingFunction = extern "C" fn(UserData, c_int, *const c_char, *const c_char, *const c_char, *const c_char);

/// A program's own function for messages.
#[derive(Clone, Copy)]
pub struct Sink {
    pub function: LoggingFunction,
    pub data: UserData,
}

#[derive(Clone)]
pub struct Logger {
    pub name: CString,
    /// The least that is shown.
    pub severity: Severity,
    /// Without one, messages go to standard error.
    pub sink: Option<Sink>,
}

impl Logger {
    pub fn log(&self, severity: Severity, message: impl FnOnce() -> String) {
        if severity < self.severity {
            return;
        }
        let Some(Sink { function, data }) = self.sink else {
            let line = format!("[{severity:?}:oarlock:{}] {}\n", self.name.to_string_lossy(), message());
            // There is nowhere to report a failure.
            let _ = std::io::stderr().write_all(escape_lines(&line).as_bytes());
            return;
        };
        let message = c_string(message());
        function(data, severity as c_int, c"oarlock".as_ptr(), self.name.as_ptr(), c"".as_ptr(), message.as_ptr());
    }
}
