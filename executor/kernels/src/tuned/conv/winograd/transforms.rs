//! Toom-Cook transforms along one axis, at 0, infinity and a few pairs of opposite points.
//!
//! A filter is read as a polynomial, whose value at each point is one slot. Inputs are transformed by the transpose of
//! Lagrange's interpolation, and the slots' products come back by the transpose of evaluation.
//!
//! With `n` points, `m` outputs of a filter of `n + 1 - m` taps take `n` multiplications. Slot 0 is the point 0, the
//! pairs follow, and the last slot is infinity. One point stands for an axis that is not transformed.

use crate::tuned::simd::Simd;

/// More points would save more multiplications, and lose too many digits.
pub const MOST_POINTS: usize = 8;
/// With more taps, too few outputs would be left of [`MOST_POINTS`] to pay for the transforms.
pub const MOST_STRETCH_TAPS: usize = 5;

/// The positive point of each pair. Points near 1 on both sides keep the rounding error low.
const fn pairs(points: usize) -> &'static [f64] {
    match points {
        6 => &[0.625, 1.5],
        8 => &[0.5, 1.0, 2.0],
        _ => &[],
    }
}

/// The coefficients, in `y`, of the product of `y - p^2` over every pair but number `skipped`.
const fn vanishing(points: usize, skipped: Option<usize>) -> [f32; 4] {
    let pairs = pairs(points);
    let mut terms = [1.0_f64, 0.0, 0.0, 0.0];
    let mut pair = 0;
    while pair < pairs.len() {
        if !matches!(skipped, Some(skipped) if skipped == pair) {
            let root = pairs[pair] * pairs[pair];
            terms =
                [-root * terms[0], terms[0] - root * terms[1], terms[1] - root * terms[2], terms[2] - root * terms[3]];
        }
        pair += 1;
    }
    [terms[0] as f32, terms[1] as f32, terms[2] as f32, terms[3] as f32]
}

/// The point of a slot other than the last.
fn finite_point(points: usize, slot: usize) -> f64 {
    match slot {
        0 => 0.0,
        _ if slot % 2 == 1 => pairs(points)[slot / 2],
        _ => -pairs(points)[slot / 2 - 1],
    }
}

/// What a slot of a filter is divided by, so that transforming the inputs needs no division.
fn divisor(points: usize, slot: usize) -> f64 {
    let others = (0..points - 1).filter(|&other| other != slot);
    others.map(|other| finite_point(points, slot) - finite_point(points, other)).product()
}

/// For each slot, the weight in it of each of `taps` taps.
pub fn filter_matrix(points: usize, taps: usize) -> [[f32; MOST_STRETCH_TAPS]; MOST_POINTS] {
    let mut matrix = [[0.0; MOST_STRETCH_TAPS]; MOST_POINTS];
    for (slot, row) in matrix[..points - 1].iter_mut().enumerate() {
        for (tap, weight) in row[..taps].iter_mut().enumerate() {
            *weight = (finite_point(points, slot).powi(tap as i32) / divisor(points, slot)) as f32;
        }
    }
    matrix[points - 1][taps - 1] = 1.0;
    matrix
}

/// Undoes [`filter_matrix`] by Lagrange's interpolation, from as many slots as there are taps.
pub struct TapMatrix {
    /// The slots that are read: the first few, and that of infinity.
    pub slots: [usize; MOST_STRETCH_TAPS],
    /// For each of those, its weight in each tap.
    pub factors: [[f32; MOST_STRETCH_TAPS]; MOST_STRETCH_TAPS],
    /// For each of those, the largest magnitude of its weights.
    pub gains: [f32; MOST_STRETCH_TAPS],
}

