//! Element-wise functions, casts and copies.

use oarlock_ir::{BinaryOp, DType, Formula, Op, Term, UnaryOp};
use oarlock_kernels::{Layout, Machine, Part, Team};

use super::harness::{check, formula, is_same, machines, tuned};
use crate::support::{SPECIALS, Value, awkward, execute, expected, failure, for_seeds};

#[test]
fn elementwise() {
    for_seeds(400, |draw| {
        let op = match draw.below(3) {
            0 => Op::Unary(draw.pick(UnaryOp::ALL)),
            1 => Op::Binary(draw.pick(BinaryOp::ALL)),
            _ => Op::Formula(formula(draw)),
        };
        let inputs = match &op {
            Op::Formula(formula) => formula.inputs(),
            Op::Binary(_) => 2,
            _ => 1,
        };
        let rank = draw.below(5);
        let shape = draw.shape(rank, 700);
        let mut values: Vec<_> = (0..inputs)
            .map(|_| if draw.flag() { shape.clone() } else { draw.within(&shape) })
            .collect::<Vec<_>>()
            .iter()
            .map(|shape| draw.floats(shape))
            .collect();
        // At minus infinity, GELU's definition is 0 times infinity, and its limit is 0.
        let finite = matches!(op, Op::Formula(_) | Op::Unary(UnaryOp::Gelu));
        values.iter_mut().for_each(|value| draw.sprinkle(value, &SPECIALS[..if finite { 1 } else { 5 }]));
        check(draw, &op, &values, 1e-6);
    });
}

#[test]
fn terms_that_nothing_reads_take_no_temporaries() {
    let mut terms = vec![Term::Input(0)];
    terms.extend([Term::Unary(UnaryOp::Neg, 0); 14]);
    terms.extend((0..7).map(|pair| Term::Binary(BinaryOp::Add, 1 + 2 * pair, 2 + 2 * pair)));
    for_seeds(1, |draw| {
        check(draw, &Op::Formula(Formula::new(terms.clone()).unwrap()), &[Value::of(&[2], &[1.0_f32, 2.0])], 0.0)
    });
}

/// Each function stays within `relative * |exact| + absolute`, over floats of every size.
#[test]
fn vector_functions_keep_their_error_bounds() {
    let magnitudes =
        (0..0x7f80_0000_u32).step_by(200_003).map(f32::from_bits).chain((0..20_000).map(|step| step as f32 / 2000.0));
    let points: Vec<f32> =
        magnitudes.chain((0..6000).map(|step| 80.0 + step as f32 / 200.0)).flat_map(|x| [x, -x]).collect();
    let x = [Value::of(&[points.len()], &points)];
    for (op, relative, absolute) in [
        // Among subnormal numbers, the spacing is 1.4e-45.
        (UnaryOp::Exp, 2e-7, 8e-46),
        (UnaryOp::Sin, 3e-7, 0.0),
        (UnaryOp::Cos, 3e-7, 0.0),
        (UnaryOp::Tanh, 3e-7, 0.0),
        (UnaryOp::Erf, 3e-7, 3e-45),
        (UnaryOp::Sigmoid, 3e-7, 3e-38),
        (UnaryOp::Silu, 3e-7, 1e-36),
        (UnaryOp::Log, 2e-7, 0.0),
        (UnaryOp::Softplus, 3e-7, 3e-45),
        (UnaryOp::Asin, 4e-7, 0.0),
        (UnaryOp::Acos, 4e-7, 0.0),
        (UnaryOp::Atan, 4e-7, 0.0),
        (UnaryOp::Tan, 4e-7, 0.0),
        (UnaryOp::Sinh, 4e-7, 0.0),
        (UnaryOp::Cosh, 4e-7, 0.0),
        (UnaryOp::Asinh, 4e-7, 0.0),
        (UnaryOp::Acosh, 4e-7, 0.0),
        (UnaryOp::Atanh, 4e-7, 0.0),
        (UnaryOp::Gelu, 4e-7, 3e-7),
        (UnaryOp::GeluTanh, 4e-7, 1e-7),
    ] {
        let wide = Value::of(&[points.len()], &Vec::from_iter(points.iter().copied().map(f64::from)));
        let exact = expected(&Op::Unary(op), &[wide]).unwrap()[0].numbers();
        for machine in machines(&Op::Unary(op)) {
            let got = tuned(&machine, &Op::Unary(op), &x);
            for ((&x, got), &exact) in points.iter().zip(got).zip(&exact) {
                let close =
                    is_same(got, f64::from(exact as f32)) || (got - exact).abs() <= relative * exact.abs() + absolute;
                assert!(close, "{op:?}({x:e}) is {got:e}, not {exact:e}, at {:?}", machine.tier());
            }
        }
    }
}

#[test]
fn awkward_values_give_the_promised_results() {
    // As text, NaN equals NaN.
    let text = |value: &Value| format!("{:?} {:?}", value.layout, value.numbers());
    for (op, values, result) in awkward::cases() {
        let Some(result) = result else {
            assert!(failure(&op, &values).is_some(), "{op:?}");
            continue;
        };
        assert_eq!(text(&expected(&op, &values).unwrap()[0]), text(&result), "{op:?}");
        for_seeds(1, |draw| check(draw, &op, &values, 0.0));
    }
}

