//! Ensembles of decision trees.
//!
//! A step down a tree is two loads, each of which waits for the one before, and a choice that no predictor can guess. So
//! a step here has no branch, and several walks go in step, which the processor overlaps. A leaf leads to itself, so a walk
//! that has arrived simply stays until the others have too.
//!
//! In a batch, the walks are those of several rows down one tree, and a block of rows goes through each tree while that is in
//! the cache. Rows that are too few for that go down several trees at once. Either way a row's weights are combined in the order
//! of the trees, so its scores have the same bits in a batch of any size, on any number of threads.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use oarlock_ir::{DType, Reduction};

use super::walk::share_by;
use crate::trees::{Extent, Float, Forest, Node, combine, identity, lost};
use crate::{Call, Error, Kernel, Machine, Request};

/// How many walks go in step. A step takes about this many times longer to finish than to issue.
const WALKS: usize = 8;
/// However wide the rows are, a block has enough of them to use a tree's upper levels several times.
const LEAST_BLOCK_ROWS: usize = 8 * WALKS;
/// Roughly what one walk of a usual depth takes. It only decides whether threads are worth calling.
const WALK_NANOSECONDS: usize = 10;

struct Trees<T> {
    extent: Extent,
    reduction: Reduction,
    /// How many leading rows go in groups. The others go one by one.
    grouped_rows: usize,
    block_rows: usize,
    /// Into how many chunks the grouped rows are cut.
    row_chunks: usize,
    /// Into how many chunks the trees are cut, for the other rows.
    tree_chunks: usize,
    float: PhantomData<T>,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, reduction: Reduction) -> Box<dyn Kernel> {
    let extent = Extent::of(request);
    match request.results[0].dtype {
        DType::F32 => Box::new(Trees::<f32>::new(machine, extent, reduction)),
        _ => Box::new(Trees::<f64>::new(machine, extent, reduction)),
    }
}

/// Walks each row of features down from its position, and gives the leaves. `None` if a walk cannot go on.
#[inline(always)]
fn find_leaves<T: Float>(
    nodes: &[[T::Word; 4]],
    mut positions: [usize; WALKS],
    rows: [&[T]; WALKS],
) -> Option<[usize; WALKS]> {
    // Links lead forwards, so the positions' sum grows until all have arrived. It cannot grow for ever, whatever the links are.
    let mut progress = 0;
    loop {
        let mut sum = 0_usize;
        for (position, row) in positions.iter_mut().zip(rows) {
            let node = Node::<T>(nodes.get(*position)?);
            *position = node.link().wrapping_add(node.holds(*row.get(node.feature())?).into());
            sum = sum.wrapping_add(*position);
        }
        if sum <= progress {
            break;
        }
        progress = sum;
    }
    for position in &mut positions {
        let node = Node::<T>(nodes.get(*position)?);
        if node.link() != *position {
            return None;
        }
        *position = node.leaf();
    }
    Some(positions)
}

impl<T: Float> Trees<T> {
    fn new(machine: &Machine, extent: Extent, reduction: Reduction) -> Self {
        let groups = extent.rows / WALKS;
        let grouped_rows = groups * WALKS;
        let nanoseconds = |rows: usize| rows.saturating_mul(extent.trees).saturating_mul(WALK_NANOSECONDS);
        // A block's features and scores are read again for every tree, which gets the rest of the cache.
        let fitting_rows = machine.caches.second / 4 / (size_of::<T>() * (extent.features + extent.targets));
        let block_rows = (fitting_rows / WALKS * WALKS).max(LEAST_BLOCK_ROWS);
        // Each chunk fetches every tree, so chunks are smaller than a block only to give each thread one.
        let most_row_chunks = grouped_rows.div_ceil(block_rows).next_multiple_of(machine.threads).min(groups);
        Self {
            extent,
            reduction,
            grouped_rows,
            block_rows,
            row_chunks: machine.chunks(most_row_chunks, nanoseconds(grouped_rows)),
            tree_chunks: machine.chunks(extent.trees.div_ceil(WALKS), nanoseconds(extent.rows - grouped_rows)),
            float: PhantomData,
        }
    }

    fn single_rows(&self) -> Range<usize> {
        self.grouped_rows..self.extent.rows
    }

