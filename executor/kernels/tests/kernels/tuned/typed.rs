//! Element-wise work, reductions, scans and indexing in every ordinary type.

use oarlock_ir::{
    BinaryOp, DType, Interpolation, Op, PadMode, Pool, PoolKind, Reduce, Reduction, Resize, Rounding, Scalar, UnaryOp,
};
use oarlock_kernels::{Bytes, Call, Crew, Layout, Machine, Recipe, Source, Team};

use super::harness::{check, for_each_path, is_same, machines, tuned};
use crate::support::{Draw, Value, execute, expected, failure, for_seeds, ints, prepared};

const TYPES: [DType; 13] = {
    use DType::*;
    [Bool, F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64]
};

/// Small numbers, so that many are equal and their sums are exact, and in some tensors a few at the type's limits.
fn tensor(draw: &mut Draw, dtype: DType, shape: &[usize], has_extremes: bool) -> Value {
    const FLOATS: [f64; 8] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 3e9, -3e9, 40_000.5, -2_147_483_648.0];
    const INTEGERS: [i64; 7] = [i64::MIN, i64::MAX, -1, 1 << 31, 1 << 15, 128, (1 << 53) + 1];
    let layout = Layout::dense(dtype, shape);
    let mut bytes = vec![0; layout.extent()];
    for element in bytes.chunks_exact_mut(dtype.size()) {
        let is_extreme = has_extremes && draw.below(12) == 0;
        let small = draw.below(41) as i64 - 20;
        match dtype {
            DType::Bool => element[0] = draw.pick(&[0, 0, 1, 1, 2]),
            _ if dtype.is_float() => {
                dtype.write(Scalar::Float(if is_extreme { draw.pick(&FLOATS) } else { small as f64 / 4.0 }), element);
            }
            _ => dtype.write(Scalar::Int(if is_extreme { draw.pick(&INTEGERS) } else { small }), element),
        }
    }
    Value { layout, bytes }
}

/// Holds every path to the reference kernel: integers bit for bit, and floats to the same number.
fn check_exactly(draw: &mut Draw, op: &Op, values: &[Value]) {
    let Some(wanted) = expected(op, values) else { return };
    for_each_path(draw, op, values, |got, case| {
        if wanted[0].layout.dtype.is_float() {
            for (index, (got, wanted)) in got[0].numbers().into_iter().zip(wanted[0].numbers()).enumerate() {
                assert!(is_same(got, wanted), "element {index} is {got}, not {wanted}: {case}");
            }
        } else {
            assert!(got[0].bytes == wanted[0].bytes, "{case}");
        }
    });
}

/// A shape that is sometimes large enough for several slabs and threads.
fn shape(draw: &mut Draw) -> Vec<usize> {
    let rank = 1 + draw.below(3);
    let longest = draw.pick(&[40, 40, 40, 2500]);
    draw.shape(rank, longest)
}

#[test]
fn exact_functions() {
    use BinaryOp::{Div, Mod, Pow, Rem};
    use UnaryOp::{Abs, Ceil, Floor, IsNan, Neg, Not, Reciprocal, Round, Sign, Sqrt};
    let unary = [Abs, Ceil, Floor, IsNan, Neg, Not, Reciprocal, Round, Sign, Sqrt].map(Op::Unary);
    let binary = Vec::from_iter(BinaryOp::ALL.iter().copied().map(Op::Binary));
    for_seeds(2, |draw| {
        for dtype in TYPES {
            for op in unary.iter().chain(&TYPES.map(Op::Cast)) {
                let x = tensor(draw, dtype, &[203], true);
                check_exactly(draw, op, &[x]);
            }
            for op in &binary {
                let mut operands = [(); 2].map(|()| tensor(draw, dtype, &[203], true));
                let divisors = match op {
                    Op::Binary(Pow) if dtype.is_float() => continue,
                    Op::Binary(Pow) => &mut operands[0].bytes[..],
                    Op::Binary(Div | Rem | Mod) => &mut operands[1].bytes[..],
                    _ => &mut [],
                };
                for element in divisors.chunks_exact_mut(dtype.size()) {
                    element[0] |= 1;
                }
                check_exactly(draw, op, &operands);
            }
        }
    });
}

