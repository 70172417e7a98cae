//! The codes of the element types that are only stored: floats of 8 bits or fewer, and integers of 4 or 2.

use crate::{DType, Scalar};

/// Which codes of a float are not numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum Specials {
    None,
    /// The largest magnitude is NaN.
    LastIsNan,
    /// There is no negative zero: its code is NaN.
    OneZero,
    /// The largest exponent holds the infinities and NaN.
    Ieee,
}

#[derive(Clone, Copy)]
pub enum Format {
    Integer {
        bits: u32,
        signed: bool,
    },
    /// A sign, then `bits - 1 - mantissa` bits of exponent.
    Float {
        bits: u32,
        mantissa: u32,
        bias: i32,
        specials: Specials,
    },
    /// Two to the power of the code less 127. The last code is NaN.
    Power,
}

impl Format {
    pub fn of(dtype: DType) -> Option<Self> {
        let float = |bits, mantissa, bias, specials| Self::Float { bits, mantissa, bias, specials };
        Some(match dtype {
            DType::F8E4M3FN => float(8, 3, 7, Specials::LastIsNan),
            DType::F8E4M3FNUZ => float(8, 3, 8, Specials::OneZero),
            DType::F8E5M2 => float(8, 2, 15, Specials::Ieee),
            DType::F8E5M2FNUZ => float(8, 2, 16, Specials::OneZero),
            DType::F8E8M0 => Self::Power,
            DType::F6E2M3 => float(6, 3, 1, Specials::None),
            DType::F6E3M2 => float(6, 2, 3, Specials::None),
            DType::F4E2M1 => float(4, 1, 1, Specials::None),
            DType::I4 | DType::U4 => Self::Integer { bits: 4, signed: dtype == DType::I4 },
            DType::I2 | DType::U2 => Self::Integer { bits: 2, signed: dtype == DType::I2 },
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Integer { bits, .. } | Self::Float { bits, .. } => bits,
            Self::Power => 8,
        }
    }

    /// Only the code's own bits count.
    pub fn decode(self, byte: u8) -> Scalar {
        let spare = 8 - self.bits();
        let code = byte << spare >> spare;
        match self {
            Self::Integer { signed: true, .. } => Scalar::Int(((byte << spare).cast_signed() >> spare).into()),
            Self::Integer { .. } => Scalar::Int(code.into()),
            Self::Power => Scalar::Float(if code == u8::MAX { f64::NAN } else { 2_f64.powi(i32::from(code) - 127) }),
            Self::Float { bits, mantissa, bias, specials } => {
                let sign = 1 << (bits - 1);
                let magnitude = code & (sign - 1);
                let unit = 1 << mantissa;
                let exponent = magnitude / unit;
                let fraction = magnitude % unit;
                let value = match specials {
                    Specials::LastIsNan if magnitude == sign - 1 => f64::NAN,
                    Specials::OneZero if code == sign => f64::NAN,
                    Specials::Ieee if magnitude == sign - unit => f64::INFINITY,
                    Specials::Ieee if magnitude > sign - unit => f64::NAN,
                    _ => {
                        let steps = fraction + if exponent > 0 { unit } else { 0 };
                        f64::from(steps) * 2_f64.powi(i32::from(exponent.max(1)) - bias - mantissa as i32)
                    }
                };
                Scalar::Float(if code & sign == 0 { value } else { -value })
            }
        }
    }

    /// As [`Op::Cast`](crate::Op::Cast) describes.
    pub fn encode(self, value: Scalar) -> u8 {
        let x = value.to_f64();
        match self {
            Self::Integer { bits, signed } => {
                let low = if signed { -(1 << (bits - 1)) } else { 0 };
                let whole =
                    if let Scalar::Int(whole) = value { whole } else { (x as i64).clamp(low, low + (1 << bits) - 1) };
                whole as u8 & ((1 << bits) - 1)
            }
            Self::Power => {
                // Adding half of the leading bit carries into the exponent from one and a half on.
                let exponent = ((x.abs().to_bits() + (1 << 51)) >> 52) as i32 - 1023;
                if (2_f64.powi(-127)..=2_f64.powi(127)).contains(&x.abs()) { (exponent + 127) as u8 } else { u8::MAX }
            }
            Self::Float { bits, mantissa, bias, specials } => {
                let sign = 1_u8 << (bits - 1);
                let unit = 1_u8 << mantissa;
                let exponent = (((x.abs().to_bits() >> 52) as i32) - 1023).clamp(1 - bias, 64);
                // Steps that reach the next power of two carry into the exponent's bits by themselves.
                let steps = (x.abs() / 2_f64.powi(exponent - mantissa as i32)).round_ties_even();
                let magnitude = f64::from(exponent + bias - 1) * f64::from(unit) + steps;
                let magnitude = match specials {
                    Specials::None if x.is_nan() => return sign,
                    Specials::OneZero if x.is_nan() || magnitude >= f64::from(sign) => return sign,
                    Specials::OneZero if magnitude == 0.0 => return 0,
                    _ if x.is_nan() => sign - 1,
                    Specials::Ieee => (magnitude as u8).min(sign - unit),
                    _ => (magnitude as u8).min(sign - 1),
                };
                magnitude | if x.is_sign_negative() { sign } else { 0 }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Scalar};

    fn through(dtype: DType, x: f64) -> f64 {
        let mut byte = [0];
        dtype.write(Scalar::Float(x), &mut byte);
        dtype.read(&byte).to_f64()
    }

    #[test]
    fn every_code_comes_back_and_a_value_between_two_goes_to_the_nearer_or_the_even() {
        for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_compact()) {
            let values: Vec<f64> = (0..1_u16 << dtype.bits()).map(|code| dtype.read(&[code as u8]).to_f64()).collect();
            assert!(values.iter().all(|&x| x.is_nan() || through(dtype, x).to_bits() == x.to_bits()), "{dtype}");
            let rising = values.windows(2).enumerate().filter(|(_, pair)| pair[1].is_finite() && pair[1] > pair[0]);
            for (code, pair) in rising.filter(|_| dtype.has_fractions()) {
                let tie = if dtype == DType::F8E8M0 { pair[1] } else { pair[code % 2] };
                let between = [0.49, 0.5, 0.51].map(|share| through(dtype, pair[0] + share * (pair[1] - pair[0])));
                assert_eq!(between, [pair[0], tie, pair[1]], "{dtype}");
            }
        }
    }

    #[test]
    fn what_is_too_large_becomes_infinite_or_nan_or_else_saturates() {
        use DType::*;
        let kept = [(F8E4M3FN, 448.0), (F8E4M3FNUZ, 240.0), (F8E5M2, 57344.0), (F8E5M2FNUZ, 57344.0)];
        for (dtype, largest) in kept {
            assert_eq!(through(dtype, -1.01 * largest), -largest);
            assert_eq!(through(dtype, 2.0 * largest).is_nan(), dtype != F8E5M2);
            assert!(!through(dtype, f64::INFINITY).is_finite() && through(dtype, f64::NAN).is_nan());
        }
        for (dtype, largest) in [(F6E2M3, 7.5), (F6E3M2, 28.0), (F4E2M1, 6.0), (I4, 7.0), (U4, 15.0), (I2, 1.0)] {
            assert_eq!(through(dtype, f64::INFINITY), largest);
        }
    }
}
