//! Convolutions and pools.

use oarlock_ir::{Conv, Coordinates, DType, Interpolation, Op, Padding, Pool, PoolKind, Resize, Transposition, Window};

use super::harness::{check, check_with_epilogue, for_each_path, is_same};
use crate::support::{Draw, SPECIALS, Value, expected, for_seeds};

fn image(draw: &mut Draw, window: &Window, channels: usize, longest: usize) -> Value {
    let mut shape = vec![draw.size(2), channels];
    shape.extend(match window.strides.len() {
        1 => vec![draw.size(8 * longest)],
        2 => vec![draw.size(longest / 2), draw.size(longest)],
        _ => vec![draw.size(6), draw.size(longest / 2), draw.size(longest)],
    });
    if window.channels_last {
        shape[1..].rotate_left(1);
    }
    draw.floats(&shape)
}

fn check_conv(
    draw: &mut Draw,
    conv: Conv,
    [inputs, outputs]: [usize; 2],
    taps: Vec<usize>,
    longest: usize,
    tolerance: f64,
) {
    let channels =
        if conv.transposition.is_some() { [conv.groups * inputs, outputs] } else { [conv.groups * outputs, inputs] };
    let dtype = draw.pick(&[DType::F32, DType::F32, DType::F16, DType::BF16]);
    let weights = draw.floats(&[&channels[..], &taps].concat());
    let weights = expected(&Op::Cast(dtype), &[weights]).unwrap().remove(0);
    let values = vec![image(draw, &conv.window, conv.groups * inputs, longest), weights];
    check_with_epilogue(draw, Op::Conv(Box::new(conv)), values, tolerance);
}

#[test]
fn direct_and_transposed_convolution() {
    for_seeds(150, |draw| {
        let axes = 1 + draw.below(2);
        let mut conv = Conv::new(draw.window(axes, 3));
        conv.groups = draw.pick(&[1, 1, 1, 2, 3]);
        if draw.below(3) == 0 {
            let mut transposition = Transposition::default();
            transposition.output_padding = (0..axes).map(|_| draw.below(2)).collect();
            transposition.output_sizes = (0..axes * usize::from(draw.below(5) == 0)).map(|_| draw.size(20)).collect();
            conv.transposition = Some(transposition);
        }
        let taps = if draw.below(4) == 0 { vec![1; axes] } else { (0..axes).map(|_| draw.size(4)).collect() };
        let channels = if draw.flag() { [draw.size(40), draw.size(9)] } else { [draw.size(5), draw.size(70)] };
        check_conv(draw, conv, channels, taps, 16, 2e-6);
    });
}

#[test]
fn windows_that_are_mostly_padding() {
    for_seeds(30, |draw| {
        let axes = 1 + draw.below(2);
        let mut conv = Conv::new(draw.window(axes, 2));
        conv.groups = draw.pick(&[1, 1, 2]);
        conv.window.dilations = (0..axes).map(|_| draw.pick(&[5, 12, 40])).collect();
        let pads =
            conv.window.dilations.iter().map(|&dilation| [dilation + draw.below(2), draw.pick(&[1, 3]) * dilation]);
        conv.window.padding = Padding::Explicit(pads.collect());
        let channels = [draw.size(20), 4 + draw.size(40)];
        check_conv(draw, conv, channels, vec![3; axes], 16, 2e-6);
    });
}

#[test]
fn wide_filters_that_only_run_down() {
    for_seeds(12, |draw| {
        let mut conv = Conv::new(draw.window(2, 1));
        conv.window.dilations[0] = draw.size(2);
        if let Padding::Explicit(pads) = &mut conv.window.padding {
            pads[1] = [0, draw.pick(&[0, 0, 0, 1])];
        }
        let taps = vec![draw.pick(&[3, 5, 7]), 1];
        let channels = [32 + draw.below(2), 32];
        check_conv(draw, conv, channels, taps, 30, 1e-5);
    });
}

#[test]
fn three_taps_across_with_few_outputs() {
    for_seeds(30, |draw| {
        let axes = 1 + draw.below(3);
        let mut conv = Conv::new(draw.window(axes, 2));
        conv.window.strides[axes - 1] = 1;
        conv.window.dilations[axes - 1] = 1;
        let mut taps = Vec::from_iter((0..axes).map(|_| draw.size(3)));
        taps[axes - 1] = 3;
        let channels = [draw.size(10), draw.pick(&[4, 5, 8, 13, 16])];
        check_conv(draw, conv, channels, taps, 20, 2e-6);
    });
}

#[test]
fn convolution_of_volumes() {
    for_seeds(90, |draw| {
        let mut conv = Conv::new(draw.window(3, 2));
        conv.groups = draw.pick(&[1, 1, 1, 3]);
        if draw.flag() {
            let mut transposition = Transposition::default();
            transposition.output_padding = (0..3).map(|_| draw.below(2)).collect();
            conv.transposition = Some(transposition);
        }
        let taps = (0..3).map(|_| draw.size(3)).collect();
        let channels = [draw.size(5), draw.size(12)];
        check_conv(draw, conv, channels, taps, 10, 2e-6);
    });
}

