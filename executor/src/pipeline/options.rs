//! How a model is cut into stages, and its inputs into micro-batches.

use indexmap::IndexMap;

use crate::Options;

/// How a [`Partition`](super::Partition) is made. Stages are numbered from 0.
#[derive(Clone, Debug)]
#[must_use]
pub struct PipelineOptions {
    pub(super) common: Options,
    pub(super) stages: Option<usize>,
    pub(super) micro_batches: usize,
    pub(super) credits: usize,
    pub(super) cuts: Vec<String>,
    pub(super) batch_axes: IndexMap<String, Option<usize>>,
    /// The options of the stages that differ from the common ones.
    pub(super) own: IndexMap<usize, Options>,
}

impl Default for PipelineOptions {
    fn default() -> Self {
        Self::new(Options::default())
    }
}

impl PipelineOptions {
    /// One stage and one micro-batch. `common` is for each stage: its threads, its place and its memory limit.
    /// If it names no number of threads, the stages of one process share out those that are available.
    pub fn new(common: Options) -> Self {
        Self {
            common,
            stages: None,
            micro_batches: 1,
            credits: 4,
            cuts: Vec::new(),
            batch_axes: IndexMap::new(),
            own: IndexMap::new(),
        }
    }

    /// The number of stages. By default it is one more than the named cuts.
    pub fn stages(self, stages: usize) -> Self {
        Self { stages: Some(stages), ..self }
    }

    /// Into how many parts each batch is split, if it has that many rows. With more than one, the model must be
    /// shown to treat each row by itself.
    pub fn micro_batches(self, micro_batches: usize) -> Self {
        Self { micro_batches, ..self }
    }

    /// How many micro-batches a stage may be ahead of the next: 4 by default. With 1, neighbours take turns.
    pub fn credits(self, credits: usize) -> Self {
        Self { credits, ..self }
    }

    /// Ends a stage after this node of the model, and whatever was fused with it. Any other cuts are chosen by cost.
    pub fn cut_after(mut self, node: impl Into<String>) -> Self {
        self.cuts.push(node.into());
        self
    }

    /// The axis along which an input is split, or `None` for one that every micro-batch gets whole. By default it is
    /// the first, and scalars and inputs that are left to their defaults are not split.
    pub fn batch_axis(mut self, input: impl Into<String>, axis: Option<usize>) -> Self {
        self.batch_axes.insert(input.into(), axis);
        self
    }

    /// Changes one stage's place, threads, mode or memory limit. `change` is given its options so far. The seed,
    /// optimisation, and overridable and carried inputs belong to the whole model, and stay as in the common options.
    pub fn stage(mut self, stage: usize, change: impl FnOnce(Options) -> Options) -> Self {
        self.own.insert(stage, change(self.of_stage(stage).clone()));
        self
    }

    pub(super) fn stage_count(&self) -> usize {
        self.stages.unwrap_or(self.cuts.len() + 1)
    }

    pub(super) fn places(&self) -> impl Iterator<Item = crate::Place> {
        (0..self.stage_count()).map(|stage| self.of_stage(stage).place)
    }

    pub(super) fn of_stage(&self, stage: usize) -> &Options {
        self.own.get(&stage).unwrap_or(&self.common)
    }
}
