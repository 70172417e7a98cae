//! Pools regions of images.
//!
//! A sample's weight on an element is a row's weight times a column's. So the samples of a bin along one axis can be merged
//! into one *tap* for each row, or column, that they reach. The bin then reads each element once, however many samples fall
//! near it. The mean needs the sum of the merged weights. The largest term needs their greatest, for a positive element, and
//! their least, for a negative one.
//!
//! Threads share the regions' groups of channels. A group goes through the taps together, since a bin has too few of them to
//! keep the processor busy with one channel.

use std::marker::PhantomData;

use oarlock_ir::{DType, RoiAlign};

use super::rooms::Rooms;
use super::typed::series::Real;
use super::walk::share;
use crate::reference::Source;
use crate::reference::sampling::{Span, check_images};
use crate::{Bytes, Call, Error, Kernel, Machine, Request};

/// The channels of a group. Their sums and their planes' addresses fit the registers.
const GROUP: usize = 8;

/// A tap's weights: their sum and nothing, or else their greatest and their least.
type Weights<T> = [T; 2];
/// How many taps a bin has, and then 1 if it has a sample outside the image.
type Tally = [usize; 2];

struct Regions<T> {
    align: RoiAlign,
    dtype: DType,
    batch: usize,
    channels: usize,
    sizes: [usize; 2],
    /// The most taps of a bin, down and across.
    most_taps: [usize; 2],
    chunks: usize,
    /// The three areas of a [`Table`] for the way down, and then those for the way across.
    rooms: Rooms<6>,
    element: PhantomData<T>,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, align: &RoiAlign) -> Box<dyn Kernel> {
    match request.results[0].dtype {
        DType::F64 => Box::new(Regions::<f64>::new(machine, request, align)),
        _ => Box::new(Regions::<f32>::new(machine, request, align)),
    }
}

/// The taps of each bin of a region along one axis. Each bin has room for `most`.
struct Table<'a, T> {
    most: usize,
    samples: usize,
    tallies: &'a mut [Tally],
    indices: &'a mut [usize],
    weights: &'a mut [Weights<T>],
}

/// The taps of one bin along one axis.
#[derive(Clone, Copy)]
struct Taps<'a, T> {
    indices: &'a [usize],
    weights: &'a [Weights<T>],
    reaches_outside: bool,
}

impl<T: Real> Table<'_, T> {
    /// # Safety
    /// The areas must be disjoint scratch space that nothing else uses while the table lives.
    unsafe fn new([tallies, indices, weights]: [Bytes; 3], most: usize) -> Self {
        // SAFETY: the caller vouches for each area.
        unsafe {
            let tallies = tallies.as_slice_mut();
            Self { most, samples: 0, tallies, indices: indices.as_slice_mut(), weights: weights.as_slice_mut() }
        }
    }

    fn fill(&mut self, span: &Span, bins: usize, largest: bool) {
        self.samples = span.samples;
        for bin in 0..bins {
            let indices = &mut self.indices[bin * self.most..][..self.most];
            let weights = &mut self.weights[bin * self.most..][..self.most];
            let mut count = 0;
            let mut reaches_outside = false;
            for sample in 0..span.samples {
                let neighbours = span.neighbours(bin, sample);
                reaches_outside |= neighbours.is_none();
                for (index, weight) in neighbours.into_iter().flatten().filter(|&(_, weight)| largest || weight > 0.0) {
                    let weight = T::of(weight);
                    // Samples move one way, so a tap that is there already is one of the last three.
                    match (count.max(3) - 3..count).find(|&tap| indices[tap] == index) {
                        Some(tap) if largest => {
                            let [greatest, least] = weights[tap];
                            weights[tap] = [greatest.greatest(weight), least.least(weight)];
                        }
                        Some(tap) => weights[tap][0] = weights[tap][0] + weight,
                        None => {
                            indices[count] = index;
                            weights[count] = [weight; 2];
                            count += 1;
                        }
                    }
                }
            }
            self.tallies[bin] = [count, usize::from(reaches_outside)];
        }
    }

    #[inline(always)]
    fn taps(&self, bin: usize) -> Taps<'_, T> {
        let [count, outside] = self.tallies[bin];
        let own = bin * self.most..bin * self.most + count;
        Taps { indices: &self.indices[own.clone()], weights: &self.weights[own], reaches_outside: outside > 0 }
    }
}

