//! Proves that a model treats each row of a batch by itself.
//!
//! Two runs are followed side by side, on concrete shapes: that of the whole batch, and that of a micro-batch which may
//! start at any row. For each value the proof says how the second run's tensor relates to the first's.

mod control;

pub(super) use oarlock_ir::rows::Rows;
use oarlock_ir::rows::{self as rules, Case, Reason};
use oarlock_ir::{Effects, Fact, Instruction, InstructionId, Op, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

use super::extract::{Reads, is_live};
use crate::optimize::inference::Inference;
use crate::{Error, ErrorKind};

/// Something of the whole run, and of the micro-batch's.
type Both<T> = [T; 2];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Relation {
    /// The same tensor in both runs.
    Same,
    /// The micro-batch's rows of the whole run's tensor.
    Rows(Rows),
    /// Shape arithmetic that is known in both runs, and differs. It may size things.
    Count,
    /// Nothing useful, by the fault of this instruction. That matters only if it reaches an output.
    Mixed(InstructionId, Reason),
}

#[derive(Clone, Debug, PartialEq)]
struct State {
    facts: Both<Fact>,
    relation: Relation,
}

struct Proof<'a> {
    program: &'a Program,
    inference: &'a Inference<'a>,
    reads: Reads,
    batch: Both<usize>,
    states: SecondaryMap<ValueId, State>,
}

pub(super) fn refusal(micro_batches: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, format!("cannot split the batch into {micro_batches}: the answer could change"))
        .with_line(cause)
        .with_line("use one micro-batch, or name the inputs' batch axes if they are not the first")
}

/// Where each output's rows lie, or `None` for one that every micro-batch gives whole.
///
/// `inputs` has each input's fact in the whole run, and its batch axis. A micro-batch has fewer rows, but some.
pub(super) fn prove(
    program: &Program,
    inference: &Inference<'_>,
    inputs: &[(Fact, Option<usize>)],
    batch: Both<usize>,
) -> Result<Vec<Option<Rows>>, Error> {
    let mut proof = Proof { program, inference, reads: program.count_reads(), batch, states: SecondaryMap::new() };
    for (input, (fact, axis)) in program.inputs().iter().zip(inputs) {
        let state = match *axis {
            Some(axis) => {
                let facts = batch.map(|rows| super::batch::with_rows(fact.ty(), axis, rows).into());
                State { facts, relation: Relation::Rows(Rows::along(axis)) }
            }
            None => State { facts: [fact.clone(), fact.clone()], relation: Relation::Same },
        };
        proof.states.insert(input.value, state);
    }
    proof.region(program.root())?;
    let output = |output: &oarlock_ir::Output| match proof.states[output.value].relation {
        Relation::Same => Ok(None),
        Relation::Rows(rows) => Ok(Some(rows)),
        Relation::Count => Err(proof.refuse(format!("output {:?} depends on the number of rows", output.name))),
        Relation::Mixed(culprit, reason) => Err(proof.blame(program.instruction(culprit), reason)),
    };
    program.outputs().iter().map(output).collect()
}

