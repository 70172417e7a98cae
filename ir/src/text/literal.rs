//! How each kind of value is written and read: numbers, names, lists, types and the elements of constants.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use half::{bf16, f16};

use super::scanner::{Result, Scanner};
use crate::strings::Strings;
use crate::{
    Aspect, Attribute, BoxForm, Cell, CodeBits, Constant, Coordinates, DType, Decay, Direction, Distribution, Effects,
    Interpolation, Outside, Overhang, PadMode, Padding, PoolKind, Reduction, Rounding, Type, strings,
};

/// A value that reads back exactly as it was written.
pub trait Literal: Sized {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result;
    fn read(scanner: &mut Scanner<'_>) -> Result<Self>;

    fn text(&self) -> impl Display {
        fmt::from_fn(|f| self.write(f))
    }
}

/// The items with commas between them.
pub fn commas(items: impl Iterator<Item: Display> + Clone) -> impl Display {
    fmt::from_fn(move |f| {
        items.clone().enumerate().try_for_each(|(position, item)| match position {
            0 => write!(f, "{item}"),
            _ => write!(f, ", {item}"),
        })
    })
}

macro_rules! plain {
    ($($rust:ty: $wanted:literal),*) => {$(
        impl Literal for $rust {
            fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
                write!(f, "{self}")
            }

            fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
                scanner.word($wanted, |word| word.parse().ok())
            }
        }
    )*};
}
plain!(bool: "true or false", usize: "a whole number that is not negative");
plain!(i8: "an i8", i16: "an i16", i32: "an i32", i64: "an i64", u8: "a u8", u16: "a u16", u32: "a u32", u64: "a u64");

/// A float is its shortest decimal in the type `$shown`. A NaN other than the usual one is its bits.
macro_rules! float {
    ($($rust:ty: $wanted:literal, $usual_nan:literal, $shown:ty, $narrow:expr;)*) => {$(
        impl Literal for $rust {
            fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
                match self.to_bits() {
                    $usual_nan => f.write_str("nan"),
                    bits if self.is_nan() => write!(f, "{bits:#x}"),
                    _ => write!(f, "{:?}", <$shown>::from(*self)),
                }
            }

            fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
                scanner.word($wanted, |word| match word.strip_prefix("0x") {
                    Some(digits) => {
                        let bits = u64::from_str_radix(digits, 16).ok()?.try_into().ok()?;
                        Some(Self::from_bits(bits)).filter(|value| value.is_nan())
                    }
                    None if word == "nan" => Some(Self::from_bits($usual_nan)),
                    None => Some($narrow(word.parse::<$shown>().ok()?))
                        .filter(|value: &Self| value.is_finite() || matches!(word, "inf" | "-inf")),
                })
            }
        }
    )*};
}
float! {
    f32: "an f32", 0x7fc0_0000, f32, std::convert::identity;
    f64: "an f64", 0x7ff8_0000_0000_0000, f64, std::convert::identity;
    f16: "an f16", 0x7e00, f32, f16::from_f32;
    bf16: "a bf16", 0x7fc0, f32, bf16::from_f32;
}

macro_rules! by_name {
    ($($rust:ty),*) => {$(
        impl Literal for $rust {
            fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
                f.write_str(self.name())
            }

            fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
                scanner.choice(Self::ALL, Self::name)
            }
        }
    )*};
}
by_name!(Aspect, Coordinates, DType, Distribution, Interpolation, Overhang, PadMode, PoolKind, Reduction, Rounding);
by_name!(BoxForm, Cell, CodeBits, Decay, Direction, Outside);

impl Literal for String {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        scanner.string()
    }
}

impl<T: Literal> Literal for Vec<T> {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", commas(self.iter().map(T::text)))
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        scanner.list(['[', ']'], T::read)
    }
}

/// `None` is always the default of an attribute, and so is left out.
impl<T: Literal> Literal for Option<T> {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|value| value.write(f))
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        T::read(scanner).map(Some)
    }
}

