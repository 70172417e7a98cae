//! Operations that move elements without looking at them: views, joins, tiles and pads.

use oarlock_ir::PadMode;
use oarlock_ir::geometry::{self, Span};
use smallvec::SmallVec;

use super::walk::Walk;
use super::{Prepared, ints, kernel, unknown};
use crate::{Request, Sizes};

/// Fills `target` with runs of `run` bytes, taking from `source` the run of each number in `picks`.
pub fn pick(target: &mut [u8], source: &[u8], run: usize, picks: impl Iterator<Item = usize>) {
    fn fixed<const N: usize>(target: &mut [u8], source: &[u8], picks: impl Iterator<Item = usize>) {
        let source = source.as_chunks::<N>().0;
        target.as_chunks_mut::<N>().0.iter_mut().zip(picks).for_each(|(element, pick)| *element = source[pick]);
    }
    match run {
        0 => {}
        1 => fixed::<1>(target, source, picks),
        2 => fixed::<2>(target, source, picks),
        4 => fixed::<4>(target, source, picks),
        8 => fixed::<8>(target, source, picks),
        _ => (target.chunks_exact_mut(run).zip(picks))
            .for_each(|(part, pick)| part.copy_from_slice(&source[pick * run..][..run])),
    }
}

/// Fills `target` with copies of one element.
pub fn fill(target: &mut [u8], element: &[u8]) {
    pick(target, element, element.len(), std::iter::repeat(0));
}

pub fn whole() -> Prepared {
    kernel(0, |call| {
        call.output::<u8>(0).copy_from_slice(call.input(0));
        Ok(())
    })
}

/// Copies what a walk from element `first` meets to a dense target.
fn copy_walk(target: &mut [u8], source: &[u8], width: usize, first: usize, walk: &Walk<1>) {
    if target.is_empty() {
        return;
    }
    for (part, [row]) in target.chunks_exact_mut(walk.length * width).zip(walk.rows()) {
        let row = row.wrapping_add(first);
        match walk.steps {
            [1] => part.copy_from_slice(&source[row * width..][..part.len()]),
            _ => pick(part, source, width, (0..walk.length).map(|index| walk.along([row], index)[0])),
        }
    }
}

fn strided(request: &Request<'_>, first: usize, walk: Walk<1>) -> Prepared {
    let width = request.results[0].dtype.size();
    kernel(0, move |call| {
        copy_walk(call.output(0), call.input(0), width, first, &walk);
        Ok(())
    })
}

pub fn transpose(request: &Request<'_>, permutation: Option<&[usize]>) -> Prepared {
    let x = request.operands[0].layout;
    let order = (0..x.rank()).map(|axis| permutation.map_or(x.rank() - 1 - axis, |order| order[axis]));
    strided(request, 0, Walk::new(order.map(|axis| (x.shape[axis], [x.strides[axis]]))))
}

pub fn slice(request: &Request<'_>) -> Prepared {
    let x = request.operands[0].layout;
    let facts: SmallVec<[_; 5]> = request.operands.iter().map(|operand| operand.fact).collect();
    let mut first = 0;
    let mut strides = x.strides.clone();
    for (axis, bounds) in geometry::slice_axes(&facts, x.rank())?.unwrap_or_default() {
        let [start, end, step] = bounds.ok_or_else(|| unknown("a slice with unknown bounds"))?;
        let span = Span::new(x.shape[axis], start, end, step)?;
        first += span.start * strides[axis];
        strides[axis] = strides[axis].wrapping_mul(span.step.cast_unsigned());
    }
    let axes = request.results[0].shape.iter().zip(strides).map(|(&size, stride)| (size, [stride]));
    strided(request, first, Walk::new(axes))
}

pub fn expand(request: &Request<'_>) -> Prepared {
    strided(request, 0, Walk::broadcast(&request.results[0].shape, [request.operands[0].layout]))
}

pub fn tile(request: &Request<'_>) -> Prepared {
    let axes = request.operands[0].layout.axes().zip(&request.results[0].shape);
    let doubled = axes.flat_map(|((size, stride), &tiled)| [(tiled / size.max(1), [0]), (size, [stride])]);
    strided(request, 0, Walk::new(doubled))
}

pub fn split(request: &Request<'_>, axis: i64) -> Prepared {
    let x = request.operands[0].layout;
    let axis = geometry::axis(axis, x.rank())?;
    let width = x.dtype.size();
    let walks: Vec<_> = (request.results.iter())
        .map(|part| {
            let axes = part.shape.iter().zip(&x.strides).map(|(&size, &stride)| (size, [stride]));
            (Walk::new(axes), part.shape[axis] * x.strides[axis])
        })
        .collect();
    kernel(0, move |call| {
        let mut first = 0;
        for (result, (walk, distance)) in walks.iter().enumerate() {
            copy_walk(call.output(result), call.input(0), width, first, walk);
            first += distance;
        }
        Ok(())
    })
}

