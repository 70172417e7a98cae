//! Reads every channel of an image at the points of a grid.
//!
//! Threads share the points. For a block of them, the offset and the weight of each *tap* are worked out once, and then each
//! channel is read through that table. A tap beyond the image gets an offset that no plane has, so the test of bounds that
//! makes the read safe also supplies its zero.

use oarlock_ir::{DType, Sampling};

use super::rooms::Rooms;
use super::typed::series::Real;
use super::walk::share;
use crate::reference::sampling::{Neighbour, Sampler};
use crate::{Call, Error, Kernel, Machine, Request};

const BEYOND: u32 = u32::MAX;
/// A table may outgrow the cache up to this size. It is read in order, which is cheap, while
/// a plane is read in any order and so should be fetched as seldom as can be.
const MOST_TABLE_BYTES: usize = 2 << 20;

/// Fills in the offsets and the weights of the taps of some points, from their coordinates.
type Tabulate<T> = fn(&GridSample<T>, Coordinates<'_>, &mut [u32], &mut [T]);
/// Reads some planes through such a table.
type Read<T, const PLANES: usize> = fn([&[T]; PLANES], &[u32], &[T], [&mut [T]; PLANES]);
/// This many planes share each look at the table.
const PLANES_TOGETHER: usize = 4;

struct GridSample<T> {
    sampler: Sampler,
    tabulate: Tabulate<T>,
    read_one: Read<T, 1>,
    read_several: Read<T, PLANES_TOGETHER>,
    has_f64_grid: bool,
    /// The image's length along each spatial axis.
    lengths: Vec<usize>,
    batch: usize,
    channels: usize,
    /// The points of each image.
    points: usize,
    /// The taps of each point.
    taps: usize,
    /// The most points in a table.
    block: usize,
    chunks: usize,
    rooms: Rooms<2>,
}

/// A grid from some point on.
#[derive(Clone, Copy)]
enum Coordinates<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
}

pub fn prepare(machine: &Machine, request: &Request<'_>, sampling: Sampling) -> Option<Box<dyn Kernel>> {
    let x = request.operands[0].layout;
    match x.dtype {
        _ if x.shape[2..].iter().product::<usize>() >= BEYOND as usize => None,
        DType::F64 => Some(Box::new(GridSample::<f64>::new(machine, request, sampling))),
        _ => Some(Box::new(GridSample::<f32>::new(machine, request, sampling))),
    }
}

impl<T: Real> GridSample<T> {
    fn new(machine: &Machine, request: &Request<'_>, sampling: Sampling) -> Self {
        /// Working out a tap takes about as long as reading it in so many channels, at a nanosecond each.
        const TABLE_CHANNELS: usize = 4;
        let x = request.operands[0].layout;
        let lengths = x.shape[2..].to_vec();
        let sampler = Sampler::new(request, sampling);
        let taps = sampler.width().pow(lengths.len() as u32);
        let tabulate: Tabulate<T> = match (sampler.width(), lengths.len()) {
            (1, _) => Self::tabulate::<1, 0>,
            (2, 2) => Self::tabulate::<2, 2>,
            (2, _) => Self::tabulate::<2, 0>,
            _ => Self::tabulate::<4, 0>,
        };
        let batch = x.shape[0];
        let channels = x.shape[1];
        let points: usize = request.results[0].shape[2..].iter().product();
        let nanoseconds = (batch * points).saturating_mul(taps * (channels + TABLE_CHANNELS));
        // Each block fetches the planes anew, so an image is split no further than to give each thread a part.
        let chunks = machine.chunks((batch * points).min(batch.max(machine.threads)), nanoseconds);
        let block = (MOST_TABLE_BYTES / (taps * (size_of::<u32>() + size_of::<T>()))).clamp(1, points);
        let rooms = Rooms::new(machine, chunks, [block * taps, block * taps * size_of::<T>() / size_of::<f32>()]);
        let has_f64_grid = request.operands[1].layout.dtype == DType::F64;
        Self {
            sampler,
            tabulate,
            read_one: reader(taps),
            read_several: reader(taps),
            has_f64_grid,
            lengths,
            batch,
            channels,
            points,
            taps,
            block,
            chunks,
            rooms,
        }
    }

