//! Applies an instruction's epilogue to blocks of its result, seen as a matrix, while they are still in the cache.
//!
//! The cheap and common start of an epilogue becomes a [`Finish`], which kernels apply in registers.

use oarlock_ir::{BinaryOp, Formula, UnaryOp};
use smallvec::SmallVec;

use super::elementwise::chain::{Action, Argument, Chain, Link};
use super::math;
use super::matrix::{Matrix, MatrixMut, Position};
use super::simd::Simd;
use super::walk::Axes;
use crate::{Bytes, Request, Tier};

#[derive(Clone, Copy, Debug, Default)]
enum Activation {
    #[default]
    None,
    Clamp {
        low: f32,
        high: f32,
    },
    Leaky {
        slope: f32,
    },
    HardSwish,
}

/// `x * factor + offset`.
#[derive(Clone, Copy, Debug)]
struct Affine {
    factor: f32,
    offset: f32,
}

/// How much of a tile of vectors is in use, and how it lies in the result.
#[derive(Clone, Copy, Debug)]
pub struct TileExtent {
    pub rows: usize,
    /// The rows of the result from one row of the tile to the next.
    pub row_step: usize,
    /// The lanes of each row's last vector.
    pub tail: usize,
}

/// `activation(x * scale + addends..) * factor + offset`, with any part left out. `T` stands for a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Finish<T = Matrix> {
    scale: Option<T>,
    addends: [Option<T>; 3],
    activation: Activation,
    affine: Option<Affine>,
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
    /// The finish for the part of the result that starts at this row and column.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        self.map(|source| source.at(row, column))
    }

    /// The addends that have a row for each of the result's, and so are worth prefetching.
    #[inline(always)]
    pub fn residuals(&self) -> impl Iterator<Item = &Matrix> {
        self.addends.iter().flatten().filter(|source| source.row_stride > 0)
    }

    /// Applies the finish to a tile that starts at `corner`.
    ///
    /// # Safety
    /// The finish's inputs must be readable at the tile's rows and columns.
    #[inline(always)]
    pub unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        tile: &mut [[S::Vector; VECTORS]; ROWS],
        corner: Position,
        extent: TileExtent,
    ) {
        let TileExtent { rows, row_step, tail } = extent;
        macro_rules! each {
            (|$x:ident $(, $source:ident)*| $result:expr) => {
                for (index, vectors) in tile.iter_mut().enumerate() {
                    for (vector, slot) in vectors.iter_mut().enumerate() {
                        let $x = *slot;
                        let _count = if vector + 1 == VECTORS { tail } else { S::LANES };
                        let _row = corner.row + if index < rows { index * row_step } else { 0 };
                        // SAFETY: the caller vouches for the rows in use, and any other reads the first one.
                        $(let $source = unsafe {
                            let from = $source.start.add(_row * $source.row_stride + corner.column + vector * S::LANES);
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
            Activation::Clamp { low, high } => each!(|x| s.at_most(s.splat(high), s.at_least(s.splat(low), x))),
            Activation::Leaky { slope } => each!(|x| math::prelu(s, x, s.splat(slope))),
            Activation::HardSwish => each!(|x| math::hard_swish(s, x)),
        }
        if let Some(Affine { factor, offset }) = self.affine {
            each!(|x| s.mul_add(x, s.splat(factor), s.splat(offset)));
        }
    }
}

/// How one of the epilogue's further inputs is read as a [`Matrix`].
#[derive(Clone, Copy, Debug)]
struct InputLayout {
    row_stride: usize,
    repeats: bool,
}

/// A formula over a result that is seen as a matrix. Its input 0 is that result, and the rest are further operands.
#[derive(Clone, Debug)]
pub struct Epilogue {
    tier: Tier,
    /// The start of the formula, with numbers of inputs in place of matrices.
    finish: Finish<u8>,
    /// What the finish leaves.
    rest: Option<Chain>,
    further_inputs: SmallVec<[InputLayout; 2]>,
    /// The operand that is input 1.
    first_operand: usize,
}

impl Finish<u8> {
    /// Takes on a link that reads the result so far as `x`, if that comes next in the finish's fixed order.
    fn absorb(&mut self, link: &Link, x: Argument, further_inputs: &[InputLayout]) -> bool {
        use Argument::{Input, Number};
        let has_rows = |input: u8| input > 0 && !further_inputs[usize::from(input) - 1].repeats;
        let arguments = match (link.action, link.arguments) {
            (Action::MulAdd | Action::Binary(BinaryOp::Add), [a, b, c]) if b == x => [b, a, c],
            (_, arguments) => arguments,
        };
        let is_linear = matches!(self.activation, Activation::None);
        match (link.action, arguments) {
            _ if arguments[0] != x || self.affine.is_some() => return false,
            (Action::MulAdd, [_, Number(factor), Number(offset)]) => self.affine = Some(Affine { factor, offset }),
            _ if !is_linear => return false,
            (Action::MulAdd, [_, Input(scale), Input(bias)])
                if self.addends[0].is_none() && has_rows(scale) && has_rows(bias) =>
            {
                self.scale = Some(scale);
                self.addends[0] = Some(bias);
            }
            (Action::Binary(BinaryOp::Add), [_, Input(addend), _]) if has_rows(addend) => {
                let Some(slot) = self.addends.iter_mut().find(|slot| slot.is_none()) else { return false };
                *slot = Some(addend);
            }
            (Action::Clamp, [_, Number(low), Number(high)]) => self.activation = Activation::Clamp { low, high },
            (Action::Binary(BinaryOp::PRelu), [_, Number(slope), _]) => self.activation = Activation::Leaky { slope },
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
        let result = &request.results[0];
        let row_axes = result.rank() - column_axes;
        let mut further_inputs = SmallVec::new();
        for operand in request.epilogue_operands() {
            let strides = operand.layout.broadcast_strides(result.rank());
            let mut rows = Axes::<1>::over(&result.shape[..row_axes], &[&strides]);
            let mut columns = Axes::<1>::over(&result.shape[row_axes..], &[&strides[row_axes..]]);
            let down = rows.pop();
            let across = columns.pop();
            if rows.count() > 1 || columns.count() > 1 || across.strides[0] > 1 {
                return None;
            }
            let repeats = across.strides[0] == 0 && across.length > 1;
            further_inputs.push(InputLayout { row_stride: down.strides[0] as usize, repeats });
        }
        let first_operand = request.own_operands().len();
        let mut epilogue = Self { tier, finish: Finish::NONE, rest: None, further_inputs, first_operand };
        if let Some(formula) = request.op.epilogue() {
            let absorb = |link: &Link, x| epilogue.finish.absorb(link, x, &epilogue.further_inputs);
            epilogue.rest = Chain::new(formula.terms()).after(absorb);
        }
        Some(epilogue)
    }

    /// The epilogue for a kernel that finishes nothing in registers.
    pub fn without_finish(self, request: &Request<'_>) -> Self {
        Self { finish: Finish::NONE, rest: request.op.epilogue().map(|formula| Chain::new(formula.terms())), ..self }
    }

    /// Whether an operand is read only in registers, just before the same element of the result is written.
    pub fn reads_once(&self, operand: usize) -> bool {
        let Some(further) = operand.checked_sub(self.first_operand) else { return false };
        let input = Argument::Input(further as u8 + 1);
        !self.rest.iter().flat_map(|rest| &rest.0).any(|link| link.arguments.contains(&input))
    }

    /// Ties the epilogue to one run's operands.
    pub fn bind<'a>(&'a self, operands: &[Bytes]) -> BoundEpilogue<'a> {
        let mut inputs = [Matrix::ZEROS; Formula::MAX_INPUTS];
        for (index, &InputLayout { row_stride, repeats }) in self.further_inputs.iter().enumerate() {
            inputs[index + 1] = Matrix { start: operands[self.first_operand + index].pointer(), row_stride, repeats };
        }
        BoundEpilogue { epilogue: self, finish: self.finish.map(|input| inputs[usize::from(input)]), inputs }
    }
}

/// An epilogue with the addresses of its inputs.
pub struct BoundEpilogue<'a> {
    epilogue: &'a Epilogue,
    pub finish: Finish,
    inputs: [Matrix; Formula::MAX_INPUTS],
}

// SAFETY: the pointers are only read through, and the call that they come from outlives this.
unsafe impl Sync for BoundEpilogue<'_> {}

impl BoundEpilogue<'_> {
    /// The inputs that have a row for each of the result's.
    #[inline(always)]
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.inputs[1..=self.epilogue.further_inputs.len()].iter().filter(|input| input.row_stride > 0)
    }

    /// Whether the [`Finish`] leaves anything.
    #[inline(always)]
    pub fn needs_completing(&self) -> bool {
        self.epilogue.rest.is_some()
    }

    /// Applies what the [`Finish`] leaves, in place, to the block that starts at this row and column.
    ///
    /// # Safety
    /// The block must lie within the result, and be this thread's alone.
    #[inline]
    pub unsafe fn complete(&self, block: MatrixMut, row: usize, column: usize) {
        if self.needs_completing() {
            // SAFETY: the block is the caller's to read and write.
            unsafe { self.complete_from(block.as_input(), block, row, column) }
        }
    }

    /// Applies what the [`Finish`] leaves, in place, to whole rows of the result that lie `step` apart from `row` on.
    ///
    /// # Safety
    /// The block must be those rows, and be this thread's alone.
    #[inline]
    pub unsafe fn complete_every(&self, step: usize, block: MatrixMut, row: usize) {
        if let Some(rest) = &self.epilogue.rest {
            let mut inputs =
                self.inputs.map(|input| Matrix { row_stride: input.row_stride * step, ..input.at(row, 0) });
            inputs[0] = block.as_input();
            // SAFETY: each input has every row of the result, and moves from row to row as the block does.
            unsafe { rest.run(self.epilogue.tier, &inputs, block) }
        }
    }

    /// Applies what the [`Finish`] leaves to `source`, and writes the block that starts at this row and column.
    ///
    /// # Safety
    /// The block must lie within the result, and be this thread's alone. `source` must be readable at its size.
    pub unsafe fn complete_from(&self, source: Matrix, block: MatrixMut, row: usize, column: usize) {
        let mut inputs = self.inputs.map(|input| input.at(row, column));
        inputs[0] = source;
        let copy = Chain::COPY;
        // SAFETY: each further input covers the whole result, and the caller vouches for the source and the block.
        unsafe { self.epilogue.rest.as_ref().unwrap_or(&copy).run(self.epilogue.tier, &inputs, block) }
    }
}
