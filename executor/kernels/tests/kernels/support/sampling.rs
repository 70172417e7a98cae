//! Seeded cases of the operations that sample images or fold windows. The CPU's kernels and CUDA's both run them.

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{DType, Interpolation, Op, Outside, RoiAlign, Sampling};

use super::{Draw, SPECIALS, Value, ints};

/// An operation and its operands.
pub type Case = (Op, Vec<Value>);

/// Floats from -2 to 2 with a few special ones, in either width.
fn floats(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Value {
    let mut value = draw.floats(shape);
    if value.layout.count() > 0 {
        draw.sprinkle(&mut value, &SPECIALS);
    }
    if dtype == DType::F64 { Value::of(shape, &value.numbers()) } else { value }
}

pub fn grid_sample(draw: &mut Draw, dtype: DType, grid_type: DType) -> Case {
    let axes = draw.pick(&[1, 2, 2, 3]);
    let batch = 1 + draw.below(2);
    let mut image = vec![batch, draw.pick(&[1, 2, 3, 5])];
    image.extend((0..axes).map(|_| draw.pick(&[1, 2, 5, 5, 8, 8, 10, 0])));
    let grid = [vec![batch], draw.shape(axes, 90), vec![axes]].concat();
    let mut sampling = Sampling::new(draw.pick(Interpolation::ALL), draw.pick(Outside::ALL));
    sampling.align_corners = draw.flag();
    (Op::GridSample(sampling), vec![floats(draw, dtype, &image), floats(draw, grid_type, &grid)])
}

/// Its regions may be upside down, and reach beyond the image.
pub fn roi_align(draw: &mut Draw, dtype: DType) -> Case {
    let image = [1 + draw.below(2), draw.size(20), draw.size(12), draw.size(12)];
    let count = draw.size(9);
    let mut align = RoiAlign::new([1 + draw.below(3), 1 + draw.below(3)]);
    align.samples = draw.pick(&[None, None, Some(1), Some(2), Some(7)]);
    align.scale = draw.pick(&[1.0, 0.3]);
    align.half_pixel = draw.flag();
    align.largest = draw.flag();
    let mut regions =
        Value::of(&[count, 4], &Vec::from_iter((0..4 * count).map(|_| draw.below(80) as f32 / 4.0 - 4.0)));
    draw.sprinkle(&mut regions, &[f32::NAN]);
    let regions = if dtype == DType::F64 { Value::of(&[count, 4], &regions.numbers()) } else { regions };
    let images = Vec::from_iter((0..count).map(|_| draw.below(image[0]) as i64));
    (Op::RoiAlign(Box::new(align)), vec![floats(draw, dtype, &image), regions, ints(&images)])
}

/// `None` if the window that was drawn does not fit its image.
pub fn fold(draw: &mut Draw, dtype: DType) -> Option<Case> {
    let axes = 1 + draw.below(3);
    let mut window = draw.window(axes, 3);
    window.channels_last = false;
    let sizes = draw.shape(axes, 40);
    let taps = Vec::from_iter((0..axes).map(|_| 1 + draw.below(3)));
    let mut windows = 1;
    for axis in 0..axes {
        windows *= Sweep::of_fold(&window, axis, sizes[axis], taps[axis]).ok()?.output;
    }
    let shape = [1 + draw.below(2), draw.size(4) * taps.iter().product::<usize>(), windows];
    let columns = if dtype.is_float() { floats(draw, dtype, &shape) } else { draw.tensor(dtype, &shape) };
    let list = |sizes: &[usize]| ints(&Vec::from_iter(sizes.iter().map(|&size| size as i64)));
    Some((Op::Fold(Box::new(window)), vec![columns, list(&sizes), list(&taps)]))
}
