//! Estimates what each part of a program takes on sample shapes: time, weights, and the bytes that are live.

use indexmap::IndexMap;
use oarlock_ir::{Constant, Fact, Instruction, InstructionId, Op, Program, RegionId, Type, ValueId};
use oarlock_kernels::{Layout, Operand, Packing, Request, Work};
use slotmap::SecondaryMap;

use super::extract::{Reads, is_live, uses};
use crate::optimize::inference::{Inference, is_small};
use crate::weights::choose_packing;

/// Stands for a size or a number of trips that only a run can tell.
const GUESS: usize = 64;

/// An instruction that does real work, with the shape arithmetic that can follow it at once. Cuts lie between units,
/// so a tensor never crosses one for its shape alone.
#[derive(Clone, Default)]
pub(super) struct Unit {
    pub instructions: Vec<InstructionId>,
    pub nanoseconds: u64,
    /// Positions in [`Costs::weights`].
    pub weights: Vec<usize>,
    /// The bytes that are live while it runs.
    pub live_bytes: u64,
}

/// One constant in one layout.
#[derive(Clone, Copy)]
pub(super) struct Weight {
    pub bytes: u64,
    /// What a faster layout would add.
    pub growth: u64,
}

/// The values that are live from one unit to the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Crossing {
    pub values: u64,
    pub bytes: u64,
}

pub(super) struct Costs {
    /// There is at least one.
    pub units: Vec<Unit>,
    pub weights: Vec<Weight>,
    /// Before each unit, and after the last.
    pub crossings: Vec<Crossing>,
}

struct Walk<'a> {
    program: &'a Program,
    inference: &'a Inference<'a>,
    reads: Reads,
    /// Every shape here is known, or guessed.
    facts: SecondaryMap<ValueId, Fact>,
    weights: IndexMap<(Constant, Option<Packing>), Weight>,
}

fn guessed(fact: Fact) -> Fact {
    match fact.ty().dims() {
        _ if fact.ty().element_count().is_some() => fact,
        // Later axes shrink, so that a type with many unknown ones stays of a sane size.
        Some(dims) => {
            let mut guesses = [GUESS; 3].into_iter();
            Type::new(fact.ty().dtype(), dims.iter().map(|dim| dim.or_else(|| guesses.next().or(Some(1))))).into()
        }
        None => Type::fixed(fact.ty().dtype(), &[GUESS]).into(),
    }
}

/// Guesses can multiply to more than any rule would let through.
fn layout(fact: &Fact) -> Option<Layout> {
    let bound = fact.ty().dims()?.iter().try_fold(64_usize, |bytes, dim| bytes.checked_mul((*dim)?.max(1)));
    bound.and_then(|_| Layout::of(fact.ty()))
}

impl Costs {
    /// `inputs` has what is known of each input of one micro-batch.
    pub fn new(program: &Program, inference: &Inference<'_>, inputs: Vec<Fact>) -> Self {
        let parameters = program.inputs().iter().map(|input| input.value);
        let facts = parameters.clone().zip(inputs.into_iter().map(guessed)).collect();
        let mut walk = Walk { program, inference, reads: program.count_reads(), facts, weights: IndexMap::new() };
        // The first crossing at which each value is live, and the last.
        let mut lives: SecondaryMap<ValueId, (usize, usize)> = parameters.map(|value| (value, (0, 0))).collect();
        let (mut units, mut sizes, mut opened) = (vec![Unit::default()], SecondaryMap::<ValueId, ()>::new(), 0);
        for &id in program.region(program.root()).instructions() {
            let (instruction, mut weights) = (program.instruction(id), Vec::new());
            let Some(nanoseconds) = walk.instruction(instruction, &mut weights) else { continue };
            let mut used = uses(program, instruction, &walk.reads);
            used.retain(|&value| lives.contains_key(value));
            let is_size = walk.is_size_arithmetic(instruction, &used, &sizes);
            let position = match is_size {
                true => used.iter().map(|&value| lives[value].0.saturating_sub(1)).max().unwrap_or(0),
                false => {
                    opened += 1;
                    units.resize_with(opened, Unit::default);
                    opened - 1
                }
            };
            let unit = &mut units[position];
            unit.instructions.push(id);
            unit.nanoseconds = unit.nanoseconds.saturating_add(if is_size { 0 } else { nanoseconds });
            unit.weights.append(&mut weights);
            used.iter().for_each(|&value| lives[value].1 = lives[value].1.max(position));
            for &value in instruction.results() {
                lives.insert(value, (position + 1, position));
                sizes.extend(is_size.then_some((value, ())));
                unit.live_bytes = unit.live_bytes.saturating_add(if is_size { 0 } else { walk.bytes(value) });
            }
        }
        for output in program.outputs() {
            lives.get_mut(output.value).into_iter().for_each(|life| life.1 = units.len());
        }
        let mut changes = vec![[0_i128; 2]; units.len() + 2];
        for (value, &(first, last)) in &lives {
            for (position, sign) in [(first, 1), (last + 1, -1)] {
                changes[position][0] += sign;
                changes[position][1] += sign * i128::from(walk.bytes(value));
            }
        }
        let running = changes[..=units.len()].iter().scan([0, 0], |sum, change| {
            *sum = [sum[0] + change[0], sum[1] + change[1]];
            Some(Crossing { values: sum[0] as u64, bytes: sum[1].try_into().unwrap_or(u64::MAX) })
        });
        let crossings: Vec<Crossing> = running.collect();
        for (unit, before) in units.iter_mut().zip(&crossings) {
            unit.live_bytes = unit.live_bytes.saturating_add(before.bytes);
        }
        Self { units, weights: walk.weights.into_values().collect(), crossings }
    }
}

