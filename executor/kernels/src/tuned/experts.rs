//! The products of a mixture of experts, by the ordinary kernels of products.
//!
//! The pairs of a token and a choice are sorted by expert, with a counting sort. Each expert's rows are then copied
//! together, multiplied at once, and copied to their places in the result. So an expert's weights are read once for up to
//! [`MOST_ROWS`] tokens, and not at all if no token has chosen it. The threads share each product in turn.
//!
//! How many rows an expert gets is known only in a run, but a kernel is prepared for one shape. So there are kernels for
//! several [heights](HEIGHTS), and a group of rows is filled up with zeros to the next.

use super::packing::Packing;
use super::simd::LINE_BYTES;
use crate::experts::{Experts, Stack};
use crate::{Bytes, Call, Error, Kernel, Machine, Request};

/// A product this tall is bound by arithmetic, so a taller one would only need more scratch space.
const MOST_ROWS: usize = 144;
/// Each is about a quarter above the last, so about a tenth of the rows are padding.
const HEIGHTS: [usize; 18] = [1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 30, 36, 48, 60, 72, 96, 120];

struct Product {
    height: usize,
    kernel: Box<dyn Kernel>,
}

struct Grouped {
    experts: Experts,
    /// From the lowest to the tallest.
    products: Vec<Product>,
    /// The bytes of scratch space for the end of each expert's pairs, the sorted pairs, a group's rows, its results, and
    /// the product's own needs.
    areas: [usize; 5],
}

/// With a `packing`, the experts' weights follow one another in that layout.
pub fn prepare(machine: &Machine, request: &Request<'_>, packing: Option<Packing>) -> Result<Box<dyn Kernel>, Error> {
    let mut experts = Experts::new(request);
    let each = packing.map(Packing::of_one_expert);
    if let Some(each) = each {
        let packed = Stack { stride: each.expert_stride(), length: each.bytes() };
        // A product finds all that the layout holds in its operand 1.
        experts.stacks[..each.operand_count()].fill(None);
        experts.stacks[0] = Some(packed);
    }
    let tallest = experts.tokens.min(MOST_ROWS);
    let mut products = Vec::new();
    for height in HEIGHTS.into_iter().filter(|&height| height < tallest).chain([tallest]) {
        let kernel = experts.product(request, height, |request| super::prepare(machine, request, each))?;
        products.push(Product { height, kernel });
    }
    let areas = [
        experts.count.saturating_mul(size_of::<usize>()),
        experts.pairs * size_of::<usize>(),
        tallest * experts.depth * size_of::<f32>(),
        tallest * experts.columns * size_of::<f32>(),
        products.iter().map(|product| product.kernel.scratch()).max().unwrap_or(0),
    ];
    let areas = areas.map(|bytes| bytes.min(isize::MAX as usize).next_multiple_of(LINE_BYTES));
    Ok(Box::new(Grouped { experts, products, areas }))
}

/// Copies a row.
///
/// # Safety
/// The source must be readable, and nothing else may use the target, which lies apart from it.
unsafe fn copy_row(source: Bytes, target: Bytes) {
    assert_eq!(source.length, target.length, "rows differ in length");
    // SAFETY: the caller vouches for both ranges, which are of one length.
    unsafe { std::ptr::copy_nonoverlapping(source.start, target.start, source.length) };
}

impl Grouped {
    /// Lists the pairs expert by expert, and notes where each expert's end.
    fn sort(&self, choices: &[i64], ends: &mut [usize], sorted: &mut [usize]) -> Result<(), Error> {
        ends.fill(0);
        for &choice in choices {
            ends[self.experts.chosen(choice)?] += 1;
        }
        // Each count becomes its expert's start, which then moves on with every pair.
        let mut start = 0;
        for end in ends.iter_mut() {
            start += std::mem::replace(end, start);
        }
        for (pair, &choice) in choices.iter().enumerate() {
            let end = &mut ends[choice as usize];
            sorted[*end] = pair;
            *end += 1;
        }
        Ok(())
    }

    /// Computes the results of some pairs that have chosen one expert. They are no more than the tallest product's rows.
    fn multiply(&self, call: &Call<'_>, expert: usize, pairs: &[usize]) -> Result<(), Error> {
        let experts = &self.experts;
        let product = &self.products[self.products.partition_point(|product| product.height < pairs.len())];
        let [_, _, rows, results, scratch] = call.scratch.split(self.areas);
        let run = |rows: Bytes, results: Bytes| {
            let inputs = experts.inputs(call.inputs, expert, rows);
            let outputs = [results];
            // SAFETY: these are parts of this call's own ranges, in the layouts that the product was prepared for, and the
            // results lie apart from the rest.
            product.kernel.run(&unsafe { call.on(&inputs, &outputs, scratch.part(0, product.kernel.scratch())) })
        };
        if let &[pair] = pairs {
            return run(experts.row(call.inputs[0], pair), experts.result_row(call.outputs[0], pair));
        }

        let row_bytes = experts.depth * size_of::<f32>();
        for (place, &pair) in pairs.iter().enumerate() {
            // SAFETY: an input is readable, and this area of the scratch space is used by nothing else.
            unsafe { copy_row(experts.row(call.inputs[0], pair), rows.part(place * row_bytes, row_bytes)) };
        }
        // SAFETY: the rest of that area is as unused. Its old bytes could be subnormal numbers, which are slow.
        unsafe { rows.elements_mut::<u8>(pairs.len() * row_bytes..product.height * row_bytes) }.fill(0);
        let result_bytes = product.height * experts.columns * size_of::<f32>();
        run(rows.part(0, product.height * row_bytes), results.part(0, result_bytes))?;
        for (place, &pair) in pairs.iter().enumerate() {
            // SAFETY: the product has finished with the scratch space, and the result is this call's alone.
            unsafe { copy_row(experts.result_row(results, place), experts.result_row(call.outputs[0], pair)) };
        }
        Ok(())
    }
}

impl Kernel for Grouped {
    fn scratch(&self) -> usize {
        self.areas.into_iter().fold(0, usize::saturating_add)
    }

    fn chunks(&self) -> usize {
        self.products.iter().map(|product| product.kernel.chunks()).max().unwrap_or(1)
    }

    fn is_reference(&self) -> bool {
        self.products.iter().any(|product| product.kernel.is_reference())
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let [ends, sorted, ..] = call.scratch.split(self.areas);
        // SAFETY: the scratch space is the call's own, and `multiply` leaves this area alone.
        let ends = unsafe { ends.elements_mut(0..self.experts.count) };
        // SAFETY: `multiply` leaves this area of the call's scratch space alone too.
        let sorted = unsafe { sorted.elements_mut(0..self.experts.pairs) };
        self.sort(call.input(self.experts.choices), ends, sorted)?;
        let mut start = 0;
        for (expert, &end) in ends.iter().enumerate() {
            for pairs in call.halt.cut(sorted[start..end].chunks(self.experts.tokens.min(MOST_ROWS))) {
                self.multiply(call, expert, pairs)?;
            }
            start = end;
        }
        Ok(())
    }
}
