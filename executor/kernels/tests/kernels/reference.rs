//! Cases whose results were worked out by hand, written in the text form.

use oarlock_ir::{Constant, Fact, Program};
use oarlock_kernels::{Bytes, Call, Crew, Error, Layout, Operand, Request};

fn parse(lines: &str) -> Program {
    Program::parse(&format!("oarlock 2\n{lines}\nend")).unwrap_or_else(|error| panic!("{error}"))
}

/// The lines that define constants such as `f32[] 1; i8[2] [1, 2]`, and their names.
fn define(constants: &str) -> (String, Vec<String>) {
    let line = |(number, text)| (format!("%{number} = constant {text}\n"), format!("%{number}"));
    constants.split(';').enumerate().map(line).unzip()
}

/// Runs an operation, such as `softmax axis=0`, on constants.
fn run(operation: &str, operands: &str, results: usize, seed: u64) -> Result<Vec<Constant>, Error> {
    let (lines, names) = define(operands);
    let (name, attributes) = operation.split_once(' ').unwrap_or((operation, ""));
    let results = Vec::from_iter((0..results).map(|result| format!("%result{result}"))).join(", ");
    let program = parse(&format!("{lines}{results} = {name} {} {attributes}", names.join(", ")));
    let instruction = program.instructions().last().unwrap();
    let layouts = |values: &[_]| Vec::from_iter(values.iter().map(|&value| Layout::of(program.ty(value)).unwrap()));
    let op = instruction.op();
    let given = layouts(instruction.operands());
    let results = layouts(instruction.results());
    let facts: Vec<&Fact> = instruction.operands().iter().map(|&value| program.fact(value)).collect();
    let operands = Vec::from_iter(given.iter().zip(facts).map(|(layout, fact)| Operand { layout, fact }));
    let kernel = oarlock_kernels::reference::prepare(&Request { op, operands: &operands, results: &results })?;

    let input = |(position, &value)| {
        if op.reads_as_size(position) {
            Bytes::EMPTY
        } else {
            Bytes::of(program.constant(value).unwrap().bytes().unwrap())
        }
    };
    let inputs = Vec::from_iter(instruction.operands().iter().enumerate().map(input));
    let dirty = |bytes: usize| vec![0x5555_5555_5555_5555_u64; bytes.div_ceil(8)];
    let mut scratch = dirty(kernel.scratch());
    let mut words = Vec::from_iter(results.iter().map(|x| dirty(x.extent())));
    let outputs = Vec::from_iter(words.iter_mut().zip(&results).map(|(all, x)| Bytes::of_mut(all).part(0, x.extent())));
    // SAFETY: the ranges are separate allocations of words, of the sizes that the layouts and the kernel ask for.
    kernel.run(&unsafe { Call::new(&inputs, &outputs, Bytes::of_mut(&mut scratch), Crew::ALONE, seed) })?;
    let constant = |(words, layout): (&Vec<u64>, &Layout)| {
        Constant::from_bytes(layout.dtype, &layout.shape, &bytemuck::cast_slice(words)[..layout.extent()]).unwrap()
    };
    Ok(words.iter().zip(&results).map(constant).collect())
}

/// Each line is `operation | operands | results`, or ends with `! message` for an error. Results must be exact.
#[track_caller]
fn check(table: &str) {
    for case in table.lines().map(str::trim).filter(|case| !case.is_empty()) {
        let [operation, operands, wanted] = case.split(" | ").collect::<Vec<_>>()[..] else { panic!("{case}") };
        if let Some(message) = wanted.strip_prefix("! ") {
            assert_eq!(run(operation, operands, 1, 0), Err(Error(message.into())), "{case}");
            continue;
        }
        let (lines, names) = define(wanted);
        let mut builder = oarlock_ir::Builder::new();
        for result in run(operation, operands, names.len(), 0).unwrap() {
            builder.constant(result);
        }
        // The sign of a NaN depends on the processor.
        let got = builder.finish().unwrap().to_string().replace("0xffc00000", "nan");
        assert_eq!(got, parse(&lines).to_string(), "{case}");
    }
}

