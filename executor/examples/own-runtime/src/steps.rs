//! A program as a list of steps over plain numbers and bytes, which is all that the other three crates know.

use std::collections::HashMap;
use std::sync::Arc;

use oarlock_ir::{Custom, Error, Program, TensorMut, TensorRef, Type};

use crate::Result;

/// One call. It makes one image at most, which has the step's own number.
pub struct Step {
    /// The operation, with its attributes and the named resources that it touches.
    pub call: Custom,
    /// The steps whose images it reads.
    pub operands: Vec<usize>,
    /// The size of its image.
    pub bytes: usize,
    operand_types: Vec<Type>,
    result_type: Option<Type>,
}

/// The program's steps, in its order.
pub fn steps(program: &Program) -> Result<Vec<Arc<Step>>> {
    let mut steps = Vec::new();
    let mut makers = HashMap::new();
    for id in program.walk() {
        let instruction = program.instruction(id);
        let result = instruction.results().first();
        let result_type = result.map(|&value| program.ty(value).clone());
        makers.extend(result.map(|&value| (value, steps.len())));
        steps.push(Arc::new(Step {
            call: instruction.op().custom().ok_or("the language has only its own operations")?.clone(),
            operands: instruction.operands().iter().map(|value| makers[value]).collect(),
            bytes: result_type.as_ref().and_then(Type::element_count).unwrap_or(0),
            operand_types: instruction.operands().iter().map(|&value| program.ty(value).clone()).collect(),
            result_type,
        }));
    }
    Ok(steps)
}

impl Step {
    /// Runs the operation's evaluator on memory that the caller has found.
    pub fn evaluate(&self, inputs: &[&[u8]], output: &mut [u8]) -> Result<(), String> {
        self.try_evaluate(inputs, output).map_err(|cause| cause.to_string())
    }

    fn try_evaluate(&self, inputs: &[&[u8]], output: &mut [u8]) -> Result<(), Error> {
        let operands = self.operand_types.iter().zip(inputs).map(|(ty, bytes)| TensorRef::new(ty, bytes));
        let mut result = self.result_type.as_ref().map(|ty| TensorMut::new(ty, output)).transpose()?;
        self.call.evaluate(&operands.collect::<Result<Vec<_>, _>>()?, result.as_mut_slice())
    }
}
