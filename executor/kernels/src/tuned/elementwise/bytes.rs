//! Formulas that read or give bytes, such as the sums and activations of a quantised network.
//!
//! A slab at a time, the bytes are widened on the stack, a [`Chain`] runs on floats, and its results are narrowed. So memory
//! is crossed once, and only by bytes.

use std::mem::MaybeUninit;

use oarlock_ir::{BinaryOp, DType, Formula, Op, Term, UnaryOp, ZeroPoint};
use smallvec::SmallVec;

use super::chain::Chain;
use super::linear;
use crate::tuned::levels::{ByteMatrix, Levels, write_levels};
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::quantize;
use crate::tuned::simd::tiered;
use crate::tuned::walk::{Axes, Axis, Rectangle, share_matrix};
use crate::{Bytes, Call, Error, Kernel, Layout, Machine, Request, Sizes, Tier};

/// The elements of a slab. Two inputs and a result then take 12 KiB of the first-level cache.
const SLAB: usize = 1024;
const INPUTS: usize = Formula::MAX_INPUTS;

#[repr(align(64))]
struct Slab([MaybeUninit<f32>; SLAB]);

/// What is done to an input's bytes as they are widened: `(x - zero) * scale`.
#[derive(Clone, Copy)]
struct Widening {
    zero: f32,
    scale: f32,
}

impl Widening {
    const PLAIN: Self = Self { zero: 0.0, scale: 1.0 };

    /// Takes the dequantisation of each input out of some terms, where nothing else reads that input's levels.
    fn take_from(terms: &[Term], dtype: impl Fn(usize) -> DType) -> (Vec<Term>, [Self; INPUTS]) {
        let mut terms = terms.to_vec();
        let mut widenings = [Self::PLAIN; INPUTS];
        for (input, widening) in widenings.iter_mut().enumerate() {
            let mut places = (0..terms.len()).filter(|&place| terms[place] == Term::Input(input));
            let (Some(mut place), None) = (places.next(), places.next()) else { continue };
            if !dtype(input).is_byte() {
                continue;
            }
            for (op, number) in [(BinaryOp::Sub, &mut widening.zero), (BinaryOp::Mul, &mut widening.scale)] {
                if let Some(reader) = only_reader(&terms, place)
                    && let Term::Binary(found, x, other) = terms[reader]
                    && let (true, Term::Number(given)) = (found == op && x == place, terms[other])
                {
                    *number = given;
                    terms[reader] = Term::Input(input);
                    place = reader;
                }
            }
        }
        (terms, widenings)
    }
}

/// The one term that reads another.
fn only_reader(terms: &[Term], read: usize) -> Option<usize> {
    let mut readers = (0..terms.len()).filter(|&reader| match terms[reader] {
        Term::Unary(_, x) => x == read,
        Term::Binary(_, a, b) => a == read || b == read,
        _ => false,
    });
    readers.next().filter(|_| readers.next().is_none())
}

/// A formula over a dense result that is seen as a matrix.
pub struct MixedFormula {
    tier: Tier,
    chain: Chain,
    dtypes: SmallVec<[DType; INPUTS]>,
    widenings: [Widening; INPUTS],
    rows: Axes<INPUTS>,
    /// Each input's stride along it is 0 or 1.
    columns: Axis<INPUTS>,
    levels: Option<Levels>,
}

tiered!(
    /// Copies a matrix of `u8` or `i8` to floats, with no gaps between their rows.
    ///
    /// # Safety
    /// The matrix must be readable, and as many floats writable.
    unsafe fn widen(_s: S, source: ByteMatrix, is_signed: bool, widening: Widening, to: *mut f32) {
        let Widening { zero, scale } = widening;
        let mut source = source;
        if source.row_stride == source.columns {
            source.columns *= source.rows;
            source.rows = 1;
        }
        for row in 0..source.rows {
            // SAFETY: this is a row of the matrix.
            let bytes = unsafe { std::slice::from_raw_parts(source.element(row, 0), source.columns) };
            // SAFETY: each row has its own floats, which need not be initialised.
            let floats = unsafe { std::slice::from_raw_parts_mut(to.add(row * bytes.len()).cast(), bytes.len()) };
            if is_signed {
                for (float, &byte) in floats.iter_mut().zip(bytes) {
                    *float = MaybeUninit::new((f32::from(byte.cast_signed()) - zero) * scale);
                }
            } else {
                for (float, &byte) in floats.iter_mut().zip(bytes) {
                    *float = MaybeUninit::new((f32::from(byte) - zero) * scale);
                }
            }
        }
    }
);

