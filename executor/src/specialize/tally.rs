//! Counts and logs how an executor's work goes to its device, so that nothing falls back in silence.

use std::sync::Mutex;

use indexmap::IndexSet;
use oarlock_ir::{Instruction, InstructionId, Program};
use oarlock_kernels::Fallback;

use super::Plan;
use crate::base::threads::lock;
use crate::{DeviceCounts, Error};

#[derive(Default)]
pub(crate) struct Tally {
    counts: Mutex<DeviceCounts>,
    /// An instruction counts once, however many plans it has.
    counted: Mutex<IndexSet<(InstructionId, Fallback)>>,
}

impl Tally {
    pub fn counts(&self) -> DeviceCounts {
        *lock(&self.counts)
    }

    /// Adds 1 to a count, and gives the sum.
    fn add(&self, field: impl FnOnce(&mut DeviceCounts) -> &mut usize) -> usize {
        let mut counts = lock(&self.counts);
        let count = field(&mut counts);
        *count += 1;
        *count
    }

    pub fn note_host_kernel(&self, instruction: &Instruction) {
        let host_instructions = self.add(|counts| &mut counts.host_instructions);
        tracing::warn!(host_instructions, "{} runs on the host", instruction.describe());
    }

    pub fn note_capture(&self) {
        let graphs_captured = self.add(|counts| &mut counts.graphs_captured);
        tracing::info!(graphs_captured, "captured a plan as a graph");
    }

    pub fn note_failed_capture(&self, cause: &Error) {
        let graphs_failed = self.add(|counts| &mut counts.graphs_failed);
        tracing::warn!(graphs_failed, "a plan goes on without a graph: {cause}");
    }

    /// Counts the fallbacks of a new plan's kernels.
    pub(super) fn note_plan(&self, program: &Program, plan: &Plan) {
        for (step, detail) in plan.steps.iter().zip(&plan.details) {
            for &fallback in step.kernel.fallbacks() {
                if lock(&self.counted).insert((detail.instruction, fallback)) {
                    self.note_fallback(&program.instruction(detail.instruction).describe(), fallback);
                }
            }
        }
    }

    fn note_fallback(&self, node: &str, fallback: Fallback) {
        match fallback {
            Fallback::NaiveProduct => {
                let naive_products = self.add(|counts| &mut counts.naive_products);
                tracing::warn!(naive_products, "{node} has a naive product, since cuBLASLt does not take it");
            }
            Fallback::WidenedWeights => {
                let widened_weights = self.add(|counts| &mut counts.widened_weights);
                tracing::warn!(widened_weights, "{node} copies its 16-bit weights to f32 in each run");
            }
            Fallback::ConvolutionWithoutCudnn => {
                let convolutions_without_cudnn = self.add(|counts| &mut counts.convolutions_without_cudnn);
                tracing::warn!(convolutions_without_cudnn, "{node} runs without cuDNN");
            }
        }
    }
}