#[test]
fn integers_behave_as_their_own_type() {
    check(
        "add | i8[2] [127, -128]; i8[2, 1] [1, -1] | i8[2, 2] [-128, -127, 126, 127]
         div | i64[2] [-9223372036854775808, -7]; i64[2] [-1, 2] | i64[2] [-9223372036854775808, -3]
         div | u64[] 18446744073709551615; u64[] 2 | u64[] 9223372036854775807
         div | i32[2] [1, 2]; i32[2] [1, 0] | ! an integer is divided by zero
         rem | i16[2] [-7, 7]; i16[2] [3, -3] | i16[2] [-1, 1]
         mod | i16[3] [-7, 7, -6]; i16[3] [3, -3, 3] | i16[3] [2, -2, 0]
         pow | i32[4] [2, 2, -1, 3]; i64[4] [31, -1, -3, 4294967297] | i32[4] [-2147483648, 0, -1, 3]
         pow | i32[2] [9, 2]; f32[2] [0.5, 40] | i32[2] [3, 2147483647]
         pow | i32[] 0; i32[] -1 | ! an integer is divided by zero
         less | u64[2] [1, 18446744073709551615]; u64[] 2 | bool[2] [true, false]
         shift_left | u8[] 129; u8[3] [1, 8, 200] | u8[3] [2, 0, 0]
         shift_right | i8[] -8; i8[3] [1, 8, -1] | i8[3] [-4, -1, -1]
         shift_right | u64[] 18446744073709551615; u64[2] [63, 64] | u64[2] [1, 0]
         abs | i8[2] [-128, -3] | i8[2] [-128, 3]
         not | bool[2] [true, false] | bool[2] [false, true]
         not | u8[] 1 | u8[] 254",
    );
}

#[test]
fn floats_round_once_and_keep_nan() {
    check(
        "cast to=i8 | f32[4] [300, -300, -1.9, nan] | i8[4] [127, -128, -1, 0]
         cast to=u8 | i32[2] [257, -1] | u8[2] [1, 255]
         cast to=bool | f32[3] [nan, -0.0, 0.1] | bool[3] [true, false, true]
         cast to=f32 | u64[] 18446744073709551615 | f32[] 18446744073709551616
         cast to=f32 | i64[] 1152921573326323713 | f32[] 1152921642045800448
         cast to=f16 | f64[2] [2049.00000001, 2049] | f16[2] [2050, 2048]
         round | f32[3] [0.5, 1.5, -2.5] | f32[3] [0, 2, -2]
         sign | f32[3] [-2, 0, nan] | f32[3] [-1, 0, nan]
         softplus | f32[2] [1000, -1000] | f32[2] [1000, 0]
         max | f32[3] [nan, 1, 1]; f32[3] [1, nan, 2] | f32[3] [nan, nan, 2]
         mod | f32[2] [-7.5, 7.5]; f32[2] [2, -2] | f32[2] [0.5, -0.5]
         select | bool[2, 1] [true, false]; f16[2] [1, 2]; f16[] 9 | f16[2, 2] [1, 2, 9, 9]
         formula (sub(add($0, $1), $1)) | f32[2] [1, 4]; f32[] 16777216 | f32[2] [0, 4]",
    );
}

