//! Makes random programs, running each instruction on two sets of inputs as it is added.
//!
//! An instruction that fails on either set is left out, so recipes may simply try things. A value is *exact* if every
//! right implementation gives it the same bits, and only such values reach functions that have jumps.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt;
use std::ops::RangeBounds;

use oarlock_ir::{BinaryOp, Builder, Constant, DType, Op, PoolKind, Program, RegionId, Scalar, Type, UnaryOp, ValueId};
use proptest::prelude::*;

use crate::interpreter::{self, Values, peak};
use crate::{control, operations, patterns, views};

/// An axis's length under each set of inputs.
pub type Size = [usize; 2];
/// Adds some instructions that start from a value, and gives their result unless they do not fit.
pub type Recipe = fn(&Generator, ValueId) -> Option<ValueId>;

/// A program, and two sets of inputs on which it runs.
pub struct Case {
    pub program: Program,
    pub feeds: [Vec<Constant>; 2],
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{:#}", self.program)?;
        self.feeds.iter().try_for_each(|feed| writeln!(f, "# inputs: {feed:?}"))
    }
}

/// Each step has a seed of its own, so that shrinking can leave out steps and keep the rest much as they were.
pub fn cases() -> impl Strategy<Value = Case> {
    let seed = || any::<u64>().no_shrink();
    (seed(), proptest::collection::vec(seed(), 1..14)).prop_map(|(first, mut steps)| {
        loop {
            match generate(first, &steps, Generator::some_shape) {
                Ok(case) => return case,
                Err(failed) => _ = steps.remove(failed),
            }
        }
    })
}

/// A builder cannot take back a loop that fails on a later trip, so the error names the step to do without.
pub fn generate(first: u64, steps: &[u64], first_shape: fn(&Generator) -> Vec<Size>) -> Result<Case, usize> {
    let generator = Generator::default();
    generator.random.borrow_mut().seed(first);
    generator.offer(generator.input(DType::F32, &first_shape(&generator)));
    for (step, &seed) in steps.iter().enumerate() {
        generator.random.borrow_mut().seed(seed);
        generator.builder.borrow_mut().set_sources([oarlock_ir::Source::new(&format!("step {step}"), "Step")]);
        generator.step();
        if generator.spoiled.get() {
            return Err(step);
        }
    }
    generator.random.borrow_mut().seed(first);
    let mut outputs = generator.unused(0);
    outputs.extend(
        (0..generator.number(usize::from(outputs.is_empty())..3)).map(|_| generator.pick(&generator.pool.borrow())),
    );
    let mut builder = generator.builder.into_inner();
    outputs.iter().enumerate().for_each(|(position, &value)| builder.output(format!("y{position}"), value));
    let program = builder.finish().expect("the program is valid");
    let feed = |values: Values| program.inputs().iter().map(|input| values[&input.value].clone()).collect();
    Ok(Case { feeds: generator.values.into_inner().map(feed), program })
}

/// Its parts are in cells, so that a recipe can nest its calls as it would an expression.
#[derive(Default)]
pub struct Generator {
    pub builder: RefCell<Builder>,
    /// The values that later steps may use.
    pub pool: RefCell<Vec<ValueId>>,
    /// How many regions are open.
    pub depth: Cell<usize>,
    random: RefCell<fastrand::Rng>,
    values: RefCell<[Values; 2]>,
    inexact: RefCell<HashSet<ValueId>>,
    used: RefCell<HashSet<ValueId>>,
    spoiled: Cell<bool>,
}

/// Random choices.
impl Generator {
    pub fn number(&self, range: impl RangeBounds<usize>) -> usize {
        self.random.borrow_mut().usize(range)
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.number(..count) == 0
    }

    pub fn pick<T: Copy>(&self, items: &[T]) -> T {
        items[self.number(..items.len())]
    }

