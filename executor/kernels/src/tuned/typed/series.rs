//! Transcendental functions of `f32` and `f64`, without branches or calls.
//!
//! Each brings its argument near 0 by an exact identity, and there sums as many terms of a Taylor series as the type's
//! precision needs. The tests hold each to its stated error.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, FRAC_PI_4, LOG2_E, SQRT_2};
use std::ops::{Add, Div, Mul, Neg, Sub};

use oarlock_ir::UnaryOp;

use super::Width;
use super::number::Number;

/// About how long one of these functions takes for an `f64`.
pub const PICOSECONDS: usize = 2000;

/// `ln(2)` in two parts. The first has few bits, so its product with an exponent is exact.
const LN_2_PARTS: [f64; 2] = [0.693_145_751_953_125, 1.428_606_820_309_417_3e-6];

/// A float, with what the series need to know of its format.
pub trait Real:
    Number + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    /// After so many terms, the next is below a tenth of the last bit over each series' range.
    const EXP_TERMS: usize;
    const LOG_TERMS: usize;
    const ATAN_TERMS: usize;
    /// Beyond this magnitude, `exp` is 0 or infinite.
    const EXP_LIMIT: Self;
    const MIN_POSITIVE: Self;

    fn of(value: f64) -> Self;
    fn sqrt(self) -> Self;
    fn copysign(self, sign: Self) -> Self;
    /// The nearest integer to a number of a few thousands at most.
    fn round_small(self) -> Self;
    /// `2^self`, for an integer that is the exponent of a normal number.
    fn power_of_two(self) -> Self;
    /// A positive normal number in parts.
    fn split(self) -> Parts<Self>;
}

/// The number `significand * 2^exponent`, whose significand lies from `sqrt(1/2)` to `sqrt(2)`.
pub struct Parts<T> {
    significand: T,
    exponent: T,
}

macro_rules! real {
    ($float:ty, $bits:ty, exp: $exp:literal, log: $log:literal, atan: $atan:literal, exp_limit: $limit:literal) => {
        const _: () = {
            const FRACTION_BITS: u32 = <$float>::MANTISSA_DIGITS - 1;
            const BIAS: $bits = <$float>::MAX_EXP as $bits - 1;
            /// Adding this rounds a small number to an integer, which then stands in the sum's low bits.
            const ROUNDER: $float = ((3 as $bits) << (FRACTION_BITS - 1)) as $float;

            impl Real for $float {
                const EXP_TERMS: usize = $exp;
                const LOG_TERMS: usize = $log;
                const ATAN_TERMS: usize = $atan;
                const EXP_LIMIT: Self = $limit;
                const MIN_POSITIVE: Self = Self::MIN_POSITIVE;

                #[inline(always)]
                fn of(value: f64) -> Self {
                    value as Self
                }

                #[inline(always)]
                fn sqrt(self) -> Self {
                    self.sqrt()
                }

                #[inline(always)]
                fn copysign(self, sign: Self) -> Self {
                    self.copysign(sign)
                }

                #[inline(always)]
                fn round_small(self) -> Self {
                    (self + ROUNDER) - ROUNDER
                }

                #[inline(always)]
                fn power_of_two(self) -> Self {
                    Self::from_bits((self + ROUNDER).to_bits().wrapping_add(BIAS) << FRACTION_BITS)
                }

                #[inline(always)]
                fn split(self) -> Parts<Self> {
                    // With this offset, the exponent field steps up at `sqrt(1/2)` rather than at 1.
                    let least = (FRAC_1_SQRT_2 as Self).to_bits();
                    let bits = self.to_bits().wrapping_add((BIAS << FRACTION_BITS) - least);
                    let biased = Self::from_bits(ROUNDER.to_bits() + (bits >> FRACTION_BITS)) - ROUNDER;
                    let significand = Self::from_bits((bits & ((1 << FRACTION_BITS) - 1)) + least);
                    Parts { significand, exponent: biased - BIAS as Self }
                }
            }
        };
    };
}
real!(f32, u32, exp: 7, log: 4, atan: 9, exp_limit: 105.0);
real!(f64, u64, exp: 13, log: 10, atan: 21, exp_limit: 750.0);

