//! Operations whose results are positions, counts or random numbers.

use oarlock_ir::{Distribution, Scalar, Type};

use super::number::{BLOCK, Source, Target, Wide, blocks};
use super::{Prepared, kernel, unknown};
use crate::{Error, Request};

pub fn shape(request: &Request<'_>) -> Prepared {
    let shape = request.operands[0].layout.shape.clone();
    kernel(0, move |call| {
        call.output::<i64>(0).iter_mut().zip(&shape).for_each(|(element, &size)| *element = size as i64);
        Ok(())
    })
}

pub fn range(request: &Request<'_>) -> Prepared {
    fn counted<W: Wide>(request: &Request<'_>, element: impl Fn(usize) -> W + Send + Sync + 'static) -> Prepared {
        let dtype = request.results[0].dtype;
        let count = request.results[0].count();
        kernel(0, move |call| {
            let mut target = Target::new(call, 0, dtype);
            let mut block = [W::ZERO; BLOCK];
            for (start, length) in blocks(count) {
                block[..length].iter_mut().zip(start..).for_each(|(value, index)| *value = element(index));
                target.store(start, 1, &block[..length]);
            }
            Ok(())
        })
    }
    match [0, 2].map(|operand| request.operands[operand].fact.scalar()) {
        [Some(Scalar::Int(start)), Some(Scalar::Int(step))] => {
            counted(request, move |index| start.plus(step.times(index as i64)))
        }
        [Some(start), Some(step)] => counted(request, move |index| start.to_f64() + step.to_f64() * index as f64),
        _ => Err(unknown("a range with unknown bounds")),
    }
}

pub fn non_zero(request: &Request<'_>) -> Prepared {
    let x = request.operands[0].layout;
    let dtype = x.dtype;
    let shape = x.shape.clone();
    let count = request.results[0].shape[1];
    kernel(0, move |call| {
        let source = Source::new(call, 0, dtype);
        let target = call.output::<i64>(0);
        let mut block = [0.0_f64; BLOCK];
        let mut position = [0; Type::MAX_RANK];
        let mut found = 0;
        let position = &mut position[..shape.len()];
        for (start, length) in blocks(source.count()) {
            source.load(start, 1, &mut block[..length]);
            for &value in &block[..length] {
                if value != 0.0 && found < count {
                    position.iter().enumerate().for_each(|(axis, &index)| target[axis * count + found] = index as i64);
                }
                found += usize::from(value != 0.0);
                advance(position, &shape);
            }
        }
        if found == count { Ok(()) } else { Err(miscounted(found, count)) }
    })
}

/// The error for a `non_zero` whose operand `count` is wrong.
pub(crate) fn miscounted(found: usize, count: usize) -> Error {
    Error(format!("{found} elements are not zero, but their count was given as {count}"))
}

/// Moves to the next position in row-major order, and from the last back to the first.
pub fn advance(position: &mut [usize], shape: &[usize]) {
    for (index, &size) in position.iter_mut().zip(shape).rev() {
        *index += 1;
        if *index < size {
            return;
        }
        *index = 0;
    }
}

/// Number `counter` of the SplitMix64 sequence that starts from `key`.
pub fn split_mix(key: u64, counter: u64) -> u64 {
    let bits = key.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

pub fn random(distribution: Distribution, stream: u64) -> Prepared {
    /// The top 24 bits, as a share of 1.
    fn share(bits: u64) -> f32 {
        (bits >> 40) as f32 / (1 << 24) as f32
    }
    let key = move |seed: u64| split_mix(split_mix(seed, 0), stream);
    match distribution {
        Distribution::Uniform => kernel(0, move |call| {
            let key = key(call.seed);
            call.output::<f32>(0).iter_mut().zip(0..).for_each(|(value, index)| *value = share(split_mix(key, index)));
            Ok(())
        }),
        // Box and Muller's method, which gives two at a time.
        Distribution::Normal => kernel(0, move |call| {
            let key = key(call.seed);
            for (pair, index) in call.output::<f32>(0).chunks_mut(2).zip(0..) {
                let bits = split_mix(key, index);
                let radius = (-2.0 * (1.0 - share(bits)).ln()).sqrt();
                let (sine, cosine) = (std::f32::consts::TAU * share(bits << 24)).sin_cos();
                pair.iter_mut().zip([cosine, sine]).for_each(|(value, factor)| *value = radius * factor);
            }
            Ok(())
        }),
        _ => Err(unknown(distribution.name())),
    }
}
