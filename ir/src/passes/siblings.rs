//! Joins products that share their left-hand side, such as those of an attention's queries, keys and values, into one.
//!
//! One wide product is shared among threads more evenly than three narrow ones, and they wait for each other once. A *branch*
//! is a product with the arithmetic on each column that follows it. Branches are joined only if they do the same steps and then
//! go into views, so none loses an epilogue, and the `split` that parts them again costs no copy. Products with coded weights are
//! also joined where they go into an activation or meet, as the two of a gated layer do. Their rows are then rounded only once.

use indexmap::IndexMap;
use slotmap::SecondaryMap;
use smallvec::smallvec;

use super::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{BinaryOp, Constant, Instruction, Op, Program, RegionId, ValueId};

/// No exporter takes more steps from a product to its bias.
const MOST_STEPS: usize = 4;
/// More branches than this on one value are left alone, so that the pass stays linear.
const MOST_BRANCHES: usize = 8;

#[derive(Clone, Copy)]
struct Branch {
    /// Its last value.
    end: ValueId,
    columns: usize,
}

/// How the columns of several values are made side by side.
enum Joined<'a> {
    /// All of them use this one value.
    Shared(ValueId),
    Constant(Constant),
    /// Each has its own one of these instructions, which are alike.
    Computed {
        instructions: Vec<&'a Instruction>,
        operands: Vec<Joined<'a>>,
    },
}

pub struct Siblings {
    /// The branches that might be joined, by the end of the first of them.
    families: SecondaryMap<ValueId, Vec<Branch>>,
    /// The new values of the ends that have been joined.
    parts: SecondaryMap<ValueId, ValueId>,
}

/// The columns of a product with a constant matrix.
fn product_columns(program: &Program, instruction: &Instruction) -> Option<usize> {
    match (&instruction.op, program.constant(*instruction.operands.get(1)?)?.shape()) {
        (Op::MatMul { epilogue: None } | Op::MatMulInteger { epilogue: None }, &[(1..), columns @ (1..)]) => {
            Some(columns)
        }
        (Op::GatherCoded(_), _) => None,
        (op, &[columns @ (1..), (1..), _]) if op.code_bits().is_some() && op.epilogue().is_none() => Some(columns),
        _ => None,
    }
}

impl Siblings {
    /// It is `None` if the program has nothing to join.
    pub fn find(program: &Program) -> Option<Self> {
        let mut families = SecondaryMap::new();
        for region in program.regions.ids_from(0) {
            let branches = branches_by_left_side(program, region).into_values();
            let several = branches.filter(|branches| (2..=MOST_BRANCHES).contains(&branches.len()));
            families.extend(several.map(|branches| (branches[0].end, branches)));
        }
        (!families.is_empty()).then(|| Self { families, parts: SecondaryMap::new() })
    }
}

/// The branches of a region that may be joined, in the order of their ends.
fn branches_by_left_side(program: &Program, region: RegionId) -> IndexMap<ValueId, Vec<Branch>> {
    struct Growing {
        left: ValueId,
        columns: usize,
        /// The position of its latest instruction.
        position: usize,
        is_coded: bool,
    }
    let mut growing = IndexMap::<ValueId, Growing>::new();
    let mut ended = Vec::new();
    for (position, &id) in program.region(region).instructions().iter().enumerate() {
        let instruction = program.instruction(id);
        if let Some(columns) = product_columns(program, instruction) {
            let is_coded = instruction.op.code_bits().is_some();
            let branch = Growing { left: instruction.operands[0], columns, position, is_coded };
            growing.insert(instruction.results[0], branch);
        } else if !growing.is_empty()
            && instruction.op != Op::Shape
            && let Some((end, branch)) = instruction.operands.iter().find_map(|value| growing.swap_remove_entry(value))
        {
            let is_constant = |&value: &ValueId| value == end || program.constant(value).is_some();
            let is_gated = match instruction.op {
                Op::Unary(_) => true,
                Op::Binary(BinaryOp::Mul) => !instruction.operands.iter().all(is_constant),
                _ => false,
            };
            if instruction.op.is_view() || (branch.is_coded && is_gated) {
                ended.push((end, branch));
            } else if matches!(instruction.op, Op::Cast(_) | Op::Binary(_)) {
                growing.insert(instruction.results[0], Growing { position, ..branch });
            }
        }
    }
    ended.sort_by_key(|(_, branch)| branch.position);
    let mut branches = IndexMap::<ValueId, Vec<Branch>>::new();
    for (end, Growing { left, columns, .. }) in ended {
        branches.entry(left).or_default().push(Branch { end, columns });
    }
    branches
}