#[test]
fn casts_to_and_from_narrow_types_are_exact() {
    let odd = [f32::NAN, f32::INFINITY, -1e9, 255.5, -128.5, -0.7, 127.9, 65520.0, 1e-7, 2049.0, 257.0];
    for_seeds(16, |draw| {
        let dtype = draw.pick(&[DType::F16, DType::BF16, DType::U8, DType::I8]);
        let count = draw.pick(&[70, 70, 60_001]);
        let floats: Vec<f32> = (0..count).map(|_| draw.pick(&odd) * draw.pick(&[1.0, -1.0, 0.37])).collect();
        check(draw, &Op::Cast(dtype), &[Value::of(&[count], &floats)], 0.0);
        let narrow = draw.tensor(dtype, &[count]);
        check(draw, &Op::Cast(DType::F32), &[narrow], 0.0);
    });
}

#[test]
fn dynamic_quantization_is_exact() {
    for_seeds(60, |draw| {
        let count = draw.pick(&[1, 37, 1000, 90_000]);
        let offset = draw.pick(&[0.0, 2.0, -3.0]);
        let scale = draw.pick(&[0.0, 1.0, 63.75]);
        let values: Vec<f32> =
            draw.floats(&[count]).numbers().into_iter().map(|value| (value as f32 + offset) * scale).collect();
        let mut x = Value::of(&[count], &values);
        draw.sprinkle(&mut x, &[f32::NAN]);
        check(draw, &Op::QuantizationRange, std::slice::from_ref(&x), 0.0);
        check(draw, &Op::DynamicQuantize, &[x], 0.0);
    });
}

#[test]
fn copies() {
    for_seeds(150, |draw| {
        let dtype = draw.pick(&[DType::U8, DType::U16, DType::U32, DType::U32, DType::U64]);
        let rank = 1 + draw.below(4);
        let mut sizes = if rank == 2 { vec![draw.size(200), draw.size(200)] } else { draw.shape(rank, 300) };
        if rank == 2 && draw.flag() {
            // The rows of its transpose then share the sets of a cache.
            sizes[0] = 512;
        } else if draw.flag() {
            // As many as a photo has colours.
            sizes[draw.below(rank)] = 2 + draw.below(3);
        }
        let source = draw.tensor(dtype, &sizes);
        let mut window = oarlock_kernels::Window::from(&source.layout);
        for (length, stride) in &mut window.axes {
            match draw.below(8) {
                0 => (window.start, *stride) = (window.start + (*length - 1) * *stride as usize, -*stride),
                1 => (*length, *stride) = (length.div_ceil(2), 2 * *stride),
                2 => *stride = 0,
                _ => {}
            }
        }
        (0..rank).for_each(|axis| window.axes.swap(axis, draw.below(axis + 1)));
        let target = Layout::dense(dtype, &window.axes.iter().map(|&(length, _)| length).collect::<Vec<_>>());
        let element = |index: usize| {
            let step = |(rest, at): (usize, usize), &(length, stride): &(usize, isize)| {
                (rest / length, at.wrapping_add_signed((rest % length) as isize * stride))
            };
            &source.bytes[window.axes.iter().rev().fold((index, window.start), step).1 * dtype.size()..][..dtype.size()]
        };
        let wanted: Vec<u8> = (0..target.count()).flat_map(element).copied().collect();
        let machine = Machine::detect(1 + draw.below(3)).unwrap();
        let kernel = oarlock_kernels::copy(&machine, [Part { input: 0, source: window.clone(), offset: 0 }], &target);
        assert!(
            execute(&*kernel, &mut Team::new(None), &[source.fenced()], &[target], None)[0].bytes == wanted,
            "{window:?}"
        );
    });
}

#[test]
fn powers_are_the_nearest_float_or_its_neighbour_and_have_the_special_values_of_c() {
    let magnitudes =
        [0.0, 1e-44, 1e-20, 0.3, 0.5, 1.0, 1.0001, 2.0, 2.2, 3.0, 127.0, 8_388_609.0, 1e20, f32::INFINITY, f32::NAN];
    let numbers = Vec::from_iter(magnitudes.into_iter().flat_map(|number| [number, -number]));
    let op = Op::Binary(BinaryOp::Pow);
    let operands = [Value::of(&[numbers.len(), 1], &numbers), Value::of(&[numbers.len()], &numbers)];
    for machine in machines(&op) {
        for (index, got) in tuned(&machine, &op, &operands).into_iter().enumerate() {
            let [base, exponent] = [index / numbers.len(), index % numbers.len()].map(|index| numbers[index]);
            let wanted = f64::from(base).powf(exponent.into()) as f32;
            let is_right =
                if wanted.is_nan() { got.is_nan() } else { (got as f32).to_bits().abs_diff(wanted.to_bits()) <= 1 };
            assert!(is_right, "{base} to the power of {exponent} is {wanted}, not {got}");
        }
    }
}