#[test]
fn copies() {
    check(
        "transpose | u8[2, 3] [1, 2, 3, 4, 5, 6] | u8[3, 2] [1, 4, 2, 5, 3, 6]
         slice | u8[2, 3] [1, 2, 3, 4, 5, 6]; i64[2] [-1, 9]; i64[2] [-9, -9]; i64[2] [0, 1]; i64[2] [-1, -2] | u8[2, 2] [6, 4, 3, 1]
         expand | u8[2, 1] [1, 2]; i64[3] [2, 1, 2] | u8[2, 2, 2] [1, 1, 2, 2, 1, 1, 2, 2]
         tile | u8[2, 1] [1, 2]; i64[2] [2, 2] | u8[4, 2] [1, 1, 2, 2, 1, 1, 2, 2]
         split axis=1 parts=3 | u8[2, 2] [1, 2, 3, 4] | u8[2, 1] [1, 3]; u8[2, 1] [2, 4]; u8[2, 0] []
         concat axis=1 | u8[2, 1] [1, 2]; u8[2, 0] []; u8[2, 2] [3, 4, 5, 6] | u8[2, 3] [1, 3, 4, 2, 5, 6]
         pad | u8[2, 2] [1, 2, 3, 4]; i64[4] [1, -1, 0, 1]; u8[] 9 | u8[3, 2] [9, 9, 2, 9, 4, 9]
         pad | u8[2] [1, 2]; i64[2] [-3, 3]; u8[] 9 | u8[2] [9, 9]
         pad mode=reflect | u8[3] [1, 2, 3]; i64[2] [5, 3]; u8[] 0 | u8[11] [2, 1, 2, 3, 2, 1, 2, 3, 2, 1, 2]
         pad mode=wrap | u8[3] [1, 2, 3]; i64[2] [3, -1]; u8[] 0 | u8[5] [2, 1, 2, 1, 2]
         pad mode=edge | u8[2, 2] [1, 2, 3, 4]; i64[2] [0, 2]; u8[] 0; i64[1] [0] | u8[4, 2] [1, 2, 3, 4, 3, 4, 3, 4]",
    );
}

#[test]
fn lookups() {
    check(
        "gather axis=1 | u8[2, 3] [1, 2, 3, 4, 5, 6]; i8[2] [-1, 0] | u8[2, 2] [3, 1, 6, 4]
         gather axis=0 | u8[2] [1, 2]; i64[] 2 | ! index 2 is out of range for axis 0, which has 2 elements
         gather axis=0 | u8[0] []; i64[] 0 | ! index 0 is out of range for axis 0, which has 0 elements
         gather axis=0 | u8[1] [1]; u64[] 18446744073709551615 | ! index 18446744073709551615 is out of range for axis 0, which has 1 elements
         gather_elements axis=0 | u8[2, 3] [1, 2, 3, 4, 5, 6]; i32[2, 2] [1, 0, 0, -1] | u8[2, 2] [4, 2, 1, 5]
         gather_nd | u8[2, 3] [1, 2, 3, 4, 5, 6]; i64[2, 2] [1, 0, 0, -1] | u8[2] [4, 3]
         gather_nd batch_axes=1 | u8[2, 2, 2] [1, 2, 3, 4, 5, 6, 7, 8]; i64[2, 1] [1, 0] | u8[2, 2] [3, 4, 5, 6]
         scatter_elements axis=1 | u8[2, 2] [1, 2, 3, 4]; i64[2, 2] [0, 0, 1, 1]; u8[2, 2] [5, 6, 7, 8] | u8[2, 2] [6, 2, 3, 8]
         scatter_nd reduction=product | f32[2, 2] [1, 2, 3, 4]; i64[2, 1] [1, 1]; f32[2, 2] [2, 3, 4, 5] | f32[2, 2] [1, 2, 24, 60]
         scatter_nd | u8[1] [7]; i64[0, 1] []; u8[0] [] | u8[1] [7]
         append axis=1 | u8[2, 2] [1, 2, 3, 4]; u8[2, 1] [5, 6]; i64[2] [2, 0]; i64[] 3 | u8[2, 3] [1, 2, 5, 6, 4, 0]
         append axis=0 ends=true | u8[3] [1, 2, 3]; u8[2] [5, 6]; i64[] 1; i64[] 0 | u8[3] [5, 6, 0]
         append axis=0 | u8[1] [1]; u8[1] [5]; i64[] 2; i64[] 3 | ! new rows start at 2, but the cache holds only 1
         append axis=0 | u8[2] [1, 2]; u8[2] [5, 6]; i64[] 1; i64[] 0 | ! 2 rows from position 1 on are out of range for a cache of 2
         range | i8[] 100; i8[] -128; i8[] -100 | i8[3] [100, 0, -100]
         range | f32[] 1; f32[] 2; f32[] 0.375 | f32[3] [1, 1.375, 1.75]
         non_zero | f32[2, 2] [0, nan, 2, -0.0]; i64[] 2 | i64[2, 2] [0, 1, 1, 0]
         non_zero | u8[2] [1, 1]; i64[] 1 | ! 2 elements are not zero, but their count was given as 1",
    );
}

