//! Learns whether kernels on a device have failed: by waiting for them, or later, through a queued run's results.

use std::sync::Arc;

use oarlock_device::Stream;
use oarlock_ir::{InstructionId, Program};
use slotmap::SecondaryMap;

use super::Run;
use crate::Error;
use crate::hardware::Launcher;
use crate::memory::Verdicts;

/// How errors name each instruction whose kernel can fail. Results may outlive the program.
pub(super) type FallibleNames = SecondaryMap<InstructionId, String>;

fn fallible_names(program: &Program) -> FallibleNames {
    let can_fail = |&id: &InstructionId| crate::compile::can_fail(program, program.instruction(id));
    program.walk().into_iter().filter(can_fail).map(|id| (id, program.instruction(id).describe())).collect()
}

/// Waits for the stream's work, and fails if one of its kernels has.
pub(super) fn check_flag(launcher: &dyn Launcher, program: &Program, stream: &Stream) -> Result<(), Error> {
    match launcher.read_flag(stream)? {
        Some(failure) => Err(Error::in_instruction(program.instruction(failure.instruction), failure.cause)),
        None => Ok(()),
    }
}

impl Run<'_> {
    /// Fails if a kernel that has been queued does, in this run or in one that made its inputs. This waits for them, unless none
    /// can.
    pub fn check_device(&mut self) -> Result<(), Error> {
        let program = self.program();
        let Some(queues) = self.workspace.queues.as_mut().filter(|queues| queues.must_read_flag) else {
            return self.check_inputs();
        };
        let outcome = check_flag(&*queues.launcher, program, self.stream);
        queues.must_read_flag = false;
        queues.must_clear_flag = outcome.is_err();
        self.check_inputs().and(outcome)
    }

    /// Fails, each time it is asked, if a run that made the inputs has.
    pub fn check_inputs(&mut self) -> Result<(), Error> {
        self.inherited.wait()?;
        self.inherited = Verdicts::default();
        Ok(())
    }

    /// What [`check_device`](Self::check_device) would give, with no wait. `context` makes a last line for this run's own error.
    pub fn check_device_later(&mut self, context: impl FnOnce() -> Option<String>) -> Result<Verdicts, Error> {
        let program = self.program();
        let mut verdicts = std::mem::take(&mut self.inherited);
        let Some(queues) = self.workspace.queues.as_mut().filter(|queues| queues.must_read_flag) else {
            return Ok(verdicts);
        };
        queues.must_read_flag = false;
        queues.must_clear_flag = true;
        let copy = queues.launcher.copy_flag(self.stream)?;
        let names = self.runtime.fallible_names.get_or_init(|| Arc::new(fallible_names(program))).clone();
        let context = context();
        verdicts.push(self.stream.record()?, move || {
            let Some(failure) = copy()? else { return Ok(()) };
            let node = names.get(failure.instruction).map_or("an instruction", String::as_str);
            let error = Error::in_node(node, failure.cause);
            Err(match context {
                Some(line) => error.with_line(line),
                None => error,
            })
        });
        Ok(verdicts)
    }
}
