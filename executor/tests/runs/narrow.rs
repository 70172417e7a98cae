//! Models whose weights or values are narrower than `f32`.

use oarlock_executor::ir::{self, BinaryOp, Builder, CodeBits, Constant, Conv, Op, Padding, Program, ValueId, Window};
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{DType, Executor, Options, Tensor, Type};

use crate::y;

struct Outcome {
    y: Vec<f32>,
    /// The operations that ran.
    operations: Vec<&'static str>,
    weight_bytes: usize,
}

fn run(program: &Program, x: &Tensor, optimize: bool) -> Outcome {
    let executor = Executor::new(program.clone(), Options::default().optimize(optimize)).unwrap();
    let plan = executor.inspect([("x", x.view())]).unwrap();
    let operations = plan.steps.iter().map(|step| step.operation).collect();
    Outcome { y: y(&executor.run([("x", x.view())]).unwrap()), operations, weight_bytes: plan.weight_bytes }
}

fn dequantize(builder: &mut Builder, bytes: ValueId, zero: Constant, scale: Constant) -> ValueId {
    let zero = builder.constant(zero);
    let scale = builder.constant(scale);
    builder.apply(Op::Dequantize, &[bytes, scale, zero]).unwrap()
}

/// The scales are powers of two and the sums stay below 2^24, so both ways are exact.
#[test]
fn a_convolution_of_dequantised_bytes_runs_on_integers() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let axes = random.usize(1..=2);
        let outputs = random.usize(1..20);
        let channels = if seed % 8 == 0 { 3 } else { 16 };
        let mut draw = |most: usize| Vec::from_iter((0..axes).map(|_| random.usize(1..=most)));
        let mut window = Window::new(axes);
        let taps = draw(3);
        let sizes = draw(6);
        window.strides = draw(3);
        window.dilations = draw(2);
        window.padding = Padding::Explicit(draw(3).iter().zip(draw(3)).map(|(a, b)| [a - 1, b - 1]).collect());
        let image: Vec<_> = [2, channels].into_iter().chain(sizes.iter().map(|size| size + 4)).collect();
        let filters = [&[outputs, channels], &taps[..]].concat();
        let per_output = [&[outputs, 1], &vec![1; axes][..]].concat();
        let mut bytes = |shape: &[usize]| Vec::from_iter((0..shape.iter().product()).map(|_: usize| random.u8(..)));

        let mut builder = Builder::new();
        let x = builder.input("x", Type::fixed(DType::U8, &image));
        let x = dequantize(&mut builder, x, Constant::scalar(bytes(&[])[0]), Constant::scalar(0.5_f32));
        let weights = builder.constant(Constant::from_bytes(DType::I8, &filters, &bytes(&filters)).unwrap());
        let zeros = Constant::from_bytes(DType::I8, &per_output, &bytes(&per_output)).unwrap();
        let scales: Vec<_> = (0..outputs).map(|output| [0.25_f32, 2.0][output % 2]).collect();
        let weights = dequantize(&mut builder, weights, zeros, Constant::new(&per_output, &scales).unwrap());
        let result = builder.apply(Op::Conv(Box::new(Conv::new(window))), &[x, weights]).unwrap();
        builder.output("y", result);

        let program = builder.finish().unwrap();
        let x = Tensor::new(&image, &bytes(&image)).unwrap();
        let Outcome { y: got, operations, .. } = run(&program, &x, true);
        assert!(operations.contains(&"conv_integer"), "seed {seed}");
        assert_eq!(got, run(&program, &x, false).y, "seed {seed}\n{program}");
    }
}

