//! What can go wrong while a program is built or changed.

use std::path::PathBuf;

/// Why an operation does not accept its operands.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RuleError {
    /// Wrong attributes, element types or number of operands: no input could make this work.
    #[error("{0}")]
    Type(String),
    /// Shapes or values that do not fit. This is a fault only if the instruction runs.
    #[error("{0}")]
    Size(String),
}

/// A failure to build, read or change a program.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An instruction's operands break its rule.
    #[error("cannot use {node}\n  {cause}")]
    #[non_exhaustive]
    Rule {
        /// The instruction, in the model's own names.
        node: String,
        /// The rule that is broken.
        cause: RuleError,
    },
    /// The builder was misused, or a constant's size is not that of its shape.
    #[error("{0}")]
    Malformed(String),
    /// An id belongs to another program. The text says where it was given.
    #[error("{0} belongs to another program")]
    ForeignId(String),
    /// An id names something that has been erased or rolled back. The text says where it was given.
    #[error("{0} has been erased")]
    ErasedId(String),
    /// An edit would leave the program invalid, and was not made.
    #[error("{0}")]
    Edit(String),
    /// A user's operation could not be computed.
    #[error("{0}")]
    Evaluation(String),
    /// A user's pass failed, or left a program that cannot be used.
    #[error("pass {name:?} failed: {cause}")]
    #[non_exhaustive]
    Pass {
        /// The pass's name.
        name: String,
        /// What went wrong in it.
        cause: Box<Error>,
    },
    /// A file cannot be read or written.
    #[error("cannot access {path:?}: {cause}")]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A text is not a valid program.
    #[error("line {line}, column {column}: {message}\n{excerpt}")]
    #[non_exhaustive]
    Parse {
        /// The line, counted from 1.
        line: usize,
        /// The character within the line, counted from 1.
        column: usize,
        /// What is wrong there.
        message: String,
        /// The line's text, and under it a mark at the column.
        excerpt: String,
    },
    /// A constant is too large to hold.
    #[error("not enough memory for a constant of {0} bytes")]
    OutOfMemory(usize),
}
