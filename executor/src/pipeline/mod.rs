//! Runs one model in stages, which work on different micro-batches at once.
//!
//! A [`Partition`] cuts a program into stages, and a [`Pipeline`] runs them, each with an executor and threads of its
//! own. Underneath is a [`TaskGraph`], which can also be used alone.
//!
//! ```
//! use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
//! use oarlock_executor::{Tensor, ir::Program};
//!
//! let program = Program::parse(
//!     "oarlock 1
//!     input %x: f32[?, 2]
//!     %weights = constant f32[2, 2] [0, 1, 1, 0]
//!     %swapped = matmul %x, %weights
//!     %y = softmax %swapped axis=1
//!     output %y",
//! )?;
//! let x = Tensor::new(&[3, 2], &[0.0_f32, 0.0, 200.0, 0.0, 0.0, 200.0])?;
//!
//! let options = PipelineOptions::default().stages(2).micro_batches(3);
//! let pipeline = Pipeline::new(Partition::new(program, options, [("x", x.view())])?)?;
//! let outputs = pipeline.run([("x", x.view())])?;
//! assert_eq!(outputs["y"].as_slice::<f32>()?, [0.5, 0.5, 0.0, 1.0, 1.0, 0.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Making a partition: `costs` estimates each part of the program, `cuts` chooses where stages end, and `extract` makes their
// programs. Running one: `splitter` checks a batch and has `rows` prove that it may be split, and `flow` moves the
// micro-batches through each stage's `worker`, on the threads of `runner`.
mod batch;
mod costs;
mod cuts;
mod extract;
mod flow;
mod graph;
mod lifetimes;
#[cfg(feature = "mpi")]
mod mpi;
mod options;
mod partition;
mod rows;
mod runner;
mod splitter;
mod stages;
mod worker;

pub use graph::{Task, TaskGraph, TaskId};
#[cfg(feature = "mpi")]
pub use mpi::Job;
pub use options::PipelineOptions;
pub use partition::{Partition, Stage};
pub use runner::{Runner, Turn};
pub use stages::Pipeline;