/// The most terms that any series has.
const MOST_TERMS: usize = 21;
/// `1 / (k + 2)!` for each `k`.
const INVERSE_FACTORIALS: [f64; MOST_TERMS] = {
    let mut terms = [0.5; MOST_TERMS];
    let mut k = 1;
    while k < MOST_TERMS {
        terms[k] = terms[k - 1] / (k + 2) as f64;
        k += 1;
    }
    terms
};
/// `1 / (2k + 3)` for each `k`.
const INVERSE_ODDS: [f64; MOST_TERMS] = {
    let mut terms = [0.0; MOST_TERMS];
    let mut k = 0;
    while k < MOST_TERMS {
        terms[k] = 1.0 / (2 * k + 3) as f64;
        k += 1;
    }
    terms
};

/// `1 / (2k + 3)!` for each `k`.
const INVERSE_ODD_FACTORIALS: [f64; MOST_TERMS / 2] = {
    let mut terms = [0.0; MOST_TERMS / 2];
    let mut k = 0;
    while k < terms.len() {
        terms[k] = INVERSE_FACTORIALS[2 * k + 1];
        k += 1;
    }
    terms
};

/// The even and the odd powers are summed apart, so that neither sum waits for the other.
#[inline(always)]
fn polynomial<T: Real>(x: T, coefficients: &[f64]) -> T {
    let square = x * x;
    let last = coefficients.len() - 1;
    let mut sums = [T::of(coefficients[last - last % 2]), T::of(coefficients[last - (last + 1) % 2])];
    let mut power = last - 1;
    while power > 0 {
        power -= 1;
        sums[power % 2] = sums[power % 2] * square + T::of(coefficients[power]);
    }
    sums[0] + sums[1] * x
}

/// `exp(x)` as `2^exponent * (1 + excess)`.
struct Exponential<T> {
    exponent: T,
    excess: T,
}

#[inline(always)]
fn exponential<T: Real>(x: T) -> Exponential<T> {
    let exponent = (x * T::of(LOG2_E)).round_small();
    let rest = (x - exponent * T::of(LN_2_PARTS[0])) - exponent * T::of(LN_2_PARTS[1]);
    Exponential { exponent, excess: rest + rest * rest * polynomial(rest, &INVERSE_FACTORIALS[..T::EXP_TERMS - 1]) }
}

#[inline(always)]
fn exp<T: Real>(x: T) -> T {
    exp_shifted(x, T::ZERO)
}

/// `exp(x) * 2^shift`, for a small whole shift.
#[inline(always)]
fn exp_shifted<T: Real>(x: T, shift: T) -> T {
    // A mask's minus infinity is spared the subnormal steps, which slow some processors down a hundredfold.
    let vanishes = x < -T::EXP_LIMIT;
    let bounded = if x > T::EXP_LIMIT { T::EXP_LIMIT } else { x };
    let Exponential { exponent, excess } = exponential(if vanishes { T::ZERO } else { bounded });
    // The scale comes in two factors, since it may itself be subnormal or too large.
    let half = (exponent * T::of(0.5)).round_small();
    let result = (T::of(1.0) + excess) * half.power_of_two() * (exponent - half + shift).power_of_two();
    if vanishes { T::ZERO } else { result }
}

#[inline(always)]
fn tanh<T: Real>(x: T) -> T {
    // From 20 on, the result rounds to 1.
    let size = if x.magnitude() > T::of(20.0) { T::of(20.0) } else { x.magnitude() };
    let Exponential { exponent, excess } = exponential(size + size);
    let scale = exponent.power_of_two();
    let less_one = scale * excess + (scale - T::of(1.0));
    (less_one / (less_one + T::of(2.0))).copysign(x)
}

#[inline(always)]
fn sigmoid<T: Real>(x: T) -> T {
    let small = exp(-x.magnitude());
    (if x < T::ZERO { small } else { T::of(1.0) }) / (T::of(1.0) + small)
}

