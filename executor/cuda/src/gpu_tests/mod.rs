//! Every CUDA kernel against its reference. These need GPU 0, or the stand-in of `cargo xtask test --cuda`.
//!
//! Each element type and formula is compiled apart, so tests draw many shapes and few of those.

mod halves;
mod harness;
mod products;

use oarlock_device::{Device, Place, Work, conformance};
use oarlock_ir::DType::{Bool, F16, F32, F64, I8, I32, I64, U8, U64};
use oarlock_ir::{
    BinaryOp, Coordinates, DType, Distribution, Interpolation, Normalize, Op, PadMode, Pool, PoolKind, Reduce,
    Reduction, Resize, Rounding, Scalar, UnaryOp,
};
use oarlock_kernels::{Layout, Machine, Part, Team, Window};

use super::{Gpu, supports};
use crate::support::{Draw, Value, execute as execute_on_cpu, failure, for_seeds, ints};
use crate::support::{SPECIALS, awkward, sampling};
use harness::{EXACT, Way, check, execute, filled, prepare, tensor};
use products::{check_with_epilogue, image};

#[test]
fn what_has_no_kernel_is_not_supported() {
    assert!(!supports(&Op::DynamicQuantize, &[F32]));
    assert!(supports(&Op::Binary(BinaryOp::Add), &[F16, F16]) && !supports(&Op::Range, &[F16; 3]));
    assert!(supports(&Op::Gather { axis: 0 }, &[F16, I64]) && supports(&Op::Binary(BinaryOp::Add), &[U8, U8]));
    let refusal = Gpu::new(&Device::open(Place::Cpu).unwrap(), false).err().unwrap();
    assert_eq!(refusal.0, "cpu is not a CUDA device");
}

fn any_shape(draw: &mut Draw, least_rank: usize, longest: usize) -> Vec<usize> {
    let rank = least_rank + draw.below(4 - least_rank);
    draw.shape(rank, longest)
}