/// A residual block and a pool in QDQ form. Its scales are powers of two and its zero points are even, so every order of
/// arithmetic gives the same levels.
fn quantized_block() -> (Program, Tensor) {
    let mut random = fastrand::Rng::with_seed(0);
    let mut weights = |count: usize| format!("{:?}", Vec::from_iter((0..count).map(|_| random.i8(-9..=9))));
    let text = format!(
        "oarlock 2
        input %x: f32[1, 16, 9, 9]
        %fine = constant f32[] 0.0625
        %coarse = constant f32[] 0.5
        %zero = constant u8[] 100
        %signed = constant i8[] -6
        %none = constant i8[] 0
        %nothing = constant f32[] 0
        %deep = constant i8[16, 1, 3, 3] {}
        %mixing = constant i8[16, 16, 1, 1] {}
        %bias = constant f32[16, 1, 1] {}
        %first = quantize %x, %fine, %signed
        %a = dequantize %first, %fine, %signed
        %filters = dequantize %deep, %coarse, %none
        %b = conv %a, %filters strides=[1, 1] padding=same_upper groups=16
        %biased = add %b, %bias
        %rectified = max %biased, %nothing
        %second = quantize %rectified, %coarse, %zero
        %c = dequantize %second, %coarse, %zero
        %matrix = dequantize %mixing, %fine, %none
        %d = conv %c, %matrix strides=[1, 1]
        %third = quantize %d, %coarse, %zero
        %e = dequantize %third, %coarse, %zero
        %sum = add %e, %a
        %fourth = quantize %sum, %coarse, %zero
        %f = dequantize %fourth, %coarse, %zero
        %pooled = pool %f kind=max taps=[2, 2] strides=[2, 2]
        %fifth = quantize %pooled, %coarse, %zero
        %y = dequantize %fifth, %coarse, %zero
        output %y
        end",
        weights(144),
        weights(256),
        weights(16),
    );
    let mut x = Vec::from_iter((0..16 * 81).map(|_| random.f32() * 4.0 - 2.0));
    x[..3].copy_from_slice(&[f32::NAN, f32::INFINITY, -1e30]);
    (Program::parse(&text).unwrap(), Tensor::new(&[1, 16, 9, 9], &x).unwrap())
}

#[test]
fn a_quantised_network_stays_in_bytes() {
    let (program, x) = quantized_block();
    assert_eq!(run(&program, &x, true).y, run(&program, &x, false).y);
    let optimized = oarlock_executor::optimize(&program, &Options::default()).unwrap();
    let gives_floats = |instruction: &&ir::Instruction| {
        !matches!(instruction.op(), Op::Constant(_) | Op::Transpose { .. })
            && optimized.ty(instruction.results()[0]).dtype() == DType::F32
    };
    assert_eq!(optimized.instructions().filter(gives_floats).count(), 1, "only the output is floats:\n{optimized}");
    assert_eq!(run(&optimized, &x, true).y, run(&program, &x, false).y);
}

#[test]
fn a_quantised_activation_is_one_table() {
    let text = "oarlock 2
        input %x: i8[?]
        %scale = constant f32[] 0.05
        %zero = constant i8[] -20
        %fine = constant f32[] 0.004
        %none = constant u8[] 0
        %real = dequantize %x, %scale, %zero
        %root = log %real
        %gate = sigmoid %root
        %levels = quantize %gate, %fine, %none
        %rounded = dequantize %levels, %fine, %none
        %gated = mul %real, %rounded
        %bytes = quantize %gated, %scale, %zero
        %y = cast %bytes to=f32
        output %y
        end";
    let program = Program::parse(text).unwrap();
    let x = Tensor::new(&[256], &Vec::from_iter(i8::MIN..=i8::MAX)).unwrap();
    let Outcome { y: got, operations, .. } = run(&program, &x, true);
    assert_eq!(operations, ["gather", "cast"]);
    assert_eq!(got, run(&program, &x, false).y);
}

#[test]
fn quantisation_that_is_spelled_out_gives_the_same_values() {
    let (program, x) = quantized_block();
    let spelled = ir::passes::spell_quantization(&ir::passes::multiply_integers(&program).unwrap()).unwrap();
    let is_quantized = |op: &Op| matches!(op, Op::Quantize | Op::Dequantize | Op::ConvInteger(_));
    assert!(!spelled.instructions().any(|instruction| is_quantized(instruction.op())), "{spelled}");
    assert_eq!(run(&spelled, &x, true).y, run(&program, &x, false).y);
}

