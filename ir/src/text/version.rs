//! The versions of the format, and what each may hold.

use super::literal::Literal;
use super::scanner::{Result, Scanner};

/// A change that an older reader would misread needs a new version.
#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    /// It has no `end` line, and only the operations in [`FIRST_OPERATIONS`].
    First,
    /// It closes with an `end` line.
    Second,
}

/// The operations of version 1. This list never grows, so that any reader of that version can read any such file.
const FIRST_OPERATIONS: &str = "constant formula neg abs sign not is_nan floor ceil round reciprocal sqrt exp log sin cos \
    tan asin acos atan sinh cosh tanh asinh acosh atanh erf sigmoid softplus silu hard_swish gelu gelu_tanh add sub mul div \
    rem mod pow min max prelu equal less less_or_equal and or xor shift_left shift_right select shape squeeze unsqueeze \
    slice expand tile range non_zero dynamic_quantize lookup text_lower text_upper text_format text_automaton cast bit_cast \
    text_parse text_split reshape transpose flatten concat gather gather_elements split pad gather_nd scatter_elements \
    scatter_nd random reduce arg_reduce cum_sum top_k softmax normalize matmul matmul_integer matmul_4bit attention conv \
    pool resize if loop load store assert custom";

impl Version {
    /// The version that is written.
    pub const LATEST: Self = Self::Second;

    /// The names of the operations that this version has, unless it has all.
    pub fn operations(self) -> Option<impl Iterator<Item = &'static str>> {
        (self == Self::First).then(|| FIRST_OPERATIONS.split(' '))
    }

    /// Whether a program closes with an `end` line.
    pub fn has_end(self) -> bool {
        self != Self::First
    }

    /// Reads the line with which a program starts.
    pub fn read_line(scanner: &mut Scanner<'_>) -> Result<Self> {
        if !scanner.eat_word("oarlock") {
            return Err(scanner.expected(&format!("`oarlock {}`, with which a program starts", Self::LATEST.text())));
        }
        let version = Self::read(scanner)?;
        scanner.end_line()?;
        Ok(version)
    }
}

impl Literal for Version {
    fn write(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::First => "1",
            Self::Second => "2",
        })
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        let place = *scanner;
        match scanner.word("the version of the format", Some)? {
            "1" => Ok(Self::First),
            "2" => Ok(Self::Second),
            other => Err(place.error(format!(
                "this is version {other:.40} of the format, and this Oarlock reads versions 1 to {}: \
                 upgrade Oarlock, or save the model again with this one",
                Self::LATEST.text()
            ))),
        }
    }
}
