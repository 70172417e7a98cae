//! The `.oar` text form, which prints and parses back to the same program. `docs/text-form.md` describes it.

mod attributes;
mod file;
mod formula;
mod literal;
mod parser;
mod printer;
mod scanner;
mod version;