    /// Scores whole groups of rows, from `first_row` on, by one tree.
    #[inline(always)]
    fn score_groups(
        forest: &Forest<'_, T>,
        root: u32,
        first_row: usize,
        scores: &mut [T],
        combine: impl Fn(T, T) -> T + Copy,
    ) -> Option<()> {
        let targets = forest.extent.targets;
        for (group, scores) in scores.chunks_exact_mut(WALKS * targets).enumerate() {
            let rows = std::array::from_fn(|walk| forest.row(first_row + group * WALKS + walk));
            let leaves = find_leaves(forest.nodes, [root as usize; WALKS], rows)?;
            for (walk, leaf) in leaves.into_iter().enumerate() {
                forest.apply(leaf, &mut scores[walk * targets..][..targets], combine)?;
            }
        }
        Some(())
    }

    /// Notes the leaf that each single row reaches in each of some trees. `leaves` has those of one tree after another.
    fn find_single_leaves(&self, forest: &Forest<'_, T>, roots: &[u32], leaves: &mut [usize]) -> Option<()> {
        let rows = self.single_rows();
        for (roots, leaves) in roots.chunks(WALKS).zip(leaves.chunks_mut(WALKS * rows.len())) {
            // The last tree stands in for those that a short group lacks.
            let starts = std::array::from_fn(|walk| roots[walk.min(roots.len() - 1)] as usize);
            for (single, row) in rows.clone().enumerate() {
                let found = find_leaves(forest.nodes, starts, [forest.row(row); WALKS])?;
                for tree in 0..roots.len() {
                    leaves[tree * rows.len() + single] = found[tree];
                }
            }
        }
        Some(())
    }

    /// Writes all the scores, and says whether every walk reached a leaf.
    fn score(&self, call: &Call<'_>, combine: impl Fn(T, T) -> T + Copy + Sync) -> bool {
        let Call { outputs, scratch, halt, .. } = *call;
        let forest = Forest::<T>::new(call, self.extent);
        let targets = self.extent.targets;
        let row_bytes = size_of::<T>() * targets;
        let is_lost = AtomicBool::new(false);

        call.crew.parallel_for(self.row_chunks, |chunk, _| {
            let rows = share_by(self.grouped_rows, WALKS, chunk, self.row_chunks);
            // SAFETY: each chunk has its own rows of the result.
            let scores = unsafe { outputs[0].part(rows.start * row_bytes, rows.len() * row_bytes).as_slice_mut() };
            for (first_row, scores) in rows.step_by(self.block_rows).zip(scores.chunks_mut(self.block_rows * targets)) {
                scores.fill(identity(self.reduction));
                let score_by = |&root| Self::score_groups(&forest, root, first_row, scores, combine);
                if halt.cut(forest.roots).try_for_each(score_by).is_none() {
                    return is_lost.store(true, Relaxed);
                }
            }
        });

        let singles = self.single_rows().len();
        if singles == 0 {
            return !is_lost.into_inner();
        }
        let tree_bytes = size_of::<usize>() * singles;
        call.crew.parallel_for(self.tree_chunks, |chunk, _| {
            let trees = share_by(self.extent.trees, WALKS, chunk, self.tree_chunks);
            // SAFETY: each chunk has its own trees' part of the scratch space.
            let leaves = unsafe { scratch.part(trees.start * tree_bytes, trees.len() * tree_bytes).as_slice_mut() };
            if self.find_single_leaves(&forest, &forest.roots[trees], leaves).is_none() {
                is_lost.store(true, Relaxed);
            }
        });
        let leaves = &call.scratch::<usize>()[..singles * self.extent.trees];
        let mut rows = call.output::<T>(0)[self.grouped_rows * targets..].chunks_exact_mut(targets).enumerate();
        !is_lost.into_inner()
            && rows.all(|(single, scores)| {
                scores.fill(identity(self.reduction));
                leaves.chunks_exact(singles).all(|leaves| forest.apply(leaves[single], scores, combine).is_some())
            })
    }
}

impl<T: Float> Kernel for Trees<T> {
    fn scratch(&self) -> usize {
        size_of::<usize>() * self.single_rows().len() * self.extent.trees
    }

    fn chunks(&self) -> usize {
        self.row_chunks.max(self.tree_chunks)
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let has_arrived = match self.reduction {
            Reduction::Sum => self.score(call, |score, weight| score + weight),
            other => self.score(call, move |score, weight| combine(other, score, weight)),
        };
        if has_arrived { Ok(()) } else { Err(lost(self.extent)) }
    }
}