impl Literal for Type {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        if !scanner.eat_word("sequence") {
            return read_axes(Literal::read(scanner)?, scanner);
        }
        scanner.expect('<')?;
        let dtype = Literal::read(scanner)?;
        if scanner.eat('>') {
            return Ok(Self::empty_sequence(dtype));
        }
        let item = read_axes(dtype, scanner)?;
        scanner.expect('>').map(|()| Self::sequence_of(item))
    }
}

/// Reads what follows the element type in the type of a tensor.
fn read_axes(dtype: DType, scanner: &mut Scanner<'_>) -> Result<Type> {
    let mut unranked = *scanner;
    if unranked.eat('[') && unranked.eat('*') {
        *scanner = unranked;
        return scanner.expect(']').map(|()| Type::unranked(dtype));
    }
    let dim = |scanner: &mut Scanner<'_>| {
        if scanner.eat('?') { Ok(None) } else { scanner.word("a size or `?`", |word| word.parse().ok()).map(Some) }
    };
    Ok(Type::new(dtype, scanner.list(['[', ']'], dim)?))
}

impl Literal for Padding {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Explicit(pads) => pads.iter().map(Vec::from).collect::<Vec<_>>().write(f),
            Self::SameUpper => f.write_str("same_upper"),
            Self::SameLower => f.write_str("same_lower"),
        }
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        let pair = |scanner: &mut Scanner<'_>| {
            let start = *scanner;
            Vec::<usize>::read(scanner)?.try_into().map_err(|_| start.error("expected a pair: [before, after]"))
        };
        if scanner.peek() == Some('[') {
            return scanner.list(['[', ']'], pair).map(Self::Explicit);
        }
        scanner.word("same_upper, same_lower or a list of pairs", |word| {
            [Self::SameUpper, Self::SameLower].into_iter().find(|padding| padding.text().to_string() == word)
        })
    }
}

/// The effects that a call states by name. The others follow from the resources that it lists.
const EFFECTS: [(Effects, &str); 2] = [(Effects::RANDOM, "random"), (Effects::ORDERED, "ordered")];
const _: () = assert!(
    EFFECTS[0].0.union(EFFECTS[1].0).union(Effects::READS).union(Effects::WRITES).is_all(),
    "an effect has no name in the text form"
);

impl Literal for Effects {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", commas(EFFECTS.iter().filter(|(effect, _)| self.contains(*effect)).map(|(_, name)| name)))
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        let named = scanner.list(['[', ']'], |scanner| scanner.choice(&EFFECTS, |(_, name)| name))?;
        Ok(named.into_iter().map(|(effect, _)| effect).collect())
    }
}

impl Literal for BTreeSet<String> {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", commas(self.iter().map(String::text)))
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        Vec::read(scanner).map(Self::from_iter)
    }
}

impl Literal for Attribute {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "int {}", value.text()),
            Self::Float(value) => write!(f, "float {}", value.text()),
            Self::Text(value) => write!(f, "text {}", value.text()),
            Self::Ints(values) => write!(f, "ints {}", values.text()),
            Self::Floats(values) => write!(f, "floats {}", values.text()),
        }
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        match scanner.choice(&["int", "float", "text", "ints", "floats"], |kind| kind)? {
            "int" => Literal::read(scanner).map(Self::Int),
            "float" => Literal::read(scanner).map(Self::Float),
            "text" => Literal::read(scanner).map(Self::Text),
            "ints" => Literal::read(scanner).map(Self::Ints),
            _ => Literal::read(scanner).map(Self::Floats),
        }
    }
}

impl Literal for BTreeMap<String, Attribute> {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", commas(self.iter().map(|(name, value)| format!("{}: {}", name.text(), value.text()))))
    }

    fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        let mut all = Self::new();
        scanner.list(['[', ']'], |scanner| {
            let start = *scanner;
            let name = scanner.string()?;
            scanner.expect(':')?;
            all.insert(name, Attribute::read(scanner)?).map_or(Ok(()), |_| Err(start.error("this is given twice")))
        })?;
        Ok(all)
    }
}

