//! Whole programs on CUDA against the CPU. These need GPU 0, or the stand-in of `cargo xtask test --cuda`.

use oarlock_executor::{
    DeviceCounts, DeviceTensor, Error, Executor, Options, Outputs, Place, Profile, RunOptions, Tensor,
};

use crate::appends::{FIXED, GROWING, JOINING, Step, decoder, scope_of};
use crate::{Gate, WINDING, WOUND, compile, count, floats, y};

fn on_gpu() -> Options {
    Options::default().device(Place::Cuda(0))
}

/// A convolution and a pool, then attention over three independent products, and a normalisation.
const BLOCK: &str = "
    input %x: f32[1, 3, ?, 8]
    input %filters: f32[32, 3, 3, 3]
    input %bias: f32[32]
    input %wq: f32[32, 32]
    input %wk: f32[32, 32]
    input %wv: f32[32, 32]
    %zero = constant f32[] 0
    %rows = constant i64[2] [-1, 32]
    %image = conv %x, %filters strides=[1, 1] padding=same_upper
    %active = max %image, %zero
    %pooled = pool %active kind=max taps=[2, 2] strides=[2, 2]
    %pixels = transpose %pooled permutation=[0, 2, 3, 1]
    %tokens = reshape %pixels, %rows
    %q = matmul %tokens, %wq, %bias epilogue=(add($0, $1))
    %k = matmul %tokens, %wk
    %v = matmul %tokens, %wv
    %keys = transpose %k
    %mixed = attention %q, %keys, %v scale=0.05
    %sum = add %mixed, %tokens
    %normal = normalize %sum axis=-1 epsilon=1e-5
    %y = concat %normal, %v axis=0
    output %y
";

