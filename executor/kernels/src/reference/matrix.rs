//! Products of batches of matrices, and attention with its rotations.

use oarlock_ir::{Attention, Op, SpanAttention};

use super::number::{Source, Target, Wide};
use super::reduction::softmax_lane;
use super::walk::Walk;
use super::{Prepared, kernel};
use crate::sequence::{Port, Sequence};
use crate::{Layout, Operand, Request, Sizes};

/// A walk over a batch of operands, and each one's strides between rows and between columns.
fn batch_walk<const N: usize>(batch: &[usize], layouts: [&Layout; N]) -> (Walk<N>, [[usize; 2]; N]) {
    let strides = layouts.map(|layout| layout.broadcast_strides(batch.len() + 2));
    let axes = batch.iter().enumerate().map(|(axis, &size)| (size, strides.each_ref().map(|strides| strides[axis])));
    (Walk::new(axes), strides.each_ref().map(|strides| [strides[batch.len()], strides[batch.len() + 1]]))
}

/// A vector as a matrix of one column. Any other operand is left as it is.
fn as_column(layout: &Layout) -> Layout {
    if layout.rank() == 1 { Layout::dense(layout.dtype, &[layout.shape[0], 1]) } else { layout.clone() }
}

/// A `quantize`, and then a `matmul_integer`.
pub fn multiply_quantizing(request: &Request<'_>) -> Prepared {
    let [a, b, a_zero, b_zero, a_scale] = [0, 1, 2, 3, 4].map(|operand| request.operands[operand]);
    let levels = Layout::dense(a_zero.layout.dtype, &a.layout.shape);
    let numbers = [a_scale, a_zero].map(|operand| Layout::dense(operand.layout.dtype, &[]));
    let operands = [a, Operand { layout: &numbers[0], ..a_scale }, Operand { layout: &numbers[1], ..a_zero }];
    let quantize = Request { op: &Op::Quantize, operands: &operands, results: std::slice::from_ref(&levels) };
    let operands = [Operand { layout: &levels, ..a }, b, a_zero, b_zero];
    let product = Request { op: &Op::MatMulInteger { epilogue: None }, operands: &operands, ..*request };

    let mut sequence = Sequence::default();
    let port = sequence.temporary(&levels);
    sequence.push(super::prepare(&quantize)?, [0, 4, 2].map(Port::Input), port);
    sequence.push(super::prepare(&product)?, [port, Port::Input(1), Port::Input(2), Port::Input(3)], Port::Output);
    Ok(Box::new(sequence))
}

/// `matmul`, or `matmul_integer` if there are zero points.
pub fn multiply<W: Wide>(request: &Request<'_>) -> Prepared {
    let operand = |index: usize| request.operands[index].layout;
    let a = operand(0);
    let b = as_column(operand(1));
    let result = &request.results[0];
    let has_zeros = matches!(request.op, Op::MatMulInteger { .. });
    let (a_zero, b_zero) = if has_zeros { (as_column(operand(2)), operand(3)) } else { (a.clone(), &b) };
    let rows = a.rank().checked_sub(2).map_or(1, |axis| a.shape[axis]);
    let depth = b.shape[b.rank() - 2];
    let columns = b.shape[b.rank() - 1];
    let (walk, strides) = batch_walk(&result.shape[..a.rank().max(b.rank()) - 2], [a, &b, &a_zero, b_zero]);
    let dtypes = [a.dtype, b.dtype];
    let to = result.dtype;
    kernel(3 * columns, move |call| {
        let source = |operand: usize| Source::new(call, operand, dtypes[operand % 2]);
        let mut target = Target::new(call, 0, to);
        let mut written = 0;
        let (sums, rest) = call.scratch::<W>()[..3 * columns].split_at_mut(columns);
        let (b_row, b_zeros) = rest.split_at_mut(columns);
        b_zeros.fill(W::ZERO);
        for offsets in call.halt.cut(walk.elements()) {
            if has_zeros {
                source(3).load(offsets[3], strides[3][1], b_zeros);
            }
            for row in call.halt.cut(0..rows) {
                let a_zero = if has_zeros { source(2).get(offsets[2] + row * strides[2][0]) } else { W::ZERO };
                sums.fill(W::ZERO);
                for step in 0..depth {
                    let a = source(0).get::<W>(offsets[0] + row * depth + step).minus(a_zero);
                    source(1).load(offsets[1] + step * columns, 1, b_row);
                    for ((sum, b), zero) in sums.iter_mut().zip(&*b_row).zip(&*b_zeros) {
                        *sum = sum.plus(a.times(b.minus(*zero)));
                    }
                }
                target.store(written, 1, sums);
                written += columns;
            }
        }
        Ok(())
    })
}

