//! One or more element-wise operations as a *recipe*: functions that run one after another on each slab.
//!
//! What passes between them never leaves the cache. So a chain of operations that no formula can hold, as it compares,
//! selects, casts or is not of `f32`, still crosses memory only once. A softmax or a normalisation along the last axis can
//! be part of a recipe too, whose slabs are then whole rows.

use oarlock_ir::{BinaryOp, DType, Op, geometry};
use smallvec::SmallVec;

use super::functions::OnRows;
use super::map::{self, Function, MOST_OPERANDS, Source, Stage};
use super::{cast, functions};
use crate::tuned::maps_floats;
use crate::{Kernel, Layout, Machine};

/// Element-wise operations that are being gathered into one kernel. The last one that is added gives its result.
pub struct Recipe<'a> {
    machine: &'a Machine,
    inputs: &'a [&'a Layout],
    stages: SmallVec<[Stage; 1]>,
    /// A slab is a multiple of this many elements.
    unit: usize,
    /// The latest stage that is a maximum. A minimum of that clamps in one loop.
    maximum: Option<usize>,
}

impl<'a> Recipe<'a> {
    /// The most tensors that a recipe may read.
    pub const MOST_INPUTS: usize = MOST_OPERANDS;

    /// An empty recipe on inputs that broadcast together, with any strides.
    pub fn new(machine: &'a Machine, inputs: &'a [&'a Layout]) -> Self {
        assert!(inputs.len() <= Self::MOST_INPUTS, "a recipe has too many inputs");
        Self { machine, inputs, stages: SmallVec::new(), unit: 1, maximum: None }
    }

    /// Adds an operation whose shape rule takes its arguments and gives `result`, and says where that is. Every result of a
    /// recipe has as many elements. `None` if there is no function for it, after which the recipe is of no use.
    pub fn add(&mut self, op: &Op, arguments: &[Source], result: &Layout) -> Option<Source> {
        /// A slab of one longer row would outgrow the second-level cache.
        const LONGEST_ROW: usize = 8192;
        let (axis, function) = match *op {
            Op::Softmax { axis, log } => (axis, OnRows::Softmax { log }),
            Op::Normalize(ref normalize) => {
                (normalize.axis, OnRows::Normalize { center: normalize.center, epsilon: normalize.epsilon })
            }
            _ => return self.add_elementwise(op, arguments, result.dtype),
        };
        let is_last_axis = geometry::axis(axis, result.rank()).is_ok_and(|axis| axis + 1 == result.rank());
        // An epilogue may enlarge its operand.
        let is_whole = !matches!(arguments[0], Source::Input(input) if self.inputs[input].shape != result.shape);
        let is_of_floats = result.dtype == DType::F32 && arguments.iter().all(|&x| self.dtype(x) == DType::F32);
        self.unit = *result.shape.last()?;
        if !is_last_axis || !is_whole || self.unit > LONGEST_ROW || !is_of_floats {
            return None;
        }
        let rows = self.push(functions::on_rows(self.machine.tier, function, self.unit), &arguments[..1], DType::F32);
        let Some(epilogue) = op.epilogue() else { return Some(rows) };
        let function = functions::formula(self.machine.tier, epilogue.terms());
        Some(self.push(function, &[&[rows], &arguments[1..]].concat(), DType::F32))
    }

    fn add_elementwise(&mut self, op: &Op, arguments: &[Source], result: DType) -> Option<Source> {
        let tier = self.machine.tier;
        let dtypes: SmallVec<[DType; 3]> = arguments.iter().map(|&argument| self.dtype(argument)).collect();
        if let (Op::Binary(BinaryOp::Min), &[Source::Stage(floored), high]) = (op, arguments)
            && self.maximum == Some(floored)
            && let Some(clamp) = functions::clamp(tier, result)
        {
            let arguments = [&self.stages[floored].arguments[..], &[high]].concat();
            return Some(self.push(clamp, &arguments, result));
        }
        let function = match (op, &dtypes[..]) {
            (&Op::Unary(op), &[dtype]) => functions::unary(tier, op, dtype),
            (&Op::Binary(op), &[a, b]) if a == b => functions::binary(tier, op, a),
            (Op::Select, _) => Some(functions::select(tier, result)),
            (Op::Cast(DType::F16 | DType::BF16), &[DType::F64]) => {
                let odd = self.push(cast::rounding_to_odd(tier), arguments, DType::F32);
                return self.cast(odd, result);
            }
            (Op::Cast(_), &[from]) => cast::function(tier, from, result),
            (Op::Formula(formula), _) if maps_floats(op, dtypes.iter().copied()) => {
                Some(functions::formula(tier, formula.terms()))
            }
            _ => None,
        };
        match function {
            Some(function) => {
                if *op == Op::Binary(BinaryOp::Max) {
                    self.maximum = Some(self.stages.len());
                }
                Some(self.push(function, arguments, result))
            }
            None => self.add_through(common_type(op, &dtypes)?, op, arguments, result),
        }
    }

    /// The kernel, which writes a dense result of this shape.
    pub fn prepare(mut self, result: &Layout) -> Box<dyn Kernel> {
        for number in 0..self.stages.len() - 1 {
            let mut readers = self.stages[number + 1..].iter();
            self.stages[number].is_needed = readers.any(|reader| reader.arguments.contains(&Source::Stage(number)));
        }
        map::prepare(self.machine, self.inputs, self.stages, self.unit, result)
    }

    fn dtype(&self, source: Source) -> DType {
        match source {
            Source::Input(input) => self.inputs[input].dtype,
            Source::Stage(stage) => self.stages[stage].dtype,
        }
    }

    fn push(&mut self, function: Function, arguments: &[Source], dtype: DType) -> Source {
        self.stages.push(Stage { function, arguments: arguments.into(), dtype, is_needed: true });
        Source::Stage(self.stages.len() - 1)
    }

    fn cast(&mut self, source: Source, to: DType) -> Option<Source> {
        let from = self.dtype(source);
        if from == to {
            return Some(source);
        }
        Some(self.push(cast::function(self.machine.tier, from, to)?, &[source], to))
    }

    /// Adds an operation that computes in another type than its own.
    fn add_through(&mut self, common: DType, op: &Op, arguments: &[Source], result: DType) -> Option<Source> {
        let widened = arguments.iter().map(|&argument| self.cast(argument, common));
        let widened = widened.collect::<Option<SmallVec<[Source; 2]>>>()?;
        let computed = match op {
            Op::Cast(_) => widened[0],
            _ => self.add_elementwise(op, &widened, if result == DType::Bool { result } else { common })?,
        };
        self.cast(computed, result)
    }
}

/// The type in which an operation that has no function of its own gives the same results, if there is one.
fn common_type(op: &Op, dtypes: &[DType]) -> Option<DType> {
    let is_half = |dtype| matches!(dtype, DType::F16 | DType::BF16);
    match (op, dtypes) {
        (Op::Binary(BinaryOp::Pow), &[base, exponent]) if base != exponent => {
            match (base.is_float(), exponent.is_float()) {
                (false, false) if base != DType::U64 && exponent != DType::U64 => Some(DType::I64),
                (false, false) => None,
                _ => Some(DType::F64),
            }
        }
        (Op::Unary(_) | Op::Binary(_), &[dtype, ..]) if is_half(dtype) => Some(DType::F32),
        (&Op::Cast(to), &[from]) if from != to && is_half(from) => Some(DType::F32),
        // An integer that `f32` would round is beyond the range of `f16`, but not of `bf16`.
        (&Op::Cast(to), &[from]) if is_half(to) && !from.is_float() && (to == DType::F16 || from.size() <= 2) => {
            Some(DType::F32)
        }
        _ => None,
    }
}
