//! Reads a program from text, through a [`Builder`], so that what is read obeys every rule.

use std::str::FromStr;

use indexmap::{IndexMap, IndexSet};

use super::attributes;
use super::literal::{Literal, read_elements};
use super::scanner::{Result, Scanner};
use super::version::Version;
use crate::rules::check_limits;
use crate::{Builder, Constant, Definitions, Error, Formula, Op, Program, RegionId, Source, Type, ValueId, WeightFile};

impl Program {
    /// Reads the text form. A text that refers to a weights file needs [`open`](Self::open) instead.
    ///
    /// ```
    /// let program = oarlock_ir::Program::parse(
    ///     "oarlock 2
    ///      input %x: f32[?, 2]
    ///      %offsets = constant f32[2] [1.5, -1.5]
    ///      %y = add %x, %offsets
    ///      output %y
    ///      end",
    /// )?;
    /// assert_eq!(program.ty(program.outputs()[0].value).to_string(), "f32[?, 2]");
    /// # Ok::<(), oarlock_ir::Error>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self> {
        parse(text, Origin::Text, None)
    }

    /// Reads the text form, in which every `custom` instruction must have one of these definitions and obey it.
    pub fn parse_with(text: &str, definitions: &Definitions) -> Result<Self> {
        parse(text, Origin::Text, Some(definitions))
    }
}

impl FromStr for Program {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

/// Reads the name of the weights file if that comes next, with the place where it stands.
pub fn weights_line<'a>(scanner: &mut Scanner<'a>) -> Result<Option<(Scanner<'a>, String)>> {
    if !scanner.eat_word("weights") {
        return Ok(None);
    }
    let named = (*scanner, scanner.string()?);
    scanner.end_line().map(|()| Some(named))
}

/// Where a text came from.
pub enum Origin {
    Text,
    /// A file, and the weights file that it names.
    File(Option<WeightFile>),
}

pub fn parse(text: &str, origin: Origin, definitions: Option<&Definitions>) -> Result<Program> {
    let mut scanner = Scanner::new(text);
    let is_file = matches!(origin, Origin::File(_));
    let version = Version::read_line(&mut scanner)?;
    let weights = match (weights_line(&mut scanner)?, origin) {
        (None, _) => None,
        (Some(_), Origin::File(Some(weights))) => Some(weights),
        (Some((place, _)), _) => return Err(place.error("a program with a weights file must be opened by its path")),
    };
    let builder = Builder::new();
    let blanks = attributes::blanks();
    let allowed = version.operations().map(IndexSet::from_iter);
    let values = IndexMap::new();
    let stored = IndexMap::new();
    let mut parser = Parser { scanner, builder, blanks, allowed, definitions, weights, values, stored };
    let mut inputs = IndexSet::new();
    let mut outputs = IndexSet::new();
    while parser.scanner.peek().is_some() && parser.scanner.peek_word() != "end" {
        if parser.scanner.eat_word("input") {
            parser.input(&mut inputs)?;
        } else if parser.scanner.eat_word("output") {
            let (value, name) = parser.used_name()?;
            let name = parser.public_name(name, &mut outputs, "outputs")?;
            parser.builder.output(name, value);
        } else {
            parser.instruction()?;
        }
        parser.scanner.end_line()?;
    }
    // Outputs come last, so a file of version 1 that was cut short between two lines has none.
    if is_file && outputs.is_empty() {
        return Err(parser.scanner.expected("an `output` line"));
    }
    end(&mut parser.scanner, version)?;
    parser.builder.finish()
}

/// Reads what follows the last statement.
fn end(scanner: &mut Scanner<'_>, version: Version) -> Result<()> {
    if !version.has_end() {
        return match scanner.peek() {
            Some(_) => Err(scanner.error("version 1 of the format has no `end` line: start with `oarlock 2`")),
            None => Ok(()),
        };
    }
    if !scanner.eat_word("end") {
        return Err(scanner.expected("`end`, with which a program closes"));
    }
    scanner.end_line()?;
    match scanner.peek() {
        Some(_) => Err(scanner.expected("nothing after `end`")),
        None => Ok(()),
    }
}

/// A value's name, and where it stands.
type Name<'a> = (&'a str, Scanner<'a>);