pub fn concat(request: &Request<'_>, axis: i64) -> Prepared {
    let result = &request.results[0];
    let axis = geometry::axis(axis, result.rank())?;
    let slice = result.strides[axis] * result.dtype.size();
    let runs: Sizes = request.operands.iter().map(|part| part.layout.shape[axis] * slice).collect();
    let joined = result.shape[axis] * slice;
    kernel(0, move |call| {
        let target = call.output::<u8>(0);
        let mut offset = 0;
        for (operand, &run) in runs.iter().enumerate().filter(|&(_, &run)| run > 0) {
            for (row, part) in target.chunks_exact_mut(joined).zip(call.input::<u8>(operand).chunks_exact(run)) {
                row[offset..][..run].copy_from_slice(part);
            }
            offset += run;
        }
        Ok(())
    })
}

/// One axis of a pad, in slices across it.
struct Margins {
    /// The slices cropped from the start, those that stay, and those added at each end.
    cropped: usize,
    kept: usize,
    before: usize,
    after: usize,
    /// The bytes of a slice of the input, and of one of the result.
    source_slice: usize,
    target_slice: usize,
}

pub fn pad(request: &Request<'_>, mode: PadMode) -> Prepared {
    let x = request.operands[0].layout;
    let result = &request.results[0];
    let pads = geometry::pads(&ints(request, 1).unwrap_or_default(), ints(request, 3).as_deref(), x.rank())?;
    if !matches!(mode, PadMode::Constant | PadMode::Edge | PadMode::Reflect | PadMode::Wrap) {
        return Err(unknown(mode.name()));
    }
    let padded_axes = pads.iter().rposition(|&pads| pads != [0, 0]).map_or(0, |last| last + 1);
    let margins = |axis: usize| {
        let [cropped, cropped_after] = pads[axis].map(|pad| pad.min(0).unsigned_abs() as usize);
        let [before, after] = pads[axis].map(|pad| pad.max(0) as usize);
        let kept = x.shape[axis].saturating_sub(cropped).saturating_sub(cropped_after);
        let [source_slice, target_slice] = [x, result].map(|layout| layout.strides[axis] * x.dtype.size());
        Margins { cropped, kept, before, after, source_slice, target_slice }
    };
    let axes: Vec<_> = (0..padded_axes).map(margins).collect();
    let keeps_nothing = x.count() == 0 || axes.iter().any(|axis| axis.kept == 0);
    kernel(0, move |call| {
        if keeps_nothing {
            fill(call.output(0), call.input(2))
        } else {
            pad_axes(call.output(0), call.input(0), &axes, mode, call.input(2))
        }
        Ok(())
    })
}

/// Writes the middle of the first axis, and then its margins from what has been written.
fn pad_axes(target: &mut [u8], source: &[u8], axes: &[Margins], mode: PadMode, value: &[u8]) {
    let Some((&Margins { cropped, kept, before, after, source_slice, target_slice: slice }, inner)) =
        axes.split_first()
    else {
        return target.copy_from_slice(source);
    };
    let middle = &mut target[before * slice..][..kept * slice];
    let source = &source[cropped * source_slice..][..kept * source_slice];
    if inner.is_empty() {
        middle.copy_from_slice(source);
    } else {
        for (target, source) in middle.chunks_exact_mut(slice).zip(source.chunks_exact(source_slice)) {
            pad_axes(target, source, inner, mode, value);
        }
    }
    if mode == PadMode::Constant {
        fill(&mut target[..before * slice], value);
        return fill(&mut target[(before + kept) * slice..], value);
    }
    // How far inwards the slice lies that is repeated at this distance beyond the edge.
    let inwards = |distance: usize| match mode {
        PadMode::Wrap => kept,
        PadMode::Reflect if kept > 1 => 2 * distance.min(kept - 1),
        _ => 1,
    };
    let starts = (1..=before).map(|distance| (before - distance, before - distance + inwards(distance)));
    let last = before + kept - 1;
    let ends = (1..=after).map(|distance| (last + distance, last + distance - inwards(distance)));
    for (to, from) in starts.chain(ends) {
        target.copy_within(from * slice..(from + 1) * slice, to * slice);
    }
}

pub fn append(request: &Request<'_>, axis: i64, ends: bool) -> Prepared {
    let result = &request.results[0];
    let axis = geometry::axis(axis, result.rank())?;
    let [held, rows] = [0, 1].map(|operand| request.operands[operand].layout.shape[axis]);
    let appending = geometry::Appending { held, rows, length: result.shape[axis], ends };
    let row_bytes = result.strides[axis] * result.dtype.size();
    let series_count: usize = result.shape[..axis].iter().product();
    kernel(0, move |call| {
        let positions = call.input::<i64>(2);
        for (number, series) in call.output::<u8>(0).chunks_exact_mut(appending.length * row_bytes).enumerate() {
            let own =
                |operand, count: usize| &call.input::<u8>(operand)[number * count * row_bytes..][..count * row_bytes];
            let written = appending.written(positions[number / (series_count / positions.len())])?;
            series[..held * row_bytes].copy_from_slice(own(0, held));
            series[written.start * row_bytes..written.end * row_bytes].copy_from_slice(own(1, rows));
            series[appending.cleared(&written).start * row_bytes..].fill(0);
        }
        Ok(())
    })
}