impl MixedFormula {
    /// The formula for inputs of these layouts, with the last axis of `shape` as the columns. Each input must be contiguous
    /// along that, or repeat one element.
    pub fn by_last_axis(tier: Tier, chain: Chain, levels: Option<Levels>, shape: &[usize], inputs: &[&Layout]) -> Self {
        let strides: SmallVec<[Sizes; 4]> = inputs.iter().map(|input| input.broadcast_strides(shape.len())).collect();
        let row_axes = shape.len().saturating_sub(1);
        let last_strides: SmallVec<[&[usize]; 4]> = strides.iter().map(|strides| &strides[row_axes..]).collect();
        let rows = Axes::over(&shape[..row_axes], &strides);
        let columns = Axes::over(&shape[row_axes..], &last_strides).pop();
        let dtypes = inputs.iter().map(|input| input.dtype).collect();
        Self { tier, chain, dtypes, widenings: [Widening::PLAIN; INPUTS], rows, columns, levels }
    }

    /// This formula with the longest rows that all its inputs allow.
    fn merged(self) -> Self {
        let mut rows = Axes::new(self.rows.0.iter().copied().chain([self.columns]));
        Self { columns: rows.pop(), rows, ..self }
    }

    /// Computes a part of the result. `first`, if it is given, starts at that part's corner and stands for input 0.
    ///
    /// # Safety
    /// The inputs and the result must have the layouts that were prepared for, and the part must be this thread's alone.
    /// An input may be the result itself, if it has the same layout.
    pub unsafe fn run(&self, inputs: &[Bytes], first: Option<Matrix>, result: Bytes, part: &Rectangle) {
        let width = part.columns.len().clamp(1, SLAB);
        let height = SLAB / width;
        let down = self.rows.inner_strides();
        let mut run_start = part.rows.start;
        self.rows.for_each_run(part.rows.clone(), |offsets, count| {
            for top in (0..count).step_by(height) {
                for left in part.columns.clone().step_by(width) {
                    let row = run_start + top;
                    let slab = Rectangle {
                        rows: row..row + height.min(count - top),
                        columns: left..part.columns.end.min(left + width),
                    };
                    let mut starts = offsets;
                    for (input, start) in starts.iter_mut().enumerate() {
                        *start += top as isize * down[input] + left as isize * self.columns.strides[input];
                    }
                    let first = first.map(|first| first.at(row - part.rows.start, left - part.columns.start));
                    // SAFETY: the slab lies within the caller's part, and `starts` are its corner's.
                    unsafe { self.run_slab(inputs, &starts, first, result, &slab) };
                }
            }
            run_start += count;
        });
    }

    /// # Safety
    /// As [`run`](Self::run) demands. The part has at most [`SLAB`] elements, and its rows lie evenly apart in each input.
    #[inline(never)]
    unsafe fn run_slab(
        &self,
        inputs: &[Bytes],
        starts: &[isize; INPUTS],
        first: Option<Matrix>,
        result: Bytes,
        part: &Rectangle,
    ) {
        let mut slabs = [const { Slab([MaybeUninit::uninit(); SLAB]) }; INPUTS + 1];
        let mut slabs = slabs.iter_mut().map(|slab| slab.0.as_mut_ptr().cast::<f32>());
        let mut next_slab = || slabs.next().expect("there is one for each input and the result");
        let rows = part.rows.len();
        let columns = part.columns.len();
        let down = self.rows.inner_strides();

        let mut sources = [Matrix::ZEROS; INPUTS];
        for (input, &dtype) in self.dtypes.iter().enumerate() {
            let row_stride = down[input] as usize;
            let repeats = self.columns.strides[input] == 0;
            sources[input] = if let (0, Some(first)) = (input, first) {
                first
            } else if dtype == DType::F32 {
                Matrix { start: inputs[input].pointer::<f32>().wrapping_offset(starts[input]), row_stride, repeats }
            } else {
                let distinct = ByteMatrix {
                    start: inputs[input].start.wrapping_offset(starts[input]),
                    row_stride,
                    rows: if row_stride == 0 { 1 } else { rows },
                    columns: if repeats { 1 } else { columns },
                };
                let start = next_slab();
                // SAFETY: these are the input's elements under the part, which are no more than a slab holds.
                unsafe { widen(self.tier, distinct, dtype == DType::I8, self.widenings[input], start) };
                Matrix { start, row_stride: if row_stride == 0 { 0 } else { distinct.columns }, repeats }
            };
        }

        let row_stride = self.columns.length;
        let corner = part.rows.start * row_stride + part.columns.start;
        let Some(levels) = self.levels else {
            let target = MatrixMut { start: result.pointer::<f32>().wrapping_add(corner), row_stride, rows, columns };
            // SAFETY: the sources cover the part, which is the caller's to write.
            return unsafe { self.chain.run(self.tier, &sources, target) };
        };
        let floats = MatrixMut::dense(next_slab(), rows, columns);
        // SAFETY: the sources cover the part, and a slab holds it.
        unsafe { self.chain.run(self.tier, &sources, floats) };
        let target = ByteMatrix { start: result.start.wrapping_add(corner), row_stride, rows, columns };
        // SAFETY: the floats have just been written, and the part is the caller's to write.
        unsafe { write_levels(self.tier, levels, floats.as_input(), target) };
    }
}