/// Constants that are each one number or a vector of so many columns, as one vector.
fn join_vectors(constants: &[&Constant], columns: &[usize]) -> Option<Constant> {
    let mut bytes = Vec::new();
    for (constant, &columns) in constants.iter().zip(columns) {
        let repeats = match *constant.shape() {
            [] | [1] => columns,
            [length] if length == columns => 1,
            _ => return None,
        };
        bytes.extend(constant.load().ok()?.bytes()?.repeat(repeats));
    }
    Constant::from_bytes(constants[0].dtype(), &[columns.iter().sum()], &bytes).ok()
}

impl<'a> Joined<'a> {
    /// How values that each broadcast against so many columns can be joined, if they can.
    fn of(rewriter: &Rewriter<'a>, values: &[ValueId], columns: &[usize], steps: usize) -> Option<Self> {
        let program = rewriter.old;
        let first = program.ty(values[0]);
        if values.iter().all(|&value| value == values[0]) && first.element_count() == Some(1) {
            return Some(Self::Shared(values[0]));
        }
        if values.iter().any(|&value| program.ty(value).dtype() != first.dtype()) {
            return None;
        }
        if let Some(constants) = values.iter().map(|&value| program.constant(value)).collect::<Option<Vec<_>>>() {
            return join_vectors(&constants, columns).map(Self::Constant);
        }
        let private_producer = |&value: &ValueId| program.producer(value).filter(|_| rewriter.reads(value) == 1);
        let instructions = values.iter().map(private_producer).collect::<Option<Vec<_>>>()?;
        let op = &instructions[0].op;
        if instructions.iter().any(|instruction| instruction.op != *op) {
            return None;
        }
        let is_product = instructions.iter().zip(columns).all(|(one, &own)| product_columns(program, one) == Some(own));
        if !is_product && !matches!(op, Op::Cast(_) | Op::Binary(_)) {
            return None;
        }
        let operand = |position: usize| {
            let values = Vec::from_iter(instructions.iter().map(|instruction| instruction.operands[position]));
            // Weights that something else reads too would be stored twice.
            let own = |&value: &ValueId| program.constant(value).filter(|_| rewriter.reads(value) == 1);
            let weights = || values.iter().map(own).collect::<Option<Vec<_>>>();
            let is_coded = op.code_bits().is_some();
            match position {
                1 if is_coded => Constant::stacked(&weights()?).map(Self::Constant),
                3 if is_coded && program.ty(values[0]).rank() == Some(0) => {
                    values.iter().all(|&value| value == values[0]).then_some(Self::Shared(values[0]))
                }
                2 | 3 if is_coded => {
                    let parameters = values.iter().map(|&value| program.constant(value)).collect::<Option<Vec<_>>>()?;
                    Constant::side_by_side(&parameters).map(Self::Constant)
                }
                0 | 2 if is_product => {
                    values.iter().all(|&value| value == values[0]).then_some(Self::Shared(values[0]))
                }
                1 if is_product => Constant::side_by_side(&weights()?).map(Self::Constant),
                _ => Self::of(rewriter, &values, columns, steps.checked_sub(1)?),
            }
        };
        let operands = (0..instructions[0].operands.len()).map(operand).collect::<Option<_>>()?;
        Some(Self::Computed { instructions, operands })
    }

    fn build(self, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        match self {
            Self::Shared(value) => rewriter.map(value),
            Self::Constant(constant) => Ok(rewriter.builder.constant(constant)),
            Self::Computed { instructions, operands } => {
                let operands =
                    operands.into_iter().map(|operand| operand.build(rewriter)).collect::<Result<Values>>()?;
                rewriter.credit(instructions.iter().copied());
                rewriter.builder.apply(instructions[0].op.clone(), &operands)
            }
        }
    }
}

impl Rule for Siblings {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        let [end] = instruction.results[..] else { return Ok(None) };
        if let Some(branches) = self.families.get(end) {
            let ends = Vec::from_iter(branches.iter().map(|branch| branch.end));
            let columns = Vec::from_iter(branches.iter().map(|branch| branch.columns));
            if let Some(joined) = Joined::of(rewriter, &ends, &columns, MOST_STEPS) {
                let whole = joined.build(rewriter)?;
                let sizes = rewriter.ints(columns);
                let parts = rewriter.builder.push(Op::Split { axis: -1, parts: ends.len() }, &[whole, sizes], &[])?;
                self.parts.extend(ends.into_iter().zip(parts.iter().copied()));
            }
        }
        Ok(self.parts.get(end).map(|&part| smallvec![part]))
    }
}