#[test]
fn powers_of_two_types() {
    for_seeds(60, |draw| {
        let mut operands = [(); 2].map(|()| {
            let dtype = draw.pick(&TYPES[1..]);
            tensor(draw, dtype, &[70], true)
        });
        let base = operands[0].layout.dtype;
        operands[0].bytes.iter_mut().step_by(base.size()).for_each(|lowest| *lowest |= 1);
        if base != operands[1].layout.dtype {
            check_exactly(draw, &Op::Binary(BinaryOp::Pow), &operands);
        }
    });
}

#[test]
fn a_recipe_gives_what_its_operations_do() {
    for_seeds(40, |draw| {
        let whole = shape(draw);
        let dtypes = [draw.pick(&TYPES[1..]), draw.pick(&[DType::F32, DType::F64, DType::I32])];
        let within = draw.within(&whole);
        let x = tensor(draw, dtypes[0], &whole, true);
        let limit = tensor(draw, dtypes[1], &within, false);
        let inputs = [x, draw.scatter(&limit, oarlock_kernels::Accepts::Any)];
        let layouts = inputs.each_ref().map(|input| &input.layout);
        let machine = Machine::detect(1 + draw.below(3)).unwrap();
        let mut recipe = Recipe::new(&machine, &layouts);

        let mut values = vec![(Source::Input(0), inputs[0].clone()), (Source::Input(1), limit)];
        let steps: [(Op, &[usize]); 7] = [
            (if dtypes[0] == dtypes[1] { Op::Unary(UnaryOp::Abs) } else { Op::Cast(dtypes[1]) }, &[0]),
            (Op::Binary(BinaryOp::Less), &[2, 1]),
            (Op::Binary(BinaryOp::Sub), &[2, 1]),
            (Op::Select, &[3, 4, 1]),
            (Op::Binary(BinaryOp::Max), &[5, 1]),
            (Op::Binary(BinaryOp::Min), &[6, 2]),
            (Op::Binary(BinaryOp::Add), &[7, 5]),
        ];
        for (op, arguments) in steps {
            let (sources, operands): (Vec<_>, Vec<_>) = arguments.iter().map(|&value| values[value].clone()).unzip();
            let result = expected(&op, &operands).unwrap().remove(0);
            values.push((recipe.add(&op, &sources, &result.layout).unwrap(), result));
        }
        let wanted = values.pop().unwrap().1;
        let kernel = recipe.prepare(&wanted.layout);
        let fenced = inputs.each_ref().map(Value::fenced);
        let got = execute(&*kernel, &mut Team::new(None), &fenced, std::slice::from_ref(&wanted.layout), None);
        assert!(
            got[0].numbers().into_iter().zip(wanted.numbers()).all(|(got, wanted)| is_same(got, wanted)),
            "{layouts:?}"
        );
    });
}

#[test]
fn operands_broadcast() {
    for_seeds(150, |draw| {
        let dtype = draw.pick(&TYPES);
        let whole = shape(draw);
        let operand = |draw: &mut Draw, dtype| {
            let shape = if draw.below(3) == 0 { whole.clone() } else { draw.within(&whole) };
            tensor(draw, dtype, &shape, false)
        };
        let operands = [operand(draw, DType::Bool), operand(draw, dtype), operand(draw, dtype)];
        check_exactly(draw, &Op::Select, &operands);
        let op = Op::Binary(draw.pick(&[BinaryOp::Sub, BinaryOp::Less]));
        check_exactly(draw, &op, &operands[1..]);
    });
}

