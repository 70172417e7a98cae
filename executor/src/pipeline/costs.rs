//! Estimates what each part of a program takes on sample shapes: time, weights, and the bytes that are live.
//!
//! The program is walked with the sample's shapes, as specialising would walk it, but nothing runs. So a size or a number
//! of trips that depends on data is guessed, and of two branches the dearer is taken.

use indexmap::IndexMap;
use oarlock_ir::{Constant, Fact, Instruction, InstructionId, Op, Program, RegionId, Type, ValueId};
use oarlock_kernels::{Layout, Operand, Packing, Request, Work};
use slotmap::SecondaryMap;

use super::lifetimes::{Groups, crossed_boundaries};
use crate::Error;
use crate::compile::{Appends, LOOP_CONTROLS, Liveness, Role, Roles, assign_roles};
use crate::optimize::inference::Inference;
use crate::weights::choose_packing;

/// Stands for a size or a number of trips that only a run can tell. It is of the order of a short text's length.
const GUESS: usize = 64;
/// A type's further unknown axes count as 1, so that one with many stays of a sane size.
const MOST_GUESSED_AXES: usize = 3;
/// A loop that ends by its condition is usually given a huge number of trips, so more than this count as unknown.
const MOST_CREDIBLE_TRIPS: usize = 1 << 20;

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

impl Costs {
    /// `inputs` has what is known of each input of one micro-batch.
    pub fn new(program: &Program, inference: Inference<'_>, inputs: Vec<Fact>) -> Result<Self, Error> {
        let liveness = Liveness::new(program);
        let roles = assign_roles(program, &liveness, &Appends::default());
        let facts = program.inputs().iter().map(|input| input.value).zip(inputs.into_iter().map(guess)).collect();
        let mut walk = Walk { program, inference, roles: &roles, facts, weights: IndexMap::new() };

        let mut units = vec![Unit::default()];
        let mut unit_of = Groups::new();
        let mut made_in = SecondaryMap::new();
        let mut working_units = 0;
        for &id in program.region(program.root()).instructions() {
            let Some(&role) = roles.get(id) else { continue };
            let instruction = program.instruction(id);
            let mut weights = Vec::new();
            let nanoseconds = walk.visit(instruction, &mut weights);
            let position = match unit_to_follow(program, instruction, role, &made_in) {
                Some(earlier) => earlier,
                None => {
                    units.resize_with(working_units + 1, Unit::default);
                    let unit = &mut units[working_units];
                    unit.nanoseconds = nanoseconds;
                    unit.live_bytes =
                        instruction.results().iter().map(|&value| walk.bytes(value)).fold(0, u64::saturating_add);
                    working_units += 1;
                    working_units - 1
                }
            };
            units[position].instructions.push(id);
            units[position].weights.append(&mut weights);
            unit_of.insert(id, position);
            made_in.extend(instruction.results().iter().map(|&result| (result, position)));
        }

        let crossings = walk.crossings(&liveness, &unit_of, units.len())?;
        for (unit, before) in units.iter_mut().zip(&crossings) {
            unit.live_bytes = unit.live_bytes.saturating_add(before.bytes);
        }
        Ok(Self { units, weights: walk.weights.into_values().collect(), crossings })
    }
}

/// If an instruction costs a run nothing: the earliest unit that it can join, which is that of its latest operand.
fn unit_to_follow(
    program: &Program,
    instruction: &Instruction,
    role: Role,
    made_in: &SecondaryMap<ValueId, usize>,
) -> Option<usize> {
    let operands = instruction.operands();
    // Arithmetic on constants alone follows nothing. It stays where it is, beside its readers.
    let is_of_constants = operands.iter().all(|&operand| program.constant(operand).is_some());
    if role == Role::Kernel || (role == Role::ShapeArithmetic && is_of_constants && *instruction.op() != Op::Shape) {
        return None;
    }
    Some(operands.iter().filter_map(|&operand| made_in.get(operand).copied()).max().unwrap_or(0))
}

