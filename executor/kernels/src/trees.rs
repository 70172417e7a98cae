//! The operands of [`Op::Trees`](oarlock_ir::Op::Trees), as its reference and tuned kernels both read them.

use std::ops::Add;

use bytemuck::Pod;
use oarlock_ir::Reduction;

use crate::{Call, Error, Request};

/// The type of features, bounds and weights.
pub trait Float: Pod + PartialOrd + Add<Output = Self> + From<f32> + Send + Sync {
    /// The unsigned integer of as many bits, of which nodes are made.
    type Word: Pod + Into<u64> + Send + Sync;
}

impl Float for f32 {
    type Word = u32;
}

impl Float for f64 {
    type Word = u64;
}

/// One row of the table of nodes.
#[derive(Clone, Copy)]
pub struct Node<'a, T: Float>(pub &'a [T::Word; 4]);

impl<T: Float> Node<'_, T> {
    /// Whether a number lies within the node's bounds. There is no branch, as no predictor could guess the outcome.
    #[inline(always)]
    pub fn holds(self, x: T) -> bool {
        (bytemuck::cast::<_, T>(self.0[0]) <= x) & (x <= bytemuck::cast::<_, T>(self.0[1]))
    }

    /// For a leaf, its row of the weights.
    #[inline(always)]
    pub fn leaf(self) -> usize {
        self.0[1].into() as usize
    }

    #[inline(always)]
    pub fn feature(self) -> usize {
        self.0[2].into() as usize
    }

    /// Where a number outside the bounds leads. For a leaf, that is its own position.
    #[inline(always)]
    pub fn link(self) -> usize {
        self.0[3].into() as usize
    }
}

/// The sizes of one use of the operation.
#[derive(Clone, Copy)]
pub struct Extent {
    pub rows: usize,
    pub features: usize,
    pub trees: usize,
    /// How many weights each leaf has.
    pub width: usize,
    pub targets: usize,
}

impl Extent {
    pub fn of(request: &Request<'_>) -> Self {
        let size = |operand: usize, axis: usize| request.operands[operand].layout.shape[axis];
        Self {
            rows: size(0, 0),
            features: size(0, 1),
            trees: size(2, 0),
            width: size(3, 1),
            targets: request.results[0].shape[1],
        }
    }
}

/// The operands of one run.
pub struct Forest<'a, T: Float> {
    pub extent: Extent,
    pub x: &'a [T],
    pub nodes: &'a [[T::Word; 4]],
    pub roots: &'a [u32],
    pub weights: &'a [T],
    pub offsets: &'a [u32],
}

impl<'a, T: Float> Forest<'a, T> {
    pub fn new(call: &Call<'a>, extent: Extent) -> Self {
        Self {
            extent,
            x: call.input(0),
            nodes: call.input(1).as_chunks().0,
            roots: call.input(2),
            weights: call.input(3),
            offsets: call.input(4),
        }
    }

    /// The features of one row.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.x[row * self.extent.features..][..self.extent.features]
    }

    /// Combines a leaf's weights with one row's scores. `None` if there is no such leaf, or its weights fall outside.
    #[inline(always)]
    pub fn apply(&self, leaf: usize, scores: &mut [T], combine: impl Fn(T, T) -> T) -> Option<()> {
        let offset = *self.offsets.get(leaf)? as usize;
        let weights = &self.weights[leaf * self.extent.width..][..self.extent.width];
        for (score, &weight) in scores.get_mut(offset..offset + weights.len())?.iter_mut().zip(weights) {
            *score = combine(*score, weight);
        }
        Some(())
    }
}

/// The score of a target that no leaf has a weight for.
pub fn identity<T: Float>(reduction: Reduction) -> T {
    T::from(match reduction {
        Reduction::Min => f32::INFINITY,
        Reduction::Max => f32::NEG_INFINITY,
        _ => 0.0,
    })
}

/// A score after one more weight.
#[inline(always)]
pub fn combine<T: Float>(reduction: Reduction, score: T, weight: T) -> T {
    match reduction {
        Reduction::Min if weight < score => weight,
        Reduction::Max if weight > score => weight,
        Reduction::Min | Reduction::Max => score,
        _ => score + weight,
    }
}

/// The error for a walk that cannot go on.
pub fn lost(extent: Extent) -> Error {
    Error(format!("a tree reads beyond the {} features of a row, or its tables are damaged", extent.features))
}
