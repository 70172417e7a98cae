//! Determinants and inverses, by Gaussian elimination. Each column is cleared by the largest pivot that is left in it.

use oarlock_ir::Op;

use super::{Prepared, kernel};
use crate::Request;
use crate::halt::Halt;

/// The work on each matrix of a batch.
#[derive(Clone, Copy)]
pub struct Elimination {
    /// The rows of a matrix.
    pub size: usize,
    inverts: bool,
}

/// Takes a multiple of one row from another.
#[inline(always)]
fn subtract(row: &mut [f64], factor: f64, other: &[f64]) {
    row.iter_mut().zip(other).for_each(|(element, other)| *element -= factor * other);
}

impl Elimination {
    pub fn new(request: &Request<'_>) -> Self {
        let x = request.operands[0].layout;
        Self { size: x.shape[x.rank() - 1], inverts: *request.op == Op::Inverse }
    }

    /// The elements of one matrix's result.
    pub fn result_length(self) -> usize {
        if self.inverts { self.size * self.size } else { 1 }
    }

    /// The elements of a row while it is worked on. For an inverse, a row of the identity lies beside it.
    #[inline(always)]
    fn width(self) -> usize {
        if self.inverts { 2 * self.size } else { self.size }
    }

    /// The elements of the room that [`run`](Self::run) needs.
    pub fn room_length(self) -> usize {
        self.size.saturating_mul(self.width())
    }

    #[inline(always)]
    pub fn run(self, matrix: &[f64], room: &mut [f64], result: &mut [f64], halt: Halt<'_>) {
        let size = self.size;
        let width = self.width();
        for row in 0..size {
            for (column, element) in room[row * width..][..width].iter_mut().enumerate() {
                *element = if column < size { matrix[row * size + column] } else { f64::from(column == size + row) };
            }
        }
        let determinant = self.clear_below(room, halt);
        if !self.inverts {
            result[0] = determinant;
            return;
        }
        for row in self.until(halt).cut((0..size).rev()) {
            let (triangle, identity) = room[row * width..][..width].split_at(size);
            let (own, later) = result[row * size..].split_at_mut(size);
            own.copy_from_slice(identity);
            for (index, &factor) in triangle[row + 1..].iter().enumerate() {
                subtract(own, factor, &later[index * size..]);
            }
            own.iter_mut().for_each(|element| *element /= triangle[row]);
        }
    }

    /// A small matrix is done sooner than the deadline can be looked at.
    #[inline(always)]
    fn until(self, halt: Halt<'_>) -> Halt<'_> {
        const LEAST_SIZE: usize = 64;
        if self.size < LEAST_SIZE { Halt(None) } else { halt }
    }

    /// Makes the matrix an upper triangle, and returns its determinant. What lies below the diagonal is left as it was.
    #[inline(always)]
    fn clear_below(self, rows: &mut [f64], halt: Halt<'_>) -> f64 {
        let width = self.width();
        let mut determinant = 1.0;
        for column in self.until(halt).cut(0..self.size) {
            // The order of magnitudes is that of their bits, with NaN last.
            let magnitude = |row: &usize| rows[row * width + column].abs().to_bits();
            let best = (column..self.size).rev().max_by_key(magnitude).unwrap_or(column);
            let (own, below) = rows[column * width..].split_at_mut(width);
            if best > column {
                own.swap_with_slice(&mut below[(best - column - 1) * width..][..width]);
                determinant = -determinant;
            }
            let pivot = own[column];
            determinant *= pivot;
            for row in 0..self.size - column - 1 {
                let row = &mut below[row * width..][column..width];
                let factor = if pivot == 0.0 { 0.0 } else { row[0] / pivot };
                subtract(&mut row[1..], factor, &own[column + 1..]);
            }
        }
        determinant
    }
}

pub fn prepare(request: &Request<'_>) -> Prepared {
    let elimination = Elimination::new(request);
    let length = elimination.size * elimination.size;
    kernel(elimination.room_length().saturating_mul(size_of::<f64>()), move |call| {
        let room = call.scratch::<f64>();
        for (number, result) in
            call.halt.cut(call.output::<f64>(0).chunks_exact_mut(elimination.result_length()).enumerate())
        {
            elimination.run(&call.input::<f64>(0)[number * length..][..length], room, result, call.halt);
        }
        Ok(())
    })
}