/// A fact whose shape is known, or else guessed.
fn guess(fact: Fact) -> Fact {
    let ty = fact.ty();
    if ty.element_count().is_some() {
        return fact;
    }
    let Some(dims) = ty.dims() else { return Type::fixed(ty.dtype(), &[GUESS]).into() };
    let mut guesses = std::iter::repeat_n(GUESS, MOST_GUESSED_AXES);
    let shape: Vec<usize> = dims.iter().map(|dim| dim.unwrap_or_else(|| guesses.next().unwrap_or(1))).collect();
    Type::fixed(ty.dtype(), &shape).into()
}

/// The dense layout of a fact, unless guesses have multiplied to more than any rule would let through.
fn layout(fact: &Fact) -> Option<Layout> {
    /// Room for the largest element, and for the small factors that estimates multiply bytes by.
    const HEADROOM: usize = 64;
    let mut bound = HEADROOM;
    for &dim in fact.ty().dims()? {
        bound = bound.checked_mul(dim?.max(1))?;
    }
    Layout::of(fact.ty())
}

/// What an instruction or a region gives, and how long it takes.
struct Estimate {
    results: Vec<Fact>,
    nanoseconds: u64,
}

/// Its methods add the weights that they meet to a list, as positions in `weights`.
struct Walk<'a> {
    program: &'a Program,
    inference: Inference<'a>,
    roles: &'a Roles,
    /// Every shape here is known, or guessed.
    facts: SecondaryMap<ValueId, Fact>,
    weights: IndexMap<(Constant, Option<Packing>), Weight>,
}

