//! Writes a program as text.

use std::fmt::{self, Display, Formatter};

use indexmap::IndexMap;
use slotmap::SecondaryMap;

use super::literal::{Literal, commas, write_elements};
use super::version::Version;
use super::{attributes, scanner};
use crate::{Constant, Custom, Fact, Instruction, Op, Program, Region, ValueId};

/// The text form. A constant of more than 64 elements is shown by the offset at which
/// [`save`](Program::save) would store it, and no weights are read. `{:#}` spells out every constant that is in memory.
impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_program(self, &offsets(self), None, f)
    }
}

/// Where in the weights file each large constant lies, in rising order. One that is used twice is stored once.
pub fn offsets(program: &Program) -> IndexMap<&Constant, u64> {
    const ALIGNMENT: u64 = 64;
    let defaults = program.inputs().iter().filter_map(|input| input.default.as_ref());
    let constants = program.walk().into_iter().filter_map(|id| match program.instruction(id).op() {
        Op::Constant(constant) => Some(constant),
        _ => None,
    });
    let mut offsets = IndexMap::new();
    let mut end = 0_u64;
    for constant in defaults.chain(constants).filter(|constant| constant.element_count() > Fact::SMALL) {
        offsets.entry(constant).or_insert_with(|| {
            let offset = end.next_multiple_of(ALIGNMENT);
            end = offset + constant.byte_count() as u64;
            offset
        });
    }
    offsets
}

pub fn write_program(
    program: &Program,
    offsets: &IndexMap<&Constant, u64>,
    weights: Option<&str>,
    f: &mut Formatter<'_>,
) -> fmt::Result {
    writeln!(f, "oarlock {}", Version::LATEST.text())?;
    weights.map_or(Ok(()), |name| writeln!(f, "weights {name:?}"))?;
    let mut printer = Printer { program, offsets, numbers: SecondaryMap::new() };
    for input in program.inputs() {
        printer.define(&[input.value]);
        write!(f, "input {} {:?}: {}", printer.names(&[input.value]), input.name, program.ty(input.value))?;
        if let Some(default) = &input.default {
            f.write_str(" =")?;
            printer.constant(default, f)?;
        }
        writeln!(f)?;
    }
    printer.instructions(program.region(program.root()), 0, f)?;
    for output in program.outputs() {
        writeln!(f, "output {} {:?}", printer.names(&[output.value]), output.name)?;
    }
    writeln!(f, "end")
}

struct Printer<'a> {
    program: &'a Program,
    offsets: &'a IndexMap<&'a Constant, u64>,
    /// Values are numbered as they are met, so that the text does not depend on how the program was made.
    numbers: SecondaryMap<ValueId, usize>,
}

impl Printer<'_> {
    fn define(&mut self, values: &[ValueId]) {
        for &value in values {
            self.numbers.insert(value, self.numbers.len());
        }
    }

    /// A program that a builder has not finished may use a value that is nowhere in sight.
    fn name(&self, value: ValueId) -> String {
        self.numbers.get(value).map_or_else(|| "%?".into(), |number| format!("%{number}"))
    }

    fn names(&self, values: &[ValueId]) -> impl Display {
        commas(values.iter().map(|&value| self.name(value)))
    }

    fn typed_names(&self, values: &[ValueId]) -> impl Display {
        commas(values.iter().map(|&value| format!("{}: {}", self.name(value), self.program.ty(value))))
    }

    fn constant(&self, constant: &Constant, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, " {} ", constant.ty())?;
        match self.offsets.get(constant) {
            Some(offset) if !(f.alternate() && constant.bytes().is_some()) => write!(f, "at {offset}"),
            _ => write_elements(constant, f),
        }
    }

    fn instructions(&mut self, region: &Region, indent: usize, f: &mut Formatter<'_>) -> fmt::Result {
        region.instructions().iter().try_for_each(|&id| self.instruction(self.program.instruction(id), indent, f))
    }

    fn instruction(&mut self, instruction: &Instruction, indent: usize, f: &mut Formatter<'_>) -> fmt::Result {
        let op = instruction.op();
        let results = instruction.results();
        self.define(results);
        write!(f, "{:indent$}", "")?;
        match op {
            Op::Constant(_) => write!(f, "{} = ", self.names(results))?,
            _ if results.is_empty() => {}
            _ => write!(f, "{} = ", self.typed_names(results))?,
        }
        f.write_str(op.name())?;
        if !instruction.operands().is_empty() {
            write!(f, " {}", self.names(instruction.operands()))?;
        }
        match op {
            Op::Constant(constant) => self.constant(constant, f)?,
            Op::Formula(formula) => write!(f, " {}", formula.text())?,
            Op::Custom(call) => {
                // With its results' types written out, a call can be read back without its definition.
                let results = results.iter().map(|&result| self.program.ty(result).clone()).collect();
                f.write_str(&attributes::text(&Custom { results, ..(**call).clone() }.into()))?;
            }
            _ => f.write_str(&attributes::text(op))?,
        }
        for (position, source) in instruction.sources().iter().enumerate() {
            write!(f, "{} @{:?}", if position == 0 { " " } else { "" }, source.name())?;
            match source.operator() {
                plain if !plain.is_empty() && plain.chars().all(scanner::is_word) => write!(f, "({plain})")?,
                other => write!(f, "({other:?})")?,
            }
        }
        for (position, &region) in instruction.regions().iter().enumerate() {
            f.write_str(if position == 0 { " " } else { " else " })?;
            self.region(self.program.region(region), indent, f)?;
        }
        writeln!(f)
    }

    fn region(&mut self, region: &Region, indent: usize, f: &mut Formatter<'_>) -> fmt::Result {
        self.define(region.parameters());
        if !region.parameters().is_empty() {
            write!(f, "({}) ", self.typed_names(region.parameters()))?;
        }
        writeln!(f, "{{")?;
        self.instructions(region, indent + 2, f)?;
        let space = if region.results().is_empty() { "" } else { " " };
        write!(f, "{:indent$}  yield{space}{}\n{:indent$}}}", "", self.names(region.results()), "")
    }
}
