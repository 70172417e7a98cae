//! Vector versions of the transcendental functions. The polynomials are weighted minimax fits, and the tests hold
//! each function to its stated error.

use std::f32::consts::{FRAC_1_PI, FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, LOG2_E, PI};

use super::simd::Arithmetic;

#[inline(always)]
fn polynomial<S: Arithmetic, const N: usize>(s: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let mut sum = s.splat(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = s.mul_add(sum, x, s.splat(coefficients[power]));
    }
    sum
}

#[inline(always)]
pub fn abs<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    s.and(x, s.splat(f32::from_bits(0x7fff_ffff)))
}

#[inline(always)]
pub fn neg<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    s.xor(x, s.splat(-0.0))
}

/// The larger, and NaN if either is.
#[inline(always)]
pub fn max<S: Arithmetic>(s: S, a: S::Vector, b: S::Vector) -> S::Vector {
    s.if_equal(a, a, s.at_least(a, b), a)
}

/// The smaller, and NaN if either is.
#[inline(always)]
pub fn min<S: Arithmetic>(s: S, a: S::Vector, b: S::Vector) -> S::Vector {
    s.if_equal(a, a, s.at_most(a, b), a)
}

#[inline(always)]
pub fn prelu<S: Arithmetic>(s: S, x: S::Vector, slope: S::Vector) -> S::Vector {
    s.if_less(x, s.splat(0.0), s.mul(x, slope), x)
}

#[inline(always)]
pub fn hard_swish<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    let gate = s.mul_add(x, s.splat(1.0 / 6.0), s.splat(0.5));
    s.mul(x, s.at_most(s.splat(1.0), s.at_least(s.splat(0.0), gate)))
}

/// Adding this to a magnitude below 2^22 rounds it to the nearest even integer, which then stands in the sum's low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;
/// From here down, the steps of `exp` would be subnormal, which slows some processors down a hundredfold.
const LEAST_NORMAL_EXPONENT: f32 = -86.6;
/// Below this, `exp` rounds to 0.
const LEAST_EXPONENT: f32 = -104.0;
/// From before here on, `exp` is infinite.
const MOST_EXPONENT: f32 = 89.0;

/// `exp(x) * 2^shift`, as `2^n * exp(r)` with a small `r`. It must lie from `exp(LEAST_NORMAL_EXPONENT)` to
/// `exp(MOST_EXPONENT)`.
#[inline(always)]
fn exp_shifted<S: Arithmetic>(s: S, x: S::Vector, shift: S::Vector) -> S::Vector {
    // `ln(2)` in two parts, the first of which times `n` is exact.
    const PARTS: [f32; 2] = [0.693_145_75, 1.428_606_8e-6];
    // This leaves the exponent field of 2^(n - 1) in the low bits. With 2^n, the largest results would overflow.
    let rounder = s.add(s.splat(ROUNDER + 126.0), shift);
    let rounded = s.mul_add(x, s.splat(LOG2_E), rounder);
    let n = s.sub(rounded, rounder);
    let r = s.mul_add(n, s.splat(-PARTS[1]), s.mul_add(n, s.splat(-PARTS[0]), x));
    let doubled = polynomial(s, r, [2.0, 2.0, 0.999_999_9, 0.333_330_42, 0.083_336_78, 0.016_737_476, 0.002_762_914]);
    s.mul(doubled, s.shift_into_exponent(rounded))
}

/// `exp(x)` for `x` from [`LEAST_NORMAL_EXPONENT`] to [`MOST_EXPONENT`].
#[inline(always)]
fn exp_in_range<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    exp_shifted(s, x, s.splat(0.0))
}

/// `exp(x)` for a softmax, where `x` is at most 0 and the largest term is 1. Terms too small to change the sum are 0.
#[inline(always)]
pub fn exp_flushed<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    let least = s.splat(LEAST_NORMAL_EXPONENT);
    s.if_less(x, least, s.splat(0.0), exp_in_range(s, s.at_least(least, x)))
}

