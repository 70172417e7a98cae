//! Sixteen lanes in plain arrays, so that every processor tests the widths and tiles of the AVX-512 tier.

use std::array::from_fn;

use crate::tuned::simd::{Arithmetic, Simd};

#[derive(Clone, Copy)]
pub struct Emulated;

type Lanes = [f32; 16];

macro_rules! lane_wise {
    ($($name:ident($($argument:ident),*) => $result:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: Lanes),*) -> Lanes {
            from_fn(|lane| {
                $(let $argument = $argument[lane];)*
                $result
            })
        }
    )*};
}

impl Arithmetic for Emulated {
    type Vector = Lanes;

    lane_wise! {
        add(a, b) => a + b;
        sub(a, b) => a - b;
        mul(a, b) => a * b;
        div(a, b) => a / b;
        sqrt(x) => x.sqrt();
        mul_add(a, b, c) => (f64::from(a) * f64::from(b) + f64::from(c)) as f32;
        and(a, b) => f32::from_bits(a.to_bits() & b.to_bits());
        xor(a, b) => f32::from_bits(a.to_bits() ^ b.to_bits());
        at_least(bound, x) => if bound > x { bound } else { x };
        at_most(bound, x) => if bound < x { bound } else { x };
        if_less(a, b, yes, no) => if a < b { yes } else { no };
        if_equal(a, b, yes, no) => if a == b { yes } else { no };
        shift_into_exponent(x) => f32::from_bits(x.to_bits() << 23);
    }

    fn splat(self, value: f32) -> Lanes {
        [value; 16]
    }
}

impl Simd for Emulated {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;

    unsafe fn load(self, from: *const f32) -> Lanes {
        // SAFETY: a whole vector is sixteen lanes.
        unsafe { self.load_first(from, 16) }
    }

    #[inline(never)]
    unsafe fn load_first(self, from: *const f32, count: usize) -> Lanes {
        let mut lanes = [0.0; 16];
        // SAFETY: the caller lets us read this many elements.
        lanes[..count].copy_from_slice(unsafe { std::slice::from_raw_parts(from, count) });
        lanes
    }

    unsafe fn store(self, to: *mut f32, x: Lanes) {
        // SAFETY: a whole vector is sixteen lanes.
        unsafe { self.store_first(to, 16, x) }
    }

    #[inline(never)]
    unsafe fn store_first(self, to: *mut f32, count: usize, x: Lanes) {
        // SAFETY: the caller lets us write this many elements.
        unsafe { std::slice::from_raw_parts_mut(to, count) }.copy_from_slice(&x[..count]);
    }
}