#[test]
fn functions_of_doubles_keep_their_error_bounds() {
    let magnitudes = (0..f64::INFINITY.to_bits()).step_by((1 << 51) + 12_345_678_901).map(f64::from_bits);
    let steps = (0..3000).flat_map(|step| [f64::from(step) / 1000.0, f64::from(step) / 3.9]);
    let points = Vec::from_iter(magnitudes.chain(steps).chain([f64::INFINITY, f64::NAN]).flat_map(|x| [x, -x]));
    let x = [Value::of(&[points.len()], &points)];
    use UnaryOp::{Acos, Asin, Atan, Exp, Log, Sigmoid, Softplus, Tanh};
    for op in [Acos, Asin, Atan, Exp, Log, Sigmoid, Softplus, Tanh].map(Op::Unary) {
        let exact = expected(&op, &x).unwrap()[0].numbers();
        for machine in machines(&op) {
            for ((&x, got), &exact) in points.iter().zip(tuned(&machine, &op, &x)).zip(&exact) {
                // The reference's sigmoid is 0 where the exact one is subnormal.
                let absolute = if op == Op::Unary(Sigmoid) { f64::MIN_POSITIVE } else { 1e-323 };
                let is_close = (got - exact).abs() <= 8e-16 * exact.abs() + absolute;
                assert!(is_same(got, exact) || is_close, "{op:?} of {x:e} is {got:e}, not {exact:e}");
            }
        }
    }
}

#[test]
fn reductions_and_scans() {
    for_seeds(200, |draw| {
        let dtype = draw.pick(&TYPES);
        let shape = shape(draw);
        let axis = draw.below(shape.len()) as i64;
        let has_extremes = draw.flag();
        let x = tensor(draw, dtype, &shape, has_extremes);
        let reduction = draw.pick(&[Reduction::Sum, Reduction::Min, Reduction::Max]);
        let axes = Vec::from_iter((0..shape.len() as i64).filter(|_| draw.flag()));
        let reduce = Op::Reduce(Reduce::new(reduction, draw.flag()));
        if dtype == DType::F32 && reduction == Reduction::Sum {
            let small = tensor(draw, dtype, &shape, false);
            check(draw, &reduce, &[small, ints(&axes)], 0.0);
        } else {
            check_exactly(draw, &reduce, &[x.clone(), ints(&axes)]);
        }
        let small = [tensor(draw, dtype, &shape, false), ints(&axes)];
        let is_half = matches!(dtype, DType::F16 | DType::BF16);
        let tolerance = if dtype.is_float() && !is_half { 1e-6 } else { 0.0 };
        check(draw, &Op::Reduce(Reduce::new(Reduction::Mean, false)), &small, tolerance);
        // A long product of floats overflows sooner in one order than in another.
        if !dtype.is_float() || small[0].layout.count() < 300 {
            check(draw, &Op::Reduce(Reduce::new(Reduction::Product, false)), &small, tolerance);
        }
        let find = Op::ArgReduce { axis, largest: draw.flag(), keep_axis: draw.flag(), last: draw.flag() };
        check_exactly(draw, &find, std::slice::from_ref(&x));
        let scan = Op::CumSum { exclusive: draw.flag(), reverse: draw.flag() };
        check_exactly(draw, &scan, &[x.clone(), Value::of(&[], &[axis])]);
        let count = x.numbers().iter().filter(|&&number| number != 0.0).count();
        check_exactly(draw, &Op::NonZero, &[x, Value::of(&[], &[count as i64])]);
    });
}

#[test]
fn gathers_and_scatters() {
    for_seeds(120, |draw| {
        let dtype = draw.pick(&TYPES);
        let shape = shape(draw);
        let axis = draw.below(shape.len());
        let mut picked = Vec::from_iter(shape.iter().map(|&size| if draw.flag() { size } else { draw.size(size) }));
        picked[axis] = draw.size(2 * shape[axis]);
        let positions = (0..picked.iter().product()).map(|_| draw.below(2 * shape[axis]) as i64 - shape[axis] as i64);
        let mut indices = Value::of(&picked, &Vec::from_iter(positions));
        if draw.flag() {
            indices = expected(&Op::Cast(DType::I32), &[indices]).unwrap().remove(0);
        }
        let operands = [tensor(draw, dtype, &shape, true), indices, tensor(draw, dtype, &picked, true)];
        let axis = axis as i64;
        check_exactly(draw, &Op::GatherElements { axis }, &operands[..2]);
        let reductions = [Reduction::Sum, Reduction::Product, Reduction::Min, Reduction::Max];
        let reduction = if draw.flag() { Some(draw.pick(&reductions)) } else { None };
        check_exactly(draw, &Op::ScatterElements { axis, reduction }, &operands);
    });
}