/// `exp(x)`, down to the smallest subnormal number. Tiny results are computed 2^64 times too large and then scaled down,
/// so only a result that really is subnormal takes a slow step. A mask's minus infinity does not.
#[inline(always)]
pub fn exp<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    const SHIFT: u32 = 64;
    let normal = s.splat(LEAST_NORMAL_EXPONENT);
    let least = s.splat(LEAST_EXPONENT);
    let shift = s.if_less(x, normal, s.splat(SHIFT as f32), s.splat(0.0));
    let scale = s.if_less(x, normal, s.splat(1.0 / (1_u128 << SHIFT) as f32), s.splat(1.0));
    let bounded = s.at_least(least, s.at_most(s.splat(MOST_EXPONENT), x));
    s.mul(exp_shifted(s, bounded, shift), s.if_less(x, least, s.splat(0.0), scale))
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
fn gated<S: Arithmetic>(s: S, numerator: S::Vector, x: S::Vector) -> S::Vector {
    let exponent = s.at_least(s.splat(LEAST_NORMAL_EXPONENT), s.at_most(s.splat(MOST_EXPONENT), neg(s, x)));
    s.div(numerator, s.add(s.splat(1.0), exp_in_range(s, exponent)))
}

#[inline(always)]
pub fn sigmoid<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    gated(s, s.splat(1.0), x)
}

#[inline(always)]
pub fn silu<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    gated(s, x, x)
}

#[inline(always)]
pub fn gelu_tanh<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    let slope = 2.0 * FRAC_2_PI.sqrt();
    gated(s, x, s.mul(x, s.mul_add(s.mul(x, x), s.splat(0.044715 * slope), s.splat(slope))))
}

/// From this magnitude on, [`sine`] and [`tangent`] are not accurate.
pub const MOST_ANGLE: f32 = 4096.0;
/// Pi in parts. The first three have 12 bits, so their products with a number of quarter turns are exact.
const PI_PARTS: [f32; 4] = [3.140_625, 0.000_967_502_6, 1.509_906_7e-7, 5.126_688e-12];

/// The sine or the cosine, as that of what is left beyond the nearest zero.
#[inline(always)]
pub fn sine<S: Arithmetic>(s: S, x: S::Vector, cosine: bool) -> S::Vector {
    const RATIO: [f32; 6] = [1.0, -0.166_666_67, 0.008_333_331, -0.000_198_408_6, 2.752_499_5e-6, -2.388_237_2e-8];
    let offset = s.splat(if cosine { -0.5 } else { 0.0 });
    let whole = round_small(s, s.mul_add(x, s.splat(FRAC_1_PI), neg(s, offset)));
    let half_turns = s.add(whole, offset);
    let mut rest = x;
    for part in PI_PARTS {
        rest = s.mul_add(half_turns, s.splat(-part), rest);
    }
    let parity = abs(s, s.mul_add(round_small(s, s.mul(whole, s.splat(0.5))), s.splat(-2.0), whole));
    let rest = s.mul(rest, s.mul_add(parity, s.splat(-2.0), s.splat(1.0)));
    s.at_most(s.splat(1.0), s.at_least(s.splat(-1.0), s.mul(rest, polynomial(s, s.mul(rest, rest), RATIO))))
}

/// `x + x³ p(x²)`, where `square` is `x²`.
#[inline(always)]
fn odd_series<S: Arithmetic, const N: usize>(s: S, x: S::Vector, square: S::Vector, p: [f32; N]) -> S::Vector {
    s.mul_add(s.mul(x, square), polynomial(s, square, p), x)
}

/// The tangent, from that of what is left beyond the nearest quarter turn.
#[inline(always)]
pub fn tangent<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    const HIGHER: [f32; 6] = [0.333_331_5, 0.133_389_73, 0.053_396_7, 0.024_483_09, 0.003_033_588_2, 0.009_437_286];
    let half_turns = s.mul(round_small(s, s.mul(x, s.splat(FRAC_2_PI))), s.splat(0.5));
    let mut rest = x;
    for part in PI_PARTS {
        rest = s.mul_add(half_turns, s.splat(-part), rest);
    }
    let near = odd_series(s, rest, s.mul(rest, rest), HIGHER);
    s.if_equal(half_turns, round_small(s, half_turns), near, s.div(s.splat(-1.0), near))
}

/// The arcsine or the arccosine. Beyond a half, both follow from `acos(x) = 2 asin(sqrt((1 - x) / 2))`.
#[inline(always)]
pub fn arcsine<S: Arithmetic>(s: S, x: S::Vector, cosine: bool) -> S::Vector {
    const HIGHER: [f32; 5] = [0.166_667_54, 0.074_952_416, 0.045_477_107, 0.024_147_557, 0.042_218_644];
    let size = abs(s, x);
    let half = s.splat(0.5);
    let square = s.if_less(size, half, s.mul(size, size), s.mul_add(size, s.splat(-0.5), half));
    let angle = signed(s, odd_series(s, s.if_less(size, half, size, s.sqrt(square)), square, HIGHER), x);
    if cosine {
        let end = s.if_less(x, s.splat(0.0), s.splat(PI), s.splat(0.0));
        s.if_less(size, half, s.sub(s.splat(FRAC_PI_2), angle), s.mul_add(angle, s.splat(2.0), end))
    } else {
        s.if_less(size, half, angle, s.mul_add(angle, s.splat(-2.0), signed(s, s.splat(FRAC_PI_2), x)))
    }
}