struct Mixed {
    formula: MixedFormula,
    /// Whether each input has the result's layout.
    is_like_result: SmallVec<[bool; INPUTS]>,
    chunks: usize,
}

/// The terms of a quantisation or a dequantisation whose parameters come with the run.
fn spelled(op: &Op, result: DType) -> Formula {
    use Term::{Binary, Input, Unary};
    let mut terms = vec![Input(0), Input(1), Input(2)];
    if *op == Op::Quantize {
        terms.extend([Binary(BinaryOp::Div, 0, 1), Unary(UnaryOp::Round, 3), Binary(BinaryOp::Add, 4, 2)]);
    } else {
        terms.extend([Binary(BinaryOp::Sub, 0, 2), Binary(BinaryOp::Mul, 3, 1)]);
    }
    let formula = Formula::new(terms).expect("it is short, and reads every input");
    match ZeroPoint::new(result, 0) {
        Some(zero_point) => formula.quantized(zero_point),
        None => formula,
    }
}

/// The kernel of a `formula`, a `quantize` or a `dequantize`.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    /// About how long an element takes to be widened or narrowed, with its way through the caches.
    const PICOSECONDS_A_TENSOR: usize = 70;
    let result = &request.results[0];
    if let (Op::Quantize, [x, scale, zero]) = (request.op, request.operands)
        && x.layout.is_dense()
        && scale.layout.count() * zero.layout.count() == 1
    {
        return quantize::with_given_scale(machine, result.count(), result.dtype);
    }
    let formula = match request.op {
        Op::Formula(formula) => formula.clone(),
        op => spelled(op, result.dtype),
    };
    let levels = formula.zero_point().map(Levels::new);
    let inputs: SmallVec<[&Layout; 4]> = request.operands.iter().map(|operand| operand.layout).collect();
    if let Some(kernel) = linear::prepare(machine, &Chain::new(formula.terms()), levels, &inputs, result) {
        return kernel;
    }
    let (terms, widenings) = Widening::take_from(formula.terms(), |input| inputs[input].dtype);
    let chain = Chain::new(&terms);
    let picoseconds = chain.picoseconds() + PICOSECONDS_A_TENSOR * (inputs.len() + 1);
    let formula =
        MixedFormula { widenings, ..MixedFormula::by_last_axis(machine.tier, chain, levels, &result.shape, &inputs) };
    Box::new(Mixed {
        formula: formula.merged(),
        is_like_result: inputs.iter().map(|&input| input == result).collect(),
        chunks: machine.chunks(result.count(), result.count() / 1000 * picoseconds),
    })
}

impl Kernel for Mixed {
    fn works_in_place(&self, input: usize) -> bool {
        self.is_like_result[input]
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, .. } = *call;
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = share_matrix(self.formula.rows.count(), self.formula.columns.length, chunk, self.chunks);
            // SAFETY: these are the call's ranges, and no other chunk has this part.
            unsafe { self.formula.run(inputs, None, outputs[0], &part) };
        });
        Ok(())
    }
}