#[test]
fn reductions() {
    check(
        "reduce reduction=sum | f32[3] [16777216, 1, 1] | f32[] 16777218
         reduce reduction=mean | i32[2, 2, 2] [1, 2, 3, 4, 5, 6, 7, -28]; i64[2] [0, 2] | i32[2] [3, -3]
         reduce reduction=mean | f32[0] [] | f32[] nan
         reduce reduction=min | i8[0] [] | i8[] 127
         reduce reduction=max | bool[0] [] | bool[] false
         reduce reduction=max | f32[2, 2] [nan, 1, 2, 3]; i64[1] [0] | f32[2] [nan, 3]
         arg_reduce axis=1 largest=false | f32[2, 3] [1, nan, -9, 0, -0.0, 1] | i64[2] [1, 0]
         arg_reduce axis=0 last=true | i8[3, 2] [1, -1, 1, -2, 0, -3] | i64[2] [1, 0]
         cum_sum exclusive=true reverse=true | i32[3, 2] [1, 2, 3, 4, 5, 6]; i64[] 0 | i32[3, 2] [8, 10, 5, 6, 0, 0]
         top_k axis=0 | f32[4] [2, nan, -1, 2]; i64[1] [3] | f32[3] [nan, 2, 2]; i64[3] [1, 0, 3]
         top_k axis=0 largest=false | f32[2, 2] [nan, -1, 5, -2]; i64[] 1 | f32[1, 2] [5, -2]; i64[1, 2] [1, 1]
         top_k axis=0 | u8[1] [1]; i64[] 0 | u8[0] []; i64[0] []
         softmax axis=0 | f32[2, 2] [1000, -inf, 1000, 3] | f32[2, 2] [0.5, 0, 0.5, 1]
         softmax axis=0 log=true | f32[2] [0, -50] | f32[2] [-1.9287499e-22, -50]
         normalize axis=1 epsilon=3 | f32[1, 2, 2] [1, 3, 1, 3] | f32[1, 2, 2] [-0.5, 0.5, -0.5, 0.5]
         normalize axis=0 epsilon=0 center=false | f32[4] [4, 0, 0, 0] | f32[4] [2, 0, 0, 0]
         dynamic_quantize | f32[4] [-5, 1, 3, 505] | u8[4] [0, 2, 4, 254]; f32[] 2; u8[] 2
         dynamic_quantize | f32[1] [0] | u8[1] [0]; f32[] 1; u8[] 0
         dynamic_quantize | f32[0] [] | u8[0] []; f32[] 1; u8[] 0",
    );
}

#[test]
fn products() {
    check(
        "matmul | i32[2] [1, 2]; i32[2, 2, 1] [3, 4, 5, 6] | i32[2, 1] [11, 17]
         matmul | f64[2, 1, 2] [1, 2, 3, 4]; f64[2] [1, 10] | f64[2, 1] [21, 43]
         matmul | f32[1, 0] []; f32[0, 2] [] | f32[1, 2] [0, 0]
         matmul_integer | u8[2, 1] [255, 3]; i8[1, 2] [-128, 5]; u8[2] [0, 1]; i8[2] [127, 1] | i32[2, 2] [-65025, 1020, -510, 8]
         attention scale=2 | f32[1, 1] [1]; f32[1, 2] [1, 2]; f32[2, 1] [10, 20]; f32[2, 2] [2, 0, 0, -inf] | f32[2, 1] [15, 10]
         attention zero_nan=true | f32[1, 1] [1]; f32[1, 1] [1]; f32[1, 1] [7]; f32[] -inf | f32[1, 1] [0]",
    );
}

