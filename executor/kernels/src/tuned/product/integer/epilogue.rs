//! Takes staged sums to the result: as they are, or through the epilogue as floats or bytes.
//!
//! Most epilogues are `(sum + addend) * scale + bias`, with numbers for each column, and perhaps a clamp and a quantisation.
//! That much is one pass in registers. Whatever else there is runs on the stage after it.

use oarlock_ir::{BinaryOp, DType};
use smallvec::SmallVec;

use super::stage::{BAND, Stage};
use crate::tuned::elementwise::bytes::MixedFormula;
use crate::tuned::elementwise::chain::{Action, Argument, Chain, Link};
use crate::tuned::levels::{ByteMatrix, Levels};
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::simd::tiered;
use crate::tuned::walk::Rectangle;
use crate::{Bytes, Layout, Request, Tier};

/// What is the same for every row.
#[derive(Clone, Copy)]
enum PerColumn {
    Number(f32),
    Operand { position: usize, repeats: bool },
}

/// `(x + addend) * scale + bias`.
#[derive(Default)]
struct Affine {
    addend: Option<PerColumn>,
    scale: Option<PerColumn>,
    bias: Option<PerColumn>,
}

/// What follows the affine part.
enum Ending {
    /// There is no epilogue, and so no affine part either.
    Integers,
    Floats,
    Levels(Levels),
    Formula(Box<MixedFormula>),
}

pub struct IntegerEpilogue {
    tier: Tier,
    affine: Affine,
    ending: Ending,
    /// The columns of the whole result.
    columns: usize,
    /// The operand before the epilogue's own, in whose place the formula has the sums.
    first_input: usize,
    /// The epilogue's operands that have the result's layout.
    like_result: SmallVec<[usize; 2]>,
}

impl Affine {
    /// Takes on a link that reads the result so far as `x`, if that comes next in the fixed order.
    fn absorb(&mut self, link: &Link, x: Argument, per_column: impl Fn(Argument) -> Option<PerColumn>) -> bool {
        let [first, second, third] = link.arguments;
        if self.bias.is_some() || (first != x && second != x) {
            return false;
        }
        let Some(other) = per_column(if first == x { second } else { first }) else { return false };
        match (link.action, self.addend, self.scale) {
            (Action::Binary(BinaryOp::Add), None, None) => self.addend = Some(other),
            (Action::Binary(BinaryOp::Mul), _, None) => self.scale = Some(other),
            // A bias that varies by row is left to the formula, together with the scale.
            (Action::MulAdd, _, None) if per_column(third).is_some() => {
                self.scale = Some(other);
                self.bias = per_column(third);
            }
            _ => return false,
        }
        true
    }

    /// The addend, the scale and the bias from a column on. One that is absent changes nothing, not even the sign of a zero.
    fn bind(&self, operands: &[Bytes], column: usize) -> [Matrix; 3] {
        let bind = |part: &Option<PerColumn>, neutral: &f32| match part {
            None => Matrix { start: neutral, ..Matrix::ZEROS },
            Some(PerColumn::Number(number)) => Matrix { start: number, ..Matrix::ZEROS },
            &Some(PerColumn::Operand { position, repeats }) => {
                Matrix { start: operands[position].pointer(), row_stride: 0, repeats }.at(0, column)
            }
        };
        [bind(&self.addend, &-0.0), bind(&self.scale, &1.0), bind(&self.bias, &-0.0)]
    }
}

/// Where the affine part's results go.
#[derive(Clone, Copy)]
enum Target {
    Floats(MatrixMut),
    Levels(Levels, ByteMatrix),
}

tiered!(
    /// Applies the affine part to a stage, two vectors of columns at a time.
    ///
    /// # Safety
    /// The stage must be readable, and the three parts at the target's columns. The target must be writable, and may be the stage.
    unsafe fn apply_affine(s: S, stage: *const i32, parts: &[Matrix; 3], target: Target) {
        let (rows, columns) = match target {
            Target::Floats(matrix) => (matrix.rows, matrix.columns),
            Target::Levels(_, matrix) => (matrix.rows, matrix.columns),
        };
        for column in (0..columns).step_by(2 * S::LANES) {
            let count = (2 * S::LANES).min(columns - column);
            let counts = [count.min(S::LANES), count.saturating_sub(S::LANES)];
            // An empty second vector repeats the first, since nothing may have been staged in its place.
            let starts = [column, if counts[1] == 0 { column } else { column + S::LANES }];
            let mut vectors = [[s.splat(0.0); 2]; 3];
            for (pair, part) in vectors.iter_mut().zip(parts) {
                // SAFETY: these are `count` of the target's columns.
                *pair = unsafe { [part.load(s, 0, column, counts[0]), part.load(s, 0, column + counts[0], counts[1])] };
            }
            let [addends, scales, biases] = vectors;
            macro_rules! for_each_row {
                (|$row:ident, $pair:ident| $store:expr) => {
                    for $row in 0..rows {
                        let mut $pair = addends;
                        for (half, x) in $pair.iter_mut().enumerate() {
                            // SAFETY: a row of the stage is a whole number of pairs of vectors.
                            let sums = unsafe { s.load(stage.add($row * BAND + starts[half]).cast()) };
                            *x = s.mul_add(s.add(s.convert_integers(sums), addends[half]), scales[half], biases[half]);
                        }
                        // SAFETY: this stores `count` of the target's columns, in one of its rows.
                        unsafe { $store }
                    }
                };
            }
            match target {
                Target::Levels(levels, to) if count == 2 * S::LANES => {
                    for_each_row!(|row, pair| levels.store(s, to.element(row, column), 2 * S::LANES, pair));
                }
                Target::Levels(levels, to) => {
                    for_each_row!(|row, pair| levels.store(s, to.element(row, column), count, pair))
                }
                Target::Floats(to) => for_each_row!(|row, pair| {
                    s.store_some(to.element(row, column), counts[0], pair[0]);
                    s.store_some(to.element(row, column + counts[0]), counts[1], pair[1]);
                }),
            }
        }
    }
);

