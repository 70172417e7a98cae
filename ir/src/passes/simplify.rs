//! Constant folding, identities and common subexpressions, in one walk so that each feeds the others.

use indexmap::IndexMap;
use smallvec::{SmallVec, smallvec};

use super::Evaluator;
use super::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{
    BinaryOp, Constant, Custom, Definition, Effects, Instruction, Op, Program, RegionId, Scalar, Type, ValueId,
    geometry,
};

/// A folded result may be this large whatever its operands are. Beyond it, folding must not blow the weights up.
const ALWAYS_FOLDED_BYTES: usize = 1 << 20;
/// A larger result may be so many times as large as its operands, which lets bytes become `f32`.
const MOST_GROWTH: usize = 4;
/// The most arithmetic that a window or an attention may do when it is folded: a fraction of a second in a plain kernel.
/// No deadline covers compiling, and their time is quadratic in their operands.
const MOST_FOLDED_OPERATIONS: u64 = 1 << 29;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Constant(Constant),
    Instruction {
        name: &'static str,
        operands: Values,
        /// The time of the latest write to a resource that it reads.
        written_at: usize,
        /// It tells apart operations of one name on the same operands.
        variant: usize,
    },
}

/// When each named resource was last written, so that no two reads are merged across a write.
#[derive(Default)]
struct Writes {
    /// It starts at 0, and goes up with each call that is noted.
    time: usize,
    latest: IndexMap<String, usize>,
}

impl Writes {
    fn note(&mut self, call: &Custom) {
        self.time += 1;
        self.latest.extend(call.writes.iter().map(|resource| (resource.clone(), self.time)));
    }

    fn latest_read_by(&self, op: &Op) -> usize {
        let resources = op.custom().into_iter().flat_map(|call| &call.reads);
        resources.filter_map(|resource| self.latest.get(resource).copied()).max().unwrap_or(0)
    }
}

pub struct Simplify<'a> {
    evaluator: &'a Evaluator<'a>,
    /// What is in scope, in the order in which it was built.
    built: IndexMap<Key, Values>,
    scopes: Vec<usize>,
    writes: Writes,
    /// The bytes that may still be computed. Every folded value is held until the pass ends.
    budget: usize,
}

impl<'a> Simplify<'a> {
    pub fn new(program: &Program, evaluator: &'a Evaluator<'a>) -> Self {
        let weights = program
            .instructions()
            .map(|instruction| if let Op::Constant(constant) = &instruction.op { constant.byte_count() } else { 0 });
        // Dequantising 8-bit weights takes three steps of four times their size.
        let budget = weights.fold(2 * ALWAYS_FOLDED_BYTES, usize::saturating_add).saturating_mul(16);
        Self { evaluator, built: IndexMap::new(), scopes: Vec::new(), writes: Writes::default(), budget }
    }

    fn constant(&mut self, rewriter: &mut Rewriter<'_>, constant: Constant) -> ValueId {
        self.built
            .entry(Key::Constant(constant.clone()))
            .or_insert_with(|| smallvec![rewriter.builder.constant(constant)])[0]
    }

    /// The results as constants, if the rules know their elements, or if the operands are constants and it is worth the
    /// memory. A reshape or a transpose of a constant costs nothing, as it is only recorded.
    fn fold(
        &mut self,
        program: &Program,
        op: &Op,
        operands: &[ValueId],
        results: &[ValueId],
    ) -> Result<Option<Vec<Constant>>> {
        let lacks_evaluator = op.custom().is_some_and(|call| !call.definition().is_some_and(Definition::has_evaluator));
        if lacks_evaluator || op.is_dynamic() || !op.effects().is_empty() {
            return Ok(None);
        }
        if results.iter().all(|&value| program.fact(value).is_known()) {
            let known = |&value: &ValueId| {
                let ty = program.ty(value);
                let bytes = program.fact(value).to_bytes().unwrap_or_default();
                Constant::from_bytes(ty.dtype(), &ty.shape().unwrap_or_default(), &bytes)
            };
            return results.iter().map(known).collect::<Result<_>>().map(Some);
        }
        let constants: Option<SmallVec<[Constant; 2]>> =
            operands.iter().map(|&value| program.constant(value).cloned()).collect();
        let Some(constants) = constants else { return Ok(None) };
        let bytes = |&value: &ValueId| Some(program.ty(value).element_count()? * program.ty(value).dtype().size());
        let Some(total) = results.iter().map(bytes).sum::<Option<usize>>() else { return Ok(None) };
        let given_bytes: usize = constants.iter().map(Constant::byte_count).sum();
        Ok(match op {
            _ if op.keeps_order() => program.ty(results[0]).shape().map(|shape| vec![constants[0].reshaped(&shape)]),
            Op::Transpose { permutation: Some(order) } if order.len() != constants[0].shape().len() => None,
            Op::Transpose { permutation } => {
                let reversed: Vec<_> = (0..constants[0].shape().len()).rev().collect();
                Some(vec![constants[0].transposed(permutation.as_ref().unwrap_or(&reversed))?])
            }
            _ if total > self.budget => None,
            _ if is_too_slow(op, &constants, program.ty(results[0])) => None,
            _ if total > ALWAYS_FOLDED_BYTES.max(given_bytes.saturating_mul(MOST_GROWTH)) => None,
            _ => {
                self.budget -= total;
                let types = || results.iter().map(|&value| program.ty(value).clone());
                // What fails here is left for the run, which may never reach it.
                let folded = match op {
                    Op::Custom(call) => call.evaluate_constants(&constants).ok(),
                    _ => (self.evaluator)(op, &constants),
                };
                folded.filter(|folded| folded.iter().map(Constant::ty).eq(types()))
            }
        })
    }