pub fn attention(request: &Request<'_>, attention: Attention) -> Prepared {
    let has_mask = request.operands.len() > 3;
    let layouts = [0, 1, 2, if has_mask { 3 } else { 0 }].map(|operand| request.operands[operand].layout);
    let from_back = |shape: &Sizes, axis: usize| shape[shape.len() - axis];
    let shape = &request.results[0].shape;
    // A mask may broadcast the scores, so their sizes come from the result and the values.
    let rows = from_back(shape, 2);
    let width = from_back(shape, 1);
    let depth = from_back(&layouts[0].shape, 1);
    let positions = from_back(&layouts[2].shape, 2);
    let (walk, strides) = batch_walk(&shape[..shape.len() - 2], layouts);
    kernel(positions, move |call| {
        let weights = &mut call.scratch::<f64>()[..positions];
        let mut target = call.output::<f32>(0).iter_mut();
        for offsets in call.halt.cut(walk.elements()) {
            let at = |operand: usize, row: usize, column: usize| {
                let [down, across] = strides[operand];
                f64::from(call.input::<f32>(operand)[offsets[operand] + row * down + column * across])
            };
            for row in call.halt.cut(0..rows) {
                for (key, weight) in weights.iter_mut().enumerate() {
                    let score = (0..depth).fold(0.0, |sum, step| sum + at(0, row, step) * at(1, step, key));
                    // Rounded, since a very negative mask swallows the score in `f32`.
                    let masked = score * f64::from(attention.scale) + if has_mask { at(3, row, key) } else { 0.0 };
                    *weight = f64::from(masked as f32);
                }
                softmax_lane(weights, false);
                if attention.zero_nan {
                    weights.iter_mut().filter(|weight| weight.is_nan()).for_each(|weight| *weight = 0.0);
                }
                for (column, element) in (0..width).zip(&mut target) {
                    *element = (0..positions).fold(0.0, |sum, key| sum + weights[key] * at(2, key, column)) as f32;
                }
            }
        }
        Ok(())
    })
}

pub fn span_attention(request: &Request<'_>, attention: SpanAttention) -> Prepared {
    const SPANS: usize = 3;
    const MASK: usize = 4;
    const SINKS: usize = 5;
    let given = request.operands.len();
    let layouts: [_; 6] = std::array::from_fn(|operand| request.operands[operand.min(given - 1)].layout);
    let from_back = |shape: &Sizes, axis: usize| shape[shape.len() - axis];
    let shape = &request.results[0].shape;
    let rows = from_back(shape, 2);
    let width = from_back(shape, 1);
    let depth = from_back(&layouts[0].shape, 1);
    let positions = from_back(&layouts[2].shape, 2);
    let dtypes = layouts.map(|layout| layout.dtype);
    let (walk, strides) = batch_walk(&shape[..shape.len() - 2], layouts);
    kernel(positions + 1, move |call| {
        let scratch = call.scratch::<f64>();
        let mut target = call.output::<f32>(0).iter_mut();
        for offsets in call.halt.cut(walk.elements()) {
            let place = |operand: usize, row: usize, column: usize| {
                offsets[operand] + row * strides[operand][0] + column * strides[operand][1]
            };
            let at = |operand: usize, row, column| {
                let size = dtypes[operand].size();
                dtypes[operand].read(&call.input::<u8>(operand)[place(operand, row, column) * size..][..size]).to_f64()
            };
            for row in call.halt.cut(0..rows) {
                let bound = |end| call.input::<i64>(SPANS)[place(SPANS, row, end)].clamp(0, positions as i64) as usize;
                let mut span = bound(0)..bound(1);
                // The sink comes after the keys.
                let weights = &mut scratch[..=span.len()];
                weights[span.len()] = if given > SINKS { at(SINKS, row, 0) } else { f64::NEG_INFINITY };
                for (key, weight) in span.clone().zip(weights.iter_mut()) {
                    let product = (0..depth).fold(0.0, |sum, step| sum + at(0, row, step) * at(1, step, key));
                    let mut score = product * f64::from(attention.scale);
                    if let Some(cap) = attention.cap.map(f64::from) {
                        score = cap * (score / cap).tanh();
                    }
                    // Rounded, since a very negative mask swallows the score in `f32`.
                    *weight = f64::from((score + if given > MASK { at(MASK, row, key) } else { 0.0 }) as f32);
                }
                if weights.iter().all(|&score| score == f64::NEG_INFINITY) {
                    span = 0..0;
                } else {
                    softmax_lane(weights, false);
                }
                for (column, element) in (0..width).zip(&mut target) {
                    let terms = span.clone().zip(&*weights).map(|(key, weight)| weight * at(2, key, column));
                    *element = terms.fold(0.0, |sum, term| sum + term) as f32;
                }
            }
        }
        Ok(())
    })
}

pub fn rotate(request: &Request<'_>, interleaved: bool) -> Prepared {
    let layouts = [0, 1, 2].map(|operand| request.operands[operand].layout);
    let (&width, rows) = layouts[0].shape.split_last().expect("the rule demands an axis");
    let pairs = layouts[1].shape[layouts[1].rank() - 1];
    let strides = layouts.map(|layout| layout.broadcast_strides(rows.len() + 1));
    let walk =
        Walk::new(rows.iter().enumerate().map(|(axis, &size)| (size, strides.each_ref().map(|strides| strides[axis]))));
    kernel(0, move |call| {
        let [x, cosines, sines] = [0, 1, 2].map(|operand| call.input::<f32>(operand));
        let starts = walk.rows().flat_map(|row| (0..walk.length).map(move |index| (row, index)));
        for (turned, (row, index)) in call.output::<f32>(0).chunks_exact_mut(width).zip(starts) {
            let [at, cosines_at, sines_at] = walk.along(row, index);
            turned.copy_from_slice(&x[at..][..width]);
            for pair in 0..pairs {
                let [first, second] = if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pairs + pair] };
                let [cosine, sine] = [cosines[cosines_at + pair], sines[sines_at + pair]];
                turned[first] = cosine * x[at + first] - sine * x[at + second];
                turned[second] = sine * x[at + first] + cosine * x[at + second];
            }
        }
        Ok(())
    })
}