/// Calls a generic function with the Rust type of an element type.
macro_rules! with_element {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => $function::<f32>($($argument),*),
            DType::F64 => $function::<f64>($($argument),*),
            DType::F16 => $function::<f16>($($argument),*),
            DType::BF16 => $function::<bf16>($($argument),*),
            DType::I8 => $function::<i8>($($argument),*),
            DType::I16 => $function::<i16>($($argument),*),
            DType::I32 => $function::<i32>($($argument),*),
            DType::I64 => $function::<i64>($($argument),*),
            DType::U16 => $function::<u16>($($argument),*),
            DType::U32 => $function::<u32>($($argument),*),
            DType::U64 => $function::<u64>($($argument),*),
            DType::Bool => $function::<bool>($($argument),*),
            // A compact type is written as its codes.
            _ => $function::<u8>($($argument),*),
        }
    };
}

/// The widest strings that are spelled out, which bounds how much memory a short text can ask for.
const WIDEST_SPELLED: usize = 4096;

/// The width of a constant's strings, if they can be written as such.
fn spelled_width(dtype: DType, shape: &[usize]) -> Option<usize> {
    shape.last().copied().filter(|width| dtype.is_text() && (1..=WIDEST_SPELLED).contains(width))
}

/// A constant's strings, if reading them gives the same bytes again.
fn spelled(constant: &Constant) -> Option<Vec<String>> {
    spelled_width(constant.dtype(), constant.shape())?;
    let stored = Strings::new(constant.dtype(), constant.shape(), constant.bytes()?);
    let all: Vec<String> = stored.iter().map(|string| String::from_utf8(string.into()).ok()).collect::<Option<_>>()?;
    let again = strings::constant(constant.dtype(), constant.shape(), &all).ok()?;
    (again.bytes() == constant.bytes()).then_some(all)
}

fn read_strings(dtype: DType, shape: &[usize], width: usize, scanner: &mut Scanner<'_>) -> Result<Constant> {
    let start = *scanner;
    let given = Vec::<String>::read(scanner)?;
    strings::constant(dtype, shape, &given).map_err(|_| {
        let room = if dtype == DType::Char { "of up to" } else { "that take, with their ends, an average of up to" };
        start.error(format!("{} has {} strings {room} {width} bytes", Type::fixed(dtype, shape), strings::count(shape)))
    })
}

/// Writes a scalar bare, and the elements of any other constant as one flat list.
pub fn write_elements(constant: &Constant, f: &mut Formatter<'_>) -> fmt::Result {
    fn write<T: crate::Element + Literal>(constant: &Constant, f: &mut Formatter<'_>) -> fmt::Result {
        let plain = constant
            .load()
            .and_then(|loaded| Constant::from_bytes(T::DTYPE, loaded.shape(), loaded.bytes().unwrap_or_default()));
        let elements = plain.and_then(|plain| plain.to_vec::<T>()).map_err(|_| fmt::Error)?;
        if constant.shape().is_empty() { elements[0].write(f) } else { elements.write(f) }
    }
    match spelled(constant) {
        Some(strings) => strings.write(f),
        None => with_element!(constant.dtype(), write(constant, f)),
    }
}

pub fn read_elements(dtype: DType, shape: &[usize], scanner: &mut Scanner<'_>) -> Result<Constant> {
    fn read<T: crate::Element + Literal>(dtype: DType, shape: &[usize], scanner: &mut Scanner<'_>) -> Result<Constant> {
        let start = *scanner;
        let elements = if scanner.peek() == Some('[') { Vec::read(scanner)? } else { vec![T::read(scanner)?] };
        let ty = Type::fixed(dtype, shape);
        let wanted = shape.iter().product::<usize>();
        let given = elements.len();
        if wanted != given {
            return Err(start.error(format!("{ty} has {wanted} elements, not {given}")));
        }
        Constant::from_bytes(dtype, shape, bytemuck::cast_slice(&elements))
    }
    let mut ahead = *scanner;
    match spelled_width(dtype, shape).filter(|_| ahead.eat('[') && ahead.peek() == Some('"')) {
        Some(width) => read_strings(dtype, shape, width, scanner),
        None => with_element!(dtype, read(dtype, shape, scanner)),
    }
}
