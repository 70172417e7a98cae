//! Gathers and scatters.

use std::ops::Range;

use oarlock_ir::{DType, Reduction, geometry};
use oarlock_kernels::{Error, Sizes};

use crate::plan::{Plan, Tensor};
use crate::source::{File, Source};
use crate::{lanes, map};

/// How indices select elements of the data.
pub struct Lookup<'a> {
    data: &'a Tensor,
    indices: &'a Tensor,
    /// The axes of the data that one lookup has indices for.
    indexed: Range<usize>,
    /// The axes of the selected elements: each one's length, and its strides in the data and in the indices.
    axes: Vec<[usize; 3]>,
    /// How many of those, at the start, tell lookups apart. The others make up the run that one lookup selects.
    outer: usize,
}

/// Axes of the data that are taken whole.
fn whole(data: &Tensor, axes: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
    axes.map(|axis| [data.shape[axis], data.strides[axis], 0])
}

pub fn gather(plan: &mut Plan<'_>, axis: i64, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    let data = &inputs[0];
    let indices = &inputs[1];
    let axis = geometry::axis(axis, data.rank())?;
    let axes = whole(data, 0..axis).chain([[indices.count(), 0, 1]]).chain(whole(data, axis + 1..data.rank()));
    Lookup { data, indices, indexed: axis..axis + 1, axes: axes.collect(), outer: axis + 1 }.gather(plan, y)
}

impl<'a> Lookup<'a> {
    /// Each index replaces its own coordinate along `axis`.
    pub fn elements(inputs: &'a [Tensor], axis: i64) -> Result<Self, Error> {
        let data = &inputs[0];
        let indices = &inputs[1];
        let axis = geometry::axis(axis, data.rank())?;
        let in_data = |own: usize| if own == axis { 0 } else { data.strides[own] };
        let axes = indices.axes().enumerate().map(|(own, (length, stride))| [length, in_data(own), stride]).collect();
        Ok(Self { data, indices, indexed: axis..axis + 1, axes, outer: data.rank() })
    }

    /// The last axis of the indices holds coordinates along the axes that follow the batch's.
    pub fn slices(inputs: &'a [Tensor], batch_axes: usize) -> Self {
        let data = &inputs[0];
        let indices = &inputs[1];
        let outer = inputs[1].rank() - 1;
        let end = batch_axes + indices.shape[outer];
        let in_data = |own: usize| if own < batch_axes { data.strides[own] } else { 0 };
        let axes = indices.axes().take(outer).enumerate().map(|(own, (length, stride))| [length, in_data(own), stride]);
        let axes = axes.chain(whole(data, end..data.rank())).collect();
        Self { data, indices, indexed: batch_axes..end, axes, outer }
    }

    /// A kernel that can look up the positions of these axes.
    fn source(&self, kernel: &'static str, axes: &[[usize; 3]], lookups: usize) -> Source {
        let [shape, strides @ ..] = [0, 1, 2].map(|column| axes.iter().map(|axis| axis[column]).collect::<Sizes>());
        let indexed = self.indexed.clone().map(|axis| [axis, self.data.shape[axis], self.data.strides[axis]]);
        (Source::new(File::Indexing, kernel).constant("DEPTH", self.indexed.len()))
            .reads("indices", self.indices)
            .size("lookups", lookups)
            .array("Indexed", "indexed", indexed.map(|words| words.map(|word| word as u64)))
            .walk("walk", &shape, &strides)
            .flag()
    }

    pub fn gather(&self, plan: &mut Plan<'_>, y: &Tensor) -> Result<(), Error> {
        let source = self.source("gather", &self.axes, self.indices.count() / self.indexed.len().max(1));
        plan.for_each(y.count(), source.reads("x", &self.data.bits()).writes("y", &y.bits()))
    }

    /// The data must be dense.
    pub fn scatter(
        &self,
        plan: &mut Plan<'_>,
        updates: &Tensor,
        reduction: Option<Reduction>,
        y: &Tensor,
    ) -> Result<(), Error> {
        let (outer, inner) = self.axes.split_at(self.outer);
        let [lookups, run] = [outer, inner].map(|axes| axes.iter().map(|[length, ..]| length).product());
        let runs = plan.temporary(DType::I64, &[lookups])?;
        let bounds = plan.temporary(DType::U64, &[y.count() / run, 2])?;
        map::clear(plan, &bounds)?;
        let source = self.source("scatter_plan", outer, lookups).size("run", run);
        plan.for_each(lookups, source.writes("runs", &runs).writes("bounds", &bounds))?;

        let source = Source::new(File::Indexing, "scatter").constant("COMBINES", reduction.is_some().into());
        let (source, [x, updates, y]) = match reduction {
            Some(reduction) => (lanes::with_combine(source, reduction)?, [self.data, updates, y].map(Tensor::clone)),
            None => (source, [self.data, updates, y].map(Tensor::bits)),
        };
        let source = source.reads("x", &x).reads("updates", &updates).reads("runs", &runs).reads("bounds", &bounds);
        plan.for_each(y.count(), source.writes("y", &y).size("lookups", lookups).size("run", run))
    }
}
