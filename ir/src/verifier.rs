//! Checks a program without trusting whatever made it. In a valid program:
//!
//! 1. Every value is defined once, and used only later in its own region or in one inside it.
//! 2. Every region but the root belongs to exactly one instruction, and every instruction to one region.
//! 3. Every result has the type that its operation's rule gives, and every call of a user's operation passes its
//!    definition's verifier. Every instruction has the effects of its operation and its regions.
//! 4. Inputs have distinct names and types within the limits, and their defaults fit. Outputs have distinct names.
//!    Neither is a sequence.

use std::fmt;

use indexmap::IndexSet;
use slotmap::SecondaryMap;

use crate::builder::{effects_of, type_results};
use crate::{Instruction, Program, RegionId, ValueId};

/// Everything that is wrong with a program.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Faults(Vec<String>);

impl Faults {
    /// One message for each fault.
    pub fn messages(&self) -> &[String] {
        &self.0
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the program is not valid")?;
        self.0.iter().try_for_each(|message| write!(f, "\n  {message}"))
    }
}

/// Reports every fault of a program.
pub fn verify(program: &Program) -> Result<(), Faults> {
    let mut verifier =
        Verifier { program, in_scope: SecondaryMap::new(), visited: SecondaryMap::new(), faults: Vec::new() };
    verifier.check_interface();
    verifier.check_region(program.root, 0);
    if verifier.visited.len() < program.regions.len() {
        verifier.faults.push("a region belongs to no instruction".into());
    }
    if verifier.faults.is_empty() && verifier.in_scope.len() < program.values.len() {
        verifier.faults.push("a value belongs to no region".into());
    }
    if verifier.faults.is_empty() { Ok(()) } else { Err(Faults(verifier.faults)) }
}

struct Verifier<'a> {
    program: &'a Program,
    /// Every value that has been defined, and whether it can still be used.
    in_scope: SecondaryMap<ValueId, bool>,
    visited: SecondaryMap<RegionId, ()>,
    faults: Vec<String>,
}

impl Verifier<'_> {
    fn check_interface(&mut self) {
        let mut names = IndexSet::new();
        for input in &self.program.inputs {
            let name = &input.name;
            let ty = self.program.ty(input.value);
            if !names.insert(name) {
                self.faults.push(format!("two inputs are named {name:?}"));
            }
            if let Err(cause) = crate::rules::check_limits(ty) {
                self.faults.push(format!("input {name:?}: {cause}"));
            }
            if let Some(default) = input.default.as_ref().filter(|default| !ty.covers(&default.ty())) {
                self.faults.push(format!("input {name:?} is {ty}, but its default is {}", default.ty()));
            }
        }
        let inputs = self.program.inputs.iter().map(|input| (&input.name, input.value));
        for (name, value) in inputs.chain(self.program.outputs.iter().map(|output| (&output.name, output.value))) {
            if self.program.contains(value) && self.program.ty(value).is_sequence() {
                self.faults.push(format!("{name:?} is a sequence, but inputs and outputs are tensors"));
            }
        }
        names.clear();
        for output in self.program.outputs.iter().filter(|output| !names.insert(&output.name)) {
            self.faults.push(format!("two outputs are named {:?}", output.name));
        }
    }

    fn define(&mut self, values: &[ValueId]) {
        for &value in values {
            if self.in_scope.insert(value, true).is_some() {
                self.faults.push("a value is defined twice".into());
            }
        }
    }

    fn first_unusable(&self, values: &[ValueId]) -> Option<usize> {
        values.iter().position(|&value| self.in_scope.get(value) != Some(&true))
    }

    fn check_region(&mut self, id: RegionId, depth: usize) {
        if self.visited.insert(id, ()).is_some() {
            return self.faults.push("a region belongs to more than one instruction".into());
        }
        if depth > Program::MAX_NESTING {
            return self.faults.push(format!("regions nest more than {} deep", Program::MAX_NESTING));
        }
        let program = self.program;
        let region = program.region(id);
        let instructions = || region.instructions().iter().map(|&id| program.instruction(id));
        self.define(&region.parameters);
        instructions().for_each(|instruction| self.check_instruction(instruction, depth));
        if let Some(position) = self.first_unusable(&region.results) {
            self.faults.push(format!("result {position} of a region is not defined there"));
        }
        for &value in region.parameters.iter().chain(instructions().flat_map(Instruction::results)) {
            self.in_scope.insert(value, false);
        }
    }

    fn check_instruction(&mut self, instruction: &Instruction, depth: usize) {
        let Instruction { op, operands, results, regions, .. } = instruction;
        regions.iter().for_each(|&region| self.check_region(region, depth + 1));
        let fault = if let Some(position) = self.first_unusable(operands) {
            Some(format!("operand {position} is used before its definition, or outside its region"))
        } else if instruction.effects != effects_of(self.program, op, regions) {
            Some("it does not have the effects of its operation and its regions".into())
        } else {
            match type_results(self.program, op, operands, regions, depth == 0) {
                Err(cause) => Some(cause.to_string()),
                Ok(facts) if facts.iter().map(crate::Fact::ty).eq(results.iter().map(|&id| self.program.ty(id))) => {
                    None
                }
                Ok(_) => Some("its results do not have the types that its rule gives".into()),
            }
        };
        self.faults.extend(fault.map(|fault| format!("{}: {fault}", instruction.describe())));
        self.define(results);
    }
}

#[cfg(test)]
mod tests {
    use crate::{Builder, DType, Op, Source, Type, UnaryOp, verify};

    #[test]
    fn reports_several_faults_at_once() {
        let mut builder = Builder::new();
        let x = builder.input("x", Type::fixed(DType::F32, &[2]));
        let values = ["first", "second", "third"].iter().scan(x, |value, name| {
            builder.set_sources([Source::new(name, "Neg")]);
            *value = builder.unary(UnaryOp::Neg, *value).unwrap();
            Some(*value)
        });
        let last = values.last().unwrap();
        builder.output("y", last);
        let mut program = builder.finish().unwrap();

        program.regions[program.root].instructions.list().swap(0, 1);
        program.values[last].fact = Type::fixed(DType::F32, &[3]).into();
        program.outputs.push(program.outputs[0].clone());
        assert_eq!(
            verify(&program).unwrap_err().messages(),
            [
                "two outputs are named \"y\"",
                "node \"second\" (Neg): operand 0 is used before its definition, or outside its region",
                "node \"third\" (Neg): its results do not have the types that its rule gives",
            ]
        );
    }

    #[test]
    fn a_value_cannot_leave_its_region_and_a_region_has_one_owner() {
        let mut builder = Builder::new();
        let flag = builder.input("flag", Type::fixed(DType::Bool, &[]));
        builder.begin_region([]).unwrap();
        let inner = builder.unary(UnaryOp::Not, flag).unwrap();
        let branch = builder.end_region(&[inner]).unwrap();
        builder.push(Op::If, &[flag], &[branch, branch]).unwrap();
        builder.output("y", inner);
        let message = builder.finish().unwrap_err().to_string();
        assert!(message.contains("more than one instruction") && message.contains("not defined there"), "{message}");
    }
}
