//! Proves that a model treats each row of a batch by itself.
//!
//! Two runs are followed side by side, on concrete shapes: that of the whole batch, and that of a micro-batch which may
//! start at any row. For each value the proof says how the second run's tensor [relates](Relation) to the first's. An
//! instruction whose operands are the same in both runs gives the same results. For any other, the operation's
//! [rule](oarlock_ir::rows) says where the rows go. The batch may be split if every output ends up the same, or as rows.

mod control;

pub(super) use oarlock_ir::rows::Rows;
use oarlock_ir::rows::{self as rules, Case, Reason};
use oarlock_ir::{Fact, Instruction, InstructionId, Op, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

use super::batch::with_rows;
use crate::compile::Liveness;
use crate::optimize::inference::Inference;
use crate::{Error, ErrorKind};

const UNSIZED: Reason = "its sizes are not known before the run";

/// Something of the whole batch's run, and of the micro-batch's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Both<T> {
    pub whole: T,
    pub part: T,
}

impl<T> Both<T> {
    fn map<U>(&self, convert: impl Fn(&T) -> U) -> Both<U> {
        Both { whole: convert(&self.whole), part: convert(&self.part) }
    }

    fn all(&self, holds: impl Fn(&T) -> bool) -> bool {
        holds(&self.whole) && holds(&self.part)
    }
}

/// What a proof takes for granted of one input.
#[derive(PartialEq)]
pub(super) struct Premise {
    /// What is known of it in the whole run.
    pub fact: Fact,
    /// Its batch axis, if it is split.
    pub axis: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Relation {
    /// A tensor that is equal in both runs.
    Same,
    /// The micro-batch's rows of the whole run's tensor.
    Rows(Rows),
    /// Shape arithmetic that is known in both runs, and differs. It may size things.
    Count,
    /// Nothing useful. That matters only if it reaches an output.
    Mixed(Fault),
}

/// The instruction that first mixed rows, and how.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Fault {
    culprit: InstructionId,
    reason: Reason,
}

/// What has been proved of one value.
#[derive(Clone, Debug, PartialEq)]
struct State {
    facts: Both<Fact>,
    relation: Relation,
}

impl State {
    fn same(fact: Fact) -> Self {
        Self { facts: Both { whole: fact.clone(), part: fact }, relation: Relation::Same }
    }

    fn is_same(&self) -> bool {
        self.relation == Relation::Same
    }

    fn fault(&self) -> Option<Fault> {
        if let Relation::Mixed(fault) = self.relation { Some(fault) } else { None }
    }
}

struct Proof<'a> {
    program: &'a Program,
    inference: Inference<'a>,
    liveness: Liveness<'a>,
    row_counts: Both<usize>,
    states: SecondaryMap<ValueId, State>,
}

pub(super) fn refusal(micro_batches: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Model, format!("cannot split the batch into {micro_batches}: the answer could change"))
        .with_line(cause)
        .with_line("use one micro-batch, or name the inputs' batch axes if they are not the first")
}

/// Where each output's rows lie, or `None` for one that every micro-batch gives whole. A micro-batch has fewer rows than
/// the whole batch, but some.
pub(super) fn prove(
    program: &Program,
    inference: Inference<'_>,
    premises: &[Premise],
    row_counts: Both<usize>,
) -> Result<Vec<Option<Rows>>, Error> {
    let mut proof =
        Proof { program, inference, liveness: Liveness::new(program), row_counts, states: SecondaryMap::new() };
    for (input, premise) in program.inputs().iter().zip(premises) {
        let state = match premise.axis {
            Some(axis) => State {
                facts: row_counts.map(|&rows| with_rows(premise.fact.ty(), axis, rows).into()),
                relation: Relation::Rows(Rows::along(axis)),
            },
            None => State::same(premise.fact.clone()),
        };
        proof.states.insert(input.value, state);
    }
    proof.follow_region(program.root())?;
    let join = |output: &oarlock_ir::Output| match proof.states[output.value].relation {
        Relation::Same => Ok(None),
        Relation::Rows(rows) => Ok(Some(rows)),
        Relation::Count => Err(proof.refuse(format!("output {:?} depends on the number of rows", output.name))),
        Relation::Mixed(fault) => Err(proof.blame(program.instruction(fault.culprit), fault.reason)),
    };
    program.outputs().iter().map(join).collect()
}

