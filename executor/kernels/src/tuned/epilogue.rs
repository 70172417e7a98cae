//! Applies an instruction's epilogue to blocks of its result, seen as a matrix, while they are still in the cache.
//!
//! The cheap and common start of an epilogue becomes a [`Finish`], which kernels apply in registers.

use oarlock_ir::{BinaryOp, Formula, UnaryOp};
use smallvec::SmallVec;

use super::chain::{Action, Argument, Chain, Link, Source, Target};
use super::math;
use super::simd::Simd;
use super::walk::Axes;
use crate::{Bytes, Request, Tier};

#[derive(Clone, Copy, Debug, Default)]
enum Activation {
    #[default]
    None,
    Clamp(f32, f32),
    Leaky(f32),
    HardSwish,
}

/// `activation(x * scale + addends..) * factor + offset`, with any part left out. `T` stands for a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Finish<T = Source> {
    scale: Option<T>,
    addends: [Option<T>; 3],
    activation: Activation,
    affine: Option<(f32, f32)>,
}

impl<T> Finish<T> {
    pub const NONE: Self =
        Self { scale: None, addends: [None, None, None], activation: Activation::None, affine: None };

    #[inline(always)]
    fn map<U>(self, convert: impl Fn(T) -> U + Copy) -> Finish<U> {
        let Self { scale, addends, activation, affine } = self;
        Finish { scale: scale.map(convert), addends: addends.map(|addend| addend.map(convert)), activation, affine }
    }
}

impl Finish {
    /// The same, for the block that starts at this row and column.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        self.map(|source| source.from(row, column))
    }

    /// The addends that have a row for each of the result's, and so are worth prefetching.
    #[inline(always)]
    pub fn residuals(&self) -> impl Iterator<Item = &Source> {
        self.addends.iter().flatten().filter(|source| source.row_stride > 0)
    }

    /// Applies it to the first `rows` rows of a tile, which lie `step` apart, and whose last vector has `tail` lanes.
    ///
    /// # Safety
    /// The sources must be readable at those rows and columns.
    #[inline(always)]
    pub unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        tile: &mut [[S::Vector; VECTORS]; ROWS],
        (row, column): (usize, usize),
        (rows, step): (usize, usize),
        tail: usize,
    ) {
        macro_rules! each {
            (|$x:ident $(, $source:ident)*| $result:expr) => {
                for (index, vectors) in tile.iter_mut().enumerate() {
                    for (vector, slot) in vectors.iter_mut().enumerate() {
                        let ($x, _count) = (*slot, if vector + 1 == VECTORS { tail } else { S::LANES });
                        let _row = row + if index < rows { index * step } else { 0 };
                        // SAFETY: passed on to the caller. A row that is not wanted reads the first one.
                        $(let $source = unsafe {
                            let from = $source.start.add(_row * $source.row_stride + column + vector * S::LANES);
                            s.load_some(from, _count)
                        };)*
                        *slot = $result;
                    }
                }
            };
        }
        if let (Some(scale), Some(bias)) = (self.scale, self.addends[0]) {
            each!(|x, scale, bias| s.mul_add(x, scale, bias));
        }
        for addend in self.addends[usize::from(self.scale.is_some())..].iter().map_while(Option::as_ref) {
            each!(|x, addend| s.add(x, addend));
        }
        match self.activation {
            Activation::None => {}
            Activation::Clamp(low, high) => each!(|x| s.at_most(s.splat(high), s.at_least(s.splat(low), x))),
            Activation::Leaky(slope) => each!(|x| math::prelu(s, x, s.splat(slope))),
            Activation::HardSwish => each!(|x| math::hard_swish(s, x)),
        }
        if let Some((factor, offset)) = self.affine {
            each!(|x| s.mul_add(x, s.splat(factor), s.splat(offset)));
        }
    }
}