impl<T: Real> Regions<T> {
    fn new(machine: &Machine, request: &Request<'_>, align: &RoiAlign) -> Self {
        const NANOSECONDS_A_RESULT: usize = 4;
        let x = request.operands[0].layout;
        let result = &request.results[0];
        let [batch, channels, height, width] = x.shape[..] else { unreachable!("an image has 4 axes") };
        let most_taps = [height, width].map(|length| length.min(2 * align.samples.unwrap_or(RoiAlign::MOST_SAMPLES)));
        let areas = |axis: usize| {
            let taps = align.bins[axis].saturating_mul(most_taps[axis]);
            let floats = |count: usize, bytes: usize| count.saturating_mul(bytes / size_of::<f32>());
            let tallies = floats(align.bins[axis], size_of::<Tally>());
            [tallies, floats(taps, size_of::<usize>()), floats(taps, size_of::<Weights<T>>())]
        };
        let chunks = machine.chunks(result.shape[0] * channels.div_ceil(GROUP), result.count() * NANOSECONDS_A_RESULT);
        let rooms = Rooms::new(machine, chunks, bytemuck::cast([areas(0), areas(1)]));
        let align = align.clone();
        let sizes = [height, width];
        Self { align, dtype: x.dtype, batch, channels, sizes, most_taps, chunks, rooms, element: PhantomData }
    }

    /// Passes each element of a bin, in each plane, to `visit` with its plane's total and its weights.
    #[inline(always)]
    fn gather(
        &self,
        planes: &[&[T]; GROUP],
        [down, across]: [Taps<'_, T>; 2],
        start: T,
        visit: impl Fn(T, T, Weights<T>) -> T,
    ) -> [T; GROUP] {
        let mut totals = [start; GROUP];
        for (&row, row_weights) in down.indices.iter().zip(down.weights) {
            for (&column, weights) in across.indices.iter().zip(across.weights) {
                let weights = [row_weights[0] * weights[0], row_weights[1] * weights[1]];
                for (total, plane) in totals.iter_mut().zip(planes) {
                    *total = visit(*total, plane[row * self.sizes[1] + column], weights);
                }
            }
        }
        totals
    }

    /// Pools one region of the planes that start `x`, of which there are as many as `results` has room for.
    fn pool(&self, x: &[T], [down, across]: &[Table<'_, T>; 2], results: &mut [T]) {
        let [height, width] = self.align.bins;
        let area = self.sizes[0] * self.sizes[1];
        let channels = results.len() / (height * width);
        let samples = down.samples * across.samples;
        if samples == 0 {
            return results.fill(T::ZERO);
        }
        // A group that is not full repeats its last plane.
        let planes = std::array::from_fn(|channel| &x[channel.min(channels - 1) * area..][..area]);
        let share = T::of(1.0 / samples as f64);
        for row in 0..height {
            for column in 0..width {
                let taps = [down.taps(row), across.taps(column)];
                let totals = if self.align.largest {
                    let has_zero = taps[0].reaches_outside || taps[1].reaches_outside;
                    let start = if has_zero { T::ZERO } else { T::LEAST };
                    self.gather(&planes, taps, start, |total, element, [greatest, least]| {
                        total.greatest(element * greatest).greatest(element * least)
                    })
                } else {
                    let sums = self.gather(&planes, taps, T::ZERO, |sum, element, [weight, _]| sum + element * weight);
                    sums.map(|sum| sum * share)
                };
                for (channel, &total) in totals[..channels].iter().enumerate() {
                    results[(channel * height + row) * width + column] = total;
                }
            }
        }
    }
}

impl<T: Real> Kernel for Regions<T> {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<T>(0);
        let regions = Source::new(call, 1, self.dtype);
        let images = call.input::<i64>(2);
        check_images(images, self.batch)?;
        let Call { outputs, scratch, halt, .. } = *call;
        let groups = self.channels.div_ceil(GROUP);
        let plane_bytes = self.align.bins[0] * self.align.bins[1] * size_of::<T>();
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let areas = self.rooms.areas(scratch, member);
            let areas = areas.as_chunks::<3>().0;
            // SAFETY: each table gets its own areas of the room, which only this member of the team uses.
            let mut tables = [0, 1].map(|axis| unsafe { Table::new(areas[axis], self.most_taps[axis]) });
            let mut tabulated = None;
            for number in halt.cut(share(images.len() * groups, chunk, self.chunks)) {
                let region = number / groups;
                if tabulated.replace(region) != Some(region) {
                    let spans = Span::of_region(&self.align, regions, region, self.sizes);
                    (0..2).for_each(|axis| tables[axis].fill(&spans[axis], self.align.bins[axis], self.align.largest));
                }
                let channel = number % groups * GROUP;
                let count = GROUP.min(self.channels - channel);
                let own = outputs[0].part((region * self.channels + channel) * plane_bytes, count * plane_bytes);
                let plane = images[region] as usize * self.channels + channel;
                // SAFETY: these are the results of one group of one region, which is in one chunk.
                self.pool(&x[plane * self.sizes[0] * self.sizes[1]..], &tables, unsafe { own.as_slice_mut() });
            }
        });
        Ok(())
    }
}
