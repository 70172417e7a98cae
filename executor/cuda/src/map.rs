//! Element-wise operations, copies and generated values: kernels that give each element a thread.

use std::fmt::Write;

use oarlock_ir::{BinaryOp, DType, Distribution, Formula, Op, Scalar, Term, UnaryOp};
use oarlock_kernels::{Error, Layout, Request, Sizes};
use smallvec::SmallVec;

use crate::plan::{Plan, Tensor};
use crate::source::{File, Source};

/// Adds these tensors as `in1` and so on, with a walk whose tensor 0 has the strides of `y`. Gives the statements that
/// load them, at the offsets `at`, as `x1` and so on.
pub fn with_operands<'a>(
    mut source: Source,
    walk: &str,
    operands: impl IntoIterator<Item = &'a Tensor>,
    y: &Layout,
) -> (Source, String) {
    let mut strides = SmallVec::<[Sizes; 4]>::from_elem(y.strides.clone(), 1);
    let mut loads = String::new();
    for (number, operand) in (1..).zip(operands) {
        source = source.reads(format_args!("in{number}"), operand);
        strides.push(operand.broadcast_strides(y.rank()));
        let _ = write!(loads, "auto x{number} = widen(in{number}[at[{number}]]); ");
    }
    (source.walk(walk, &y.shape, &strides), loads)
}

/// Adds the statements that compute a formula whose input 0 is `x{first}`. Its numbers become arguments.
pub fn with_formula(mut source: Source, formula: &Formula, first: usize, body: &mut String) -> Result<Source, Error> {
    for (position, term) in formula.terms().iter().enumerate() {
        let _ = match *term {
            Term::Input(input) => write!(body, "f32 t{position} = x{}; ", first + input),
            Term::Number(number) => {
                source = source.float(format_args!("t{position}"), number);
                Ok(())
            }
            Term::Unary(op, x) => write!(body, "f32 t{position} = op_{}(t{x}); ", op.name()),
            Term::Binary(op, a, b) => write!(body, "f32 t{position} = op_{}(t{a}, t{b}); ", op.name()),
            _ => return Err(Error("a formula's term has no CUDA kernel".into())),
        };
    }
    let _ = write!(body, "return t{};", formula.terms().len() - 1);
    Ok(source)
}

/// Writes `y` from operands that broadcast to it. `compute` adds statements that return an element.
pub fn map<'a>(
    plan: &mut Plan<'_>,
    operands: impl IntoIterator<Item = &'a Tensor>,
    y: &Tensor,
    compute: impl FnOnce(Source, &mut String) -> Result<Source, Error>,
) -> Result<(), Error> {
    let (source, mut body) = with_operands(Source::new(File::Map, "map").writes("y", y), "walk", operands, y);
    let source = compute(source, &mut body)?;
    let value = format_args!("template <class At> DEVICE auto value(const At& at) const {{ {body} }}");
    plan.for_each(y.count(), source.declare(value))
}

fn returning(expression: &str) -> impl FnOnce(Source, &mut String) -> Result<Source, Error> {
    move |source, body| {
        let _ = write!(body, "return {expression};");
        Ok(source)
    }
}

/// Moves the bits between tensors of one type, and otherwise casts.
pub fn copy(plan: &mut Plan<'_>, from: &Tensor, to: &Tensor) -> Result<(), Error> {
    if from.dtype == to.dtype {
        map(plan, [&from.bits()], &to.bits(), returning("x1"))
    } else {
        map(plan, [from], to, returning("x1"))
    }
}

/// A copy in scratch space, in row-major order.
pub fn densify(plan: &mut Plan<'_>, tensor: &Tensor) -> Result<Tensor, Error> {
    convert(plan, tensor, tensor.dtype)
}

/// A copy of another type in scratch space, in row-major order.
pub fn convert(plan: &mut Plan<'_>, tensor: &Tensor, dtype: DType) -> Result<Tensor, Error> {
    let dense = plan.temporary(dtype, &tensor.shape)?;
    copy(plan, tensor, &dense)?;
    Ok(dense)
}

pub fn clear(plan: &mut Plan<'_>, tensor: &Tensor) -> Result<(), Error> {
    map(plan, [], tensor, returning("0ll"))
}

