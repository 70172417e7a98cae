//! Expresses each view as strides over its operand's bytes.

use oarlock_ir::geometry::{self, Span};
use oarlock_ir::{Fact, Op, RuleError};
use oarlock_kernels::{Layout, Window};
use smallvec::{SmallVec, smallvec};

/// How each result reads `source`. `None` if the operation reshapes across gaps, which no strides can express.
pub(super) fn windows(
    op: &Op,
    facts: &[&Fact],
    source: &Layout,
    results: &[Layout],
) -> Result<Option<SmallVec<[Window; 1]>>, RuleError> {
    let mut window = Window::from(source);
    let shape = &results[0].shape;
    match op {
        Op::Transpose { permutation: Some(order) } => {
            window.axes = order.iter().map(|&axis| window.axes[axis]).collect()
        }
        Op::Transpose { permutation: None } => window.axes.reverse(),
        Op::Expand => {
            window.axes = shape
                .iter()
                .zip(source.broadcast_strides(shape.len()))
                .map(|(&length, stride)| (length, stride as isize))
                .collect();
        }
        Op::Slice => {
            for (axis, bounds) in geometry::slice_axes(facts, source.rank())?.into_iter().flatten() {
                let [start, end, step] = bounds.expect("sizes are known while specialising");
                let span = Span::new(source.shape[axis], start, end, step)?;
                window.start += span.start * source.strides[axis];
                window.axes[axis] = (span.length, source.strides[axis] as isize * span.step);
            }
        }
        Op::Split { axis, .. } => {
            let axis = geometry::axis(*axis, source.rank())?;
            let mut parts = SmallVec::new();
            for result in results {
                window.axes[axis].0 = result.shape[axis];
                parts.push(window.clone());
                window.start += result.shape[axis] * source.strides[axis];
            }
            return Ok(Some(parts));
        }
        _ => return Ok(source.reshaped(shape).map(|layout| smallvec![Window::from(&layout)])),
    }
    Ok(Some(smallvec![window]))
}

/// The layout of a window, unless it runs backwards. Equal tensors get equal strides wherever strides do not matter.
pub(super) fn forward_layout(window: &Window, dense: &Layout) -> Option<Layout> {
    let strides = window.axes.iter().map(|&(_, stride)| usize::try_from(stride).ok()).collect::<Option<_>>()?;
    let layout = Layout { strides, ..dense.clone() };
    Some(if layout.is_dense() { dense.clone() } else { layout })
}