    pub fn shuffled(&self, count: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..count);
        self.random.borrow_mut().shuffle(&mut order);
        order
    }

    /// Mostly small, at times empty or longer than a vector, and often different under the two sets of inputs.
    pub fn some_size(&self) -> Size {
        let length = || if self.one_in(7) { self.pick(&[0, 8, 16, 17, 33, 70]) } else { self.number(1..6) };
        if self.one_in(3) { [length(), length()] } else { [length().max(1); 2] }
    }

    pub fn some_shape(&self) -> Vec<Size> {
        (0..self.pick(&[0, 1, 2, 2, 2, 3, 3, 3, 4, 4])).map(|_| self.some_size()).collect()
    }

    /// One of a value's axes, and the same counted from the front or the back.
    pub fn axis(&self, x: ValueId) -> Option<(usize, i64)> {
        let rank = self.shape(x).len();
        let axis = (rank > 0).then(|| self.number(..rank))?;
        Some((axis, axis as i64 - self.pick(&[0, rank as i64])))
    }

    /// A value from the pool, most often a recent one.
    pub fn earlier(&self) -> ValueId {
        let pool = self.pool.borrow();
        pool[pool.len() - 1 - self.pick(&[0, 0, 0, 1, 2, self.number(..12)]) % pool.len()]
    }
}

/// What is known of values.
impl Generator {
    pub fn tensors(&self, value: ValueId) -> [Constant; 2] {
        self.values.borrow().each_ref().map(|values| values[&value].clone())
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.tensors(value)[0].dtype()
    }

    pub fn shape(&self, value: ValueId) -> Vec<Size> {
        let [first, second] = self.tensors(value);
        first.shape().iter().zip(second.shape()).map(|(&first, &second)| [first, second]).collect()
    }

    /// The values in the pool, from this position on, that nothing reads.
    pub fn unused(&self, from: usize) -> Vec<ValueId> {
        self.pool.borrow()[from..].iter().copied().filter(|value| !self.used.borrow().contains(value)).collect()
    }

    pub fn mark_used(&self, values: &[ValueId]) {
        self.used.borrow_mut().extend(values);
    }

    pub fn define(&self, value: ValueId, tensors: [Constant; 2], is_exact: bool) -> ValueId {
        if !is_exact && tensors[0].dtype().is_float() {
            self.inexact.borrow_mut().insert(value);
        }
        self.values.borrow_mut().iter_mut().zip(tensors).for_each(|(values, tensor)| _ = values.insert(value, tensor));
        value
    }
}

/// Inputs and constants.
impl Generator {
    /// Floats are sixteenths, so that their sums are exact.
    fn noise(&self, dtype: DType, shape: &[usize], scale: f64) -> Constant {
        let mut random = self.random.borrow_mut().fork();
        let mut element = || match dtype {
            DType::F32 => Scalar::Float(f64::from(random.i8(-32..=32)) / 16.0 * scale),
            DType::Bool => Scalar::Int(random.i64(0..2)),
            DType::U8 | DType::I8 => Scalar::Int(random.i64(0..256)),
            _ => Scalar::Int(random.i64(-4..5)),
        };
        let fill = |bytes: &mut [u8]| {
            bytes.chunks_exact_mut(dtype.size()).for_each(|bytes| dtype.write(element(), bytes));
            Ok(())
        };
        Constant::filled_by(dtype, shape, fill).unwrap()
    }

    pub fn input_of(&self, tensors: [Constant; 2]) -> ValueId {
        let declared = |(first, second): (&usize, &usize)| (first == second && !self.one_in(8)).then_some(*first);
        let ty = Type::new(tensors[0].dtype(), tensors[0].shape().iter().zip(tensors[1].shape()).map(declared));
        let name = format!("x{}", self.builder.borrow().program().inputs().len());
        let value = self.builder.borrow_mut().input(name, ty);
        self.define(value, tensors, true)
    }

    /// Axes that would make it very large are shortened.
    pub fn input(&self, dtype: DType, shape: &[Size]) -> ValueId {
        self.input_of([0, 1].map(|feed| {
            let mut sizes: Vec<_> = shape.iter().map(|size| size[feed]).collect();
            while sizes.iter().product::<usize>() > 40_000 {
                *sizes.iter_mut().max().unwrap() = 2;
            }
            self.noise(dtype, &sizes, 1.0)
        }))
    }