struct Parser<'a> {
    scanner: Scanner<'a>,
    builder: Builder,
    blanks: IndexMap<&'static str, Op>,
    /// The operations that the text's version has, unless it has all.
    allowed: Option<IndexSet<&'static str>>,
    /// `None` if custom calls are left without definitions.
    definitions: Option<&'a Definitions>,
    weights: Option<WeightFile>,
    /// The values in sight, those of the innermost region last.
    values: IndexMap<&'a str, ValueId>,
    /// The constants in the weights file, so that one that is named twice is still one.
    stored: IndexMap<(u64, Type), Constant>,
}

fn name<'a>(scanner: &mut Scanner<'a>) -> Result<Name<'a>> {
    let place = *scanner;
    if !scanner.eat('%') {
        return Err(scanner.expected("a value such as `%x`"));
    }
    Ok((scanner.word("the value's name", Some)?, place))
}

/// A type that is taken on trust, rather than compared with one that a rule gives.
fn declared_type(scanner: &mut Scanner<'_>) -> Result<Type> {
    let place = *scanner;
    let ty = Type::read(scanner)?;
    check_limits(&ty).map_err(|cause| place.error(cause))?;
    Ok(ty)
}

impl<'a> Parser<'a> {
    fn define(&mut self, (name, place): Name<'a>, value: ValueId) -> Result<()> {
        self.values.insert(name, value).map_or(Ok(()), |_| Err(place.error(format!("%{name} is defined twice"))))
    }

    fn used_name(&mut self) -> Result<(ValueId, Name<'a>)> {
        let (name, place) = name(&mut self.scanner)?;
        let value = self.values.get(name).ok_or_else(|| place.error(format!("%{name} is not defined here")))?;
        Ok((*value, (name, place)))
    }