/// Only the first of these keeps the slices apart, and so can take Winograd's method.
#[test]
fn wide_convolution_of_volumes() {
    for (taps, slice_padding) in [([1, 3, 3], 0), ([1, 3, 3], 1), ([3, 1, 3], 0)] {
        for_seeds(2, |draw| {
            let mut window = Window::new(3);
            window.channels_last = true;
            window.padding = Padding::Explicit(vec![[slice_padding; 2], [1; 2], [1; 2]]);
            let values = [draw.floats(&[2, 3, 6, 9, 16]), draw.floats(&[&[32, 16], &taps[..]].concat())];
            check(draw, &Op::Conv(Box::new(Conv::new(window))), &values, 1e-5);
        });
    }
}

#[test]
fn one_window_covers_each_image() {
    for_seeds(20, |draw| {
        let axes = 1 + draw.below(3);
        let taps = Vec::from_iter((0..axes).map(|_| draw.size(4)));
        let mut conv = Conv::new(Window::new(axes));
        conv.window.channels_last = true;
        conv.groups = draw.size(2);
        let [batch, inputs, outputs] = [draw.size(20), draw.size(5), 1 + draw.size(20)];
        let x = draw.floats(&[&[batch], &taps[..], &[conv.groups * inputs]].concat());
        let weights = draw.floats(&[&[conv.groups * outputs, inputs], &taps[..]].concat());
        check_with_epilogue(draw, Op::Conv(Box::new(conv)), vec![x, weights], 2e-6);
    });
}

#[test]
fn depthwise_convolution() {
    for_seeds(120, |draw| {
        let axes = 1 + draw.below(2);
        let mut conv = Conv::new(draw.window(axes, 2));
        conv.groups = 1 + draw.size(40);
        let taps = (0..axes).map(|_| draw.pick(&[1, 2, 3, 3, 5, 5, 7])).collect();
        check_conv(draw, conv, [1, 1], taps, 36, 1e-6);
    });
}

#[test]
fn depthwise_convolution_of_volumes() {
    for_seeds(20, |draw| {
        let mut conv = Conv::new(draw.window(3, 2));
        conv.groups = 4 + draw.size(20);
        let taps = (0..3).map(|_| draw.pick(&[1, 2, 3, 3])).collect();
        check_conv(draw, conv, [1, 1], taps, 12, 1e-6);
    });
}

/// Some images are large enough for several tiles, and some have several sets of groups.
#[test]
fn convolution_with_few_channels_in_a_group() {
    for_seeds(70, |draw| {
        let axes = 1 + draw.below(3);
        let mut conv = Conv::new(draw.window(axes, 3));
        conv.groups = draw.pick(&[1, 1, 3, 18]);
        if draw.flag() {
            conv.transposition = Some(Transposition::default());
        }
        let taps = (0..axes).map(|_| draw.size(if axes == 3 { 3 } else { 5 })).collect();
        let is_large = conv.groups == 1 && draw.below(3) == 0;
        let most_channels = if is_large || conv.groups > 3 { 2 } else { 4 };
        let channels = [draw.size(most_channels), draw.size(most_channels)];
        check_conv(draw, conv, channels, taps, if is_large { [900, 130, 20] } else { [30, 20, 6] }[axes - 1], 2e-6);
    });
}

#[test]
fn winograd_convolution() {
    for_seeds(30, |draw| {
        let taps = if draw.flag() {
            vec![3, 3]
        } else {
            draw.pick(&[vec![3], vec![4], vec![5], vec![7], vec![11], vec![1, 3]])
        };
        let conv = Conv::new(draw.window(taps.len(), 1));
        let channels = [15 + draw.size(20), 31 + draw.size(20)];
        check_conv(draw, conv, channels, taps, 28, 1e-5);
    });
}

/// What maps, scans and depth images mark missing pixels with.
const NO_DATA: [f32; 6] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MIN, 1e20, -9999.0];

