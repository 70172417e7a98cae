//! The layouts in which constant weights are stored, and how they get there a piece at a time.

use std::ops::Range;

use oarlock_ir::{Constant, DType, Op};

use super::conv::Filters;
use super::product::codes::Codes;
use super::product::{Panels, Strides, compact, integer};
use super::simd::{Half, LINE_BYTES};
use super::{convert, recurrent};
use crate::Machine;

/// About how many bytes of the original weights are in memory at once.
const PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    Matrix(Panels),
    Halves(compact::Halves),
    Codes(Codes),
    Integers(integer::Packed),
    Filters(Filters),
    /// Filters in 16-bit floats, which each run widens.
    HalfFilters(Filters),
    Recurrent(recurrent::Weights),
}

/// A layout for the weights of a matmul, a convolution or a recurrent layer, which are its operands from 1 on. It depends on the
/// weights, the attributes and the tier alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub(super) form: Form,
    /// For a mixture of experts, how many matrices follow one another in that form.
    experts: Option<usize>,
}

/// Reads consecutive elements into a buffer that is used again and again.
pub(super) struct Reader {
    weights: Constant,
    buffer: Vec<f32>,
}

impl Reader {
    pub fn new(weights: &Constant) -> Result<Self, oarlock_ir::Error> {
        Ok(Self {
            weights: if weights.reads_in_order() { weights.clone() } else { weights.load()? },
            buffer: Vec::new(),
        })
    }

    pub fn read<T: bytemuck::Pod>(&mut self, elements: Range<usize>) -> Result<&[T], oarlock_ir::Error> {
        self.read_bytes(elements.start * size_of::<T>()..elements.end * size_of::<T>()).map(bytemuck::cast_slice)
    }

    /// Reads some of the bytes, into memory that is aligned to 4.
    pub fn read_bytes(&mut self, bytes: Range<usize>) -> Result<&[u8], oarlock_ir::Error> {
        self.buffer.resize(self.buffer.len().max(bytes.len().div_ceil(4)), 0.0);
        let buffer = &mut bytemuck::cast_slice_mut(&mut self.buffer)[..bytes.len()];
        self.weights.read(bytes.start / self.weights.dtype().size(), buffer)?;
        Ok(buffer)
    }
}

/// Cuts `0..count` into ranges of about a piece, where each of them stands for so many bytes.
pub(super) fn pieces(count: usize, bytes: usize, least: usize) -> impl Iterator<Item = Range<usize>> {
    let step = (PIECE_BYTES / bytes).max(least);
    (0..count).step_by(step).map(move |start| start..count.min(start + step))
}

impl Packing {
    /// The most compact layout in which an operation's tuned kernel takes its weights, if it has one. Operand 0
    /// has the element type `first`. `constants` are the operands that follow it, as far as they are constant.
    pub fn choose(machine: &Machine, op: &Op, first: DType, constants: &[Constant]) -> Option<Self> {
        let Some(product) = op.expert_product() else {
            return Some(Self { form: Self::choose_form(machine, op, first, constants)?, experts: None });
        };
        let &experts @ (1..) = constants.first()?.shape().first()? else { return None };
        let stacks = &constants[..constants.len().min(if product.code_bits().is_some() { 3 } else { 1 })];
        let form = Self::choose_form(machine, &product, first, &expert_weights(stacks, 0).ok()?)?;
        Some(Self { form, experts: Some(experts) })
    }

    fn choose_form(machine: &Machine, op: &Op, first: DType, constants: &[Constant]) -> Option<Form> {
        if let Some(bits) = op.code_bits() {
            return Some(Form::Codes(Codes::new(machine.tier, bits, constants)?));
        }
        let weights = constants.first()?;
        Some(match (op, weights.dtype(), weights.shape()) {
            (Op::MatMul { .. }, DType::F32, &[depth @ (1..), columns @ (1..)]) => {
                Form::Matrix(Panels::new(machine.tier, depth, columns))
            }
            (_, dtype, shape) if op.sums_integers() => Form::Integers(integer::Packed::new(machine, op, dtype, shape)?),
            (Op::Conv(conv), DType::F32, shape) => Form::Filters(Filters::new(machine.tier, conv, shape)?),
            (Op::Conv(conv), DType::F16 | DType::BF16, shape) if first == DType::F32 => {
                Form::HalfFilters(Filters::new(machine.tier, conv, shape)?)
            }
            (Op::Recurrent(layer), DType::F32, &[_, _, hidden @ (1..)]) => {
                Form::Recurrent(recurrent::Weights::new(machine.tier, *layer, hidden))
            }
            (Op::MatMul { .. }, dtype, &[depth @ (1..), columns @ (1..)]) if first == DType::F32 => {
                Form::Halves(compact::Halves {
                    half: Half::of(dtype)?,
                    panels: Panels::new(machine.tier, depth, columns),
                })
            }
            _ => return None,
        })
    }

    /// The layout of each expert's weights, if this is that of a mixture.
    pub(super) fn of_one_expert(self) -> Self {
        Self { experts: None, ..self }
    }

    /// How far apart the experts' weights start.
    pub(super) fn expert_stride(self) -> usize {
        self.of_one_expert().bytes().min(isize::MAX as usize).next_multiple_of(LINE_BYTES)
    }

    /// How many operands it holds. Coded weights have their scales among them, and their zero points if there are many.
    pub fn operand_count(&self) -> usize {
        match self.form {
            Form::Codes(codes) => 1 + codes.parameter_count(),
            _ => 1,
        }
    }

