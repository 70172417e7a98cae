//! `f32` convolutions over up to three spatial axes, with channels last.

mod depthwise;
mod direct;
mod narrow;
mod planar;
mod regions;
mod transposed;
mod weights;
mod windows;
mod winograd;

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Conv, DType, Op};

use regions::Regions;
pub use weights::Filters;
use weights::Method;

use super::convert;
use super::epilogue::Epilogue;
use super::image::{Image, channels_first};
use crate::sequence::{Port, Sequence};
use crate::{Call, Error, Kernel, Layout, Machine, Operand, Request};

/// Where one run's tensors start.
#[derive(Clone, Copy)]
struct Tensors {
    input: *const f32,
    /// The weights, packed as [`Filters`] say.
    weights: *const f32,
    output: *mut f32,
}

// SAFETY: these are only addresses. The threads that share them read the first two, and write disjoint parts of the last.
unsafe impl Sync for Tensors {}

impl Tensors {
    fn of(call: &Call<'_>) -> Self {
        Self { input: call.inputs[0].pointer(), weights: call.inputs[1].pointer(), output: call.outputs[0].pointer() }
    }
}

/// Packs weights that are not constant.
struct Pack(Filters);

impl Kernel for Pack {
    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let weights = call.input::<f32>(0);
        let target = call.output::<f32>(0);
        for piece in 0..self.0.pieces() {
            self.0.pack(piece, &weights[self.0.piece(piece)], target);
        }
        Ok(())
    }
}

/// The convolution on the weights that `first` makes of operand 1, in scratch space.
fn prepare_after(
    first: Box<dyn Kernel>,
    machine: &Machine,
    request: &Request<'_>,
    conv: &Conv,
    filters: Filters,
) -> Option<Box<dyn Kernel>> {
    let mut sequence = Sequence::default();
    let packed = sequence.temporary_bytes(size_of::<f32>() * filters.size());
    sequence.push(first, [Port::Input(1)], packed);
    let ports = (0..request.operands.len()).map(|index| if index == 1 { packed } else { Port::Input(index) });
    sequence.push(prepare(machine, request, conv, Some(filters))?, ports, Port::Output);
    Some(Box::new(sequence))
}

/// The convolution with weights that are packed in 16 bits, unless its epilogue has to run apart.
pub fn prepare_halves(
    machine: &Machine,
    request: &Request<'_>,
    conv: &Conv,
    filters: Filters,
) -> Option<Box<dyn Kernel>> {
    let widen = convert::prepare(machine, filters.size(), request.operands[1].layout.dtype, DType::F32)?;
    prepare_after(widen, machine, request, conv, filters)
}

/// The convolution, unless its epilogue has to run apart or only the reference kernel can do it.
pub fn prepare(
    machine: &Machine,
    request: &Request<'_>,
    conv: &Conv,
    packed: Option<Filters>,
) -> Option<Box<dyn Kernel>> {
    let weights = request.operands[1].layout;
    let Some(filters) = packed else {
        let filters = Filters::new(machine.tier, conv, &weights.shape)?;
        return prepare_after(Box::new(Pack(filters)), machine, request, conv, filters);
    };
    if !conv.window.channels_last {
        return prepare_channels_first(machine, request, conv, filters);
    }
    let sweep = |axis, length| Sweep::of_conv(conv, axis, length, weights.shape[axis + 2]).ok();
    let image = Image::new(request.operands[0].layout, &request.results[0], sweep)?;
    let epilogue = Epilogue::new(machine.tier, request, 1)?;
    let regions = if filters.method == Method::Direct { Regions::find(&image) } else { None };
    let direct_taps = regions.as_ref().map(|regions| regions.cost(&image));
    if let Some(tiling) = filters.winograd {
        let image = if filters.taps.across == 1 { as_one_row(image) } else { image };
        if filters.method == Method::OnlyWinograd || tiling.wins(&image, direct_taps) {
            return Some(winograd::prepare(machine, image, &filters, tiling, epilogue));
        }
    }
    if let Some(regions) = regions {
        return Some(regions::prepare(machine, image, &filters, regions, epilogue.without_finish(request)));
    }
    Some(match filters.method {
        Method::Depthwise => depthwise::prepare(machine, image, epilogue),
        Method::Planar => {
            planar::prepare(machine, image, &filters, conv.transposition.is_some(), epilogue.without_finish(request))
        }
        Method::Transposed(phases) => {
            transposed::prepare(machine, image, &filters, phases, epilogue.without_finish(request))
        }
        Method::Direct if narrow::suits(&image, &filters) => narrow::prepare(machine, image, &filters, epilogue),
        Method::Direct | Method::OnlyWinograd => direct::prepare(machine, image, &filters, epilogue),
    })
}

/// An image under a filter that only runs down, as one long row. The taps then lie a whole width apart in it.
fn as_one_row(image: Image) -> Image {
    let Image { rows, columns: Sweep { input: width, .. }, .. } = image;
    let columns = Sweep {
        input: rows.input * width,
        output: rows.output * width,
        dilation: rows.dilation * width,
        before: rows.before * width,
        after: rows.after * width,
        ..rows
    };
    Image { rows: Sweep::UNIT, columns, ..image }
}

/// The convolution between two transposes. An epilogue would see the wrong layout there, so it has to run apart.
fn prepare_channels_first(
    machine: &Machine,
    request: &Request<'_>,
    conv: &Conv,
    filters: Filters,
) -> Option<Box<dyn Kernel>> {
    if conv.epilogue.is_some() {
        return None;
    }
    let mut moved = conv.clone();
    moved.window.channels_last = true;
    let op = Op::Conv(Box::new(moved.clone()));
    let input = request.operands[0];
    channels_first(machine, input.layout, &request.results[0], 2, |layout: &Layout, result: &Layout| {
        let operands = [Operand { layout, ..input }, request.operands[1]];
        let request = Request { op: &op, operands: &operands, results: std::slice::from_ref(result) };
        prepare(machine, &request, &moved, Some(filters))
    })
}