    /// `WIDTH` is the sampler's. `AXES` is the number of spatial axes, or 0 in the version that takes any.
    fn tabulate<const WIDTH: usize, const AXES: usize>(
        &self,
        grid: Coordinates<'_>,
        offsets: &mut [u32],
        weights: &mut [T],
    ) {
        let axes = if AXES > 0 { AXES } else { self.lengths.len() };
        let taps = WIDTH.pow(axes as u32);
        let lengths = &self.lengths[..axes];
        let mut neighbours = [Neighbour { index: None, weight: 0.0 }; WIDTH];
        for (point, (offsets, weights)) in
            offsets.chunks_exact_mut(taps).zip(weights.chunks_exact_mut(taps)).enumerate()
        {
            offsets[0] = 0;
            weights[0] = T::of(1.0);
            let mut known = 1;
            for (axis, &length) in lengths.iter().enumerate() {
                let place = (point + 1) * axes - 1 - axis;
                let coordinate = match grid {
                    Coordinates::F32(grid) => f64::from(grid[place]),
                    Coordinates::F64(grid) => grid[place],
                };
                self.sampler.neighbours(coordinate, length, &mut neighbours);
                // Each tap of the earlier axes becomes `WIDTH`. Going backwards overwrites only those that are done.
                for tap in (0..known).rev() {
                    let offset = offsets[tap];
                    let weight = weights[tap];
                    for (number, neighbour) in neighbours.iter().enumerate() {
                        offsets[tap * WIDTH + number] = match neighbour.index {
                            Some(index) if offset != BEYOND => (offset as usize * length + index) as u32,
                            _ => BEYOND,
                        };
                        weights[tap * WIDTH + number] = weight * T::of(neighbour.weight);
                    }
                }
                known *= WIDTH;
            }
        }
    }
}

fn reader<T: Real, const PLANES: usize>(taps: usize) -> Read<T, PLANES> {
    match taps {
        1 => read::<T, 1, PLANES>,
        2 => read::<T, 2, PLANES>,
        4 => read::<T, 4, PLANES>,
        8 => read::<T, 8, PLANES>,
        16 => read::<T, 16, PLANES>,
        _ => read::<T, 64, PLANES>,
    }
}

fn read<T: Real, const TAPS: usize, const PLANES: usize>(
    planes: [&[T]; PLANES],
    offsets: &[u32],
    weights: &[T],
    mut results: [&mut [T]; PLANES],
) {
    let area = planes[0].len();
    // With this known, one test of an offset serves all the planes.
    assert!(planes.iter().all(|plane| plane.len() == area));
    let table = offsets.as_chunks::<TAPS>().0.iter().zip(weights.as_chunks::<TAPS>().0);
    for (point, (offsets, weights)) in table.enumerate() {
        let mut sums = [-T::ZERO; PLANES];
        for (&offset, &weight) in offsets.iter().zip(weights) {
            let offset = offset as usize;
            let taps = if offset < area { planes.map(|plane| plane[offset]) } else { [T::ZERO; PLANES] };
            sums.iter_mut().zip(taps).for_each(|(sum, tap)| *sum = *sum + tap * weight);
        }
        results.iter_mut().zip(sums).for_each(|(results, sum)| results[point] = sum);
    }
}

impl<T: Real> Kernel for GridSample<T> {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<T>(0);
        let grid = if self.has_f64_grid { Coordinates::F64(call.input(1)) } else { Coordinates::F32(call.input(1)) };
        let Call { outputs, scratch, .. } = *call;
        let area: usize = self.lengths.iter().product();
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [offsets, weights] = self.rooms.areas(scratch, member);
            // SAFETY: the area is a part of the scratch space that only this member of the team uses.
            let offsets = unsafe { offsets.as_slice_mut::<u32>() };
            // SAFETY: the area is another part of the scratch space that only this member of the team uses.
            let weights = unsafe { weights.as_slice_mut::<T>() };
            let mut rest = share(self.batch * self.points, chunk, self.chunks);
            while !rest.is_empty() {
                let image = rest.start / self.points;
                let first = rest.start % self.points;
                let count = self.block.min(rest.len()).min(self.points - first);
                let offsets = &mut offsets[..count * self.taps];
                let weights = &mut weights[..count * self.taps];
                let coordinates = match grid {
                    Coordinates::F32(grid) => Coordinates::F32(&grid[rest.start * self.lengths.len()..]),
                    Coordinates::F64(grid) => Coordinates::F64(&grid[rest.start * self.lengths.len()..]),
                };
                (self.tabulate)(self, coordinates, offsets, weights);
                let plane = |channel: usize| &x[(image * self.channels + channel) * area..][..area];
                let results = |channel: usize| {
                    let start = (image * self.channels + channel) * self.points + first;
                    // SAFETY: these are results of this chunk's points. Each point is in one chunk, and each channel is asked for once.
                    unsafe { outputs[0].elements_mut(start..start + count) }
                };
                let together = self.channels / PLANES_TOGETHER * PLANES_TOGETHER;
                for channel in (0..together).step_by(PLANES_TOGETHER) {
                    let channels = std::array::from_fn(|index| channel + index);
                    (self.read_several)(channels.map(plane), offsets, weights, channels.map(results));
                }
                for channel in together..self.channels {
                    (self.read_one)([plane(channel)], offsets, weights, [results(channel)]);
                }
                rest.start += count;
            }
        });
        Ok(())
    }
}