#[test]
fn appends() {
    for_seeds(60, |draw| {
        let held = [draw.size(4), draw.size(9), draw.size(40)];
        let axis = draw.below(held.len());
        let mut new = held;
        new[axis] = draw.size(5);
        let length = held[axis] + new[axis] + draw.below(3);
        let count = if axis > 0 && draw.flag() { held[0] } else { 1 };
        let positions = Vec::from_iter((0..count).map(|_| draw.below(held[axis] + 1) as i64));
        let dtype = draw.pick(&TYPES);
        let [cache, rows] = [held, new].map(|shape| tensor(draw, dtype, &shape, true));
        let op = Op::Append { axis: axis as i64, ends: draw.flag() };
        check_exactly(draw, &op, &[cache, rows, ints(&positions), ints(&[length as i64])]);
    });
}

#[test]
fn repeated_indices_move_whole_runs() {
    for_seeds(30, |draw| {
        let shape = [draw.size(9), draw.size(5), draw.size(70)];
        let dtype = draw.pick(&TYPES);
        let column =
            Value::of(&[shape[0], shape[1], 1], &Vec::from_iter(positions(draw, shape[0] * shape[1], shape[0])));
        let dense = expected(&Op::Expand, &[column.clone(), ints(&shape.map(|size| size as i64))]).unwrap().remove(0);
        let repeated =
            Value { layout: Layout { strides: column.layout.broadcast_strides(3), ..dense.layout.clone() }, ..column };
        let [data, updates] = [(); 2].map(|()| tensor(draw, dtype, &shape, false));
        for (op, count) in [(Op::GatherElements { axis: 0 }, 2), (Op::ScatterElements { axis: 0, reduction: None }, 3)]
        {
            let wanted = expected(&op, &[data.clone(), dense.clone(), updates.clone()][..count]).unwrap();
            let got = tuned(&machines(&op)[0], &op, &[data.clone(), repeated.clone(), updates.clone()][..count]);
            assert_eq!(got, wanted[0].numbers(), "{op:?} on {shape:?}");
        }
    });
}

/// Indices into an axis of this length, from either end.
fn positions(draw: &mut Draw, count: usize, length: usize) -> impl Iterator<Item = i64> {
    (0..count).map(move |_| draw.below(2 * length) as i64 - length as i64)
}

#[test]
fn gathers_and_scatters_of_slices() {
    for_seeds(80, |draw| {
        let dtype = draw.pick(&TYPES);
        let shape = shape(draw);
        let data = tensor(draw, dtype, &shape, true);
        let count = draw.pick(&[1, 5, 300]).min(1 + 100_000 / data.layout.count());
        let index_type = Op::Cast(draw.pick(&[DType::I32, DType::I64, DType::I16]));
        let indices = |shape: &[usize], all: &[i64]| expected(&index_type, &[Value::of(shape, all)]).unwrap().remove(0);

        let axis = draw.below(shape.len());
        let along = indices(&[count], &Vec::from_iter(positions(draw, count, shape[axis])));
        check_exactly(draw, &Op::Gather { axis: axis as i64 }, &[data.clone(), along]);

        let batch_axes = draw.below(axis + 1);
        let lengths = &shape[batch_axes..=axis];
        let lookups = [&shape[..batch_axes], &[count, lengths.len()]].concat();
        let all = lengths.iter().cycle().take(lookups.iter().product());
        let coordinates = Vec::from_iter(all.map(|&length| positions(draw, 1, length).next().unwrap()));
        let coordinates = indices(&lookups, &coordinates);
        check_exactly(draw, &Op::GatherNd { batch_axes }, &[data.clone(), coordinates.clone()]);
        if batch_axes == 0 {
            let updates = tensor(draw, dtype, &[&[count], &shape[axis + 1..]].concat(), true);
            let reduction =
                draw.pick(&[None, None, Some(Reduction::Sum), Some(Reduction::Product), Some(Reduction::Max)]);
            check_exactly(draw, &Op::ScatterNd { reduction }, &[data, coordinates, updates]);
        }
    });
}