impl TapMatrix {
    pub fn new(points: usize, taps: usize) -> Self {
        let finite_slots = taps - 1;
        let mut matrix = Self { slots: [points - 1; _], factors: [[0.0; _]; _], gains: [0.0; _] };
        for index in 0..taps {
            // The polynomial that is zero at the other finite points. That of infinity has 1 as its last coefficient.
            let mut coefficients = [0.0; MOST_STRETCH_TAPS];
            coefficients[0] = 1.0;
            let mut scale = 1.0;
            if index < finite_slots {
                matrix.slots[index] = index;
                scale = divisor(points, index);
            }
            for other in (0..finite_slots).filter(|&other| other != index) {
                let root = finite_point(points, other);
                for power in (0..taps).rev() {
                    let lower = if power == 0 { 0.0 } else { coefficients[power - 1] };
                    coefficients[power] = lower - root * coefficients[power];
                }
                if index < finite_slots {
                    scale /= finite_point(points, index) - root;
                }
            }
            matrix.factors[index] = coefficients.map(|coefficient| (coefficient * scale) as f32);
            matrix.gains[index] = matrix.factors[index].iter().fold(0.0, |most, factor| factor.abs().max(most));
        }
        matrix
    }
}

/// The sum of every second input from `first` on, by coefficients of which number `degree` is 1.
#[inline(always)]
fn alternate<S: Simd, const POINTS: usize>(
    s: S,
    inputs: &[S::Vector; POINTS],
    first: usize,
    coefficients: [f32; 4],
    degree: usize,
) -> S::Vector {
    let mut sum = inputs[first + 2 * degree];
    for power in 0..degree {
        sum = s.mul_add(inputs[first + 2 * power], s.splat(coefficients[power]), sum);
    }
    sum
}

/// From inputs to slots. Opposite points share the sums of their even and of their odd powers.
#[inline(always)]
pub fn forward<S: Simd, const POINTS: usize>(s: S, inputs: [S::Vector; POINTS]) -> [S::Vector; POINTS] {
    let pairs = const { pairs(POINTS) };
    let mut slots = inputs;
    if POINTS > 1 {
        let all = const { vanishing(POINTS, None) };
        let others = const { [vanishing(POINTS, Some(0)), vanishing(POINTS, Some(1)), vanishing(POINTS, Some(2))] };
        slots[0] = alternate(s, &inputs, 0, all, pairs.len());
        slots[POINTS - 1] = alternate(s, &inputs, 1, all, pairs.len());
        for pair in 0..pairs.len() {
            let even = alternate(s, &inputs, 2, others[pair], pairs.len() - 1);
            let odd = alternate(s, &inputs, 1, others[pair], pairs.len() - 1);
            slots[1 + 2 * pair] = s.mul_add(odd, s.splat(pairs[pair] as f32), even);
            slots[2 + 2 * pair] = s.mul_add(odd, s.splat(-pairs[pair] as f32), even);
        }
    }
    slots
}

/// From slots to outputs. Output `k` is the sum of the slots, each by the `k`-th power of its point. Only the first has
/// the point 0, and only the last has infinity.
#[inline(always)]
pub fn inverse<S: Simd, const POINTS: usize, const OUTPUTS: usize>(
    s: S,
    slots: [S::Vector; POINTS],
) -> [S::Vector; OUTPUTS] {
    let pairs = const { pairs(POINTS) };
    let mut outputs = [slots[0]; OUTPUTS];
    for pair in 0..pairs.len() {
        let plus = slots[1 + 2 * pair];
        let minus = slots[2 + 2 * pair];
        let by_parity = [s.add(plus, minus), s.sub(plus, minus)];
        let mut power = 1.0;
        for (index, output) in outputs.iter_mut().enumerate() {
            let part = by_parity[index % 2];
            *output = if pair == 0 && index + 1 == OUTPUTS {
                s.mul_add(part, s.splat(power as f32), slots[POINTS - 1])
            } else if pair == 0 && index > 0 {
                s.mul(part, s.splat(power as f32))
            } else if power == 1.0 {
                s.add(part, *output)
            } else {
                s.mul_add(part, s.splat(power as f32), *output)
            };
            power *= pairs[pair];
        }
    }
    outputs
}
