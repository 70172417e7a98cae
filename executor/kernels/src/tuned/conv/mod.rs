//! `f32` convolutions over one or two spatial axes, with channels last.

mod depthwise;
mod direct;
mod tiling;
mod transforms;
mod weights;
mod winograd;

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Conv, DType, Op};

pub use weights::Filters;
use weights::Method;

use super::convert;
use super::epilogue::Epilogue;
use super::image::{Image, channels_first};
use crate::sequence::{Port, Sequence};
use crate::{Call, Error, Kernel, Layout, Machine, Operand, Request};

/// Packs weights that are not constant.
struct Pack(Filters);

impl Kernel for Pack {
    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (weights, target) = (call.input::<f32>(0), call.output::<f32>(0));
        (0..self.0.pieces()).for_each(|piece| self.0.pack(piece, &weights[self.0.piece(piece)], target));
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
    let packed = sequence.temporary_bytes(4 * filters.size());
    sequence.push(first, [Port::Input(1)], packed);
    let ports = (0..request.operands.len()).map(|index| if index == 1 { packed } else { Port::Input(index) });
    sequence.push(prepare(machine, request, conv, Some(filters))?, ports, Port::Output);
    Some(Box::new(sequence))
}

/// As [`prepare`], for weights that are packed in 16 bits.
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
    let (input, weights, result) = (request.operands[0], request.operands[1].layout, &request.results[0]);
    let Some(filters) = packed else {
        let filters = Filters::new(machine.tier, conv, &weights.shape)?;
        return prepare_after(Box::new(Pack(filters)), machine, request, conv, filters);
    };
    if !conv.window.channels_last {
        let mut moved = conv.epilogue.is_none().then(|| conv.clone())?;
        moved.window.channels_last = true;
        return channels_first(machine, input.layout, result, 2, |layout: &Layout, result: &Layout| {
            let (op, operands) =
                (Op::Conv(Box::new(moved.clone())), [Operand { layout, ..input }, request.operands[1]]);
            prepare(
                machine,
                &Request { op: &op, operands: &operands, results: std::slice::from_ref(result) },
                &moved,
                packed,
            )
        });
    }
    let image = Image::new(input.layout, result, |axis, length| {
        Sweep::of_conv(conv, axis, length, weights.shape[axis + 2]).ok()
    })?;
    let epilogue = Epilogue::new(machine.tier, request, 1)?;
    Some(match (filters.method, filters.winograd) {
        (_, Some(tiling)) if filters.method == Method::OnlyWinograd || tiling.wins(&image) => {
            winograd::prepare(machine, image, &filters, tiling, epilogue)
        }
        (Method::Depthwise, _) => depthwise::prepare(machine, image, epilogue),
        (Method::Transposed { .. }, _) => {
            direct::prepare_transposed(machine, image, &filters, epilogue.without_finish(request))
        }
        (Method::Direct | Method::OnlyWinograd, _) => direct::prepare(machine, image, &filters, epilogue),
    })
}