#[test]
fn pads_tiles_and_nearest_resizes() {
    for_seeds(80, |draw| {
        let dtype = draw.pick(&TYPES);
        let rank = 1 + draw.below(4);
        let shape = draw.shape(rank, 60);
        let x = tensor(draw, dtype, &shape, true);
        let pads = Vec::from_iter((0..2 * rank).map(|_| draw.pick(&[0, 0, 0, 1, 1, 2, 5, -1])));
        let operands = [x.clone(), ints(&pads), tensor(draw, dtype, &[], false)];
        let pad = Op::Pad(draw.pick(PadMode::ALL));
        check_exactly(draw, &pad, &operands);

        let repeats = Vec::from_iter((0..rank).map(|_| draw.pick(&[1, 1, 2, 3])));
        check_exactly(draw, &Op::Tile, &[x.clone(), ints(&repeats)]);

        let mut resize = Resize::new(Interpolation::Nearest);
        resize.rounding = draw.pick(Rounding::ALL);
        let sizes =
            Vec::from_iter(shape.iter().map(|&size| if draw.flag() { size } else { draw.size(2 * size) } as i64));
        check_exactly(draw, &Op::Resize(Box::new(resize)), &[x, ints(&sizes)]);
    });
}

/// The operands are small multiples of a quarter, so sums in any order are exact.
#[test]
fn products() {
    use DType::{F32, F64, I32, I64, U32, U64};
    for_seeds(70, |draw| {
        let dtype = draw.pick(&[F32, F64, F64, I32, I64, U32, U64]);
        let mut sizes = [draw.size(9), draw.size(40), draw.size(20)];
        let long = draw.below(3);
        sizes[long] = draw.size([300, 600, 70][long]);
        if draw.below(3) == 0 {
            sizes[2 * draw.below(2)] = draw.size(2);
        }
        let batch = [draw.size(2), draw.size(3)];
        let operands = [0, 1].map(|side| {
            let shape = if draw.below(6) == 0 {
                vec![sizes[1]]
            } else {
                [&draw.within(&batch), &sizes[side..side + 2]].concat()
            };
            tensor(draw, dtype, &shape, !dtype.is_float())
        });
        check_exactly(draw, &Op::MatMul { epilogue: None }, &operands);
    });
}

#[test]
fn pools_and_their_positions() {
    use DType::{F16, F32, F64, I8, U8};
    for_seeds(120, |draw| {
        let axes = 1 + draw.below(3);
        let mut pool = Pool::new(draw.pick(PoolKind::ALL), (0..axes).map(|_| draw.size(4)).collect());
        pool.window = draw.window(axes, 3);
        pool.window.strides[axes - 1] = draw.pick(&[1, 1, 2, 3, 17]);
        pool.window.channels_last = draw.flag() && !pool.kind.gives_positions();
        pool.ceil = draw.flag();
        let mut shape = vec![draw.size(2), draw.size(if axes == 1 { 3 } else { 9 })];
        shape.extend((1..axes).map(|_| draw.size(6)));
        shape.push(draw.size(if axes == 1 { 5000 } else { 40 }));
        if pool.window.channels_last {
            shape[1..].rotate_left(1);
        }
        let is_average = matches!(pool.kind, PoolKind::Average | PoolKind::PaddedAverage);
        let dtype = if is_average { F64 } else { draw.pick(&[F16, F32, F64, I8, U8]) };
        let x = [tensor(draw, dtype, &shape, !is_average)];
        let op = Op::Pool(Box::new(pool));
        if failure(&op, &x).is_none() {
            check_exactly(draw, &op, &x);
        }
    });
}

#[test]
fn softmax_and_normalization_of_doubles() {
    for_seeds(40, |draw| {
        let shape = shape(draw);
        let axis = draw.below(shape.len()) as i64;
        let has_extremes = draw.below(4) == 0;
        let x = [tensor(draw, DType::F64, &shape, has_extremes)];
        let softmax = Op::Softmax { axis, log: draw.flag() };
        check(draw, &softmax, &x, 1e-13);
        let mut normalize = oarlock_ir::Normalize::new(axis, 1e-5);
        normalize.center = draw.flag();
        check(draw, &Op::Normalize(normalize), &x, 1e-12);
    });
}