impl IntegerEpilogue {
    /// The request's epilogue, if it has one, for a result of this shape. Its last axis is the columns.
    pub fn new(tier: Tier, request: &Request<'_>, shape: &[usize]) -> Self {
        let first_input = request.own_operands().len() - 1;
        let operands = first_input + 1..request.operands.len();
        let mut epilogue = Self {
            tier,
            affine: Affine::default(),
            ending: Ending::Integers,
            columns: shape[shape.len() - 1],
            first_input,
            like_result: operands.filter(|&operand| *request.operands[operand].layout == request.results[0]).collect(),
        };
        let Some(formula) = request.op.epilogue() else { return epilogue };

        let per_column = |argument| match argument {
            Argument::Number(number) => Some(PerColumn::Number(number)),
            Argument::Input(0) | Argument::Link(_) => None,
            Argument::Input(input) => {
                let position = first_input + usize::from(input);
                let layout = request.operands[position].layout;
                let strides = layout.broadcast_strides(shape.len());
                let (&across, down) = strides.split_last()?;
                let fits = layout.dtype == DType::F32 && across <= 1 && down.iter().all(|&stride| stride == 0);
                fits.then_some(PerColumn::Operand { position, repeats: across == 0 })
            }
        };
        let rest = Chain::new(formula.terms()).after(|link, x| epilogue.affine.absorb(link, x, per_column));
        let levels = formula.zero_point().map(Levels::new);
        epilogue.ending = match (rest, levels) {
            (None, None) => Ending::Floats,
            (None, Some(levels)) => Ending::Levels(levels),
            (Some(rest), _) => match levels.zip(rest.as_clamp()) {
                Some((levels, [low, high])) => Ending::Levels(levels.of_clamped(low, high)),
                None => {
                    let sums = Layout::dense(DType::F32, &[]);
                    let further = request.epilogue_operands().iter().map(|operand| operand.layout);
                    let inputs: SmallVec<[&Layout; 4]> = std::iter::once(&sums).chain(further).collect();
                    Ending::Formula(Box::new(MixedFormula::by_last_axis(tier, rest, levels, shape, &inputs)))
                }
            },
        };
        epilogue
    }

    /// Whether an operand is read only where the result is about to be written, if no part is finished twice.
    pub fn works_in_place(&self, operand: usize) -> bool {
        self.like_result.contains(&operand)
    }

    /// Writes a part of the result from the sums at the start of a stage, which it may overwrite.
    ///
    /// # Safety
    /// The operands and the result must be of one call on the layouts that were prepared for, and the part must be this
    /// thread's alone. It has at most [`BAND`] columns, and no more rows than the stage.
    pub unsafe fn finish(&self, operands: &[Bytes], stage: &mut Stage, result: Bytes, part: &Rectangle) {
        let rows = part.rows.len();
        let columns = part.columns.len();
        let corner = part.rows.start * self.columns + part.columns.start;
        let row_stride = self.columns;
        let sums = stage.as_mut_ptr().cast::<i32>();
        let staged = MatrixMut { start: sums.cast(), row_stride: BAND, rows, columns };
        let target = match self.ending {
            Ending::Integers => {
                for (line, first) in stage[..rows].iter().zip((corner..).step_by(row_stride)) {
                    // SAFETY: this is one row of the part.
                    unsafe { result.elements_mut(first..first + columns) }.copy_from_slice(&line[..columns]);
                }
                return;
            }
            Ending::Floats => Target::Floats(MatrixMut {
                start: result.pointer::<f32>().wrapping_add(corner),
                row_stride,
                rows,
                columns,
            }),
            Ending::Levels(levels) => Target::Levels(
                levels,
                ByteMatrix { start: result.start.wrapping_add(corner), row_stride, rows, columns },
            ),
            Ending::Formula(_) => Target::Floats(staged),
        };
        // SAFETY: the affine part has every column of the result, and the target is the part or the stage.
        unsafe { apply_affine(self.tier, sums, &self.affine.bind(operands, part.columns.start), target) };
        if let Ending::Formula(formula) = &self.ending {
            // SAFETY: the stage now holds the part's floats, and the caller vouches for the rest.
            unsafe { formula.run(&operands[self.first_input..], Some(staged.as_input()), result, part) };
        }
    }
}