/// Marks a few pixels, in one channel or in all, and holds each result to the rounding error of its own window: a share of
/// the sum of its terms' magnitudes. Some weights are zero, as after pruning.
fn check_no_data(draw: &mut Draw, mut conv: Conv, weight_shape: &[usize], longest: usize) {
    conv.window.channels_last = true;
    let channels = if conv.transposition.is_some() { weight_shape[0] } else { weight_shape[1] };
    let mut x = image(draw, &conv.window, channels, longest);
    let mark = draw.pick(&NO_DATA);
    for _ in 0..draw.size(3) {
        let pixel = draw.below(x.layout.count() / channels) * channels;
        let marked = if draw.flag() { channels } else { 1 };
        (pixel..pixel + marked).for_each(|position| x.set(position, mark));
    }
    // They are small enough for no sum of the largest floats to overflow.
    let sizes = [0.0, 1e-4, -2e-4, 3e-4, -1e-4];
    let weights: Vec<f32> = (0..weight_shape.iter().product()).map(|_| draw.pick(&sizes)).collect();
    let values = [x, Value::of(weight_shape, &weights)];

    let op = Op::Conv(Box::new(conv));
    let Some(wanted) = expected(&op, &values) else { return };
    let magnitudes = values.each_ref().map(|value| {
        Value::of(&value.layout.shape, &Vec::from_iter(value.numbers().into_iter().map(|number| number.abs() as f32)))
    });
    let bounds = expected(&op, &magnitudes).unwrap()[0].numbers();
    let wanted = wanted[0].numbers();
    for_each_path(draw, &op, &values, |got, case| {
        for (index, got) in got[0].numbers().into_iter().enumerate() {
            let wanted = wanted[index];
            let is_close = is_same(got, wanted) || (wanted.is_finite() && (got - wanted).abs() <= 2e-5 * bounds[index]);
            assert!(is_close, "with {mark:e}, element {index} is {got:e}, not {wanted:e}: {case}");
        }
    });
}

#[test]
fn no_data_stays_in_its_windows_under_winograd() {
    for_seeds(40, |draw| {
        let taps = if draw.flag() { vec![3, 3] } else { vec![draw.pick(&[3, 4, 5, 7, 11, 16])] };
        let conv = Conv::new(draw.window(taps.len(), 1));
        let channels = [draw.pick(&[32, 37]), draw.pick(&[16, 21])];
        check_no_data(draw, conv, &[&channels[..], &taps].concat(), 24);
    });
}

#[test]
fn no_data_stays_in_its_windows_when_transposed() {
    for_seeds(60, |draw| {
        let axes = 1 + draw.below(2);
        let mut conv = Conv::new(draw.window(axes, 3));
        conv.groups = draw.pick(&[1, 1, 2]);
        conv.transposition = Some(Transposition::default());
        let mut shape = vec![conv.groups * draw.size(5), draw.size(40)];
        shape.extend((0..axes).map(|_| draw.size(5)));
        check_no_data(draw, conv, &shape, 10);
    });
}

#[test]
fn pools() {
    for_seeds(150, |draw| {
        let axes = 1 + draw.below(3);
        let mut pool = Pool::new(
            draw.pick(&[PoolKind::Max, PoolKind::Average, PoolKind::PaddedAverage]),
            (0..axes).map(|_| draw.size(4)).collect(),
        );
        pool.window = draw.window(axes, 3);
        pool.ceil = draw.flag();
        pool.window.channels_last = draw.below(3) > 0;
        let has_few_channels = draw.flag();
        let channels = draw.size(if has_few_channels { 4 } else { 70 });
        let mut x = image(draw, &pool.window, channels, if has_few_channels { 40 } else { 14 });
        draw.sprinkle(&mut x, &SPECIALS);
        check(draw, &Op::Pool(Box::new(pool)), &[x], 1e-6);
    });
}

#[test]
fn no_data_stays_in_its_window_in_a_transposed_volume() {
    for_seeds(20, |draw| {
        let mut conv = Conv::new(draw.window(3, 2));
        conv.window.dilations = (0..3).map(|_| draw.size(2)).collect();
        conv.transposition = Some(Transposition::default());
        let weight_shape = [4, 10, 3, 3, 3].map(|most| draw.size(most));
        check_no_data(draw, conv, &weight_shape, 6);
    });
}

#[test]
fn resizes() {
    for_seeds(100, |draw| {
        let mut resize = Resize::new(draw.pick(&[Interpolation::Linear, Interpolation::Cubic]));
        resize.coordinates = draw.pick(&[Coordinates::HalfPixel, Coordinates::AlignCorners, Coordinates::Asymmetric]);
        resize.antialias = draw.flag();
        resize.exclude_outside = draw.flag();
        let rank = 1 + draw.below(4);
        let shape = draw.shape(rank, 200);
        let sizes =
            Vec::from_iter(shape.iter().map(|&size| if draw.flag() { size } else { draw.size(2 * size) } as i64));
        let op = Op::Resize(Box::new(resize));
        let mut values = [draw.floats(&shape), Value::of(&[rank], &sizes)];
        draw.sprinkle(&mut values[0], &SPECIALS);
        check(draw, &op, &values, 3e-7);

        values[0] = Value::of(&shape, &vec![f32::MIN; shape.iter().product()]);
        for_each_path(draw, &op, &values, |got, case| {
            assert!(got[0].numbers().iter().all(|&number| number == f64::from(f32::MIN)), "{case}");
        });
    });
}