    pub fn constant(&self, constant: Constant) -> ValueId {
        let value = self.builder.borrow_mut().constant(constant.clone());
        self.define(value, [constant.clone(), constant], true)
    }

    pub fn float(&self, value: f32) -> ValueId {
        self.constant(Constant::scalar(value))
    }

    pub fn ints(&self, values: &[i64]) -> ValueId {
        self.constant(Constant::vector(values))
    }

    /// A constant that keeps sums of this many products about as large as their operands.
    pub fn weights(&self, dtype: DType, shape: &[usize], summed: usize) -> ValueId {
        self.constant(self.noise(dtype, shape, 0.5_f64.powi(summed.max(1).ilog2().div_ceil(2) as i32)))
    }

    /// A value of exactly this shape: one from the pool, a constant, an input, or a transposed input.
    pub fn shaped(&self, dtype: DType, shape: &[Size]) -> Option<ValueId> {
        let fits = |&value: &ValueId| self.dtype(value) == dtype && self.shape(value) == shape;
        let found: Vec<_> = self.pool.borrow().iter().copied().filter(fits).collect();
        let fixed: Option<Vec<_>> = shape.iter().map(|size| (size[0] == size[1]).then_some(size[0])).collect();
        match (self.number(..5), fixed) {
            (0 | 1, _) if !found.is_empty() => Some(self.pick(&found)),
            (0..3, Some(fixed)) if fixed.iter().product::<usize>() < 5000 => Some(self.weights(dtype, &fixed, 1)),
            (3, _) => {
                let reversed = self.input(dtype, &shape.iter().rev().copied().collect::<Vec<_>>());
                self.apply(Op::Transpose { permutation: None }, &[reversed])
            }
            _ => Some(self.input(dtype, shape)),
        }
    }

    /// A value that broadcasts with `x`, and may be the larger along some axes.
    pub fn partner(&self, dtype: DType, x: ValueId) -> Option<ValueId> {
        let mut shape = self.shape(x);
        if self.one_in(2) {
            shape.drain(..self.number(..=shape.len()));
            for size in shape.iter_mut().filter(|_| self.one_in(2)) {
                *size = if *size == [1, 1] { self.some_size() } else { self.pick(&[[1, 1], [1, 1], [1, size[1]]]) };
            }
        } else if self.one_in(8) {
            shape.insert(0, self.pick(&[[1, 1], [2, 2], [1, 3]]));
        }
        self.shaped(dtype, &shape)
    }
}

/// Instructions.
impl Generator {
    pub fn step(&self) -> Option<ValueId> {
        let families = [views::RECIPES, operations::RECIPES, operations::RECIPES, patterns::RECIPES, patterns::RECIPES];
        let recipes = if self.depth.get() < 3 && self.one_in(9) { control::RECIPES } else { self.pick(&families) };
        let mut x = self.earlier();
        while self.one_in(4) {
            x = self.pick(views::RECIPES)(self, x).unwrap_or(x);
        }
        let result = self.pick(recipes)(self, x)?;
        self.mark_used(&[x]);
        self.offer(result)
    }

    /// Puts a value in the pool, scaled down if it has grown.
    pub fn offer(&self, value: ValueId) -> Option<ValueId> {
        let largest = self.tensors(value).iter().map(peak).fold(0.0, f32::max);
        let scale = || self.float(0.5_f32.powi(largest.log2() as i32));
        let value = if largest > 6.0 { self.binary(BinaryOp::Mul, value, scale())? } else { value };
        self.used.borrow_mut().remove(&value);
        self.pool.borrow_mut().push(value);
        Some(value)
    }

