//! Maximum pools of `u8` and `i8`, with channels last.

use oarlock_ir::Pool;
use oarlock_ir::geometry::Sweep;

use crate::tuned::image::{Image, Planar, channels_first, taps_inside};
use crate::tuned::levels::unsigned_flip;
use crate::{Call, Error, Kernel, Layout, Machine, Request};

/// The channels that are compared at once. Every processor has vectors of so many bytes.
const VECTOR_BYTES: usize = 16;

struct Maximum {
    image: Image,
    /// XORed into an element, this makes it unsigned.
    flip: u8,
    chunks: usize,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, pool: &Pool) -> Option<Box<dyn Kernel>> {
    const TAPS_A_NANOSECOND: usize = 20;
    let channels_last = |input: &Layout, result: &Layout| {
        let image = Image::new(input, result, |axis, length| Sweep::of_pool(pool, axis, length).ok())?;
        let nanoseconds = result.count().saturating_mul(image.taps()) / TAPS_A_NANOSECOND;
        let chunks = machine.chunks(image.output_pixels(), nanoseconds);
        Some(Box::new(Maximum { image, flip: unsigned_flip(input.dtype), chunks }) as Box<dyn Kernel>)
    };
    let input = request.operands[0].layout;
    if pool.window.channels_last {
        channels_last(input, &request.results[0])
    } else {
        channels_first(machine, input, &request.results[0], 1, channels_last)
    }
}

impl Maximum {
    /// Raises each channel of a pixel of the result to that of a pixel of the input.
    #[inline(always)]
    fn raise(&self, largest: &mut [u8], pixel: &[u8]) {
        let larger = |a: u8, b: u8| (a ^ self.flip).max(b ^ self.flip) ^ self.flip;
        let (vectors, rest) = largest.as_chunks_mut::<VECTOR_BYTES>();
        let (others, other_rest) = pixel.as_chunks::<VECTOR_BYTES>();
        for (vector, &other) in vectors.iter_mut().zip(others) {
            *vector = std::array::from_fn(|lane| larger(vector[lane], other[lane]));
        }
        for (element, &other) in rest.iter_mut().zip(other_rest) {
            *element = larger(*element, other);
        }
    }

    /// Pools one pixel of the result within one image of the input.
    #[inline(always)]
    fn pool_pixel(&self, input: &[u8], source: usize, pixel: Planar, largest: &mut [u8]) {
        let image = &self.image;
        let across = taps_inside(&image.columns, pixel.across);
        for down in taps_inside(&image.rows, pixel.down) {
            for offset in across.clone().filter_map(|across| image.tap_offset(source, pixel, Planar { down, across })) {
                self.raise(largest, &input[offset..][..image.inputs]);
            }
        }
    }
}

impl Kernel for Maximum {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { outputs, halt, .. } = *call;
        let input = call.input::<u8>(0);
        let image = &self.image;
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for span in halt.cut(image.spans(chunk, self.chunks)) {
                let first = image.output_pixel(span.number, span.row, span.columns.start) * image.outputs;
                // SAFETY: no other chunk has these pixels.
                let pixels = unsafe { outputs[0].elements_mut(first..first + span.columns.len() * image.outputs) };
                pixels.fill(self.flip);
                let slices = taps_inside(&image.slices, span.number % image.slices.output);
                for source in slices.filter_map(|tap| image.source_image(span.number, tap)) {
                    for (across, largest) in span.columns.clone().zip(pixels.chunks_exact_mut(image.outputs)) {
                        self.pool_pixel(input, source, Planar { down: span.row, across }, largest);
                    }
                }
            }
        });
        Ok(())
    }
}