impl Proof<'_> {
    fn refuse(&self, cause: String) -> Error {
        refusal(&format!("parts with {} of its {} rows", self.row_counts.part, self.row_counts.whole), cause)
    }

    fn blame(&self, instruction: &Instruction, reason: impl std::fmt::Display) -> Error {
        self.refuse(format!("at {}, {reason}", instruction.describe()))
    }

    fn follow_region(&mut self, region: RegionId) -> Result<(), Error> {
        for &id in self.program.region(region).instructions() {
            let instruction = self.program.instruction(id);
            if instruction.effects().must_run() {
                return Err(self.blame(instruction, "it has an effect, which would happen once for each micro-batch"));
            }
            if self.liveness.is_live(instruction) {
                let states =
                    if instruction.regions().is_empty() { self.follow_plain(id)? } else { self.follow_control(id)? };
                self.states.extend(instruction.results().iter().copied().zip(states));
            }
        }
        Ok(())
    }

    /// The states of the results of an instruction that has no regions.
    fn follow_plain(&self, id: InstructionId) -> Result<Vec<State>, Error> {
        let instruction = self.program.instruction(id);
        let op = instruction.op();
        let states: Vec<&State> = instruction.operands().iter().map(|&value| &self.states[value]).collect();
        let operands: Both<Vec<&Fact>> = Both {
            whole: states.iter().map(|state| &state.facts.whole).collect(),
            part: states.iter().map(|state| &state.facts.part).collect(),
        };
        let whole =
            self.inference.predict(op, &operands.whole).map_err(|cause| Error::in_instruction(instruction, cause))?;
        // A user's kernel with effects may give other results at each call.
        let may_vary = matches!(op, Op::Custom(_)) && !op.effects().is_empty();
        if states.iter().all(|state| state.is_same()) && !may_vary {
            return Ok(whole.into_iter().map(State::same).collect());
        }

        let earlier_fault = states.iter().find_map(|state| state.fault());
        let part = self.inference.predict(op, &operands.part).map_err(|cause| match earlier_fault {
            Some(fault) => self.blame(self.program.instruction(fault.culprit), fault.reason),
            None => self.blame(instruction, format!("a micro-batch does not fit: {cause}")),
        })?;
        let mut results = Vec::new();
        for (whole, part) in whole.into_iter().zip(part) {
            let facts = Both { whole, part };
            let rows = match earlier_fault {
                Some(fault) => Err(fault),
                None => self.find_rows(op, &states, &operands, &facts).map_err(|reason| Fault { culprit: id, reason }),
            };
            let relation = match rows {
                Ok(rows) => Relation::Rows(rows),
                Err(fault) if !facts.all(Fact::is_known) => Relation::Mixed(fault),
                // Elements that are known follow from shapes alone, whichever rows the micro-batch has.
                Err(_) if are_identical(&facts) => Relation::Same,
                Err(_) => Relation::Count,
            };
            results.push(State { facts, relation });
        }
        Ok(results)
    }

    /// The rows of one result, where no operand is mixed.
    fn find_rows(
        &self,
        op: &Op,
        states: &[&State],
        operands: &Both<Vec<&Fact>>,
        result: &Both<Fact>,
    ) -> Result<Rows, Reason> {
        if let Some(reason) = rules::always_mixes(op) {
            return Err(reason);
        }
        let mut operand_rows = Vec::with_capacity(states.len());
        for (position, state) in states.iter().enumerate() {
            operand_rows.push(match state.relation {
                Relation::Same => None,
                _ if op.reads_as_size(position) && state.facts.all(Fact::is_known) => None,
                _ if op.reads_as_size(position) => return Err("its sizes depend on what the rows hold"),
                Relation::Rows(rows) => Some(rows),
                Relation::Count | Relation::Mixed(_) => return Err(rules::COUNTED),
            });
        }
        if !states.iter().all(|state| state.facts.all(|fact| fact.ty().element_count().is_some())) {
            return Err(UNSIZED);
        }
        let whole = result.whole.ty().shape().ok_or(UNSIZED)?;
        let part = result.part.ty().shape().ok_or(UNSIZED)?;
        let axis = only_differing_axis(&whole, &part).ok_or(rules::misfit(op))?;

        let batch = self.row_counts.whole;
        let case =
            Case { op, whole: &operands.whole, part: &operands.part, rows: &operand_rows, shape: &whole, axis, batch };
        let rows = case.rows()?;
        let lengths = self.row_counts.map(|count| count.checked_mul(rows.outer * rows.inner));
        if lengths.whole == Some(whole[axis]) && lengths.part == Some(part[axis]) {
            Ok(rows)
        } else {
            Err(rules::misfit(op))
        }
    }
}

/// The axis along which two shapes of one rank differ, if there is exactly one.
fn only_differing_axis(whole: &[usize], part: &[usize]) -> Option<usize> {
    if whole.len() != part.len() {
        return None;
    }
    let mut differing = (0..whole.len()).filter(|&axis| whole[axis] != part[axis]);
    let first = differing.next()?;
    if differing.next().is_none() { Some(first) } else { None }
}

/// Whether two known facts have the same bits, so that the sign of a zero counts.
fn are_identical(Both { whole, part }: &Both<Fact>) -> bool {
    whole.ty() == part.ty() && whole.to_bytes() == part.to_bytes()
}
