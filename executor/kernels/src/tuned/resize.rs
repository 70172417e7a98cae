//! Linear and cubic resizes of `f32`, one axis at a time.
//!
//! Each position along the axis is a weighted sum of a few of the input's, from a table that is made once. The sums are in
//! `f64`, so that a flat area stays exactly flat, even at the largest float.

use oarlock_ir::{Coordinates, Resize};

use super::simd::tiered;
use super::walk::share;
use crate::reference::resize::{Axis, Filter, changed_axes};
use crate::sequence::{Port, Sequence};
use crate::{Call, Error, Kernel, Layout, Machine, Request, Tier};

/// A plan holds its tables outside the memory limit, so larger ones are left to the reference kernel and its scratch space.
const MOST_TAPS: usize = 1 << 20;

/// One term of a sum. None has the weight 0, so an infinity beside a position does not reach it.
struct Tap {
    /// Where the neighbour starts, among the elements of one `[length, inner]`.
    offset: usize,
    weight: f64,
}

/// Resizes the middle axis of `[outer, length, inner]`.
struct Stage {
    tier: Tier,
    outer: usize,
    length: usize,
    inner: usize,
    taps: Vec<Tap>,
    /// Where the taps of each position of the result start, and then where the last one's end.
    starts: Vec<usize>,
    chunks: usize,
}

/// The resize, unless only the reference kernel can do it.
pub fn prepare(machine: &Machine, request: &Request<'_>, resize: &Resize) -> Option<Box<dyn Kernel>> {
    let filter = Filter::of(resize)?;
    let mut x = request.operands[0].layout.clone();
    let mut axes = changed_axes(request, resize).ok()?;
    let is_too_long = |axis: &Axis| filter.taps(axis).saturating_mul(axis.stretch.output) > MOST_TAPS;
    if resize.coordinates == Coordinates::TfCropAndResize || x.count() == 0 || axes.iter().any(is_too_long) {
        return None;
    }
    // The last axis has no vectors to use, so it goes where the tensor is smallest: after shrinking, and before growing.
    let grows = |axis: &Axis| axis.stretch.output > axis.stretch.input;
    axes.sort_by_key(grows);
    let shrinking = axes.partition_point(|axis| !grows(axis));
    axes[shrinking..].reverse();

    let last = axes.last()?.number;
    let mut sequence = Sequence::default();
    let mut source = Port::Input(0);
    for axis in &axes {
        let stage = Stage::new(machine, &x, axis, filter, resize.exclude_outside);
        x.shape[axis.number] = axis.stretch.output;
        x = Layout::dense(x.dtype, &x.shape);
        let target = if axis.number == last { Port::Output } else { sequence.temporary(&x) };
        sequence.push(Box::new(stage), [source], target);
        source = target;
    }
    Some(Box::new(sequence))
}

impl Stage {
    fn new(machine: &Machine, x: &Layout, axis: &Axis, filter: Filter, exclude_outside: bool) -> Self {
        const TERMS_A_NANOSECOND: usize = 4;
        let outer: usize = x.shape[..axis.number].iter().product();
        let inner: usize = x.shape[axis.number + 1..].iter().product();
        let mut table = vec![[0.0; 2]; filter.taps(axis) * axis.stretch.output];
        filter.tabulate(axis, exclude_outside, &mut table);
        let mut taps = Vec::new();
        let mut starts = vec![0];
        for row in table.chunks_exact(filter.taps(axis)) {
            let weighted = row.iter().filter(|&&[_, weight]| weight != 0.0);
            taps.extend(weighted.map(|&[element, weight]| Tap { offset: element as usize * inner, weight }));
            starts.push(taps.len());
        }
        let terms = taps.len().saturating_mul(outer * inner);
        let chunks = machine.chunks(outer * axis.stretch.output, terms / TERMS_A_NANOSECOND);
        Self { tier: machine.tier, outer, length: axis.stretch.input, inner, taps, starts, chunks }
    }

    /// The length of the axis in the result.
    fn positions(&self) -> usize {
        self.starts.len() - 1
    }
}

/// Writes as many whole groups of `WIDTH` as fit from column `first` on, and returns the column after them.
#[inline(always)]
fn mix_columns<const WIDTH: usize>(source: &[f32], taps: &[Tap], mut first: usize, target: &mut [f32]) -> usize {
    for results in target[first..].as_chunks_mut::<WIDTH>().0 {
        let mut sums = [0.0; WIDTH];
        for tap in taps {
            for (sum, &value) in sums.iter_mut().zip(&source[tap.offset + first..][..WIDTH]) {
                *sum += f64::from(value) * tap.weight;
            }
        }
        for (result, sum) in results.iter_mut().zip(sums) {
            *result = sum as f32;
        }
        first += WIDTH;
    }
    first
}

tiered!(
    /// Writes consecutive positions of one `[length, inner]`, from `first` on.
    unsafe fn mix(_s: S, stage: &Stage, source: &[f32], first: usize, target: &mut [f32]) {
        let taps = stage.starts[first..].windows(2).map(|bounds| &stage.taps[bounds[0]..bounds[1]]);
        if stage.inner == 1 {
            for (result, taps) in target.iter_mut().zip(taps) {
                *result = taps.iter().fold(0.0, |sum, tap| sum + f64::from(source[tap.offset]) * tap.weight) as f32;
            }
            return;
        }
        for (results, taps) in target.chunks_exact_mut(stage.inner).zip(taps) {
            let column = mix_columns::<32>(source, taps, 0, results);
            let column = mix_columns::<4>(source, taps, column, results);
            // A photo has three colours.
            let column = mix_columns::<3>(source, taps, column, results);
            mix_columns::<1>(source, taps, column, results);
        }
    }
);

impl Kernel for Stage {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<f32>(0);
        let output = call.outputs[0];
        let positions = self.positions();
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let mut rows = share(self.outer * positions, chunk, self.chunks);
            while !rows.is_empty() {
                let outer = rows.start / positions;
                let end = rows.end.min((outer + 1) * positions);
                let source = &x[outer * self.length * self.inner..][..self.length * self.inner];
                // SAFETY: each chunk has its own rows of the result.
                let target = unsafe { output.elements_mut(rows.start * self.inner..end * self.inner) };
                // SAFETY: the tier is a machine's.
                unsafe { mix(self.tier, self, source, rows.start % positions, target) };
                rows.start = end;
            }
        });
        Ok(())
    }
}