    /// Adds an instruction, unless an equal one is in scope or it can be folded.
    fn build(&mut self, rewriter: &mut Rewriter<'_>, op: Op, operands: Values) -> Result<Values> {
        /// More variants than this on the same operands are not compared, so that the walk stays linear.
        const MOST_VARIANTS: usize = 16;
        let written_at = self.writes.latest_read_by(&op);
        let key_of = |variant| Key::Instruction { name: op.name(), operands: operands.clone(), written_at, variant };
        let mut key = key_of(0);
        // Formulas that compare equal can still differ in the sign of a zero.
        let comparable = !matches!(op, Op::Formula(_)) && op.epilogue().is_none();
        let variants = if comparable { MOST_VARIANTS } else { 0 };
        for variant in 1..=variants {
            let Some(earlier) = self.built.get(&key) else { break };
            if rewriter.new_program().producer(earlier[0]).is_some_and(|producer| computes_the_same(&producer.op, &op))
            {
                return Ok(earlier.clone());
            }
            key = key_of(variant);
        }
        let results: Values = rewriter.builder.push(op.clone(), &operands, &[])?.into();
        if let Some(constants) = self.fold(rewriter.new_program(), &op, &operands, &results)? {
            return Ok(constants.into_iter().map(|constant| self.constant(rewriter, constant)).collect());
        }
        if comparable && !results.is_empty() {
            self.built.entry(key).or_insert_with(|| results.clone());
        }
        Ok(results)
    }

    /// A constant of one element loses its axes where another operand has as many, so that later passes see a number.
    fn drop_unit_axes(&mut self, rewriter: &mut Rewriter<'_>, operands: &mut Values) {
        for ours in 0..operands.len() {
            let program = rewriter.new_program();
            let others = (0..operands.len())
                .filter(|&other| other != ours)
                .map(|other| program.ty(operands[other]).rank())
                .max()
                .flatten();
            let single = program
                .constant(operands[ours])
                .filter(|constant| constant.element_count() == 1 && !constant.shape().is_empty());
            if let Some(constant) = single.filter(|constant| others >= Some(constant.shape().len())) {
                operands[ours] = self.constant(rewriter, constant.reshaped(&[]));
            }
        }
    }
}

fn computes_the_same(first: &Op, second: &Op) -> bool {
    match (first, second) {
        (Op::Custom(first), Op::Custom(second)) => first.computes_the_same(second),
        _ => first == second,
    }
}

/// Whether an operation would take too long to fold. `result` is the type of its first result.
fn is_too_slow(op: &Op, operands: &[Constant], result: &Type) -> bool {
    let shapes: Vec<&[usize]> = operands.iter().map(Constant::shape).collect();
    let result = result.shape().unwrap_or_default();
    op.may_be_quadratic() && op.operation_count(&shapes, &result) > MOST_FOLDED_OPERATIONS
}