impl Walk<'_> {
    fn fact(&self, value: ValueId) -> Fact {
        self.facts.get(value).cloned().unwrap_or_else(|| guess(self.program.fact(value).clone()))
    }

    fn bytes(&self, value: ValueId) -> u64 {
        let fact = self.fact(value);
        (fact.ty().element_count().unwrap_or(0) as u64).saturating_mul(fact.ty().dtype().size() as u64)
    }

    /// What crosses each boundary between units, from running sums of what starts and stops being live there.
    fn crossings(&self, liveness: &Liveness<'_>, unit_of: &Groups, unit_count: usize) -> Result<Vec<Crossing>, Error> {
        #[derive(Clone, Copy, Default)]
        struct Change {
            values: i64,
            bytes: i128,
        }

        let mut changes = vec![Change::default(); unit_count + 2];
        for (value, boundaries) in crossed_boundaries(self.program, liveness, unit_of, unit_count)? {
            let bytes = i128::from(self.bytes(value));
            changes[boundaries.start].values += 1;
            changes[boundaries.start].bytes += bytes;
            changes[boundaries.end].values -= 1;
            changes[boundaries.end].bytes -= bytes;
        }
        let mut live = Change::default();
        let mut crossings = Vec::with_capacity(unit_count + 1);
        for change in &changes[..=unit_count] {
            live.values += change.values;
            live.bytes += change.bytes;
            crossings.push(Crossing { values: live.values as u64, bytes: live.bytes.try_into().unwrap_or(u64::MAX) });
        }
        Ok(crossings)
    }

    /// Notes the facts of a live instruction's results, and gives its time.
    fn visit(&mut self, instruction: &Instruction, weights: &mut Vec<usize>) -> u64 {
        for (position, &operand) in instruction.operands().iter().enumerate() {
            if let Some(constant) = self.program.constant(operand) {
                weights.push(self.add_weight(instruction, position, constant));
            }
        }
        let operands: Vec<Fact> = instruction.operands().iter().map(|&value| self.fact(value)).collect();
        let estimate = match *instruction.regions() {
            [] => self.estimate_kernel(instruction.op(), &operands),
            [body] => self.estimate_loop(body, &operands, weights),
            [then, otherwise, ..] => {
                let then = self.estimate_region(then, weights);
                let otherwise = self.estimate_region(otherwise, weights);
                let takes_then = match operands[0].scalar() {
                    Some(condition) => condition.to_i64() != 0,
                    None => then.nanoseconds >= otherwise.nanoseconds,
                };
                if takes_then { then } else { otherwise }
            }
        };
        self.facts.extend(instruction.results().iter().copied().zip(estimate.results));
        estimate.nanoseconds
    }

    fn add_weight(&mut self, instruction: &Instruction, operand: usize, constant: &Constant) -> usize {
        let machine = self.inference.machine;
        let chosen =
            choose_packing(machine, self.program, instruction).filter(|chosen| chosen.operands.contains(&operand));
        let packing = chosen.as_ref().map(|chosen| chosen.packing);
        let mut weight = Weight { bytes: constant.byte_count() as u64, growth: 0 };
        if chosen.is_some_and(|chosen| operand > chosen.operands.start) {
            // It is counted with the layout's first operand.
            weight.bytes = 0;
        } else if let Some(packing) = packing {
            weight.bytes = packing.bytes() as u64;
            if let Some(enlarged) = packing.enlarged(machine, instruction.op()) {
                weight.growth = enlarged.bytes().saturating_sub(packing.bytes()) as u64;
            }
        }
        self.weights.insert_full((constant.clone(), packing), weight).0
    }

    /// Where a guess does not fit the operation, there are no results, and they are guessed afresh when they are used.
    fn estimate_kernel(&self, op: &Op, operands: &[Fact]) -> Estimate {
        let results = self.inference.predict(op, &operands.iter().collect::<Vec<_>>()).unwrap_or_default();
        let results: Vec<Fact> = results.into_iter().map(guess).collect();
        let layouts = |facts: &[Fact]| facts.iter().map(layout).collect::<Option<Vec<_>>>();
        let mut work = Work::default();
        if !op.is_view()
            && !results.is_empty()
            && let Some(given) = layouts(operands)
            && let Some(made) = layouts(&results)
        {
            let operands: Vec<_> = given.iter().zip(operands).map(|(layout, fact)| Operand { layout, fact }).collect();
            work = Work::of(&Request { op, operands: &operands, results: &made });
        }
        Estimate { results, nanoseconds: work.nanoseconds() }
    }

    fn estimate_region(&mut self, id: RegionId, weights: &mut Vec<usize>) -> Estimate {
        let region = self.program.region(id);
        let mut nanoseconds = 0_u64;
        for &instruction in region.instructions() {
            if self.roles.contains_key(instruction) {
                nanoseconds = nanoseconds.saturating_add(self.visit(self.program.instruction(instruction), weights));
            }
        }
        Estimate { results: region.results().iter().map(|&value| self.fact(value)).collect(), nanoseconds }
    }

    /// Every trip is taken to be like the first.
    fn estimate_loop(&mut self, body: RegionId, operands: &[Fact], weights: &mut Vec<usize>) -> Estimate {
        let trips = match operands[0].scalar().map(|trips| usize::try_from(trips.to_i64())) {
            Some(Ok(trips)) if trips <= MOST_CREDIBLE_TRIPS => trips,
            _ => GUESS,
        };
        let mut results: Vec<Fact> = operands[LOOP_CONTROLS..].iter().map(|fact| fact.ty().clone().into()).collect();
        let carried = &self.program.region(body).parameters()[LOOP_CONTROLS..];
        self.facts.extend(carried.iter().copied().zip(results.iter().cloned()));
        let trip = self.estimate_region(body, weights);
        // The body yields its condition, the carried values, and then the layers.
        for layer in &trip.results[1 + carried.len()..] {
            let dims = std::iter::once(Some(trips)).chain(layer.ty().dims().unwrap_or_default().iter().copied());
            results.push(Type::new(layer.ty().dtype(), dims).into());
        }
        Estimate { results, nanoseconds: trip.nanoseconds.saturating_mul(trips as u64) }
    }
}