#[test]
fn windows() {
    check(
        "conv strides=[2] dilations=[2] padding=[[2, 0]] | f32[1, 1, 4] [1, 2, 3, 4]; f32[1, 1, 2] [10, 1] | f32[1, 1, 2] [1, 13]
         conv strides=[1] groups=2 channels_last=true | f32[1, 2, 2] [1, 2, 3, 4]; f32[4, 1, 2] [1, 0, 0, 1, 1, 1, 1, -1] | f32[1, 1, 4] [1, 3, 6, -2]
         conv strides=[2] transposed=true padding=[[1, 0]] output_padding=[1] | f32[1, 1, 2] [1, 10]; f32[1, 1, 3] [1, 2, 3] | f32[1, 1, 5] [2, 13, 20, 30, 0]
         conv strides=[1] transposed=true | f32[1, 2, 1] [1, 10]; f32[2, 2, 1] [1, 2, 3, 4] | f32[1, 2, 1] [31, 42]
         conv strides=[1] | f32[1, 0, 1] []; f32[1, 0, 1] [] | f32[1, 1, 1] [0]
         pool kind=max taps=[2] padding=[[1, 0]] | i8[1, 1, 2] [-5, -9] | i8[1, 1, 2] [-5, -5]
         pool kind=average taps=[2] padding=same_upper | f32[1, 1, 2] [2, 4] | f32[1, 1, 2] [3, 4]
         pool kind=padded_average taps=[2] strides=[2] padding=[[1, 0]] ceil=true | f32[1, 1, 2] [2, 4] | f32[1, 1, 2] [1, 4]
         pool kind=arg_max taps=[2, 3] | f32[2, 1, 2, 3] [0, 0, 9, 9, 0, 0, 0, 0, 0, 0, 9, 0] | i64[2, 1, 1, 1] [2, 10]
         pool kind=arg_max_column_major taps=[2, 3] | f32[1, 1, 2, 3] [0, 0, 9, 0, 0, 0] | i64[1, 1, 1, 1] [4]",
    );
}

#[test]
fn resizes() {
    check(
        "resize interpolation=nearest | u8[2, 1, 2] [1, 2, 3, 4]; f32[3] [2, 1, 1.5] | u8[4, 1, 3] [1, 1, 2, 1, 1, 2, 3, 3, 4, 3, 3, 4]
         resize interpolation=nearest rounding=ceil coordinates=asymmetric | u8[2] [1, 2]; i64[1] [4] | u8[4] [1, 2, 2, 2]
         resize interpolation=linear | f32[2, 2] [0, 4, 8, 12]; i64[2] [1, 4] | f32[1, 4] [4, 5, 7, 8]
         resize interpolation=linear coordinates=align_corners | u8[2] [0, 3]; i64[1] [3] | u8[3] [0, 2, 3]
         resize interpolation=linear antialias=true | f32[4] [8, 0, 16, 0]; f32[1] [0.5] | f32[2] [6, 6]
         resize interpolation=cubic coordinates=asymmetric | f32[2] [0, 32]; f32[1] [2] | f32[4] [0, 16, 32, 35]
         resize interpolation=cubic coordinates=asymmetric exclude_outside=true | f32[2] [0, 16]; f32[1] [2] | f32[4] [0, 8, 16, 19]
         resize interpolation=linear coordinates=tf_crop_and_resize extrapolation=-1 | f32[3] [0, 2, 4]; i64[1] [3]; f32[2] [0.25, 1.25] | f32[3] [1, 3, -1]",
    );
}