#[test]
fn ranges_and_lookups() {
    for_seeds(40, |draw| {
        let dtype = draw.pick(&[DType::F32, DType::F64, DType::I32, DType::I64]);
        let bounds = [draw.below(9) as f64 - 4.5, draw.pick(&[-300.0, 30_000.0]), draw.pick(&[-3.3, 1.0, 2.1])];
        let bounds = bounds.map(|bound| expected(&Op::Cast(dtype), &[Value::of(&[], &[bound])]).unwrap().remove(0));
        check_exactly(draw, &Op::Range, &bounds);

        let table = Vec::from_iter((-50..draw.size(100) as i64 - 50).filter(|_| draw.flag()));
        let count = draw.size(100);
        let keys = Value::of(&[count, 1], &Vec::from_iter(positions(draw, count, 55)));
        check_exactly(draw, &Op::Lookup, &[keys, Value::of(&[table.len(), 1], &table)]);
    });
}

/// Weights of a quarter and a half are exact in any precision, so even ties go the same way.
#[test]
fn doubling_an_image_of_a_narrow_type() {
    for_seeds(8, |draw| {
        let dtype = draw.pick(&[DType::U8, DType::I8, DType::F16]);
        let shape = [draw.size(9), draw.size(40), 3];
        let operands = [tensor(draw, dtype, &shape, false), Value::of(&[3], &[2.0_f32, 2.0, 1.0])];
        check_exactly(draw, &Op::Resize(Box::new(Resize::new(Interpolation::Linear))), &operands);
    });
}

#[test]
fn errors_are_the_reference_kernels() {
    let data = ints(&[1, 2, 3]);
    let cases = [
        (Op::Binary(BinaryOp::Div), vec![data.clone(), ints(&[1, 0, 1])]),
        (Op::GatherElements { axis: 0 }, vec![data.clone(), ints(&[0, -4, 3])]),
        (Op::GatherElements { axis: 0 }, vec![data.clone(), ints(&[i64::MIN])]),
        (Op::ScatterElements { axis: 0, reduction: None }, vec![data.clone(), ints(&[2, 3, 9]), data.clone()]),
        (Op::Binary(BinaryOp::Mod), vec![data.clone(), ints(&[1, 0, 1])]),
        (Op::Binary(BinaryOp::Pow), vec![ints(&[1, 0, 0]), ints(&[-1, 2, -1])]),
        (Op::Gather { axis: 0 }, vec![data.clone(), ints(&[0, -4, 3])]),
        (Op::GatherNd { batch_axes: 0 }, vec![Value::of(&[1, 2], &[1_i64, 2]), Value::of(&[2, 2], &[0_i64, 2, 1, 0])]),
        (Op::ScatterNd { reduction: None }, vec![data.clone(), Value::of(&[3, 1], &[0_i64, 3, 4]), data.clone()]),
        (Op::NonZero, vec![data.clone(), Value::of(&[], &[2_i64])]),
        (Op::NonZero, vec![data.clone(), Value::of(&[], &[4_i64])]),
    ];
    for (op, values) in cases {
        let machine = machines(&op)[0];
        let (kernel, results) =
            prepared(&op, &values, |request| oarlock_kernels::prepare(&machine, request, None).unwrap()).unwrap();
        assert!(!kernel.is_reference() && kernel.scratch() == 0);
        let fenced = Vec::from_iter(values.iter().map(Value::fenced));
        let inputs = Vec::from_iter(fenced.iter().map(|input| input.range()));
        let mut result = vec![0_i64; results[0].count()];
        let outputs = [Bytes::of_mut(&mut result)];
        // SAFETY: every range was just allocated for its layout.
        let outcome = kernel.run(&unsafe { Call::new(&inputs, &outputs, Bytes::EMPTY, Crew::ALONE, 0) });
        assert_eq!(outcome, Err(failure(&op, &values).unwrap()));
    }
}
