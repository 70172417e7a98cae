//! Seeded choices of shapes, operands and attributes.

use oarlock_ir::{DType, Padding, Window};
use oarlock_kernels::{Accepts, Layout};
use proptest::prelude::{Just, Strategy};
use proptest::test_runner::{Config, RngSeed, TestRng, TestRunner};

use super::Value;

pub const SPECIALS: [f32; 5] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];

/// A seeded source of choices.
pub struct Draw(TestRng);

/// Calls `case` with a fresh seed each time. `PROPTEST_CASES` overrides the count.
pub fn for_seeds(cases: u32, case: impl Fn(&mut Draw)) {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |count| count.parse().unwrap());
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&Just(()).prop_perturb(|(), random| random), |random| {
        case(&mut Draw(random));
        Ok(())
    });
    outcome.map_err(|failure| failure.to_string()).unwrap();
}

impl Draw {
    pub fn below(&mut self, bound: usize) -> usize {
        proptest::prelude::Rng::next_u32(&mut self.0) as usize % bound
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// From 1 to `most`, often beside a multiple of a vector or a tile.
    pub fn size(&mut self, most: usize) -> usize {
        let near = self.pick(&[1, 2, 6, 8, 16, 24, 32, 48, 64, 128]) + self.below(3) - 1;
        if self.flag() && (1..=most).contains(&near) { near } else { 1 + self.below(most) }
    }

    /// Floats from -2 to 2, or any bytes.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let layout = Layout::dense(dtype, shape);
        let bytes = match dtype {
            DType::F32 => {
                (0..layout.count()).flat_map(|_| (self.below(4001) as f32 / 1000.0 - 2.0).to_ne_bytes()).collect()
            }
            _ => (0..layout.extent())
                .map(|_| if self.below(4) == 0 { self.pick(&[0, 127, 128, 255]) } else { self.below(256) as u8 })
                .collect(),
        };
        Value { layout, bytes }
    }

    pub fn floats(&mut self, shape: &[usize]) -> Value {
        self.tensor(DType::F32, shape)
    }

    /// A shape that broadcasts to `shape`.
    pub fn within(&mut self, shape: &[usize]) -> Vec<usize> {
        let first = self.below(shape.len() + 1);
        shape[first..].iter().map(|&size| if self.below(3) == 0 { 1 } else { size }).collect()
    }

    /// A shape of small sizes, one of which may be up to `longest`.
    pub fn shape(&mut self, rank: usize, longest: usize) -> Vec<usize> {
        let long = self.below(rank.max(1));
        (0..rank).map(|axis| if axis == long { self.size(longest) } else { self.size(7) }).collect()
    }

    /// Replaces up to three of a tensor's `f32` with some of these.
    pub fn sprinkle(&mut self, value: &mut Value, specials: &[f32]) {
        for _ in 0..self.below(4) {
            let position = self.below(value.layout.count());
            value.set(position, self.pick(specials));
        }
    }

    pub fn window(&mut self, axes: usize, most_stride: usize) -> Window {
        let mut window = Window::new(axes);
        window.strides = (0..axes).map(|_| 1 + self.below(most_stride)).collect();
        window.dilations = (0..axes).map(|_| self.pick(&[1, 1, 1, 1, 2, 3, 7])).collect();
        let explicit = Padding::Explicit((0..axes).map(|_| [self.below(4), self.below(4)]).collect());
        window.padding =
            self.pick(&[explicit.clone(), explicit, window.padding.clone(), Padding::SameUpper, Padding::SameLower]);
        window.channels_last = self.below(5) > 0;
        window
    }

    /// A tensor's elements under other strides, with NaN in the gaps.
    pub fn scatter(&mut self, value: &Value, accepts: Accepts) -> Value {
        let mut layout = value.layout.clone();
        let mut order: Vec<usize> = (0..layout.rank()).rev().collect();
        for position in 0..order.len() {
            order.swap(position, self.below(position + 1));
        }
        let mut stride = 1;
        for axis in order {
            layout.strides[axis] = stride;
            stride = stride * layout.shape[axis].max(1) + self.below(2);
        }
        if !accepts.allows(&layout) || layout.is_dense() {
            return value.clone();
        }
        let size = layout.dtype.size();
        let mut bytes = vec![0xff; layout.extent()];
        for (mut index, element) in value.bytes.chunks_exact(size).enumerate() {
            let mut offset = 0;
            for (length, stride) in layout.axes().rev() {
                offset += index % length * stride;
                index /= length;
            }
            bytes[offset * size..][..size].copy_from_slice(element);
        }
        Value { layout, bytes }
    }
}