#[test]
fn random_values_depend_on_seed_stream_and_position() {
    let draw = |attributes: &str, count: usize, seed| {
        run(&format!("random {attributes}"), &format!("i64[1] [{count}]"), 1, seed).unwrap()[0].to_vec::<f32>().unwrap()
    };
    for (distribution, mean, square) in [("uniform", 0.5, 1.0 / 3.0), ("normal", 0.0, 1.0)] {
        let attributes = format!("distribution={distribution}");
        let values = draw(&attributes, 40_000, 1);
        assert_eq!(draw(&attributes, 5, 1), values[..5]);
        assert_ne!(draw(&attributes, 5, 2), values[..5]);
        assert_ne!(draw(&format!("{attributes} stream=1"), 5, 0), values[..5]);
        let moment = |power| values.iter().map(|&value| f64::from(value).powi(power)).sum::<f64>() / 40_000.0;
        assert!((moment(1) - mean).abs() < 0.02 && (moment(2) - square).abs() < 0.03, "{distribution}");
    }
}

#[test]
fn fourier_transforms() {
    check(
        "
        fourier | f32[4, 1] [1, 2, 0, -1]; i64[] 0; i64[] 4 | f32[4, 2] [2, 0, 1, -3, 0, 0, 1, 3]
        fourier one_sided=true | f64[2, 1] [2, 1]; i64[] -2; i64[] 4 | f64[3, 2] [3, 0, 2, -1, 1, 0]
        fourier | f32[3, 2] [2, 4, 1, 1, 9, 9]; i64[] 0; i64[] 2 | f32[2, 2] [3, 5, 1, 3]
        fourier | f32[1, 1] [-1099511627776]; i64[] 0; i64[] 1 | f32[1, 2] [-1099511627776, 1]
        fourier inverse=true | f32[2, 2] [3, 5, 1, 3]; i64[] 0; i64[] 2 | f32[2, 2] [2, 4, 1, 1]
        fourier inverse=true one_sided=true | f32[3, 2] [2, 9, 1, -3, 0, 9]; i64[] 0; i64[] 4 | f32[4, 1] [1, 2, 0, -1]
        short_time_fourier | f32[1, 5, 1] [4, 1, 3, 2, 9]; i64[] 2; i64[] 2; f32[2] [2, 1] | f32[1, 2, 2, 2] [9, 0, 7, 0, 8, 0, 4, 0]
        ",
    );
}

#[test]
fn suppression() {
    // The second box is half of the first, and the third is far from both.
    let boxes = "f32[1, 3, 4] [0, 0, 2, 2, 0, 0, 2, 1, 5, 5, 6, 6]";
    let flipped = "f32[1, 3, 4] [2, 0, 0, 2, 2, 1, 0, 0, 5, 5, 6, 6]";
    let centred = "f32[1, 3, 4] [1, 1, 2, 2, 1, 0.5, 2, 1, 1, 1, -2, -2]";
    let points = "f32[1, 3, 4] [1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2]";
    let scores = "f32[1, 1, 3] [4, 3, 2]; i64[] 9";
    let classes = "f32[1, 2, 3] [1, 0, 5, 2, 7, 5]; i64[] 2; f32[] 0.4";
    check(&format!(
        "
        suppress | {boxes}; {scores}; f32[] 0.4 | i64[3] [0, 2, -1]; i64[1] [2]
        suppress | {boxes}; {scores}; f32[] 0.5 | i64[3] [0, 1, 2]; i64[1] [3]
        suppress | {boxes}; {scores}; f32[] 0.5; f32[] 2 | i64[3] [0, 1, -1]; i64[1] [2]
        suppress | {boxes}; f32[1, 1, 3] [-0.0, 0, 0]; i64[] 1; f32[] 0.4 | i64[1] [0]; i64[1] [1]
        suppress | {boxes}; f32[1, 1, 3] [nan, -inf, 1]; i64[] 9; f32[] 1 | i64[3] [2, 1, 0]; i64[1] [3]
        suppress | {boxes}; f32[1, 1, 3] [nan, -inf, 1]; i64[] 9; f32[] 1; f32[] -inf | i64[3] [2, -1, -1]; i64[1] [1]
        suppress | {boxes}; f32[1, 1, 3] [4, 3, 2]; i64[] -1; f32[] 0.4 | i64[0] []; i64[1] [0]
        suppress | {flipped}; {scores}; f32[] 0.4 | i64[3] [0, 2, -1]; i64[1] [2]
        suppress form=center | {centred}; {scores}; f32[] 0.4 | i64[3] [0, 2, -1]; i64[1] [2]
        suppress | {points}; {scores}; f32[] 0.4 | i64[3] [0, 1, 2]; i64[1] [3]
        suppress form=bounds | {points}; {scores}; f32[] 1 | i64[3] [0, 2, -1]; i64[1] [2]
        suppress form=pixels | {boxes}; {scores}; f32[] 0.6 | i64[3] [0, 2, -1]; i64[1] [2]
        suppress tightening=0.5 | {boxes}; {scores}; f32[] 0.6 | i64[3] [0, 2, -1]; i64[1] [2]
        suppress most_candidates=2 | {boxes}; {scores}; f32[] 0.4 | i64[2] [0, -1]; i64[1] [1]
        suppress | {boxes}; {classes} | i64[4] [2, 0, 4, 5]; i64[1] [4]
        suppress background=0 | {boxes}; {classes} | i64[4] [4, 5, -1, -1]; i64[1] [2]
        suppress most_per_image=2 | {boxes}; {classes} | i64[2] [2, 4]; i64[1] [2]
        suppress decay=linear | {boxes}; {scores}; f32[] 1 | i64[3] [0, 2, 1]; i64[1] [3]; f32[3] [4, 2, 1.5]
        suppress decay=linear | {boxes}; {scores}; f32[] 1.5 | i64[3] [0, 2, -1]; i64[1] [2]; f32[3] [4, 2, 0]
        "
    ));
}