pub fn elementwise(plan: &mut Plan<'_>, op: &Op, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    plan.in_place.extend((0..inputs.len()).filter(|&input| inputs[input].dtype.size() == y.dtype.size()));
    match op {
        Op::Cast(_) => map(plan, inputs, y, returning("x1")),
        Op::Select if inputs[1..].iter().any(|input| input.dtype != y.dtype) => {
            map(plan, inputs, y, returning("x1 ? x2 : x3"))
        }
        Op::Select => {
            map(plan, [&inputs[0], &inputs[1].bits(), &inputs[2].bits()], &y.bits(), returning("x1 ? x2 : x3"))
        }
        Op::Unary(UnaryOp::Not) if y.dtype == DType::Bool => map(plan, inputs, y, returning("x1 ^ 1")),
        Op::Unary(op) => map(plan, inputs, y, returning(&format!("op_{}(x1)", op.name()))),
        Op::Binary(op) => map(plan, inputs, y, |source, body| {
            let divides_by_zero = match op {
                _ if inputs.iter().any(|input| input.dtype.is_float()) => None,
                BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod => Some("x2 == 0"),
                BinaryOp::Pow if inputs[1].dtype != DType::U64 => Some("x1 == 0 && x2 < 0"),
                _ => None,
            };
            let Some(condition) = divides_by_zero else {
                return returning(&format!("op_{}(x1, x2)", op.name()))(source, body);
            };
            let _ = write!(body, "if ({condition}) {{ claim_flag(*this, Fault::division); x2 = 1; }} ");
            returning(&format!("op_{}(x1, x2)", op.name()))(source.flag(), body)
        }),
        Op::Formula(formula) => map(plan, inputs, y, |source, body| with_formula(source, formula, 1, body)),
        _ => Err(Error(format!("{} has no CUDA kernel", op.name()))),
    }
}

pub fn tile(plan: &mut Plan<'_>, x: &Tensor, y: &Tensor) -> Result<(), Error> {
    let axes = x.axes().zip(&y.shape).flat_map(|((length, stride), &tiled)| [(tiled / length, 0), (length, stride)]);
    let from = x.along(axes);
    copy(plan, &from, &y.reshaped(&from.shape).expect("a result is dense"))
}

pub fn shape(plan: &mut Plan<'_>, x: &Tensor, y: &Tensor) -> Result<(), Error> {
    let sizes = x.shape.iter().map(|&size| [size as u64]);
    plan.for_each(y.count(), Source::new(File::Map, "shape").writes("y", y).array("i64", "sizes", sizes))
}

pub fn range(plan: &mut Plan<'_>, request: &Request<'_>, y: &Tensor) -> Result<(), Error> {
    let source = Source::new(File::Map, "range").writes("y", y);
    let source = match [0, 2].map(|operand| request.operands[operand].fact.scalar()) {
        [Some(Scalar::Int(start)), Some(Scalar::Int(step))] => {
            source.member(format_args!("i64 start, step"), [start as u64, step as u64])
        }
        [Some(start), Some(step)] => source.double("start", start.to_f64()).double("step", step.to_f64()),
        _ => return Err(Error("a range with unknown bounds has no CUDA kernel".into())),
    };
    plan.for_each(y.count(), source)
}

pub fn rotate(plan: &mut Plan<'_>, interleaved: bool, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    let (rows, width) = y.shape.split_at(y.rank() - 1);
    let strides = [0, 1, 2].map(|operand| inputs[operand].broadcast_strides(y.rank()));
    let source = Source::new(File::Map, "rotate_pairs").writes("y", y).reads("x", &inputs[0]);
    let source = (source.reads("cosines", &inputs[1]).reads("sines", &inputs[2]).walk("rows", rows, &strides))
        .size("width", width[0])
        .size("pairs", inputs[1].shape[inputs[1].rank() - 1])
        .truth("interleaved", interleaved);
    plan.for_each(y.count(), source)
}

pub fn random(plan: &mut Plan<'_>, distribution: Distribution, stream: u64, y: &Tensor) -> Result<(), Error> {
    if !matches!(distribution, Distribution::Uniform | Distribution::Normal) {
        return Err(Error(format!("{} has no CUDA kernel", distribution.name())));
    }
    let source = Source::new(File::Map, "random_values").writes("y", y).seed();
    let source = source.member(format_args!("u64 stream"), [stream]);
    plan.for_each(y.count(), source.truth("normal", distribution == Distribution::Normal))
}
