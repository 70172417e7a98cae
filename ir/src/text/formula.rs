//! A formula as nested calls, with a name for each term that is not used exactly once:
//! `(a = add($0, $1); mul(a, sigmoid(a)))`. A quantised result has its type and zero point last: `(div($0, 0.5) as u8 zero 3)`.

use std::fmt::{self, Formatter};

use indexmap::IndexMap;

use super::literal::Literal;
use super::scanner::{Result, Scanner};
use crate::{BinaryOp, DType, Formula, Term, UnaryOp, ZeroPoint};

const _: () = assert!(Formula::MAX_TERMS <= 26, "each term may need a letter");

impl Literal for Formula {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let terms = self.terms();
        let mut uses = [0; Self::MAX_TERMS];
        for term in terms {
            match *term {
                Term::Input(_) | Term::Number(_) => {}
                Term::Unary(_, x) => uses[x] += 1,
                Term::Binary(_, a, b) => [a, b].into_iter().for_each(|x| uses[x] += 1),
            }
        }
        // How later terms refer to each one.
        let mut texts = Vec::<String>::new();
        let mut letter = b'a';
        f.write_str("(")?;
        for (position, term) in terms.iter().enumerate() {
            let (text, is_leaf) = match *term {
                Term::Input(input) => (format!("${input}"), true),
                Term::Number(number) => (number.text().to_string(), true),
                Term::Unary(op, x) => (format!("{}({})", op.name(), texts[x]), false),
                Term::Binary(op, a, b) => (format!("{}({}, {})", op.name(), texts[a], texts[b]), false),
            };
            if position + 1 == terms.len() {
                f.write_str(&text)?;
            } else if uses[position] == 0 || (uses[position] > 1 && !is_leaf) {
                write!(f, "{} = {text}; ", char::from(letter))?;
                texts.push(char::from(letter).into());
                letter += 1;
            } else {
                texts.push(text);
            }
        }
        if let Some(zero) = self.zero_point() {
            write!(f, " as {} zero {}", zero.dtype().name(), zero.level())?;
        }
        f.write_str(")")
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        let start = *scanner;
        let mut reader = Reader::default();
        scanner.expect('(')?;
        loop {
            let mut after_name = *scanner;
            let name = scanner.peek_word();
            if !(name.starts_with(char::is_alphabetic) && after_name.eat_word(name) && after_name.eat('=')) {
                break;
            }
            if reader.names.contains_key(name) {
                return Err(scanner.error(format!("`{name}` is defined twice")));
            }
            *scanner = after_name;
            let term = reader.expression(scanner, 0)?;
            reader.names.insert(name, term);
            scanner.expect(';')?;
        }
        let result = reader.expression(scanner, 0)?;
        if result + 1 != reader.terms.len() {
            reader.terms.push(reader.terms[result]);
        }
        let zero_point = if scanner.eat_word("as") { Some(read_zero_point(scanner)?) } else { None };
        scanner.expect(')')?;
        let formula = Self::new(reader.terms).map_err(|cause| start.error(cause))?;
        Ok(match zero_point {
            Some(zero_point) => formula.quantized(zero_point),
            None => formula,
        })
    }
}

fn read_zero_point(scanner: &mut Scanner<'_>) -> Result<ZeroPoint> {
    let start = *scanner;
    let dtype = <DType as Literal>::read(scanner)?;
    if !scanner.eat_word("zero") {
        return Err(scanner.expected("`zero` and the zero point"));
    }
    ZeroPoint::new(dtype, i64::read(scanner)?)
        .ok_or_else(|| start.error("a formula is quantised to u8 or i8, with a zero point of that type"))
}

#[derive(Default)]
struct Reader<'a> {
    terms: Vec<Term>,
    names: IndexMap<&'a str, usize>,
    /// The inputs and numbers that have been arguments, by their text. Sharing them keeps within the limit on terms.
    leaves: IndexMap<String, usize>,
}

impl Reader<'_> {
    /// Adds the terms of an expression, and returns the position of its result.
    fn expression(&mut self, scanner: &mut Scanner<'_>, depth: usize) -> Result<usize> {
        if depth.max(self.terms.len()) > Formula::MAX_TERMS {
            return Err(scanner.error(format!("a formula has at most {} terms", Formula::MAX_TERMS)));
        }
        let word = scanner.peek_word();
        let term = if scanner.eat('$') {
            let input = usize::read(scanner)?;
            return Ok(self.leaf(Term::Input(input), format!("${input}"), depth));
        } else if let Some(&named) = self.names.get(word) {
            scanner.eat_word(word);
            return Ok(named);
        } else if let Some(&op) = UnaryOp::ALL.iter().find(|op| scanner.eat_word(op.name())) {
            let [x] = self.arguments(scanner, depth)?;
            Term::Unary(op, x)
        } else if let Some(&op) = BinaryOp::ALL.iter().find(|op| scanner.eat_word(op.name())) {
            let [a, b] = self.arguments(scanner, depth)?;
            Term::Binary(op, a, b)
        } else {
            let number = f32::read(scanner).map_err(|_| scanner.expected("$input, a number, a name or a function"))?;
            return Ok(self.leaf(Term::Number(number), number.text().to_string(), depth));
        };
        self.terms.push(term);
        Ok(self.terms.len() - 1)
    }

    fn arguments<const N: usize>(&mut self, scanner: &mut Scanner<'_>, depth: usize) -> Result<[usize; N]> {
        let start = *scanner;
        let given = scanner.list(['(', ')'], |scanner| self.expression(scanner, depth + 1))?;
        given.try_into().map_err(|given: Vec<_>| start.error(format!("expected {N} arguments, not {}", given.len())))
    }

    fn leaf(&mut self, term: Term, text: String, depth: usize) -> usize {
        let mut add = || {
            self.terms.push(term);
            self.terms.len() - 1
        };
        if depth == 0 { add() } else { *self.leaves.entry(text).or_insert_with(add) }
    }
}