    /// Any number of items that start with a value's name, with commas between them.
    fn value_list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while if items.is_empty() { self.scanner.peek() == Some('%') } else { self.scanner.eat(',') } {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn operands(&mut self) -> Result<Vec<ValueId>> {
        self.value_list(|parser| Ok(parser.used_name()?.0))
    }

    /// The name of an input or output, which is that of its value unless another comes next.
    fn public_name(&mut self, (own, place): Name<'a>, taken: &mut IndexSet<String>, kind: &str) -> Result<String> {
        let name = if self.scanner.peek() == Some('"') { self.scanner.string()? } else { own.into() };
        if taken.insert(name.clone()) { Ok(name) } else { Err(place.error(format!("two {kind} are named {name:?}"))) }
    }

    fn input(&mut self, taken: &mut IndexSet<String>) -> Result<()> {
        let own = name(&mut self.scanner)?;
        let public = self.public_name(own, taken, "inputs")?;
        self.scanner.expect(':')?;
        let ty = declared_type(&mut self.scanner)?;
        let default = if self.scanner.eat('=') { Some(self.constant()?) } else { None };
        if let Some(default) = default.as_ref().filter(|default| !ty.covers(&default.ty())) {
            return Err(own.1.error(format!("this input is {ty}, but its default is {}", default.ty())));
        }
        let value = self.builder.add_input(public, ty, default);
        self.define(own, value)
    }

    fn constant(&mut self) -> Result<Constant> {
        let place = self.scanner;
        let ty = declared_type(&mut self.scanner)?;
        let shape = ty.shape().ok_or_else(|| place.error("every size of a constant must be given"))?;
        if !self.scanner.eat_word("at") {
            return read_elements(ty.dtype(), &shape, &mut self.scanner);
        }
        let key = (u64::read(&mut self.scanner)?, ty);
        if let Some(constant) = self.stored.get(&key) {
            return Ok(constant.clone());
        }
        let file = (self.weights.as_ref())
            .ok_or_else(|| place.error("this constant lies in a weights file, but no `weights` line names one"))?;
        let constant = Constant::from_file(key.1.dtype(), &shape, file, key.0).map_err(|cause| place.error(cause))?;
        self.stored.insert(key, constant.clone());
        Ok(constant)
    }

    fn instruction(&mut self) -> Result<()> {
        let names = self.value_list(|Self { scanner, .. }| {
            Ok((name(scanner)?, if scanner.eat(':') { Some(Type::read(scanner)?) } else { None }))
        })?;
        if !names.is_empty() {
            self.scanner.expect('=')?;
        }
        let place = self.scanner;
        let (op, operands) = self.operation()?;
        let sources = self.sources()?;
        let mut regions = Vec::new();
        if matches!(op, Op::If | Op::Loop) {
            regions.push(self.region()?);
        }
        if op == Op::If {
            self.scanner.word("`else`", |word| (word == "else").then_some(()))?;
            regions.push(self.region()?);
        }
        self.builder.set_sources(sources);
        let operation = op.name();
        let results = self.builder.push(op, &operands, &regions).map(<[_]>::to_vec).map_err(|error| match error {
            Error::Rule { cause, .. } => place.error(cause),
            other => place.error(other),
        })?;
        if results.len() != names.len() {
            return Err(place.error(format!("{operation} has {} results here, not {}", results.len(), names.len())));
        }
        for ((name, written), value) in names.into_iter().zip(results) {
            let inferred = self.builder.program().ty(value);
            if let Some(written) = written.filter(|written| written.meet(inferred).is_none()) {
                return Err(name.1.error(format!("%{} is written as {written}, but is {inferred}", name.0)));
            }
            self.define(name, value)?;
        }
        Ok(())
    }

    fn operation(&mut self) -> Result<(Op, Vec<ValueId>)> {
        let place = self.scanner;
        if self.scanner.eat_word("constant") {
            return Ok((Op::Constant(self.constant()?), Vec::new()));
        }
        if self.scanner.eat_word("formula") {
            let operands = self.operands()?;
            return Ok((Op::Formula(Formula::read(&mut self.scanner)?), operands));
        }
        let mut op = self.scanner.word("an operation", |word| self.blanks.get(word).cloned())?;
        if self.allowed.as_ref().is_some_and(|allowed| !allowed.contains(op.name())) {
            let cause = format!("version 1 of the format has no {}", op.name());
            return Err(place.error(format!("{cause}: start with `oarlock 2`, and close with `end`")));
        }
        let operands = self.operands()?;
        attributes::read(&mut op, place, &mut self.scanner)?;
        if let (Op::Custom(call), Some(definitions)) = (&mut op, self.definitions) {
            let unknown = || place.error(format!("no operation named {:?} is defined", call.name));
            definitions.get(&call.name).ok_or_else(unknown)?.bind(call);
        }
        Ok((op, operands))
    }

    fn sources(&mut self) -> Result<Vec<Source>> {
        let scanner = &mut self.scanner;
        let mut sources = Vec::new();
        while scanner.eat('@') {
            let name = scanner.string()?;
            scanner.expect('(')?;
            let operator = match scanner.peek() {
                Some('"') => scanner.string()?,
                _ => scanner.word("the node's operator", Some)?.into(),
            };
            scanner.expect(')')?;
            sources.push(Source::new(&name, &operator));
        }
        Ok(sources)
    }

    /// This recurses, but the builder limits how deep.
    fn region(&mut self) -> Result<RegionId> {
        let place = self.scanner;
        let outer_values = self.values.len();
        let parameter = |scanner: &mut Scanner<'a>| {
            let name = name(scanner)?;
            scanner.expect(':')?;
            Ok((name, declared_type(scanner)?))
        };
        let parameters = if place.peek() == Some('(') { self.scanner.list(['(', ')'], parameter)? } else { Vec::new() };
        let (names, types): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
        let values = self.builder.begin_region(types).map_err(|cause| place.error(cause))?;
        names.into_iter().zip(values).try_for_each(|(name, value)| self.define(name, value))?;
        self.scanner.expect('{')?;
        self.scanner.end_line()?;
        while !self.scanner.eat_word("yield") {
            if matches!(self.scanner.peek(), None | Some('}')) {
                return Err(self.scanner.expected("`yield`, with which a region ends"));
            }
            self.instruction()?;
            self.scanner.end_line()?;
        }
        let results = self.operands()?;
        self.scanner.end_line()?;
        self.scanner.expect('}')?;
        while self.values.len() > outer_values {
            self.values.pop();
        }
        self.builder.end_region(&results)
    }
}