#[test]
fn a_table_of_halves_is_stored_once_and_stays_narrow() {
    let table: Vec<_> = (0..64 * 40).map(|index| ((index % 23) as f32 - 11.0) / 8.0).collect();
    let halves = table.iter().flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect::<Vec<_>>();
    let mut builder = Builder::new();
    let x = builder.input("x", Type::new(DType::I64, [None]));
    let weights = Constant::from_bytes(DType::BF16, &[64, 40], &halves);
    let weights = builder.constant(weights.unwrap());
    let rows = builder.apply(Op::Gather { axis: 0 }, &[weights, x]).unwrap();
    let columns = builder.apply(Op::Transpose { permutation: None }, &[weights]).unwrap();
    let scores = builder.apply(Op::MatMul { epilogue: None }, &[rows, columns]).unwrap();
    let scores = builder.apply(Op::Cast(DType::F32), &[scores]).unwrap();
    builder.output("y", scores);
    let program = builder.finish().unwrap();
    for rows in [&[5_i64][..], &[63, 0, 7]] {
        let Outcome { y: got, weight_bytes, .. } = run(&program, &Tensor::new(&[rows.len()], rows).unwrap(), true);
        let score = |a: usize, b: usize| (0..40).map(|step| table[40 * a + step] * table[40 * b + step]).sum::<f32>();
        let wanted: Vec<_> =
            rows.iter().flat_map(|&row| (0..64).map(move |other| score(row as usize, other))).collect();
        assert_eq!((got, weight_bytes), (wanted, halves.len()));
    }
}

/// All values are small whole numbers, which halves hold exactly.
#[test]
fn a_convolution_keeps_its_halves_narrow_and_unscaled() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut numbers = |count: usize| Vec::from_iter((0..count).map(|_| f32::from(random.i8(-1..=1))));
    let mut builder = Builder::new();
    let x = builder.input("x", Type::fixed(DType::F32, &[1, 32, 5]));
    let mut halves = |shape: &[usize], values: &[f32]| {
        let bytes = Vec::from_iter(values.iter().flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()));
        builder.constant(Constant::from_bytes(DType::BF16, shape, &bytes).unwrap())
    };
    let weights = halves(&[64, 32, 2], &numbers(4096));
    let scales = halves(&[64, 1], &[3.0; 64]);
    let x = builder.apply(Op::Cast(DType::BF16), &[x]).unwrap();
    let sums = builder.apply(Op::Conv(Box::new(Conv::new(Window::new(1)))), &[x, weights]).unwrap();
    let scaled = builder.binary(BinaryOp::Mul, sums, scales).unwrap();
    let result = builder.apply(Op::Cast(DType::F32), &[scaled]).unwrap();
    builder.output("y", result);
    let program = builder.finish().unwrap();
    let x = Tensor::new(&[1, 32, 5], &numbers(160)).unwrap();
    let Outcome { y: got, weight_bytes, .. } = run(&program, &x, true);
    let wanted = run(&program, &x, false).y;
    assert_eq!((got, weight_bytes), (wanted, 2 * 4096 + 4 * 64));
}

/// The squares are past 65,504, the largest `f16`, and the results are not.
#[test]
fn halves_do_not_overflow_on_the_way_whether_or_not_they_are_optimised() {
    let text = "oarlock 1
        input %x: f32[?]
        %yes = constant bool[] true
        %once = constant i64[] 1
        %half = cast %x to=f16
        %square = mul %half, %half
        %root = sqrt %square
        %again = loop %once, %yes, %root (%trip: i64[], %going: bool[], %carried: f16[?]) {
          %inner = mul %carried, %carried
          %next = div %inner, %carried
          yield %going, %next
        }
        %y = cast %again to=f32
        output %y";
    let program = Program::parse(text).unwrap();
    let wanted = [300.0_f32, 1000.0];
    let x = Tensor::new(&[2], &wanted).unwrap();
    for optimize in [true, false] {
        let options = Options::default().optimize(optimize);
        let executor = Executor::new(program.clone(), options.clone()).unwrap();
        assert_eq!(y(&executor.run([("x", x.view())]).unwrap()), wanted);
        for stages in 1..=3 {
            let options = PipelineOptions::new(options.clone()).stages(stages);
            let pipeline = Pipeline::new(Partition::new(program.clone(), options, [("x", x.view())]).unwrap()).unwrap();
            assert_eq!(y(&pipeline.run([("x", x.view())]).unwrap()), wanted, "{stages} stages");
        }
    }
}