/// A formula over a result of so many rows and columns.
#[derive(Clone, Debug)]
pub struct Epilogue {
    tier: Tier,
    finish: Finish<u8>,
    rest: Option<Chain>,
    /// Each further input's row stride, and whether it repeats along a row.
    strides: SmallVec<[(usize, bool); 2]>,
    first_operand: usize,
}

impl Finish<u8> {
    /// Takes on a link that reads the result so far as `x`, if that comes next in its fixed order.
    fn absorb(&mut self, link: &Link, x: Argument, strides: &[(usize, bool)]) -> bool {
        use Argument::{Input, Number};
        let has_rows = |input: u8| input > 0 && !strides[usize::from(input) - 1].1;
        let arguments = match (link.action, link.arguments) {
            (Action::MulAdd | Action::Binary(BinaryOp::Add), [a, b, c]) if b == x => [b, a, c],
            (_, arguments) => arguments,
        };
        let linear = matches!(self.activation, Activation::None);
        match (link.action, arguments) {
            _ if arguments[0] != x || self.affine.is_some() => return false,
            (Action::MulAdd, [_, Number(factor), Number(offset)]) => self.affine = Some((factor, offset)),
            _ if !linear => return false,
            (Action::MulAdd, [_, Input(scale), Input(bias)])
                if self.addends[0].is_none() && has_rows(scale) && has_rows(bias) =>
            {
                (self.scale, self.addends[0]) = (Some(scale), Some(bias));
            }
            (Action::Binary(BinaryOp::Add), [_, Input(addend), _]) if has_rows(addend) => {
                return self.addends.iter_mut().find(|slot| slot.is_none()).map(|slot| *slot = Some(addend)).is_some();
            }
            (Action::Clamp, [_, Number(low), Number(high)]) => self.activation = Activation::Clamp(low, high),
            (Action::Binary(BinaryOp::PRelu), [_, Number(slope), _]) => self.activation = Activation::Leaky(slope),
            (Action::Unary(UnaryOp::HardSwish), _) => self.activation = Activation::HardSwish,
            _ => return false,
        }
        true
    }
}

impl Epilogue {
    /// The request's epilogue, if it has one, with the last `column_axes` axes of the result as the columns.
    ///
    /// `None` if an input cannot be read as such a matrix. The epilogue must not enlarge the result.
    pub fn new(tier: Tier, request: &Request<'_>, column_axes: usize) -> Option<Self> {
        let (result, first_operand) = (&request.results[0], request.operands.len() - request.op.epilogue_operands());
        let (outer, inner) = result.shape.split_at(result.rank() - column_axes);
        let mut strides = SmallVec::new();
        for operand in &request.operands[first_operand..] {
            let all = operand.layout.broadcast_strides(result.rank());
            let (mut rows, mut columns) =
                (Axes::<1>::over(outer, &[&all]), Axes::<1>::over(inner, &[&all[outer.len()..]]));
            let (row, column) = (rows.pop(), columns.pop());
            if rows.count() > 1 || columns.count() > 1 || column.strides[0] > 1 {
                return None;
            }
            strides.push((row.strides[0] as usize, column.strides[0] == 0 && column.length > 1));
        }
        let mut epilogue = Self { tier, finish: Finish::NONE, rest: None, strides, first_operand };
        if let Some(formula) = request.op.epilogue() {
            epilogue.split(Chain::new(formula.terms()));
        }
        Some(epilogue)
    }

    fn split(&mut self, Chain(links): Chain) {
        let result_before =
            |position: usize| position.checked_sub(1).map_or(Argument::Input(0), |link| Argument::Link(link as u8));
        let mut taken = 0;
        while let Some(link) = links.get(taken) {
            let x = result_before(taken);
            if links[taken + 1..].iter().any(|later| later.arguments.contains(&x))
                || !self.finish.absorb(link, x, &self.strides)
            {
                break;
            }
            taken += 1;
        }
        let renumber = |argument| match argument {
            Argument::Link(link) => {
                usize::from(link).checked_sub(taken).map_or(Argument::Input(0), |link| Argument::Link(link as u8))
            }
            other => other,
        };
        let rest = links[taken..].iter().map(|&(mut link)| {
            link.arguments = link.arguments.map(renumber);
            link
        });
        self.rest = (taken < links.len()).then(|| Chain::of_links(rest.collect()));
    }

