//! The executor, which takes a program through every phase.

mod admit;
mod build;
mod call;
pub(crate) mod explain;
mod selection;
mod values;

use std::fmt;

use oarlock_device::{CallersContext, Device};
use oarlock_ir::Program;

use self::selection::Selections;
use crate::compile::Section;
use crate::front::signature::Signature;
use crate::hardware::Side;
use crate::optimize::variables::Variables;
use crate::run::{Inspection, Runtime, Targets};
use crate::{
    DeviceTensor, Error, Input, OutputBuffer, Outputs, Port, Report, RunOptions, Statistics, Tensor, TensorView, Weight,
};

/// A compiled model. Any number of threads may run it at once, and they share its weights.
pub struct Executor {
    runtime: Runtime,
    selections: Selections,
    /// The program before it was optimised, so that a size that does not fit is reported in the model's own terms.
    original: Option<Program>,
    pub(crate) signature: Signature,
    variables: Variables,
    caller: CallersContext,
}

/// Dropping kernels and handles makes the GPU's context current. An executor's last field undoes that.
impl Drop for Executor {
    fn drop(&mut self) {
        self.caller = self.device().keep_callers_context();
    }
}

impl Executor {
    /// Gives it new threads in a child process, which inherits none from `fork`. The weights stay shared with the
    /// parent.
    pub fn restart_after_fork(&mut self) -> Result<(), Error> {
        self.runtime.restart_after_fork()
    }

    /// The inputs, in the model's order.
    pub fn inputs(&self) -> &[Port] {
        &self.signature.inputs[..self.signature.own_inputs]
    }

    /// The device that it runs on, which makes and borrows the streams that it takes.
    pub fn device(&self) -> &Device {
        &self.runtime.planner.hardware.device
    }

    /// The outputs, in the model's order.
    pub fn outputs(&self) -> &[Port] {
        &self.signature.outputs
    }

    /// Runs the model on named inputs, which are borrowed and not copied.
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
    ) -> Result<Outputs, Error> {
        self.run_with(inputs, RunOptions::default())
    }

    /// [Runs](Self::run) the model with a deadline, an observer or other options.
    pub fn run_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs, Error> {
        self.run_into(inputs, std::iter::empty::<(&str, _)>(), options)
    }

    /// [Runs](Self::run_with) the model, and writes some outputs into the caller's own memory. It returns the others that
    /// were [asked for](RunOptions::outputs).
    ///
    /// A buffer of another type or shape than its output is an [`ErrorKind::Output`](crate::ErrorKind::Output). After any
    /// error, the buffers may hold anything.
    ///
    /// ```
    /// # use oarlock_executor::{Executor, Options, OutputBuffer, RunOptions, TensorView, ir::Program};
    /// let program = Program::parse("oarlock 1\ninput %x: f32[?]\n%y = neg %x\noutput %y")?;
    /// let executor = Executor::new(program, Options::default())?;
    /// let mut y = [0.0_f32; 2];
    /// let inputs = [("x", TensorView::new(&[2], &[1.0_f32, 2.0])?)];
    /// executor.run_into(inputs, [("y", OutputBuffer::new(&[2], &mut y)?)], RunOptions::default())?;
    /// assert_eq!(y, [-1.0, -2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn run_into<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        buffers: impl IntoIterator<Item = (impl AsRef<str>, OutputBuffer<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs, Error> {
        let mut targets = Targets::default();
        for (name, buffer) in buffers {
            targets.add(&self.signature, name.as_ref(), buffer)?;
        }
        let Outputs { names, tensors } =
            self.call(&mut self.signature.positioned(inputs), &targets, options, Side::Host, None)?;
        Ok(Outputs { names, tensors: tensors.into_iter().map(Tensor).collect() })
    }

    /// Queues a run whose inputs may be on the device already, and whose outputs stay there. Each output carries the event
    /// at which it is ready.
    ///
    /// The host waits only where it needs a value: for a size or a condition, or for an instruction of its own. So an index that
    /// is out of range, or an integer that is divided by zero, may be an error of [the outputs](DeviceTensor::wait) instead, and
    /// of whatever other runs make of those. A run that stores a variable waits to learn of that, and so does one that appends
    /// to a cache in its scope.
    pub fn queue<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs<DeviceTensor>, Error> {
        let home = self.runtime.planner.hardware.home();
        self.call(&mut self.signature.positioned(inputs), &Targets::default(), options, home, None)
    }

    /// The plan for these inputs. The model runs once on a device or if sizes depend on data, and otherwise not at all.
    pub fn inspect<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
    ) -> Result<Report, Error> {
        self.inspect_with(inputs, RunOptions::default())
    }

    /// [Inspects](Self::inspect) the plan, with a deadline or other options for the run that this may take.
    pub fn inspect_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Report, Error> {
        let planner = &self.runtime.planner;
        let is_one_segment = matches!(self.selections.all.variant.compiled.root.sections[..], [Section::Segment(_)]);
        let mut inspection = Inspection::new(is_one_segment && planner.hardware.accelerator.is_none());
        let inputs = &mut self.signature.positioned(inputs);
        self.call(inputs, &Targets::default(), options, Side::Host, Some(&mut inspection))?;
        Ok(inspection.report(planner))
    }

    /// The few weights that take the most memory, the largest first.
    pub fn largest_weights(&self) -> Vec<Weight> {
        self.runtime.planner.largest_weights()
    }

    /// The executor's memory and caches now.
    pub fn statistics(&self) -> Statistics {
        self.runtime.statistics(self.selections.cached_plans())
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor")
            .field("inputs", &self.inputs())
            .field("outputs", &self.signature.outputs)
            .finish_non_exhaustive()
    }
}
