//! Pads and tiles, as strided copies.

use oarlock_ir::{PadMode, geometry};

use super::copy::{Part, Window, copy};
use crate::{Kernel, Layout, Machine, Request, Sizes};

/// A plan lists a pad's boxes, so one that has more is left to the reference kernel. Four padded axes make this many.
const MOST_BOXES: usize = 81;

/// Some positions along one axis of a pad's result, and the positions of the input that they repeat.
#[derive(Clone, Copy)]
struct Stretch {
    target: usize,
    length: usize,
    source: usize,
    step: isize,
}

/// One axis of a pad.
struct Margins {
    /// The positions of the input that stay.
    kept: Stretch,
    before: Stretch,
    after: Stretch,
}

impl Margins {
    /// `None` if nothing stays, or a margin would have to repeat the input more than once.
    fn new(size: usize, pads: [i64; 2], mode: PadMode) -> Option<Self> {
        let [cropped, cropped_after] = pads.map(|pad| pad.min(0).unsigned_abs() as usize);
        let [before, after] = pads.map(|pad| pad.max(0) as usize);
        let length = size.checked_sub(cropped)?.checked_sub(cropped_after).filter(|&length| length > 0)?;
        let last = cropped + length - 1;
        let ([leading, trailing], step) = match mode {
            PadMode::Constant | PadMode::Edge => ([cropped, last], 0),
            PadMode::Reflect if before.max(after) < length => ([cropped + before, last.saturating_sub(1)], -1),
            PadMode::Wrap if before.max(after) <= length => ([last + 1 - before, cropped], 1),
            _ => return None,
        };
        Some(Self {
            kept: Stretch { target: before, length, source: cropped, step: 1 },
            before: Stretch { target: 0, length: before, source: leading, step },
            after: Stretch { target: before + length, length: after, source: trailing, step },
        })
    }
}

impl Stretch {
    /// A box with one more axis, whose strides in its input and in the result are these.
    fn extend(self, mut part: Part, source_stride: usize, target_stride: usize) -> Part {
        part.source.start += self.source * source_stride;
        part.source.axes.push((self.length, self.step * source_stride as isize));
        part.offset += self.target * target_stride;
        part
    }
}

/// The pad as a few boxes of the result, each of which is a window of the input or repeats the value.
pub fn pad(machine: &Machine, request: &Request<'_>, mode: PadMode) -> Option<Box<dyn Kernel>> {
    const VALUE: usize = 2;
    let x = request.operands[0].layout;
    let result = &request.results[0];
    let axes = request.operands.get(3).and_then(|axes| axes.fact.ints());
    let pads = geometry::pads(&request.operands[1].fact.ints()?, axes.as_deref(), x.rank()).ok()?;
    let mut boxes = vec![Part { input: 0, source: Window { start: 0, axes: Default::default() }, offset: 0 }];
    for (axis, &pads) in pads.iter().enumerate() {
        let Margins { kept, before, after } = Margins::new(x.shape[axis], pads, mode)?;
        let target_stride = result.strides[axis];
        for part in std::mem::take(&mut boxes) {
            if part.input == VALUE {
                let whole = Stretch { target: 0, length: result.shape[axis], source: 0, step: 0 };
                boxes.push(whole.extend(part, 0, target_stride));
                continue;
            }
            boxes.push(kept.extend(part.clone(), x.strides[axis], target_stride));
            for margin in [before, after].into_iter().filter(|margin| margin.length > 0) {
                boxes.push(if mode == PadMode::Constant {
                    let axes = part.source.axes.iter().map(|&(length, _)| (length, 0)).collect();
                    margin.extend(Part { input: VALUE, source: Window { start: 0, axes }, ..part }, 0, target_stride)
                } else {
                    margin.extend(part.clone(), x.strides[axis], target_stride)
                });
            }
        }
        if boxes.len() > MOST_BOXES {
            return None;
        }
    }
    Some(copy(machine, boxes, result))
}

/// The tile as a copy that has, before each axis, one along which the input repeats.
pub fn tile(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    let result = &request.results[0];
    let axes = request.operands[0].layout.axes().zip(&result.shape);
    let doubled = axes.flat_map(|((length, stride), &tiled)| [(tiled / length, 0), (length, stride as isize)]);
    let source = Window { start: 0, axes: doubled.collect() };
    let shape: Sizes = source.axes.iter().map(|&(length, _)| length).collect();
    copy(machine, [Part { input: 0, source, offset: 0 }], &Layout::dense(result.dtype, &shape))
}
