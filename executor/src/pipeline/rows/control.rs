//! Follows rows through `if` and `loop`. Both runs must take the same way.

use oarlock_ir::{DType, Fact, InstructionId, Op, RegionId, Type, ValueId};

use super::{Proof, Relation, Rows, State};
use crate::{Error, ErrorKind};

const DECIDES: &str = "the way that it takes depends on the batch";

impl State {
    fn same(fact: Fact) -> Self {
        Self { facts: [fact.clone(), fact], relation: Relation::Same }
    }

    /// What holds whatever the elements are.
    fn without_elements(&self) -> Self {
        Self { facts: self.facts.each_ref().map(|fact| fact.ty().clone().into()), relation: self.relation }
    }
}

impl Proof<'_> {
    pub(super) fn control(&mut self, id: InstructionId) -> Result<Vec<State>, Error> {
        let instruction = self.program.instruction(id);
        // A region that cannot run is no fault of the model's, as the run may never enter it.
        self.ways(id).map_err(|error| match error.kind() {
            ErrorKind::Instruction => self.blame(instruction, format!("a way that it may take does not fit: {error}")),
            _ => error,
        })
    }

    fn ways(&mut self, id: InstructionId) -> Result<Vec<State>, Error> {
        let instruction = self.program.instruction(id);
        let operands: Vec<State> = instruction.operands().iter().map(|&value| self.states[value].clone()).collect();
        let deciding = &operands[..if *instruction.op() == Op::If { 1 } else { 2 }];
        if let Some(state) = deciding.iter().find(|state| state.relation != Relation::Same) {
            return Ok(instruction.results().iter().map(|&value| self.mixed(id, value, &[state], DECIDES)).collect());
        }
        Ok(match *instruction.regions() {
            [body] => self.repeat(id, body, &operands)?,
            ref branches => match operands[0].facts[0].scalar() {
                Some(condition) => self.yielded(branches[usize::from(condition.to_i64() == 0)])?,
                None => {
                    let (first, second) = (self.yielded(branches[0])?, self.yielded(branches[1])?);
                    let results = instruction.results().iter().zip(first.iter().zip(&second));
                    results.map(|(&value, (first, second))| self.either(id, value, first, second)).collect()
                }
            },
        })
    }

    fn yielded(&mut self, region: RegionId) -> Result<Vec<State>, Error> {
        self.region(region)?;
        Ok(self.program.region(region).results().iter().map(|&value| self.states[value].clone()).collect())
    }

    /// The first fault among `causes`, or else this instruction's.
    fn mixed(&self, id: InstructionId, value: ValueId, causes: &[&State], reason: &'static str) -> State {
        let earlier =
            causes.iter().map(|state| state.relation).find(|relation| matches!(relation, Relation::Mixed(..)));
        State { relation: earlier.unwrap_or(Relation::Mixed(id, reason)), ..self.vague(value) }
    }

    fn vague(&self, value: ValueId) -> State {
        State::same(self.program.ty(value).clone().into())
    }

    /// A value that is one of two, the same one in both runs.
    fn either(&self, id: InstructionId, value: ValueId, first: &State, second: &State) -> State {
        match (first.relation, second.relation) {
            (Relation::Same | Relation::Rows(_), _) if first.without_elements() == second.without_elements() => {
                first.without_elements()
            }
            (Relation::Same, Relation::Same) => self.vague(value),
            _ => self.mixed(id, value, &[first, second], "its rows lie differently from one branch or trip to another"),
        }
    }

    /// By induction: if a trip leaves the carried values as it found them, so do any number.
    fn repeat(&mut self, id: InstructionId, body: RegionId, operands: &[State]) -> Result<Vec<State>, Error> {
        let (parameters, results) = (self.program.region(body).parameters(), self.program.instruction(id).results());
        let goes_on = Fact::from_bytes(Type::fixed(DType::Bool, &[]), &[1]);
        let own = [State::same(Type::fixed(DType::I64, &[]).into()), State::same(goes_on)];
        let first = |(state, &value): (&State, &ValueId)| self.either(id, value, state, state);
        let carried: Vec<State> = operands[2..].iter().zip(&parameters[2..]).map(first).collect();
        self.states.extend(parameters.iter().copied().zip(own.into_iter().chain(carried.iter().cloned())));
        let yielded = self.yielded(body)?;

        let (next, layers) = yielded[1..].split_at(carried.len());
        let all = || carried.iter().chain(&yielded);
        let changed = carried.iter().zip(next).any(|(was, next)| *was != next.without_elements());
        if changed || yielded[0].relation != Relation::Same {
            let captures = self.program.captures(body);
            let captured = captures.iter().filter_map(|&value| self.states.get(value));
            let is_shared = operands.iter().chain(captured).all(|state| state.relation == Relation::Same);
            let reason = if changed { "what it carries changes its shape or its rows" } else { DECIDES };
            let causes: Vec<&State> = all().collect();
            let is_shared = is_shared && causes.iter().all(|state| state.relation == Relation::Same);
            let result = |&value| if is_shared { self.vague(value) } else { self.mixed(id, value, &causes, reason) };
            return Ok(results.iter().map(result).collect());
        }
        let number = |state: &State| state.facts[0].scalar().map(|scalar| scalar.to_i64());
        let never_breaks = number(&operands[1]) == Some(1) && number(&yielded[0]) == Some(1);
        let trips = number(&operands[0]).and_then(|trips| usize::try_from(trips).ok());
        let trips = trips.filter(|&trips| never_breaks && trips > 0);
        let stack = |(layer, &value): (&State, &ValueId)| {
            let stacked = |fact: &Fact| match fact.ty().dims() {
                Some(dims) => Type::new(fact.ty().dtype(), [trips].iter().chain(dims).copied()).into(),
                None => fact.ty().clone().into(),
            };
            let facts = layer.facts.each_ref().map(stacked);
            match layer.relation {
                Relation::Same if trips.is_none() => self.vague(value),
                Relation::Same => State { facts, relation: Relation::Same },
                Relation::Rows(rows) if trips.is_some() => {
                    State { facts, relation: Relation::Rows(Rows { axis: rows.axis + 1, ..rows }) }
                }
                _ => self.mixed(id, value, &[layer], "its sizes are not known before the run"),
            }
        };
        Ok(carried.iter().cloned().chain(layers.iter().zip(&results[carried.len()..]).map(stack)).collect())
    }
}