/// For a size that is picked from the shape of `a · weights + bias`: `a`, if it has that size at the same position.
///
/// Exporters ask each of a transformer's three projections for the same sizes, and every question costs time whenever
/// the shapes change.
fn same_size_upstream(program: &Program, shape: ValueId, index: ValueId) -> Option<ValueId> {
    let mut x = program.producer(shape).filter(|shape| shape.op == Op::Shape)?.operands[0];
    let rank = program.ty(x).rank()?;
    geometry::index(program.fact(index).scalar()?.to_i64(), rank).filter(|axis| axis + 1 < rank)?;
    if let Some(Instruction { op: Op::Binary(_), operands, .. }) = program.producer(x) {
        let bias = operands.iter().position(|&operand| program.ty(operand).rank().is_some_and(|rank| rank <= 1))?;
        x = operands[1 - bias];
    }
    let product = program.producer(x).filter(|product| product.op == Op::MatMul { epilogue: None })?;
    let [a, weights] = [0, 1].map(|operand| program.ty(product.operands[operand]).rank());
    (a == Some(rank) && weights == Some(2)).then_some(product.operands[0])
}

/// The operand that an instruction would only repeat.
fn identity(program: &Program, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
    let is_one =
        |value| program.ty(value).rank() == Some(0) && program.fact(value).scalar().map(Scalar::to_f64) == Some(1.0);
    match (op, operands) {
        (Op::Cast(dtype), &[x]) if program.ty(x).dtype() == *dtype => Some(x),
        (Op::Transpose { permutation: Some(order) }, &[x])
            if order.is_sorted() && program.ty(x).rank() == Some(order.len()) =>
        {
            Some(x)
        }
        (Op::Binary(BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow), &[x, one]) if is_one(one) => Some(x),
        (Op::Binary(BinaryOp::Mul), &[one, x]) if is_one(one) => Some(x),
        _ => None,
    }
}

impl Rule for Simplify<'_> {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        let mut op = instruction.op.clone();
        let mut operands = rewriter.operands(instruction)?;
        match &mut op {
            Op::Constant(constant) => return Ok(Some(smallvec![self.constant(rewriter, constant.clone())])),
            Op::Custom(call) if !call.is_repeatable() => {
                self.writes.note(call);
                return Ok(None);
            }
            Op::Random { .. } | Op::Load { .. } | Op::Store { .. } => return Ok(None),
            Op::Assert { .. } => {
                let holds = rewriter.new_program().fact(operands[0]).ints().is_some_and(|all| !all.contains(&0));
                return Ok(holds.then(Values::new));
            }
            Op::Binary(_) | Op::Select => self.drop_unit_axes(rewriter, &mut operands),
            Op::Gather { .. } => {
                if let Some(upstream) = same_size_upstream(rewriter.new_program(), operands[0], operands[1]) {
                    operands[0] = self.build(rewriter, Op::Shape, smallvec![upstream])?[0];
                }
            }
            Op::Transpose { permutation: Some(outer) } => {
                if let Some(Instruction { op: Op::Transpose { permutation: Some(inner) }, operands: source, .. }) =
                    rewriter.new_program().producer(operands[0])
                    && inner.len() == outer.len()
                {
                    outer.iter_mut().for_each(|axis| *axis = inner[*axis]);
                    operands = source.clone();
                }
            }
            _ => {}
        }
        let program = rewriter.new_program();
        if let Some(same) = identity(program, &op, &operands) {
            return Ok(Some(smallvec![same]));
        }
        if op == Op::Binary(BinaryOp::Pow)
            && (program.ty(operands[0]).dtype().is_float() || !program.ty(operands[1]).dtype().is_float())
            && program.ty(operands[1]).rank() == Some(0)
        {
            let x = operands[0];
            let multiply = Op::Binary(BinaryOp::Mul);
            if let Some(exponent @ (2.0 | 3.0)) = program.fact(operands[1]).scalar().map(Scalar::to_f64) {
                let square = self.build(rewriter, multiply.clone(), smallvec![x, x])?;
                if exponent == 2.0 {
                    return Ok(Some(square));
                }
                return self.build(rewriter, multiply, smallvec![square[0], x]).map(Some);
            }
        }
        self.build(rewriter, op, operands).map(Some)
    }

    fn enter_region(&mut self, rewriter: &Rewriter<'_>, region: RegionId) {
        self.scopes.push(self.built.len());
        // In a loop's body, a write comes before the reads of the next trip, even those that stand above it.
        let old = rewriter.old;
        let mut writers = old.region(region).instructions().to_vec();
        writers.retain(|&id| old.instruction(id).effects.contains(Effects::WRITES));
        for call in old.walk_from(&writers).into_iter().filter_map(|id| old.instruction(id).op.custom()) {
            self.writes.note(call);
        }
    }

    fn leave_region(&mut self) {
        self.built.truncate(self.scopes.pop().unwrap_or(0));
    }
}