impl Walk<'_> {
    fn fact(&self, value: ValueId) -> Fact {
        self.facts.get(value).cloned().unwrap_or_else(|| guessed(self.program.fact(value).clone()))
    }

    fn bytes(&self, value: ValueId) -> u64 {
        let ty = self.fact(value).ty().clone();
        (ty.element_count().unwrap_or(0) as u64).saturating_mul(ty.dtype().size() as u64)
    }

    /// Whether it is never computed, or only works on shapes. `used` leaves out constants.
    fn is_size_arithmetic(
        &self,
        instruction: &Instruction,
        used: &[ValueId],
        sizes: &SecondaryMap<ValueId, ()>,
    ) -> bool {
        let (op, results) = (instruction.op(), instruction.results());
        let is_unread = results.iter().all(|&value| self.reads.get(value).is_none_or(|&reads| reads == 0));
        let is_of_sizes = !used.is_empty()
            && used.iter().all(|&value| sizes.contains_key(value))
            && instruction.operands().iter().chain(results).all(|&value| is_small(self.fact(value).ty()));
        let is_plain = instruction.effects().is_empty() && instruction.regions().is_empty();
        is_plain && (*op == Op::Shape || is_unread || is_of_sizes)
    }

    /// Its time, unless it is a constant or dead. Its weights are added to `weights`.
    fn instruction(&mut self, instruction: &Instruction, weights: &mut Vec<usize>) -> Option<u64> {
        let (op, results) = (instruction.op(), instruction.results());
        if !is_live(instruction, &self.reads) || matches!(op, Op::Constant(_)) {
            return None;
        }
        for (position, &value) in instruction.operands().iter().enumerate() {
            weights.extend(self.program.constant(value).map(|constant| self.weight(instruction, position, constant)));
        }
        let operands: Vec<Fact> = instruction.operands().iter().map(|&value| self.fact(value)).collect();
        let (facts, nanoseconds) = match *instruction.regions() {
            [] => self.kernel(op, &operands),
            [body] => self.repeat(body, &operands, weights),
            ref branches => {
                let [first, second] = [0, 1].map(|branch| self.region(branches[branch], weights));
                let takes_first = operands[0].scalar().map_or(first.1 >= second.1, |holds| holds.to_i64() != 0);
                if takes_first { first } else { second }
            }
        };
        self.facts.extend(results.iter().copied().zip(facts));
        Some(nanoseconds)
    }

    fn weight(&mut self, instruction: &Instruction, operand: usize, constant: &Constant) -> usize {
        let (machine, op) = (self.inference.machine, instruction.op());
        let packing = choose_packing(machine, self.program, instruction, operand);
        let bytes = packing.map_or(constant.byte_count(), |packing| packing.bytes());
        let enlarged = packing.and_then(|packing| packing.enlarged(machine, op)).map_or(0, |packing| packing.bytes());
        let weight = Weight { bytes: bytes as u64, growth: enlarged.saturating_sub(bytes) as u64 };
        self.weights.insert_full((constant.clone(), packing), weight).0
    }

    /// Where a guess does not fit, the results are left to be guessed afresh.
    fn kernel(&self, op: &Op, operands: &[Fact]) -> (Vec<Fact>, u64) {
        let results = self.inference.predict(op, &operands.iter().collect::<Vec<_>>()).unwrap_or_default();
        let results: Vec<Fact> = results.into_iter().map(guessed).collect();
        let layouts = |facts: &[Fact]| facts.iter().map(layout).collect::<Option<Vec<_>>>();
        let work = match layouts(operands).zip(layouts(&results)) {
            Some((given, made)) if !op.is_view() && !made.is_empty() => {
                let operands: Vec<_> =
                    given.iter().zip(operands).map(|(layout, fact)| Operand { layout, fact }).collect();
                Work::of(&Request { op, operands: &operands, results: &made })
            }
            _ => Work::default(),
        };
        (results, work.nanoseconds())
    }

    fn region(&mut self, id: RegionId, weights: &mut Vec<usize>) -> (Vec<Fact>, u64) {
        let (program, region) = (self.program, self.program.region(id));
        let times = region.instructions().iter().filter_map(|&id| self.instruction(program.instruction(id), weights));
        let nanoseconds = times.fold(0, u64::saturating_add);
        (region.results().iter().map(|&value| self.fact(value)).collect(), nanoseconds)
    }

    fn repeat(&mut self, body: RegionId, operands: &[Fact], weights: &mut Vec<usize>) -> (Vec<Fact>, u64) {
        /// A loop that ends by its condition is usually given a huge number of trips.
        const MOST_TRIPS: usize = 1 << 20;
        let trips = operands[0].scalar().and_then(|trips| usize::try_from(trips.to_i64()).ok());
        let trips = trips.filter(|&trips| trips <= MOST_TRIPS).unwrap_or(GUESS);
        let carried = operands[2..].iter().map(|fact| Fact::from(fact.ty().clone()));
        self.facts.extend(self.program.region(body).parameters()[2..].iter().copied().zip(carried.clone()));
        let (yielded, nanoseconds) = self.region(body, weights);
        let stack = |layer: &Fact| {
            let dims = [Some(trips)].into_iter().chain(layer.ty().dims().unwrap_or_default().iter().copied());
            Type::new(layer.ty().dtype(), dims).into()
        };
        let stacks = yielded[operands.len() - 1..].iter().map(stack);
        (carried.chain(stacks).collect(), nanoseconds.saturating_mul(trips as u64))
    }
}