#[test]
fn sampling_and_folding() {
    let line = "f32[1, 1, 4] [10, 20, 30, 40]; f32[1, 4, 1] [0, -0.5, 1, 1.75]";
    let image = "f32[2, 1, 2, 2] [0, 0, 0, 0, 4, 8, 12, 16]";
    check(&format!(
        "
        grid_sample interpolation=linear | {line} | f32[1, 1, 4] [25, 15, 20, 0]
        grid_sample interpolation=linear outside=border | {line} | f32[1, 1, 4] [25, 15, 40, 40]
        grid_sample interpolation=linear outside=reflection | {line} | f32[1, 1, 4] [25, 15, 40, 30]
        grid_sample interpolation=linear align_corners=true | {line} | f32[1, 1, 4] [25, 17.5, 40, 0]
        grid_sample interpolation=nearest | {line} | f32[1, 1, 4] [30, 10, 0, 0]
        grid_sample interpolation=cubic | {line} | f32[1, 1, 4] [25, 15, 20.9375, 0]
        roi_align height=1 width=2 | {image}; f32[2, 4] [0, 0, 2, 2, 1, 1, 1, 1]; i64[2] [1, 1] | f32[2, 1, 1, 2] [8, 12, 0, 0]
        roi_align height=1 width=1 samples=1 largest=true | {image}; f32[1, 4] [0, 0, 2, 2]; i64[1] [1] | f32[1, 1, 1, 1] [4]
        roi_align height=1 width=1 half_pixel=false | {image}; f32[1, 4] [0, 0, 0, 0]; i64[1] [1] | f32[1, 1, 1, 1] [10]
        roi_align height=1 width=1 | {image}; f32[1, 4] [0, 0, 2, 2]; i64[1] [-1] | ! index -1 is out of range for axis 0, which has 2 elements
        fold strides=[1] | i8[1, 2, 2] [1, 127, 2, 4]; i64[1] [3]; i64[1] [2] | i8[1, 1, 3] [1, -127, 4]
        fold strides=[2] padding=[[1, 0]] | f32[1, 2, 2] [1, 2, 3, 4]; i64[1] [4]; i64[1] [2] | f32[1, 1, 4] [3, 2, 4, 0]
        "
    ));
}