    /// For a kernel that finishes nothing in registers.
    pub fn without_finish(mut self, request: &Request<'_>) -> Self {
        (self.finish, self.rest) = (Finish::NONE, request.op.epilogue().map(|formula| Chain::new(formula.terms())));
        self
    }

    /// Whether an operand is read only in registers, just before the same element of the result is written.
    pub fn reads_once(&self, operand: usize) -> bool {
        let input =
            |rest: &Chain, input| rest.0.iter().any(|link| link.arguments.contains(&Argument::Input(input as u8)));
        operand >= self.first_operand
            && !self.rest.as_ref().is_some_and(|rest| input(rest, operand - self.first_operand + 1))
    }

    /// Ties it to one run's operands.
    pub fn bind<'a>(&'a self, inputs: &[Bytes]) -> Bound<'a> {
        let mut sources = [Source::NONE; Formula::MAX_INPUTS];
        for ((source, input), &(row_stride, repeats)) in
            sources[1..].iter_mut().zip(&inputs[self.first_operand..]).zip(&self.strides)
        {
            *source = Source { start: input.pointer(), row_stride, repeats };
        }
        Bound { epilogue: self, finish: self.finish.map(|input| sources[usize::from(input)]), sources }
    }
}

/// An epilogue with the addresses of its inputs.
pub struct Bound<'a> {
    epilogue: &'a Epilogue,
    pub finish: Finish,
    sources: [Source; Formula::MAX_INPUTS],
}

// SAFETY: the pointers are only read through, and the call that they come from outlives this.
unsafe impl Sync for Bound<'_> {}

impl Bound<'_> {
    /// The inputs that have a row for each of the result's.
    #[inline(always)]
    pub fn matrices(&self) -> impl Iterator<Item = &Source> {
        self.sources[1..=self.epilogue.strides.len()].iter().filter(|source| source.row_stride > 0)
    }

    /// Applies what the [`Finish`] leaves, in place, to the block that starts at this row and column.
    ///
    /// # Safety
    /// The block must lie within the result, and be this thread's alone.
    #[inline]
    pub unsafe fn complete(&self, block: Target, row: usize, column: usize) {
        if self.epilogue.rest.is_some() {
            // SAFETY: passed on to the caller.
            unsafe { self.complete_from(block.as_source(), block, row, column) }
        }
    }

    /// The same, for a block of whole rows that lie `step` apart.
    ///
    /// # Safety
    /// As for `complete`.
    #[inline]
    pub unsafe fn complete_every(&self, step: usize, block: Target, row: usize) {
        if let Some(rest) = &self.epilogue.rest {
            let mut sources =
                self.sources.map(|source| Source { row_stride: source.row_stride * step, ..source.from(row, 0) });
            sources[0] = block.as_source();
            // SAFETY: passed on to the caller.
            unsafe { rest.run(self.epilogue.tier, &sources, block) }
        }
    }

    /// The same as `complete`, but reading the block from elsewhere.
    ///
    /// # Safety
    /// As for `complete`, and `source` must be readable at the block's rows and columns.
    pub unsafe fn complete_from(&self, source: Source, block: Target, row: usize, column: usize) {
        let mut sources = self.sources.map(|source| source.from(row, column));
        sources[0] = source;
        let copy = Chain::COPY;
        // SAFETY: passed on to the caller.
        unsafe { self.epilogue.rest.as_ref().unwrap_or(&copy).run(self.epilogue.tier, &sources, block) }
    }
}