/// The logarithm of a positive normal number, plus `shift` times that of 2.
#[inline(always)]
fn log_shifted<T: Real>(x: T, shift: T) -> T {
    let Parts { significand, exponent } = x.split();
    let exponent = exponent + shift;
    // `log(1 + f)` is `2 atanh(s)`, whose first term `2s` is `f - s f`. So the largest term is exact.
    let f = significand - T::of(1.0);
    let s = f / (significand + T::of(1.0));
    let higher = T::of(2.0) * s * s * polynomial(s * s, &INVERSE_ODDS[..T::LOG_TERMS]);
    exponent * T::of(LN_2_PARTS[0]) + (f - (s * (f - higher) - exponent * T::of(LN_2_PARTS[1])))
}

#[inline(always)]
fn log<T: Real>(x: T) -> T {
    /// So many doublings make any subnormal number normal.
    const DOUBLINGS: u32 = 54;
    let is_tiny = x < T::MIN_POSITIVE;
    let scale = if is_tiny { T::of((1_u64 << DOUBLINGS) as f64) } else { T::of(1.0) };
    let ordinary = log_shifted(x * scale, if is_tiny { T::of(-f64::from(DOUBLINGS)) } else { T::ZERO });
    let if_positive = if x == T::GREATEST { x } else { ordinary };
    let otherwise = if x == T::ZERO { T::LEAST } else { T::of(f64::NAN) };
    if x > T::ZERO { if_positive } else { otherwise }
}

/// C's `powf`. The steps are taken in `f64`, whose errors then hardly ever change the rounding.
#[inline(always)]
fn power(base: f32, exponent: f32) -> f32 {
    let is_one = (exponent == 0.0) | (base == 1.0) | ((base == -1.0) & exponent.is_infinite());
    let magnitude = exp(f64::from(exponent) * log(f64::from(base.abs()))) as f32;
    let is_whole = exponent.trunc() == exponent;
    let is_odd = is_whole & ((exponent * 0.5).trunc() != exponent * 0.5);
    let signed = if is_odd { magnitude.copysign(base) } else { magnitude };
    let real = if (base < 0.0) & base.is_finite() & !is_whole { f32::NAN } else { signed };
    if is_one { 1.0 } else { real }
}

/// Raises each base to its exponent.
pub fn raise(width: Width, bases: &mut [f32], exponents: &[f32]) {
    width.run(
        #[inline(always)]
        || {
            for (base, &exponent) in bases.iter_mut().zip(exponents) {
                *base = power(*base, exponent);
            }
        },
    )
}

/// `log(1 + x)`, plus `shift` times that of 2. `x` is finite and not negative.
#[inline(always)]
fn log_of_one_plus<T: Real>(x: T, shift: T) -> T {
    let sum = T::of(1.0) + x;
    // What the sum has rounded away still counts, by the logarithm's slope.
    log_shifted(sum, shift) + (x - (sum - T::of(1.0))) / sum
}

#[inline(always)]
fn softplus<T: Real>(x: T) -> T {
    (if x > T::ZERO { x } else { T::ZERO }) + log_of_one_plus(exp(-x.magnitude()), T::ZERO)
}

#[inline(always)]
fn cosh<T: Real>(x: T) -> T {
    let half = exp_shifted(x.magnitude(), T::of(-1.0));
    half + T::of(0.25) / half
}

#[inline(always)]
fn sinh<T: Real>(x: T) -> T {
    let half = exp_shifted(x.magnitude(), T::of(-1.0));
    // Below 1 the two exponentials would cancel.
    let near = x + x * (x * x) * polynomial(x * x, &INVERSE_ODD_FACTORIALS[..T::LOG_TERMS]);
    if x.magnitude() < T::of(1.0) { near } else { (half - T::of(0.25) / half).copysign(x) }
}

/// `log(1 + excess)`, where `1 + excess` is `size` plus a root that tends to `size`.
#[inline(always)]
fn area<T: Real>(size: T, excess: T) -> T {
    // From here on the root is `size` to the last bit, and its square would soon overflow.
    let is_huge = size > T::of(1e17);
    let ordinary = log_of_one_plus(if is_huge { size } else { excess }, if is_huge { T::of(1.0) } else { T::ZERO });
    if size == T::GREATEST { size } else { ordinary }
}