    /// A faster layout for weights with these values, which is no larger, or else this one. Unlike
    /// [`choose`](Self::choose), this may read them.
    #[must_use]
    pub fn narrowed(self, constants: &[Constant]) -> Self {
        match self.form {
            Form::Integers(layout) => Self { form: Form::Integers(layout.narrowed(&constants[0])), ..self },
            Form::Codes(codes) => Self { form: Form::Codes(codes.narrowed(constants)), ..self },
            _ => self,
        }
    }

    /// A layout for the same operation that is faster and larger, if there is one.
    pub fn enlarged(&self, machine: &Machine, op: &Op) -> Option<Self> {
        let (Form::Filters(filters) | Form::HalfFilters(filters)) = self.form else { return None };
        let Op::Conv(conv) = op else { return None };
        filters.with_winograd(machine.tier, conv).map(|filters| Self { form: Form::Filters(filters), ..*self })
    }

    /// The size of the packed weights.
    pub fn bytes(&self) -> usize {
        if let Some(experts) = self.experts {
            return experts.saturating_mul(self.expert_stride());
        }
        match &self.form {
            Form::Matrix(panels) => size_of::<f32>() * panels.size(),
            Form::Halves(halves) => halves.panels.size().saturating_mul(size_of::<u16>()),
            Form::Codes(codes) => codes.bytes(),
            Form::Integers(weights) => weights.bytes(),
            Form::Filters(filters) => size_of::<f32>() * filters.size(),
            Form::HalfFilters(filters) => size_of::<u16>() * filters.size(),
            Form::Recurrent(weights) => weights.bytes(),
        }
    }

    /// Whether a gather along axis 0 of the weights' transpose can read this layout too.
    pub fn serves_gather(&self) -> bool {
        self.experts.is_none() && matches!(self.form, Form::Matrix(_) | Form::Halves(_))
    }

    /// Packs the weights that this layout was chosen for into [`bytes`](Self::bytes) aligned bytes.
    pub fn pack(&self, constants: &[Constant], target: &mut [u8]) -> Result<(), oarlock_ir::Error> {
        assert_eq!(target.len(), self.bytes(), "weights do not fit their layout");
        if self.experts.is_some() {
            let each = self.of_one_expert();
            for (expert, place) in target.chunks_exact_mut(self.expert_stride()).enumerate() {
                let (own, gap) = place.split_at_mut(each.bytes());
                each.pack(&expert_weights(&constants[..self.operand_count()], expert)?, own)?;
                gap.fill(0);
            }
            return Ok(());
        }
        let weights = &constants[0];
        match self.form {
            Form::Matrix(panels) => pack_matrix(panels, weights, bytemuck::cast_slice_mut(target))?,
            Form::Halves(halves) => halves.pack(weights, bytemuck::cast_slice_mut(target))?,
            Form::Codes(codes) => codes.pack(constants, target)?,
            Form::Integers(layout) => layout.pack(weights, target)?,
            Form::Recurrent(layout) => layout.pack(weights, bytemuck::cast_slice_mut(target))?,
            Form::Filters(filters) => pack_filters(filters, weights, bytemuck::cast_slice_mut(target))?,
            Form::HalfFilters(filters) => {
                let mut wide = vec![0.0; filters.size()];
                pack_filters(filters, weights, &mut wide)?;
                convert::narrow(&wide, weights.dtype(), bytemuck::cast_slice_mut(target));
            }
        }
        Ok(())
    }
}

/// One expert's part of each constant. A single number serves them all.
fn expert_weights(stacks: &[Constant], expert: usize) -> Result<Vec<Constant>, oarlock_ir::Error> {
    stacks.iter().map(|stack| if stack.shape().is_empty() { Ok(stack.clone()) } else { stack.part(expert) }).collect()
}

fn pack_matrix(panels: Panels, weights: &Constant, target: &mut [f32]) -> Result<(), oarlock_ir::Error> {
    /// Each piece of rows touches every panel, so it should at least fill a few lines of each.
    const LEAST_ROWS: usize = 8;
    let Panels { depth, columns, width, .. } = panels;
    let to = target.as_mut_ptr();
    if let Some((transposed, _)) = weights.as_transposed() {
        let mut reader = Reader::new(transposed)?;
        for some in pieces(panels.count(), size_of::<f32>() * depth * width, 1) {
            let span = panels.span(some.clone());
            let read = reader.read(span.start * depth..span.end * depth)?;
            // SAFETY: what was read is these panels' columns, whole, and the target has room for all panels.
            unsafe { panels.pack(read.as_ptr(), Strides { row: 1, column: depth }, 0..depth, some, to) }
        }
    } else {
        let mut reader = Reader::new(weights)?;
        for rows in pieces(depth, size_of::<f32>() * columns, LEAST_ROWS) {
            let read = reader.read(rows.start * columns..rows.end * columns)?;
            // SAFETY: what was read is these rows, whole, and the target has room for all panels.
            unsafe { panels.pack(read.as_ptr(), Strides { row: columns, column: 1 }, rows, 0..panels.count(), to) }
        }
    }
    Ok(())
}

fn pack_filters(filters: Filters, weights: &Constant, target: &mut [f32]) -> Result<(), oarlock_ir::Error> {
    let mut reader = Reader::new(weights)?;
    let mut wide = Vec::new();
    for piece in 0..filters.pieces() {
        let elements = filters.piece(piece);
        if weights.dtype() == DType::F32 {
            filters.pack(piece, reader.read(elements)?, target);
        } else {
            wide.resize(elements.len(), 0.0);
            convert::widen(reader.read(elements)?, weights.dtype(), &mut wide);
            filters.pack(piece, &wide, target);
        }
    }
    Ok(())
}
