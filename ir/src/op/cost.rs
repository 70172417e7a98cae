//! How much arithmetic an operation does, by its definition rather than by any kernel's method.

use crate::Op;

/// How an operation's arithmetic follows from its shapes.
#[derive(Clone, Copy)]
pub(crate) enum Cost<'a> {
    /// One step for each element of operand 0 or of the result, whichever has more.
    PerElement,
    /// No arithmetic. It reads only the elements that it writes, however large operand 0 is.
    Gather,
    /// A multiplication and an addition for each element of the result and each step along operand 0's last axis.
    Product,
    /// A step for each element of operand 0 and each of its columns.
    Elimination,
    /// For each row and each tree, the comparisons down a balanced tree of the mean size, and a leaf's weights.
    Trees,
    /// Two products for each query: with the keys, and with the values. Keys that spans hide count too, as shapes do not
    /// show them.
    Attention,
    /// A product of the state and the weights, for each step, batch entry and direction.
    Recurrent,
    /// A multiplication and an addition for each weight that meets an element.
    Conv { transposed: bool },
    /// One step for each tap of each window.
    Pool { taps: &'a [usize] },
    /// A multiplication and an addition for each of four neighbours of each element of the result. Some have more.
    Samples,
    /// The steps of a fast transform along the longest axis, for each element of operand 0 or of the result.
    Fourier,
    /// A look at each score, and a comparison of each box that may be kept with every box of its image.
    Suppression,
}

fn product(sizes: &[usize]) -> u64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size as u64))
}

impl Op {
    /// How many multiplications, additions and other steps it takes on operands of these shapes, to give a first result
    /// of the shape `result`. An epilogue is not counted.
    ///
    /// # Panics
    /// If the shapes are not ones that the operation takes.
    pub fn operation_count(&self, operands: &[&[usize]], result: &[usize]) -> u64 {
        let results = product(result);
        let last_size = |operand: usize| operands[operand].last().map_or(1, |&size| size as u64);
        match self.properties().cost {
            Cost::PerElement => operands.first().map_or(0, |shape| product(shape)).max(results),
            Cost::Gather => 0,
            Cost::Product => results.saturating_mul(2 * last_size(0)),
            Cost::Elimination => product(operands[0]).saturating_mul(last_size(0)),
            Cost::Trees => {
                let trees = last_size(2);
                let levels = (operands[1][0] as u64 / trees.max(1)).max(1).ilog2();
                product(&operands[0][..1]).saturating_mul(trees).saturating_mul(2 * u64::from(levels) + last_size(3))
            }
            Cost::Attention => {
                let queries = results / last_size(2).max(1);
                let scores = queries.saturating_mul(last_size(1));
                scores.saturating_mul(2 * (last_size(0) + last_size(2)))
            }
            Cost::Recurrent => results.saturating_mul(2 * last_size(0)),
            Cost::Conv { transposed } => {
                let visited = if transposed { product(operands[0]) } else { results };
                visited.saturating_mul(2 * product(&operands[1][1..]))
            }
            Cost::Pool { taps } => results.saturating_mul(product(taps)),
            Cost::Samples => results.saturating_mul(2 * 4),
            Cost::Fourier => {
                /// A transform of `n` complex numbers takes about `5 n log2(n)` steps, and each number is two elements.
                const STEPS_A_LEVEL: u64 = 3;
                let longest = operands[0].iter().chain(result).max().map_or(1, |&size| size.max(2));
                product(operands[0]).max(results).saturating_mul(STEPS_A_LEVEL * u64::from(longest.ilog2()))
            }
            Cost::Suppression => product(operands[1]).saturating_add(results.saturating_mul(last_size(1))),
        }
    }

    /// Whether it reads only as many elements as it writes, however large operand 0 is.
    pub fn reads_only_what_it_picks(&self) -> bool {
        matches!(self.properties().cost, Cost::Gather)
    }

    /// Whether it slides a window, attends or compares boxes, and so may take time that is quadratic in the size of its operands.
    pub(crate) fn may_be_quadratic(&self) -> bool {
        matches!(self.properties().cost, Cost::Attention | Cost::Conv { .. } | Cost::Pool { .. } | Cost::Suppression)
    }
}
