//! A `conv_integer` over up to three spatial axes: one product for each group, of the windows by its filters.

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Conv, DType, Op};

use super::blocks::{self, Batch, Offsets};
use super::epilogue::IntegerEpilogue;
use super::rows::RowSource;
use super::weights::{Source, Weights};
use super::{Packed, depthwise};
use crate::tuned::image::{Image, channels_first};
use crate::tuned::walk::{Axes, Axis};
use crate::{Kernel, Layout, Machine, Operand, Request};

/// The layout of weights of this shape, which has no size of 0.
pub fn layout(machine: &Machine, conv: &Conv, dtype: DType, shape: &[usize]) -> Option<Packed> {
    let [outputs, inputs, ref taps @ ..] = *shape else { return None };
    if !(1..=3).contains(&taps.len()) || !outputs.is_multiple_of(conv.groups) {
        return None;
    }
    let taps = taps.iter().product();
    if inputs == 1
        && outputs == conv.groups
        && let Some(filters) = depthwise::Filters::new(machine.tier, dtype, taps, outputs)
    {
        return Some(Packed::Depthwise(filters));
    }
    let sizes = [conv.groups, taps * inputs, outputs / conv.groups];
    Weights::new(machine, dtype, Source::Filters { taps }, sizes).map(Packed::Matrices)
}

/// Whether each window is the pixel of the same number.
fn is_pointwise(sweep: &Sweep) -> bool {
    sweep.taps == 1 && sweep.stride == 1 && sweep.before == 0 && sweep.output == sweep.input
}

/// The convolution on packed weights, unless its epilogue has to run apart.
pub fn prepare(machine: &Machine, request: &Request<'_>, conv: &Conv, packed: Packed) -> Option<Box<dyn Kernel>> {
    if !conv.window.channels_last {
        return prepare_channels_first(machine, request, conv, packed);
    }
    let result = &request.results[0];
    let taps = &request.operands[1].layout.shape[2..];
    let sweep = |axis, length| Sweep::of_conv(conv, axis, length, taps[axis]).ok();
    let image = Image::new(request.operands[0].layout, result, sweep)?;
    let epilogue = IntegerEpilogue::new(machine.tier, request, &result.shape);
    let weights = match packed {
        Packed::Matrices(weights) => weights,
        Packed::Depthwise(filters) => return Some(depthwise::prepare(machine, request, image, filters, epilogue)),
    };

    let channels = image.inputs / conv.groups;
    let is_matrix = conv.groups == 1 && [image.slices, image.rows, image.columns].iter().all(is_pointwise);
    let right_zero_stride = usize::from(request.operands[3].layout.count() > 1);
    let next_group = Offsets {
        left: channels,
        right: 1,
        right_zero: weights.columns * right_zero_stride,
        result_column: weights.columns,
        ..Offsets::default()
    };
    let batch = Batch {
        products: Axes::new([Axis { length: conv.groups, strides: next_group.to_array() }]),
        source: if is_matrix { RowSource::Matrix } else { RowSource::Windows { image, channels } },
        rows: image.output_pixels(),
        left_zero_stride: 0,
        right_zero_stride,
    };
    Some(blocks::prepare(machine, request, batch, weights, epilogue))
}

/// The convolution between two transposes. An epilogue would see the wrong layout there, so it has to run apart.
fn prepare_channels_first(
    machine: &Machine,
    request: &Request<'_>,
    conv: &Conv,
    packed: Packed,
) -> Option<Box<dyn Kernel>> {
    if conv.epilogue.is_some() {
        return None;
    }
    let mut moved = conv.clone();
    moved.window.channels_last = true;
    let op = Op::ConvInteger(Box::new(moved.clone()));
    let input = request.operands[0];
    channels_first(machine, input.layout, &request.results[0], request.operands.len(), |layout, result: &Layout| {
        let operands = [&[Operand { layout, ..input }], &request.operands[1..]].concat();
        prepare(
            machine,
            &Request { op: &op, operands: &operands, results: std::slice::from_ref(result) },
            &moved,
            packed,
        )
    })
}
