//! What a run promises: its frames, its caches, its limits and its hooks.

mod allocation;
mod appends;
#[cfg(feature = "ndarray")]
mod arrays;
mod caches;
mod cuda;
mod devices;
mod embedding;
mod extremes;
mod frames;
mod hooks;
mod limits;
mod narrow;
mod operations;
mod outputs;
mod parts;
mod pipelines;
mod plans;
#[cfg(feature = "mpi")]
mod ranks;
mod retention;
mod rows;
mod scopes;
mod sequences;
mod stored;
mod tasks;
mod values;

use oarlock_executor::ir::{Custom, Program};
use oarlock_executor::{CustomKernel, Executor, Failure, Options, Outputs, Tensor, TensorMut, TensorView, Type};

fn compile(text: &str, options: Options) -> Executor {
    Executor::new(Program::parse(&format!("oarlock 2\n{text}\nend")).unwrap(), options).unwrap()
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

fn ramp(shape: &[usize]) -> Tensor {
    Tensor::new(shape, &(0..shape.iter().product()).map(|index: usize| (index % 7) as f32 / 8.0).collect::<Vec<_>>())
        .unwrap()
}

fn count(value: i64) -> Tensor {
    Tensor::new(&[], &[value]).unwrap()
}

fn y(outputs: &Outputs) -> Vec<f32> {
    outputs["y"].as_slice().unwrap().to_vec()
}

/// A kernel that copies its `f32` operand, after asking a closure for leave.
struct Gate<F>(F);

impl<F: Fn(&Custom) -> Result<(), Failure> + Send + Sync> CustomKernel for Gate<F> {
    fn result_types(&self, _: &Custom, operands: &[Type]) -> Result<Vec<Type>, Failure> {
        Ok(operands.to_vec())
    }

    fn run(&self, call: &Custom, operands: &[TensorView<'_>], results: &mut [TensorMut<'_>]) -> Result<(), Failure> {
        self.0(call)?;
        results[0].as_mut_slice::<f32>()?.copy_from_slice(operands[0].as_slice()?);
        Ok(())
    }
}

/// A loop in a branch, a size that depends on data, and two independent arms, with a `gate` after each step.
const WINDING: &str = r#"
    input %x: f32[?]
    input %n: i64[]
    %yes = constant bool[] true
    %zero = constant i64[] 0
    %one = constant i64[] 1
    %left = exp %x
    %a = custom %left name="gate" results=[f32[?]]
    %right = neg %x
    %b = custom %right name="gate" results=[f32[?]]
    %repeats = less %zero, %n
    %sum, %all = if %repeats {
      %last, %stack = loop %n, %yes, %a (%trip: i64[], %going: bool[], %total: f32[?]) {
        %more = add %total, %b
        %next = custom %more name="gate" results=[f32[?]]
        yield %going, %next, %total
      }
      yield %last, %stack
    } else {
      %axes = constant i64[1] [0]
      %layer = unsqueeze %b, %axes
      yield %a, %layer
    }
    %end = add %n, %one
    %steps = range %zero, %end, %one
    %tail = cast %steps to=f32
    %joined = concat %sum, %tail axis=0
    %y = custom %joined name="gate" results=[f32[?]]
    output %y
    output %all
"#;

/// `WINDING` for an `x` of `[0, 0]` and an `n` of 3.
const WOUND: [f32; 6] = [1.0, 1.0, 0.0, 1.0, 2.0, 3.0];

const COUNTING: &str = "
    input %x: f32[?]
    input %n: i64[]
    %yes = constant bool[] true
    %y = loop %n, %yes, %x (%trip: i64[], %going: bool[], %total: f32[?]) {
      %one = constant f32[] 1
      %next = add %total, %one
      yield %going, %next
    }
    output %y
";