#[inline(always)]
fn asinh<T: Real>(x: T) -> T {
    area(x.magnitude(), x.magnitude() + x * x / (T::of(1.0) + (T::of(1.0) + x * x).sqrt())).copysign(x)
}

#[inline(always)]
fn acosh<T: Real>(x: T) -> T {
    let above = x - T::of(1.0);
    let ordinary = area(x, above + (above * (x + T::of(1.0))).sqrt());
    if above < T::ZERO { T::of(f64::NAN) } else { ordinary }
}

#[inline(always)]
fn atanh<T: Real>(x: T) -> T {
    let size = x.magnitude();
    let inside = T::of(0.5) * log_of_one_plus((size + size) / (T::of(1.0) - size), T::ZERO);
    let otherwise = if size == T::of(1.0) { T::GREATEST } else { T::of(f64::NAN) };
    (if size < T::of(1.0) { inside } else { otherwise }).copysign(x)
}

/// The angle whose tangent is `rise / run`. Neither is negative.
#[inline(always)]
fn angle<T: Real>(rise: T, run: T) -> T {
    // The direction is turned back by the nearest multiple of an eighth of a turn.
    let is_steep = rise > run * T::of(SQRT_2 + 1.0);
    let is_shallow = rise < run * T::of(SQRT_2 - 1.0);
    let choose = |steep: T, middle: T, shallow: T| {
        let unless_steep = if is_shallow { shallow } else { middle };
        if is_steep { steep } else { unless_steep }
    };
    let tangent = choose(-run, rise - run, rise) / choose(rise, rise + run, run);
    let square = -(tangent * tangent);
    let rest = tangent + tangent * square * polynomial(square, &INVERSE_ODDS[..T::ATAN_TERMS - 1]);
    choose(T::of(FRAC_PI_2), T::of(FRAC_PI_4), T::ZERO) + rest
}

#[inline(always)]
fn atan<T: Real>(x: T) -> T {
    angle(x.magnitude(), T::of(1.0)).copysign(x)
}

/// `sqrt(1 - x²)`, without cancellation near 1.
#[inline(always)]
fn other_side<T: Real>(x: T) -> T {
    ((T::of(1.0) - x) * (T::of(1.0) + x)).sqrt()
}

#[inline(always)]
fn asin<T: Real>(x: T) -> T {
    angle(x.magnitude(), other_side(x)).copysign(x)
}

#[inline(always)]
fn acos<T: Real>(x: T) -> T {
    let acute = angle(other_side(x), x.magnitude());
    if x < T::ZERO { T::of(2.0 * FRAC_PI_2) - acute } else { acute }
}

/// A loop that replaces each element by its value under a function.
pub type InPlace<T> = fn(Width, &mut [T]);

macro_rules! in_place {
    ($function:expr) => {
        |width, elements| {
            width.run(
                #[inline(always)]
                || {
                    for x in elements {
                        *x = $function(*x);
                    }
                },
            )
        }
    };
}

/// The loop of a function of `f32` that is not written in vectors by hand, if it is one of these.
pub fn on_floats(op: UnaryOp) -> Option<InPlace<f32>> {
    Some(match op {
        UnaryOp::Sign => in_place!(f32::sign),
        UnaryOp::Log => in_place!(log),
        UnaryOp::Softplus => in_place!(softplus),
        UnaryOp::Sinh => in_place!(sinh),
        UnaryOp::Cosh => in_place!(cosh),
        UnaryOp::Asinh => in_place!(asinh),
        UnaryOp::Acosh => in_place!(acosh),
        UnaryOp::Atanh => in_place!(atanh),
        _ => return None,
    })
}

/// The loop of a function of `f64`, if it is one of these.
pub fn on_doubles(op: UnaryOp) -> Option<InPlace<f64>> {
    Some(match op {
        UnaryOp::Exp => in_place!(exp),
        UnaryOp::Log => in_place!(log),
        UnaryOp::Tanh => in_place!(tanh),
        UnaryOp::Sigmoid => in_place!(sigmoid),
        UnaryOp::Softplus => in_place!(softplus),
        UnaryOp::Asin => in_place!(asin),
        UnaryOp::Acos => in_place!(acos),
        UnaryOp::Atan => in_place!(atan),
        _ => return None,
    })
}