    pub fn push(&self, op: Op, operands: &[ValueId]) -> Option<Vec<ValueId>> {
        let is_exact = operands.iter().all(|value| !self.inexact.borrow().contains(value));
        let run = |feed: usize| {
            let tensors: Vec<_> = operands.iter().map(|&value| self.tensors(value)[feed].clone()).collect();
            interpreter::apply(&op, &tensors).ok()
        };
        let tensors = [run(0)?, run(1)?];
        // No value is NaN, so asking is safe.
        let is_steady = matches!(op, Op::Shape | Op::Unary(UnaryOp::IsNan));
        let jumps = has_jumps(&op) || (!is_steady && tensors[0].iter().any(|result| !result.dtype().is_float()));
        if (jumps && !is_exact) || !ranks_agree(&tensors) {
            return None;
        }
        let is_exact = is_exact && rounds_nothing(&op);
        let results = self.builder.borrow_mut().push(op, operands, &[]).expect("what runs obeys its rule").to_vec();
        Some(self.define_all(results, tensors, is_exact))
    }

    pub fn push_control(&self, op: Op, operands: &[ValueId], regions: &[RegionId]) -> Option<Vec<ValueId>> {
        let results = self.builder.borrow_mut().push(op, operands, regions).expect("the regions fit").to_vec();
        let tensors = self.values.borrow().clone().map(|mut values| {
            let builder = self.builder.borrow();
            interpreter::execute(builder.program(), builder.program().instructions().last()?, &mut values).ok()
        });
        match tensors {
            [Some(first), Some(second)] if ranks_agree(&[first.clone(), second.clone()]) => {
                Some(self.define_all(results, [first, second], false))
            }
            _ => {
                self.spoiled.set(true);
                None
            }
        }
    }

    fn define_all(&self, results: Vec<ValueId>, [first, second]: [Vec<Constant>; 2], is_exact: bool) -> Vec<ValueId> {
        let pairs = first.into_iter().zip(second);
        results.into_iter().zip(pairs).map(|(value, pair)| self.define(value, pair.into(), is_exact)).collect()
    }

    pub fn apply(&self, op: Op, operands: &[ValueId]) -> Option<ValueId> {
        Some(self.push(op, operands)?[0])
    }

    pub fn unary(&self, op: UnaryOp, x: ValueId) -> Option<ValueId> {
        self.apply(Op::Unary(op), &[x])
    }

    pub fn binary(&self, op: BinaryOp, a: ValueId, b: ValueId) -> Option<ValueId> {
        self.apply(Op::Binary(op), &[a, b])
    }

    /// With the operands in either order.
    pub fn either(&self, op: BinaryOp, a: ValueId, b: ValueId) -> Option<ValueId> {
        if self.one_in(3) { self.binary(op, b, a) } else { self.binary(op, a, b) }
    }

    pub fn floats(&self, x: ValueId) -> Option<ValueId> {
        if self.dtype(x) == DType::F32 { Some(x) } else { self.offer(self.apply(Op::Cast(DType::F32), &[x])?) }
    }

    /// `x` if it is exact and made of floats, and otherwise another value of its shape that is.
    pub fn exact(&self, x: ValueId) -> ValueId {
        let fits = self.dtype(x) == DType::F32 && !self.inexact.borrow().contains(&x);
        if fits { x } else { self.input(DType::F32, &self.shape(x)) }
    }
}

fn ranks_agree([first, second]: &[Vec<Constant>; 2]) -> bool {
    first.iter().zip(second).all(|(a, b)| a.shape().len() == b.shape().len() && a.shape().len() <= 7)
}

/// Whether a float result can jump. Every result of another type can.
fn has_jumps(op: &Op) -> bool {
    use UnaryOp::{Ceil, Floor, Round, Sign};
    matches!(op, Op::Unary(Floor | Ceil | Round | Sign) | Op::Binary(BinaryOp::Rem | BinaryOp::Mod))
}

fn rounds_nothing(op: &Op) -> bool {
    use BinaryOp::{Add, Max, Min, Sub};
    let moves = matches!(op, Op::Concat { .. } | Op::Tile | Op::Pad(_) | Op::Select | Op::Gather { .. } | Op::Cast(_));
    let picks = matches!(op, Op::Pool(pool) if pool.kind == PoolKind::Max);
    let adds = matches!(op, Op::Unary(UnaryOp::Neg | UnaryOp::Abs) | Op::Binary(Add | Sub | Min | Max));
    op.is_view() || has_jumps(op) || moves || picks || adds
}
