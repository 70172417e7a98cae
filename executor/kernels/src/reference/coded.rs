//! Products with a matrix that is given as codes, scales and zero points, and lookups of its columns.

use oarlock_ir::{CodeBits, DType, Op, geometry};

use super::{Prepared, kernel, out_of_range};
use crate::{Call, Error, Request};

/// The most elements of a row that are rounded to steps of one size.
pub const MOST_GROUP: usize = 32;
/// The steps of a group's largest element.
pub const MOST_STEPS: f32 = 127.0;
/// 2^-120. The steps of a smaller group would have no reciprocal, so it is rounded to zeros.
pub const LEAST_LARGEST: f32 = f32::from_bits(7 << 23);

/// How many elements of a row are rounded together, for weights with runs of this length.
#[inline]
pub fn group_length(run: usize) -> usize {
    MOST_GROUP.min(1 << run.trailing_zeros())
}

/// The column that each index names, of so many.
pub fn picked_columns(indices: &[u8], dtype: DType, columns: usize) -> impl Iterator<Item = Result<usize, Error>> {
    indices.chunks_exact(dtype.size()).map(move |bytes| {
        let index = dtype.read(bytes).to_i64();
        // An unsigned index that looks negative is too large, and does not count from the end.
        let has_wrapped = index < 0 && dtype == DType::U64;
        match geometry::index(index, columns) {
            Some(column) if !has_wrapped => Ok(column),
            _ => Err(out_of_range(dtype, index, 0, columns)),
        }
    })
}

/// The matrix that operands 1 to 3 stand for.
struct Matrix {
    bits: CodeBits,
    columns: usize,
    column_bytes: usize,
    run: usize,
    has_many_zeros: bool,
}

impl Matrix {
    fn new(request: &Request<'_>) -> Self {
        let bits = request.op.code_bits().expect("the operation has coded weights");
        let shape = &request.operands[1].layout.shape;
        Self {
            bits,
            columns: shape[0],
            column_bytes: shape[1] * shape[2],
            run: shape[2] * bits.per_byte(),
            has_many_zeros: request.operands[3].layout.rank() > 0,
        }
    }

    /// The weights of one column, as deep as its runs go.
    fn column<'a>(&'a self, call: &Call<'a>, column: usize) -> impl Iterator<Item = f32> + 'a {
        let codes = &call.input::<u8>(1)[column * self.column_bytes..][..self.column_bytes];
        let scales = call.input::<f32>(2);
        let zeros = call.input::<f32>(3);
        (0..codes.len() * self.bits.per_byte()).map(move |depth| {
            let code =
                if self.bits == CodeBits::Four { codes[depth / 2] >> (4 * (depth % 2)) & 0xf } else { codes[depth] };
            let at = depth / self.run * self.columns + column;
            (f32::from(code) - zeros[if self.has_many_zeros { at } else { 0 }]) * scales[at]
        })
    }
}

/// Rounds each element to a whole number of steps.
fn round_group(group: &mut [f32]) {
    let largest = group.iter().fold(0.0_f32, |largest, x| largest.max(x.abs()));
    if !group.iter().all(|x| x.is_finite()) {
        group.fill(f32::NAN);
    } else if largest < LEAST_LARGEST {
        group.fill(0.0);
    } else {
        for x in group {
            *x = (*x * (MOST_STEPS / largest)).round_ties_even() * (largest / MOST_STEPS);
        }
    }
}

pub fn multiply(request: &Request<'_>) -> Prepared {
    let matrix = Matrix::new(request);
    let a = request.operands[0].layout;
    let depth = a.shape[a.rank() - 1];
    let is_rounded = matches!(request.op, Op::MatMulRounded { .. });
    kernel(depth * size_of::<f32>(), move |call| {
        let row = &mut call.scratch::<f32>()[..depth];
        for (number, results) in call.output::<f32>(0).chunks_exact_mut(matrix.columns).enumerate() {
            row.copy_from_slice(&call.input::<f32>(0)[number * depth..][..depth]);
            if is_rounded {
                row.chunks_mut(group_length(matrix.run)).for_each(round_group);
            }
            for (column, result) in call.halt.cut(results.iter_mut().enumerate()) {
                let terms =
                    row.iter().zip(matrix.column(call, column)).map(|(&x, weight)| f64::from(x) * f64::from(weight));
                *result = terms.fold(0.0, |sum, term| sum + term) as f32;
            }
        }
        Ok(())
    })
}

pub fn gather(request: &Request<'_>) -> Prepared {
    let matrix = Matrix::new(request);
    let index_type = request.operands[0].layout.dtype;
    let depth = matrix.column_bytes * matrix.bits.per_byte();
    kernel(0, move |call| {
        let picked = picked_columns(call.input(0), index_type, matrix.columns);
        for (row, column) in call.output::<f32>(0).chunks_exact_mut(depth).zip(picked) {
            row.iter_mut().zip(matrix.column(call, column?)).for_each(|(slot, weight)| *slot = weight);
        }
        Ok(())
    })
}
