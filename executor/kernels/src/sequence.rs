//! A kernel made of others, which pass their results through scratch space.

use smallvec::SmallVec;

use crate::{Bytes, Call, Error, Kernel, Layout};

/// Where a stage of a [`Sequence`] reads or writes.
#[derive(Clone, Copy, Debug)]
pub enum Port {
    Input(usize),
    Output,
    Temporary { offset: usize, length: usize },
}

/// Kernels that run one after another, the last of which writes the only result.
#[derive(Default)]
pub struct Sequence {
    stages: Vec<(Box<dyn Kernel>, Vec<Port>, Port)>,
    temporaries: usize,
}

impl Sequence {
    /// Makes room for a value between two stages.
    pub fn temporary(&mut self, layout: &Layout) -> Port {
        self.temporary_bytes(layout.extent())
    }

    pub fn temporary_bytes(&mut self, length: usize) -> Port {
        let offset = self.temporaries;
        self.temporaries += length.next_multiple_of(64);
        Port::Temporary { offset, length }
    }

    /// Adds a kernel that was prepared for the layouts at these ports. `output` is not among `inputs`.
    pub fn push(&mut self, kernel: Box<dyn Kernel>, inputs: impl IntoIterator<Item = Port>, output: Port) {
        self.stages.push((kernel, inputs.into_iter().collect(), output));
    }
}

impl Kernel for Sequence {
    fn scratch(&self) -> usize {
        self.temporaries.saturating_add(self.stages.iter().map(|(kernel, ..)| kernel.scratch()).max().unwrap_or(0))
    }

    fn chunks(&self) -> usize {
        self.stages.iter().map(|(kernel, ..)| kernel.chunks()).max().unwrap_or(1)
    }

    fn is_reference(&self) -> bool {
        self.stages.iter().any(|(kernel, ..)| kernel.is_reference())
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let resolve = |port: &Port| match *port {
            Port::Input(index) => call.inputs[index],
            Port::Output => call.outputs[0],
            Port::Temporary { offset, length } => call.scratch.part(offset, length),
        };
        self.stages.iter().try_for_each(|(kernel, inputs, output)| {
            let inputs: SmallVec<[Bytes; 12]> = inputs.iter().map(resolve).collect();
            let outputs = [resolve(output)];
            let scratch = call.scratch.part(self.temporaries, kernel.scratch());
            // SAFETY: the ports are the caller's ranges, or disjoint parts of its scratch space.
            kernel.run(&unsafe { call.on(&inputs, &outputs, scratch) })
        })
    }
}