const CODED_DEPTH: usize = 64;

/// A matrix of so many columns in runs of 32, as codes, scales and zero points.
fn coded_matrix(builder: &mut Builder, random: &mut fastrand::Rng, bits: CodeBits, columns: usize) -> [ValueId; 3] {
    let levels = if bits == CodeBits::Four { 16 } else { 256 };
    let shape = [columns, CODED_DEPTH / 32, 32 / bits.per_byte()];
    let codes = Vec::from_iter((0..shape.iter().product()).map(|_: usize| random.u8(..)));
    let scales = Vec::from_iter((0..2 * columns).map(|_| random.f32() / levels as f32));
    let zeros = Vec::from_iter((0..2 * columns).map(|_| random.u16(..levels) as f32));
    let constants =
        [Constant::new(&shape, &codes), Constant::new(&[2, columns], &scales), Constant::new(&[2, columns], &zeros)];
    constants.map(|constant| builder.constant(constant.unwrap()))
}

/// An embedding, a gated layer, and a head that is tied to the embedding.
fn coded_decoder(bits: CodeBits, is_rounded: bool) -> Program {
    let mut random = fastrand::Rng::with_seed(0);
    let mut builder = Builder::new();
    let x = builder.input("x", Type::new(DType::I64, [None]));
    let [table, gate, up] =
        [70, CODED_DEPTH, CODED_DEPTH].map(|columns| coded_matrix(&mut builder, &mut random, bits, columns));
    let product = |builder: &mut Builder, x, [codes, scales, zeros]: [ValueId; 3]| {
        builder.apply(Op::coded_product(bits, is_rounded), &[x, codes, scales, zeros]).unwrap()
    };
    let embedded = builder.apply(Op::GatherCoded(bits), &[x, table[0], table[1], table[2]]).unwrap();
    let gate = product(&mut builder, embedded, gate);
    let up = product(&mut builder, embedded, up);
    let gate = builder.unary(ir::UnaryOp::Silu, gate).unwrap();
    let gated = builder.binary(BinaryOp::Mul, gate, up).unwrap();
    let scores = product(&mut builder, gated, table);
    builder.output("y", scores);
    builder.finish().unwrap()
}

fn assert_close(got: &[f32], wanted: &[f32]) {
    let largest = wanted.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
    assert!(largest > 0.0 && got.len() == wanted.len());
    assert!(
        got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() <= 1e-5 * largest),
        "{got:?} is not {wanted:?}"
    );
}

#[test]
fn the_coded_products_of_a_gated_layer_are_one() {
    let x = Tensor::new(&[3], &[69_i64, 0, -2]).unwrap();
    for (bits, is_rounded) in [(CodeBits::Four, true), (CodeBits::Four, false), (CodeBits::Eight, true)] {
        let program = coded_decoder(bits, is_rounded);
        let Outcome { y: got, operations, .. } = run(&program, &x, true);
        assert_eq!(operations.iter().filter(|name| name.starts_with("matmul")).count(), 2, "{operations:?}");
        assert_close(&got, &run(&program, &x, false).y);
    }
}

#[test]
fn codes_that_are_spelled_out_give_the_same_values() {
    let x = Tensor::new(&[2], &[69_i64, 3]).unwrap();
    for &bits in CodeBits::ALL {
        let program = coded_decoder(bits, false);
        let spelled = ir::passes::spell_quantization(&program).unwrap();
        assert!(!spelled.instructions().any(|one| matches!(one.op(), Op::GatherCoded(_))));
        assert_close(&run(&spelled, &x, true).y, &run(&program, &x, false).y);
    }
}
