//! Follows rows through `if` and `loop`. Both runs must take the same way.

use oarlock_ir::rows::Reason;
use oarlock_ir::{DType, Fact, InstructionId, Op, RegionId, Type, ValueId};

use super::{Fault, Proof, Relation, Rows, State, UNSIZED};
use crate::compile::LOOP_CONTROLS;
use crate::{Error, ErrorKind};

const DECIDES: Reason = "the way that it takes depends on the batch";

impl State {
    /// What holds whatever the elements are.
    fn without_elements(&self) -> Self {
        Self { facts: self.facts.map(|fact| fact.ty().clone().into()), relation: self.relation }
    }

    /// Its only element, if that is known.
    fn number(&self) -> Option<i64> {
        Some(self.facts.whole.scalar()?.to_i64())
    }
}

impl Proof<'_> {
    /// The states of the results of an `if` or a `loop`.
    pub(super) fn follow_control(&mut self, id: InstructionId) -> Result<Vec<State>, Error> {
        let instruction = self.program.instruction(id);
        // A region that cannot run is no fault of the model's, as the run may never enter it.
        self.follow_regions(id).map_err(|error| match error.kind() {
            ErrorKind::Instruction => self.blame(instruction, format!("a way that it may take does not fit: {error}")),
            _ => error,
        })
    }

    fn follow_regions(&mut self, id: InstructionId) -> Result<Vec<State>, Error> {
        let instruction = self.program.instruction(id);
        let operands: Vec<State> = instruction.operands().iter().map(|&value| self.states[value].clone()).collect();
        let is_loop = *instruction.op() == Op::Loop;
        let deciding = if is_loop { &operands[..LOOP_CONTROLS] } else { &operands[..1] };
        if let Some(state) = deciding.iter().find(|state| !state.is_same()) {
            return Ok(instruction.results().iter().map(|&value| self.mixed(id, value, &[state], DECIDES)).collect());
        }
        let regions = instruction.regions();
        if is_loop {
            return self.follow_loop(id, regions[0], &operands);
        }
        if let Some(condition) = operands[0].number() {
            return self.yielded(regions[if condition != 0 { 0 } else { 1 }]);
        }
        let then = self.yielded(regions[0])?;
        let otherwise = self.yielded(regions[1])?;
        let results = instruction.results().iter().zip(then.iter().zip(&otherwise));
        Ok(results.map(|(&value, (then, otherwise))| self.either(id, value, then, otherwise)).collect())
    }

    /// Follows a region, and gives the states of its results.
    fn yielded(&mut self, region: RegionId) -> Result<Vec<State>, Error> {
        self.follow_region(region)?;
        Ok(self.program.region(region).results().iter().map(|&value| self.states[value].clone()).collect())
    }

    /// A value that is mixed by the first fault among `causes`, or else by that of the instruction `id`.
    fn mixed(&self, id: InstructionId, value: ValueId, causes: &[&State], reason: Reason) -> State {
        let fault = causes.iter().find_map(|state| state.fault()).unwrap_or(Fault { culprit: id, reason });
        State { relation: Relation::Mixed(fault), ..self.vague(value) }
    }

    /// A value that is the same in both runs, and of which only its declared type is known.
    fn vague(&self, value: ValueId) -> State {
        State::same(self.program.ty(value).clone().into())
    }

    /// A value that is one of two, the same one in both runs.
    fn either(&self, id: InstructionId, value: ValueId, first: &State, second: &State) -> State {
        let can_be_joined = matches!(first.relation, Relation::Same | Relation::Rows(_));
        if can_be_joined && first.without_elements() == second.without_elements() {
            first.without_elements()
        } else if first.is_same() && second.is_same() {
            self.vague(value)
        } else {
            self.mixed(id, value, &[first, second], "its rows lie differently from one branch or trip to another")
        }
    }

    /// By induction: if a trip leaves the carried values' states as it found them, so do any number.
    fn follow_loop(&mut self, id: InstructionId, body: RegionId, operands: &[State]) -> Result<Vec<State>, Error> {
        let parameters = self.program.region(body).parameters();
        let initial = operands[LOOP_CONTROLS..].iter().zip(&parameters[LOOP_CONTROLS..]);
        let carried: Vec<State> = initial.map(|(state, &value)| self.either(id, value, state, state)).collect();
        let trip = State::same(Type::fixed(DType::I64, &[]).into());
        let goes_on = State::same(Fact::from_bytes(Type::fixed(DType::Bool, &[]), &[1]));
        self.states.extend(parameters.iter().copied().zip([trip, goes_on].into_iter().chain(carried.iter().cloned())));

        let yielded = self.yielded(body)?;
        let next_condition = &yielded[0];
        let has_changed = carried.iter().zip(&yielded[1..]).any(|(was, next)| *was != next.without_elements());
        if has_changed || !next_condition.is_same() {
            let reason = if has_changed { "what it carries changes its shape or its rows" } else { DECIDES };
            let causes: Vec<&State> = carried.iter().chain(&yielded).collect();
            return Ok(self.without_induction(id, operands, &causes, reason));
        }

        let never_breaks = operands[1].number() == Some(1) && next_condition.number() == Some(1);
        let trips = match operands[0].number() {
            Some(trips) if never_breaks && trips > 0 => usize::try_from(trips).ok(),
            _ => None,
        };
        let layers = &yielded[1 + carried.len()..];
        let stacks = &self.program.instruction(id).results()[carried.len()..];
        let stacks = layers.iter().zip(stacks).map(|(layer, &stack)| self.stacked(id, stack, layer, trips));
        Ok(carried.iter().cloned().chain(stacks).collect())
    }

    /// The results of a loop that induction does not cover. They are still the same in both runs if all that it sees is.
    fn without_induction(
        &self,
        id: InstructionId,
        operands: &[State],
        causes: &[&State],
        reason: Reason,
    ) -> Vec<State> {
        let instruction = self.program.instruction(id);
        let captures = self.program.captures(instruction.regions()[0]);
        let captured = captures.iter().filter_map(|&value| self.states.get(value));
        let is_all_same = operands.iter().chain(captured).chain(causes.iter().copied()).all(State::is_same);
        let result = |&value| if is_all_same { self.vague(value) } else { self.mixed(id, value, causes, reason) };
        instruction.results().iter().map(result).collect()
    }

    /// The state of a stack of such layers. Its rows can be followed only if the number of trips is known.
    fn stacked(&self, id: InstructionId, stack: ValueId, layer: &State, trips: Option<usize>) -> State {
        let facts = layer.facts.map(|fact| match fact.ty().dims() {
            Some(dims) => Type::new(fact.ty().dtype(), [trips].iter().chain(dims).copied()).into(),
            None => fact.ty().clone().into(),
        });
        match (layer.relation, trips) {
            (Relation::Same, None) => self.vague(stack),
            (Relation::Same, Some(_)) => State { facts, relation: Relation::Same },
            (Relation::Rows(rows), Some(_)) => {
                State { facts, relation: Relation::Rows(Rows { axis: rows.axis + 1, ..rows }) }
            }
            _ => self.mixed(id, stack, &[layer], UNSIZED),
        }
    }
}