/// The arctangent. Beyond 1, it is what that of the reciprocal leaves of a quarter turn.
#[inline(always)]
pub fn arctangent<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    const HIGHER: [f32; 8] = [
        -0.333_331_53,
        0.199_937_73,
        -0.142_110_51,
        0.106_659_904,
        -0.075_521_83,
        0.043_211_48,
        -0.016_367_689,
        0.002_920_631,
    ];
    let size = abs(s, x);
    let one = s.splat(1.0);
    let ratio = s.div(s.at_most(one, size), s.at_least(one, size));
    let angle = odd_series(s, ratio, s.mul(ratio, ratio), HIGHER);
    signed(s, s.if_less(one, size, s.sub(s.splat(FRAC_PI_2), angle), angle), x)
}

/// The nearest integer, to a magnitude below 2^22.
#[inline(always)]
fn round_small<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    s.sub(s.add(x, s.splat(ROUNDER)), s.splat(ROUNDER))
}

/// Gives a magnitude the sign of `x`.
#[inline(always)]
fn signed<S: Arithmetic>(s: S, magnitude: S::Vector, x: S::Vector) -> S::Vector {
    s.xor(magnitude, s.and(x, s.splat(-0.0)))
}

/// `e / (e + 2)`, where `e` is `exp(2x) - 1`. That is worked out without adding the 1, so nothing cancels near 0.
#[inline(always)]
pub fn tanh<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    // `(exp(r) - 1 - r) / r²`.
    const HIGHER: [f32; 5] = [0.499_999_97, 0.166_665_43, 0.041_667_2, 0.008_366_538, 0.001_388_251_8];
    // From 10 on, the result rounds to 1.
    let size = s.at_most(s.splat(10.0), abs(s, x));
    let doubled = s.add(size, size);
    // This leaves the exponent field of 2^n in the low bits.
    let rounder = s.splat(ROUNDER + 127.0);
    let rounded = s.mul_add(doubled, s.splat(LOG2_E), rounder);
    // The error of `n ln(2)` grows with `n`, but the result's slope falls much faster.
    let r = s.mul_add(s.sub(rounded, rounder), s.splat(-LN_2), doubled);
    let excess = s.mul_add(s.mul(r, r), polynomial(s, r, HIGHER), r);
    let scale = s.shift_into_exponent(rounded);
    let e = s.mul_add(scale, excess, s.sub(scale, s.splat(1.0)));
    signed(s, s.div(e, s.add(e, s.splat(2.0))), x)
}

#[inline(always)]
pub fn erf<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    const NEAR: [f32; 7] =
        [FRAC_2_SQRT_PI, -0.376_126_26, 0.112_835_854, -0.026_853_811, 0.005_188_326, -0.000_801_017_6, 7.853_8e-5];
    // The logarithm of `1 - erf`.
    const FAR: [f32; 7] =
        [-0.000_733_628_8, -1.125_459_2, -0.640_916_1, -0.100_642_644, 0.020_630_874, -0.002_639_002, 0.000_154_231_31];
    let one = s.splat(1.0);
    // From 4 on, the result rounds to 1.
    let size = s.at_most(s.splat(4.0), abs(s, x));
    let near = s.mul(size, polynomial(s, s.mul(size, size), NEAR));
    let far = s.sub(one, exp_in_range(s, polynomial(s, size, FAR)));
    signed(s, s.if_less(size, one, near, far), x)
}

/// `max(x, 0) - |x| * tail(|x|)`, where `tail` is the normal distribution's.
#[inline(always)]
pub fn gelu<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    // The logarithm of the tail. Beyond 6 the tail is below 1e-9, and counts as 0.
    const TAIL: [f32; 7] =
        [-LN_2 + 3.6e-7, -0.797_903_4, -0.318_153_02, -0.036_811_024, 0.005_468_13, -0.000_494_705_8, 1.884_755_3e-5];
    let zero = s.splat(0.0);
    let size = abs(s, x);
    let size = s.if_less(size, s.splat(6.0), size, zero);
    s.sub(s.at_least(zero, x), s.mul(size, exp_in_range(s, polynomial(s, size, TAIL))))
}