impl Proof<'_> {
    fn refuse(&self, cause: String) -> Error {
        refusal(&format!("parts with {} of its {} rows", self.batch[1], self.batch[0]), cause)
    }

    fn blame(&self, instruction: &Instruction, reason: impl std::fmt::Display) -> Error {
        self.refuse(format!("at {}, {reason}", instruction.describe()))
    }

    fn region(&mut self, region: RegionId) -> Result<(), Error> {
        for &id in self.program.region(region).instructions() {
            let instruction = self.program.instruction(id);
            if instruction.effects().contains(Effects::ORDERED) {
                return Err(self.blame(instruction, "it has an effect, which would happen once for each micro-batch"));
            }
            if is_live(instruction, &self.reads) {
                let states = if instruction.regions().is_empty() { self.plain(id)? } else { self.control(id)? };
                self.states.extend(instruction.results().iter().copied().zip(states));
            }
        }
        Ok(())
    }

    fn plain(&self, id: InstructionId) -> Result<Vec<State>, Error> {
        let instruction = self.program.instruction(id);
        let (op, states) = (instruction.op(), instruction.operands().iter().map(|&value| &self.states[value]));
        let operands: Both<Vec<&Fact>> = [0, 1].map(|run| states.clone().map(|state| &state.facts[run]).collect());
        let whole =
            self.inference.predict(op, &operands[0]).map_err(|cause| Error::in_instruction(instruction, cause))?;
        let relations: Vec<Relation> = states.map(|state| state.relation).collect();
        let draws_its_own = matches!(op, Op::Custom(_)) && !op.effects().is_empty();
        if relations.iter().all(|&relation| relation == Relation::Same) && !draws_its_own {
            let same = |fact: Fact| State { facts: [fact.clone(), fact], relation: Relation::Same };
            return Ok(whole.into_iter().map(same).collect());
        }
        let mixed = relations.iter().copied().find(|relation| matches!(relation, Relation::Mixed(..)));
        let part = self.inference.predict(op, &operands[1]).map_err(|cause| match mixed {
            Some(Relation::Mixed(culprit, reason)) => self.blame(self.program.instruction(culprit), reason),
            _ => self.blame(instruction, format!("a micro-batch does not fit: {cause}")),
        })?;
        let state = |(whole, part)| {
            let facts: Both<Fact> = [whole, part];
            let follow = || self.follow(op, [&operands[0], &operands[1]], &relations, &facts);
            let relation =
                mixed.unwrap_or_else(|| follow().map_or_else(|why| Relation::Mixed(id, why), Relation::Rows));
            // Elements that are known follow from shapes alone, whichever rows the micro-batch has.
            let relation = match relation {
                Relation::Mixed(..) if facts.iter().all(Fact::is_known) && identical(&facts) => Relation::Same,
                Relation::Mixed(..) if facts.iter().all(Fact::is_known) => Relation::Count,
                relation => relation,
            };
            State { facts, relation }
        };
        Ok(whole.into_iter().zip(part).map(state).collect())
    }

    /// The rows of one result, where no operand is mixed.
    fn follow(
        &self,
        op: &Op,
        operands: Both<&[&Fact]>,
        relations: &[Relation],
        results: &Both<Fact>,
    ) -> Result<Rows, Reason> {
        if let Some(reason) = rules::always_mixes(op) {
            return Err(reason);
        }
        let mut rows = Vec::with_capacity(relations.len());
        for (position, relation) in relations.iter().enumerate() {
            let is_known = operands.iter().all(|facts| facts[position].is_known());
            rows.push(match relation {
                Relation::Same => None,
                _ if op.reads_as_size(position) && is_known => None,
                _ if op.reads_as_size(position) => return Err("its sizes depend on what the rows hold"),
                Relation::Rows(rows) => Some(*rows),
                _ => return Err(rules::COUNTED),
            });
        }
        let is_sized = operands.iter().copied().flatten().all(|fact| fact.ty().element_count().is_some());
        let [Some(whole), Some(part)] = results.each_ref().map(|fact| fact.ty().shape().filter(|_| is_sized)) else {
            return Err("its sizes are not known before the run");
        };
        let mut differing = (0..whole.len().min(part.len())).filter(|&axis| whole[axis] != part[axis]);
        let axis = differing.next().filter(|_| whole.len() == part.len() && differing.next().is_none());
        let axis = axis.ok_or(rules::misfit(op))?;
        let case =
            Case { op, whole: operands[0], part: operands[1], rows: &rows, shape: &whole, axis, batch: self.batch[0] };
        let found = case.rows()?;
        let lengths = self.batch.map(|rows| rows.checked_mul(found.outer * found.inner));
        if lengths == [Some(whole[axis]), Some(part[axis])] { Ok(found) } else { Err(rules::misfit(op)) }
    }
}

/// By their bits, so that the sign of a zero counts.
fn identical([whole, part]: &Both<Fact>) -> bool {
    whole.ty() == part.ty() && whole.to_bytes() == part.to_bytes()
}