/// With some NaN, infinities and zeros, if it holds `f32`.
fn with_specials(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Value {
    let mut value = tensor(draw, dtype, shape);
    if dtype == F32 && value.layout.count() > 0 {
        draw.sprinkle(&mut value, &SPECIALS);
    }
    value
}

/// Checks an element-wise operation on operands that broadcast, if its shape rule takes these types.
fn check_elementwise(op: &Op, dtypes: &[DType]) {
    for_seeds(6, |draw| {
        let shape = any_shape(draw, 0, 100);
        let mut operand = |&dtype: &DType| {
            let own = if draw.flag() { shape.clone() } else { draw.within(&shape) };
            with_specials(draw, dtype, &own)
        };
        let values: Vec<_> = dtypes.iter().map(&mut operand).collect();
        check(draw, op, &values, if dtypes[0] == F64 { 1e-14 } else { 1e-6 });
    });
}

/// Indices along axes of these lengths, which now and then are out of range.
fn indices(draw: &mut Draw, dtype: DType, shape: &[usize], lengths: &[usize]) -> Value {
    let beyond = usize::from(draw.below(4) == 0);
    let mut lengths = lengths.iter().cycle();
    filled(dtype, shape, || {
        let reach = lengths.next().unwrap() + beyond;
        Scalar::Int(draw.below(2 * reach) as i64 - reach as i64)
    })
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn unary_functions() {
    UnaryOp::ALL.iter().for_each(|&op| check_elementwise(&Op::Unary(op), &[F32]));
    for (op, dtype) in [UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Sign, UnaryOp::Not].into_iter().zip([I64, I8, U64, I32]) {
        check_elementwise(&Op::Unary(op), &[dtype]);
    }
    check_elementwise(&Op::Unary(UnaryOp::Not), &[Bool]);
    check_elementwise(&Op::Unary(UnaryOp::GeluTanh), &[F64]);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn binary_functions() {
    use BinaryOp::{And, Div, Less, Mod, Pow, ShiftRight};
    let everywhere = BinaryOp::ALL.iter().flat_map(|&op| [(op, F32), (op, I64)]);
    for (op, dtype) in everywhere.chain([(Div, U64), (Less, U64), (ShiftRight, U64), (Mod, I8), (And, Bool)]) {
        check_elementwise(&Op::Binary(op), &[dtype; 2]);
    }
    check_elementwise(&Op::Binary(Pow), &[I32, F32]);
    check_elementwise(&Op::Select, &[Bool, F16, F16]);
    check_elementwise(&Op::Formula(products::formula(3)), &[F32; 3]);
    for_seeds(1, |draw| {
        let overflows = [ints(&[i64::MIN, 7, -7, 6]), ints(&[-1, -2, 2, -3])];
        [Div, Mod, BinaryOp::Rem].into_iter().for_each(|op| assert!(check(draw, &Op::Binary(op), &overflows, 0.0)));
        let by_zero = [ints(&[1, 2]), ints(&[1, 0])];
        assert!(failure(&Op::Binary(Div), &by_zero).is_some() && check(draw, &Op::Binary(Div), &by_zero, 0.0));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn casts() {
    let limits = [f32::NAN, f32::INFINITY, f32::MIN, -0.9, 127.5, -129.0, 256.0, 2147483648.0, 9.3e18, 1.9e19];
    for to in [I8, I32, I64, U64, Bool, F64] {
        for_seeds(1, |draw| assert!(check(draw, &Op::Cast(to), &[Value::of(&[limits.len()], &limits)], 0.0)));
    }
    for (from, to) in [(I64, F32), (U64, F32), (Bool, I64), (I64, U8)] {
        check_elementwise(&Op::Cast(to), &[from]);
    }
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn awkward_values() {
    for (op, values, _) in awkward::cases() {
        for_seeds(1, |draw| assert!(check(draw, &op, &values, 0.0)));
    }
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn the_back_end_conforms() {
    assert_eq!(conformance::check(&Device::open(Place::Cuda(0)).unwrap()), Ok(()));
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn a_native_body_is_given_the_stream_the_addresses_and_the_context() {
    let device = Device::open(Place::Cuda(0)).unwrap();
    let stream = device.create_stream().unwrap();
    let mut buffer = device.allocate(4).unwrap();
    stream.upload(&[1, 2, 3, 4], &mut buffer, 0).unwrap();
    let copy = Work::new("copy", |_, _| panic!("a GPU prefers the native body")).with_native(|call| {
        let source = call.inputs[0].address() as u64;
        let target = call.outputs[0].address() as u64;
        let stream = std::ptr::with_exposed_provenance_mut(call.stream);
        // SAFETY: both ranges have two bytes, and their buffer outlives the download.
        let result = unsafe { cudarc::driver::sys::cuMemcpyDtoDAsync_v2(target, source, 2, stream) };
        result.result().map_err(|cause| format!("{:?}", cause.0))
    });
    let arena = buffer.slice_mut(..).unwrap();
    stream.launch(copy.reads(arena.slice(..2).unwrap()).writes(arena.slice(2..).unwrap())).unwrap();
    let mut bytes = [0; 4];
    stream.download(&buffer, 0, &mut bytes).unwrap();
    assert_eq!(bytes, [1, 2, 1, 2]);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn a_thread_that_has_no_context_is_left_with_none() {
    let on_new_thread = std::thread::spawn(|| {
        drop(Device::open(Place::Cuda(0)).unwrap().allocate(1).unwrap());
        let mut context = std::ptr::null_mut();
        // SAFETY: the driver is loaded, and the pointer is to a local.
        unsafe { cudarc::driver::sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
        context.is_null()
    });
    assert!(on_new_thread.join().unwrap());
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn copies() {
    for_seeds(60, |draw| {
        let dtype = draw.pick(&[U8, F16, F32, I64]);
        let shape = any_shape(draw, 1, 70);
        let values = [draw.tensor(dtype, &shape)];
        let mut window = Window::from(&values[0].layout);
        for (length, stride) in &mut window.axes {
            match draw.below(6) {
                0 => (window.start, *stride) = (window.start + (*length - 1) * *stride as usize, -*stride),
                1 => (*length, *stride) = (length.div_ceil(2), 2 * *stride),
                2 => *stride = 0,
                _ => {}
            }
        }
        window.axes.swap(0, draw.below(shape.len()));
        // The window twice, side by side along one axis.
        let axis = draw.below(shape.len());
        let mut sizes: Vec<_> = window.axes.iter().map(|axis| axis.0).collect();
        sizes[axis] *= 2;
        let target = [Layout::dense(dtype, &sizes)];
        let offsets = [0, sizes[axis] / 2 * target[0].strides[axis]];
        let parts = offsets.map(|offset| Part { input: 0, source: window.clone(), offset });
        let on_cpu = oarlock_kernels::copy(&Machine::detect(1).unwrap(), parts.clone(), &target[0]);
        let wanted = execute_on_cpu(&*on_cpu, &mut Team::new(None), &[values[0].fenced()], &target, None);
        let kernel = EXACT.gpu.copy(parts, &target[0]).unwrap();
        let got = execute(&EXACT, &*kernel, &values, &target, Way { skewed: true, ..Way::default() }).unwrap();
        assert!(got[0].bytes == wanted[0].bytes, "{window:?}");
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn generated_values() {
    for_seeds(10, |draw| {
        let shape = any_shape(draw, 0, 300);
        let stream = draw.below(3) as u64;
        let sizes = [ints(&shape.iter().map(|&size| size as i64).collect::<Vec<_>>())];
        assert!(check(draw, &Op::Random { distribution: Distribution::Uniform, stream }, &sizes, 0.0));
        assert!(check(draw, &Op::Random { distribution: Distribution::Normal, stream }, &sizes, 3e-7));
        let end = draw.size(900);
        assert!(check(draw, &Op::Range, &[5, -(end as i64), -3].map(|value| Value::of(&[], &[value])), 0.0));
        assert!(check(draw, &Op::Range, &[0.5, end as f32, 0.3].map(|value| Value::of(&[], &[value])), 0.0));
        assert!(check(draw, &Op::Shape, &[Value::of(&[0, end], &[0_u8; 0])], 0.0));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn tiles_and_pads() {
    for_seeds(100, |draw| {
        let shape = any_shape(draw, 1, 9);
        let x = draw.floats(&shape);
        let value = draw.floats(&[]);
        let repeats: Vec<_> = shape.iter().map(|_| draw.size(3) as i64).collect();
        assert!(check(draw, &Op::Tile, &[x.clone(), ints(&repeats)], 0.0));
        let pads: Vec<_> = (0..2 * shape.len()).map(|_| draw.pick(&[0, 0, 0, 1, 2, 11, -1])).collect();
        let op = Op::Pad(draw.pick(PadMode::ALL));
        check(draw, &op, &[x, ints(&pads), value], 0.0);
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn resizes() {
    for_seeds(200, |draw| {
        let mut resize = Resize::new(draw.pick(Interpolation::ALL));
        resize.rounding = draw.pick(Rounding::ALL);
        resize.coordinates = draw.pick(Coordinates::ALL);
        resize.antialias = draw.flag();
        resize.exclude_outside = draw.below(4) == 0;
        resize.axes = Some(draw.pick(&[vec![1, 2], vec![2, 0]]));
        resize.extrapolation = 9.0;
        let shape = draw.shape(3, 12);
        let target = if draw.flag() {
            ints(&[0; 2].map(|_| draw.size(15) as i64))
        } else {
            Value::of(&[2], &[0; 2].map(|_| draw.pick(&[0.4_f32, 1.0, 1.5, 2.0, 3.0])))
        };
        let values = [draw.floats(&shape), target, Value::of(&[4], &[0.25_f32, -0.25, 0.75, 1.125])];
        check(draw, &Op::Resize(Box::new(resize)), &values, 1e-6);
    });
    for_seeds(5, |draw| {
        let values = [draw.tensor(U8, &[9]), ints(&[18])];
        assert!(check(draw, &Op::Resize(Box::new(Resize::new(Interpolation::Cubic))), &values, 0.0));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn gathers() {
    for_seeds(100, |draw| {
        let shape = any_shape(draw, 1, 40);
        let axis = draw.below(shape.len());
        let data = draw.floats(&shape);
        let count = draw.size(30);
        let dtype = draw.pick(&[I64, I64, I32, U64]);
        let values = [data.clone(), indices(draw, dtype, &[2, count], &shape[axis..=axis])];
        assert!(check(draw, &Op::Gather { axis: axis as i64 }, &values, 0.0));

        let own: Vec<_> =
            (0..shape.len()).map(|other| if other == axis { count } else { draw.size(shape[other]) }).collect();
        let values = [data.clone(), indices(draw, I64, &own, &shape[axis..=axis])];
        assert!(check(draw, &Op::GatherElements { axis: axis as i64 }, &values, 0.0));

        let depth = draw.size((shape.len() - axis).min(2));
        let values = [data, indices(draw, I64, &[&shape[..axis], &[count, depth]].concat(), &shape[axis..][..depth])];
        assert!(check(draw, &Op::GatherNd { batch_axes: axis }, &values, 0.0));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn scatters_apply_repeated_indices_in_order() {
    for_seeds(80, |draw| {
        let reduction = draw.pick(&[None, None, Some(Reduction::Sum), Some(Reduction::Max)]);
        let shape = any_shape(draw, 1, 20);
        let count = draw.size(300);
        let axis = draw.below(shape.len());
        let data = draw.floats(&shape);
        let mut own = shape.clone();
        own[axis] = count.min(30);
        let values = [data.clone(), indices(draw, I64, &own, &shape[axis..=axis]), draw.floats(&own)];
        assert!(check(draw, &Op::ScatterElements { axis: axis as i64, reduction }, &values, 0.0));

        let depth = draw.size(shape.len().min(2));
        let count = draw.pick(&[0, count, count, count]);
        let updates = draw.floats(&[&[count], &shape[depth..]].concat());
        let values = [data, indices(draw, I64, &[count, depth], &shape[..depth]), updates];
        assert!(check(draw, &Op::ScatterNd { reduction }, &values, 0.0));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn appends() {
    for_seeds(80, |draw| {
        let dtype = draw.pick(&[F16, F32]);
        let mut shape = draw.shape(3, 9);
        let axis = 1 + draw.below(2);
        let held = shape[axis];
        let cache = tensor(draw, dtype, &shape);
        shape[axis] = draw.size(4);
        let rows = tensor(draw, dtype, &shape);
        let entries = draw.pick(&[1, shape[0]]);
        let positions = filled(I64, &[entries], || Scalar::Int(draw.below(held + 3) as i64 - 1));
        let length = Value::of(&[], &[(held + draw.below(6)) as i64]);
        let op = Op::Append { axis: axis as i64, ends: draw.flag() };
        assert!(check(draw, &op, &[cache, rows, positions, length], 0.0));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn long_copies_pass_through_more_slots_than_there_are() {
    let device = Device::open(Place::Cuda(0)).unwrap();
    let stream = device.create_stream().unwrap();
    let pattern = Vec::from_iter(0..251_u8);
    let sent = pattern.repeat(150_000);
    let mut buffer = device.allocate(sent.len()).unwrap();
    stream.upload(&sent, &mut buffer, 0).unwrap();
    for (number, piece) in sent.chunks(100).take(600).enumerate() {
        stream.upload(piece, &mut buffer, 100 * number).unwrap();
    }
    let mut back = vec![0; sent.len()];
    stream.download(&buffer, 0, &mut back).unwrap();
    assert!(back == sent);
    assert!(stream.capture(|| stream.upload(&sent, &mut buffer, 0)).is_err());
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn reductions() {
    use Reduction::{Max, Mean, Min, Product, Sum};
    let kinds = [(Sum, F32), (Mean, F32), (Max, F32), (Product, F32), (Mean, I64), (Min, I8), (Max, Bool), (Min, U64)];
    for_seeds(150, |draw| {
        let (reduction, dtype) = draw.pick(&kinds);
        let mut shape = any_shape(draw, 1, 200);
        if draw.below(10) == 0 {
            shape[0] = 0;
        }
        let axes: Vec<_> = (0..shape.len() as i64).filter(|_| draw.flag()).collect();
        let values = [with_specials(draw, dtype, &shape), ints(&axes)];
        check(draw, &Op::Reduce(Reduce::new(reduction, false)), &values, 2e-7);
    });
    // These are long enough to be reduced in parts.
    for_seeds(1, |draw| {
        for (shape, axis) in [([2, 20_011], 1), ([4_999, 5], 0)] {
            let values = [draw.floats(&shape), ints(&[axis])];
            assert!(check(draw, &Op::Reduce(Reduce::new(Mean, true)), &values, 2e-7));
        }
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn softmax_and_normalization() {
    for_seeds(60, |draw| {
        let shape = any_shape(draw, 1, 900);
        let axis = -1 - draw.below(shape.len()) as i64;
        let mut x = draw.floats(&shape);
        let mut normalize = Normalize::new(axis, 1e-2);
        normalize.center = draw.flag();
        assert!(check_with_epilogue(&EXACT, draw, Op::Normalize(normalize), vec![x.clone()], 2e-6));
        draw.sprinkle(&mut x, &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 200.0, f32::MIN]);
        let op = Op::Softmax { axis, log: draw.flag() };
        assert!(check(draw, &op, &[x], 1e-6));
    });
    for_seeds(8, |draw| {
        let length = draw.pick(&[49, 1000, 20_003]);
        let flat = Value::of(&[length], &vec![draw.pick(&[0.1, -9999.0, f32::MIN]); length]);
        assert!(check(draw, &Op::Normalize(Normalize::new(0, 1e-12)), &[flat], 0.0));
    });
    let x = [Value::of(&[2], &[0.0_f32, -30.0])];
    let (kernel, results) = prepare(&EXACT, &Op::Softmax { axis: 0, log: true }, &x).unwrap();
    let near_zero = execute(&EXACT, &*kernel, &x, &results, Way::default()).unwrap()[0].numbers()[0];
    assert!((near_zero / -(-30.0_f64).exp() - 1.0).abs() < 1e-6, "{near_zero}");
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn samples_and_folds() {
    for_seeds(24, |draw| {
        let (op, operands) = sampling::grid_sample(draw, F32, F32);
        assert!(check(draw, &op, &operands, 2e-7));

        let dtype = draw.pick(&[F32, F64]);
        let (op, mut operands) = sampling::roi_align(draw, dtype);
        assert!(check(draw, &op, &operands, 2e-7));
        operands[2] = filled(I64, &operands[2].layout.shape, || Scalar::Int(draw.pick(&[0, -1, 2])));
        assert!(check(draw, &op, &operands, 2e-7));

        let dtype = draw.pick(&[F32, I8]);
        if let Some((op, operands)) = sampling::fold(draw, dtype) {
            assert!(check(draw, &op, &operands, 2e-7));
        }
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn scans_and_orders() {
    for_seeds(60, |draw| {
        let shape = any_shape(draw, 1, 300);
        let dtype = draw.pick(&[F32, I64]);
        let axis = draw.below(shape.len());
        let [first, second] = [draw.flag(), draw.flag()];
        let x = with_specials(draw, dtype, &shape);
        let kept = draw.size(shape[axis].min(20)) as i64;
        let axis = axis as i64;
        assert!(check(draw, &Op::CumSum { exclusive: first, reverse: second }, &[x.clone(), ints(&[axis])], 2e-7));
        let op = Op::ArgReduce { axis, largest: first, keep_axis: true, last: second };
        assert!(check(draw, &op, std::slice::from_ref(&x), 0.0));
        assert!(check(draw, &Op::TopK { axis, largest: first }, &[x, ints(&[kept])], 0.0));

        let mask = filled(Bool, &shape, || Scalar::Int(draw.flag().into()));
        let count = mask.bytes.iter().map(|&truth| i64::from(truth)).sum::<i64>() + draw.pick(&[0, 0, 0, 1, -1]);
        check(draw, &Op::NonZero, &[mask, Value::of(&[], &[count])], 0.0);
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn pools() {
    for_seeds(150, |draw| {
        let axes = draw.pick(&[1, 2, 2]);
        let kind = draw.pick(PoolKind::ALL);
        let mut pool = Pool::new(kind, (0..axes).map(|_| draw.size(4)).collect());
        pool.window = draw.window(axes, 3);
        pool.ceil = draw.flag();
        pool.window.channels_last &= !matches!(kind, PoolKind::ArgMax | PoolKind::ArgMaxColumnMajor);
        let mut x = image(draw, &pool.window, 3);
        draw.sprinkle(&mut x, &SPECIALS);
        check(draw, &Op::Pool(Box::new(pool)), &[x], 1e-6);
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn new_shapes_compile_nothing_new() {
    let gpu = Gpu::new(&EXACT.gpu.device, false).unwrap();
    for length in 1..40 {
        let x = Layout::dense(F32, &[length % 3 + 1, length, 3]);
        let source = Window { start: 0, axes: Window::from(&x).axes.into_iter().rev().collect() };
        gpu.copy([Part { input: 0, source, offset: 0 }], &Layout::dense(F32, &[3, length, length % 3 + 1])).unwrap();
        assert_eq!(gpu.compiler.module_count(), 1);
    }
}