type Inputs = Vec<(&'static str, Tensor)>;

fn block_inputs(seed: u64, height: usize) -> Inputs {
    let mut random = fastrand::Rng::with_seed(seed);
    let shapes: [&[usize]; 6] = [&[1, 3, height, 8], &[32, 3, 3, 3], &[32], &[32, 32], &[32, 32], &[32, 32]];
    let tensors = shapes.map(|shape| {
        Tensor::new(shape, &(0..shape.iter().product()).map(|_| random.f32() - 0.5).collect::<Vec<_>>()).unwrap()
    });
    ["x", "filters", "bias", "wq", "wk", "wv"].into_iter().zip(tensors).collect()
}

fn run(executor: &Executor, inputs: &[(&str, Tensor)], options: RunOptions<'_>) -> Result<Outputs, Error> {
    executor.run_with(inputs.iter().map(|(name, tensor)| (name, tensor.view())), options)
}

fn result(executor: &Executor, inputs: &[(&str, Tensor)]) -> Vec<f32> {
    y(&run(executor, inputs, RunOptions::default()).unwrap())
}

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32]) {
    let is_close = got.len() == wanted.len() && got.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= 1e-4);
    assert!(is_close, "{got:?} is not {wanted:?}");
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn streams_and_graphs_give_the_same_bits_and_the_cpus_result() {
    let cpu = compile(BLOCK, Options::default());
    let ways = [(1, false), (1, true), (3, false), (3, true)];
    let executors = ways.map(|(streams, graphs)| compile(BLOCK, on_gpu().streams(streams).graphs(graphs)));
    // Each shape comes back with new values, so its graph is captured and then replayed.
    for (seed, height) in (0..).zip([20, 20, 20, 36, 20, 36, 36, 20]) {
        let inputs = block_inputs(seed, height);
        let results = executors.each_ref().map(|executor| result(executor, &inputs));
        assert_close(&results[0], &result(&cpu, &inputs));
        assert!(results.iter().all(|other| *other == results[0]), "call {seed} depends on streams or graphs");
    }
    for (executor, (_, graphs)) in executors.iter().zip(ways) {
        let mut counts = executor.statistics().device;
        assert_eq!(std::mem::take(&mut counts.graphs_captured) >= 2, graphs);
        assert_eq!(counts, DeviceCounts::default(), "something has fallen back, or cuDNN is not installed");
    }
    let inputs = block_inputs(0, 20);
    assert!(executors[3].inspect(inputs.iter().map(|(name, tensor)| (name, tensor.view()))).unwrap().lanes > 1);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn a_profile_times_each_kernel_and_copy() {
    let gpu = compile(BLOCK, on_gpu().streams(3));
    let inputs = block_inputs(0, 20);
    let profile = Profile::new();
    run(&gpu, &inputs, RunOptions::default().profile(&profile)).unwrap();
    let plan = gpu.inspect(inputs.iter().map(|(name, tensor)| (name, tensor.view()))).unwrap();
    let spans = profile.take_spans();
    assert!(spans.iter().map(|span| span.step.operation).eq(plan.steps.iter().map(|step| step.operation)));
    assert!(spans.iter().any(|span| !span.duration.is_zero()));
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn two_threads_share_an_executor_on_streams_that_come_and_go() {
    let cpu = compile(BLOCK, Options::default());
    let gpu = compile(BLOCK, on_gpu().streams(2));
    let work = |thread: u64| {
        for call in 0..6 {
            let inputs = block_inputs(10 * thread + call, 20);
            let stream = gpu.device().create_stream().unwrap();
            assert_close(
                &y(&run(&gpu, &inputs, RunOptions::default().stream(&stream)).unwrap()),
                &result(&cpu, &inputs),
            );
        }
    };
    std::thread::scope(|threads| {
        threads.spawn(|| work(0));
        threads.spawn(|| work(1));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn a_result_stays_on_the_device_for_the_next_run_on_another_stream() {
    let gpu = compile("input %x: f32[?]\n%y = add %x, %x\noutput %y", on_gpu());
    let streams = [(); 2].map(|()| gpu.device().create_stream().unwrap());
    let mut value = DeviceTensor::upload(&floats(&[1.0, -3.0]).view(), &streams[1]).unwrap();
    for stream in streams.iter().cycle().take(7) {
        value = gpu.queue([("x", &value)], RunOptions::default().stream(stream)).unwrap()["y"].clone();
    }
    assert_eq!(value.place(), Place::Cuda(0));
    assert_eq!(value.download().unwrap().as_slice::<f32>().unwrap(), [128.0, -384.0]);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn an_index_out_of_range_is_the_cpus_error_and_leaves_no_trace() {
    let text = "input %x: f32[?]\ninput %at: i64[3]\n%y = gather %x, %at axis=0 @\"lookup\"(Gather)\noutput %y";
    let cpu = compile(text, Options::default());
    let gpu = compile(text, on_gpu());
    for indices in [[0, 3, -9], [2, -1, 0], [1, 1, 1], [0, -4, 5], [0, 1, 2_i64]] {
        let inputs = [("x", floats(&[5.0, 6.0, 7.0])), ("at", Tensor::new(&[3], &indices).unwrap())];
        let [got, wanted] = [&gpu, &cpu].map(|executor| {
            let outcome = run(executor, &inputs, RunOptions::default());
            outcome.map(|outputs| y(&outputs)).map_err(|error| (error.kind(), error.to_string()))
        });
        assert_eq!(got, wanted);
        let queued = gpu.queue(inputs.iter().map(|(name, tensor)| (name, tensor.view())), RunOptions::default());
        let later = queued.unwrap()["y"].download().map(|found| found.as_slice::<f32>().unwrap().to_vec());
        assert_eq!(later.map_err(|error| (error.kind(), error.to_string())), wanted);
        assert_eq!(got.is_ok(), indices.iter().all(|index| (-3..3).contains(index)));
    }
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn an_instruction_with_no_kernel_is_refused_unless_the_host_may_run_it() {
    let text = "
        input %x: f32[?]
        %doubled = add %x, %x
        %levels, %scale, %zero = dynamic_quantize %doubled @\"squeeze\"(DynamicQuantizeLinear)
        %back = cast %levels to=f32
        %y = mul %back, %scale
        output %y
    ";
    let program = oarlock_executor::ir::Program::parse(&format!("oarlock 1\n{text}")).unwrap();
    let refusal = Executor::new(program, on_gpu()).err().unwrap().to_string();
    assert!(refusal.contains("\"squeeze\"") && refusal.contains("allow_host"), "{refusal}");
    let cpu = compile(text, Options::default());
    let gpu = compile(text, on_gpu().allow_host(true));
    for last in [3.0, 4.0, 5.0] {
        let inputs = [("x", floats(&[0.0, 1.0, last]))];
        assert_eq!(result(&gpu, &inputs), result(&cpu, &inputs));
    }
    assert_eq!([&gpu, &cpu].map(|executor| executor.statistics().device.host_instructions), [1, 0]);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn the_host_transforms_and_suppresses_without_being_allowed_to() {
    let text = "
        input %x: f32[?]
        %one = constant i64[] 1
        %four = constant i64[] 4
        %signal_shape = constant i64[3] [1, 4, 1]
        %score_shape = constant i64[3] [1, 8, 1]
        %box = constant f32[1, 1, 4] [0, 0, 1, 1]
        %half = constant f32[] 0.5
        %doubled = add %x, %x
        %signal = reshape %doubled, %signal_shape
        %spectrum = fourier %signal, %one, %four
        %scores = reshape %spectrum, %score_shape
        %kept, %counts = suppress %box, %scores, %one, %half, %half
        %y = cast %kept to=f32
        output %y
    ";
    // The bins are 4, 2 - 6i, 0 and 2 + 6i.
    let inputs = [("x", floats(&[1.0, 2.0, 0.0, -1.0]))];
    assert_eq!(result(&compile(text, on_gpu()), &inputs), [0.0, 2.0, 6.0, 7.0, -1.0, -1.0, -1.0, -1.0]);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn control_flow_and_registered_kernels_pass_values_between_host_and_device() {
    let gpu = compile(WINDING, on_gpu().streams(2).kernel("gate", Gate(|_: &_| Ok(()))));
    for _ in 0..3 {
        assert_eq!(result(&gpu, &[("x", floats(&[0.0, 0.0])), ("n", count(3))]), WOUND);
    }
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn random_values_follow_the_seed_and_the_trip_however_often_a_plan_repeats() {
    let text = "
        input %n: i64[]
        %yes = constant bool[] true
        %y = loop %n, %yes (%trip: i64[], %going: bool[]) {
          %shape = constant i64[1] [5]
          %noise = random %shape distribution=uniform
          yield %going, %noise
        }
        output %y
    ";
    let cpu = compile(text, Options::default());
    let gpu = compile(text, on_gpu());
    for seed in [1, 1, 2, 3] {
        let [got, wanted] = [&gpu, &cpu]
            .map(|executor| y(&run(executor, &[("n", count(4))], RunOptions::default().seed(seed)).unwrap()));
        assert_eq!(got, wanted);
    }
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn caches_grow_in_place() {
    for (body, held) in [(GROWING, 0), (FIXED, 8), (JOINING, 0)] {
        let executors = [Options::default(), on_gpu()].map(|options| decoder(body, options));
        let scopes = [scope_of(2, held), scope_of(2, held)];
        let run = |step: &Step, side: usize| step.run(&executors[side], RunOptions::default().scope(&scopes[side]));
        for (tokens, totals) in [(3, [3, 3]), (1, [4, 2]), (2, [6, 4]), (1, [7, 5])] {
            let step = Step::new(0, tokens, &totals);
            assert_close(&y(&run(&step, 1).unwrap()), &y(&run(&step, 0).unwrap()));
            assert!(executors[1].statistics().state_bytes > 0);
        }
        let beyond = Step::new(0, 1, &[19, 19]);
        assert_eq!(run(&beyond, 1).err(), run(&beyond, 0).err());
    }
}

/// A layer with a residual, whose normalisation is spelled out and has squares that would overflow 16 bits.
const HALVES: &str = "
    input %x: f32[?, 32]
    input %weights: f32[32, 32]
    %last = constant i64[1] [-1]
    %large = constant f16[] 2000
    %small = cast %x to=f16
    %matrix = cast %weights to=f16
    %rows = mul %small, %large
    %product = matmul %rows, %matrix
    %sum = add %product, %rows
    %squares = mul %sum, %sum
    %total = reduce %squares, %last reduction=sum keep_axes=true
    %length = sqrt %total
    %unit = div %sum, %length
    %again = matmul %unit, %matrix
    %y = cast %again to=f32
    output %y
";

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn values_are_stored_in_16_bits_where_the_model_has_them_but_not_where_they_would_overflow() {
    let block = block_inputs(0, 1);
    let inputs = [("x", block[3].1.clone()), ("weights", block[4].1.clone())];
    let wanted = result(&compile(HALVES, Options::default()), &inputs);
    for optimize in [true, false] {
        let gpu = compile(HALVES, on_gpu().optimize(optimize));
        let got = result(&gpu, &inputs);
        assert!(got.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 2e-3), "{got:?} is not {wanted:?}");
        let plan = gpu.inspect(inputs.iter().map(|(name, tensor)| (name, tensor.view()))).unwrap();
        let results_of = |operation: &str| {
            let steps = plan.steps.iter().filter(|step| step.operation == operation);
            Vec::from_iter(steps.map(|step| step.result.as_ref().unwrap().dtype().name()))
        };
        assert_eq!(results_of("matmul")[0], "f16");
        assert_eq!(results_of("reduce"), ["f32"]);
        assert_eq!(results_of("cast").iter().filter(|&&dtype| dtype == "f16").count(), 2);
    }
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn what_would_overflow_16_bits_stays_wide_behind_views_and_epilogues() {
    let start = "
        input %x: f32[2, 2]
        %last = constant i64[1] [-1]
        %flat = constant i64[2] [1, 4]
        %large = constant f16[] 300
        %matrix = constant f16[2, 2] [300, 0, 0, 300]
        %small = cast %x to=f16
    ";
    let viewed = "
        %terms = mul %small, %large
        %squares = mul %terms, %terms
        %row = reshape %squares, %flat
        %total = reduce %row, %last reduction=sum keep_axes=true
    ";
    let fused = "
        %terms = matmul %small, %matrix
        %squares = mul %terms, %terms
        %total = reduce %squares, %last reduction=sum keep_axes=true
    ";
    let end = "
        %column = unsqueeze %total, %last
        %padded = add %column, %large
        %joined = concat %padded, %column axis=0
        %length = sqrt %joined
        %y = cast %length to=f32
        output %y
    ";
    let inputs = [("x", Tensor::new(&[2, 2], &[1.0_f32, 2.0, 3.0, 4.0]).unwrap())];
    for text in [viewed, fused].map(|middle| format!("{start}{middle}{end}")) {
        let [wanted, got] = [Options::default(), on_gpu()].map(|options| result(&compile(&text, options), &inputs));
        assert!(wanted.iter().all(|length| length.is_finite()), "{wanted:?}");
        assert_close(&got, &wanted);
    }
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn a_convolution_that_the_model_does_in_f32_is_rounded_only_at_its_end() {
    let text = "
        input %x: f32[1, 1, 2, 2]
        %scale = constant f32[] 1e-3
        %small = cast %x to=f16
        %wide = cast %small to=f32
        %sum = conv %wide, %wide strides=[1, 1]
        %scaled = mul %sum, %scale
        %rounded = cast %scaled to=f16
        %y = cast %rounded to=f32
        output %y
    ";
    let inputs = [("x", Tensor::new(&[1, 1, 2, 2], &[500.0_f32; 4]).unwrap())];
    assert_eq!(result(&compile(text, on_gpu()), &inputs), [1000.0]);
}
