//! The memory limit, and many threads on one executor.

use oarlock_executor::ir::Program;
use oarlock_executor::{ErrorKind, Executor, Mode, Options, Tensor};

use crate::{compile, count, ramp, y};

/// Its arena holds one square of the input's length.
const OUTER: &str = r#"
    input %x: f32[?]
    %axes = constant i64[1] [1]
    %column = unsqueeze %x, %axes
    %square = mul %column, %x  @"outer"(Mul)
    %y = reduce %square, %axes reduction=sum
    output %y
"#;

#[test]
fn a_plan_that_cannot_fit_is_refused_before_anything_is_allocated() {
    let executor = compile(OUTER, Options::default().memory_limit(1 << 20));
    let error = executor.run([("x", ramp(&[1024]).view())]).unwrap_err();
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Memory);
    assert!(
        message.starts_with("not enough memory: 4.0 MiB (4198400 bytes) is needed, and the limit is 1.0 MiB"),
        "{message}"
    );
    assert!(message.contains("4.0 MiB for f32[1024, 1024], the result of node \"outer\" (Mul)"), "{message}");
    assert_eq!((executor.statistics().live_bytes, executor.statistics().idle_bytes), (0, 0));
    assert_eq!(y(&executor.run([("x", ramp(&[3]).view())]).unwrap()), [0.0, 0.046875, 0.09375]);
}

#[test]
fn a_loop_that_stacks_its_results_fits_exactly_the_bytes_that_it_reports() {
    let text = "input %x: f32[4096]
        %trips = constant i64[] 8
        %true = constant bool[] true
        %y = loop %trips, %true (%trip: i64[], %goes_on: bool[]) {
          %layer = neg %x
          yield %goes_on, %layer
        }
        output %y";
    let x = ramp(&[4096]);
    let report = compile(text, Options::default()).inspect([("x", x.view())]).unwrap();
    let needed = report.weight_bytes + report.arena_bytes + report.pooled_bytes;
    let run = |limit| compile(text, Options::default().memory_limit(limit)).run([("x", x.view())]);
    run(needed).unwrap();
    let refusal = run(needed - 1).unwrap_err().to_string();
    assert!(refusal.starts_with("not enough memory") && !refusal.contains("other runs"), "{refusal}");
}

#[test]
fn a_plan_fits_exactly_the_bytes_that_it_reports() {
    for length in [5, 333, 1001] {
        let x = ramp(&[length]);
        let report = compile(OUTER, Options::default()).inspect([("x", x.view())]).unwrap();
        let needed = report.weight_bytes + report.arena_bytes + report.pooled_bytes;
        let run = |limit| {
            compile(OUTER, Options::default().memory_limit(limit))
                .run([("x", x.view())])
                .map(drop)
                .map_err(|error| error.kind())
        };
        assert_eq!([run(needed), run(needed - 1)], [Ok(()), Err(ErrorKind::Memory)], "length {length}");
    }
}

/// Eight branches of `%x`, which each swell to a square and shrink again, and are summed in `%sum7`.
fn swelling_branches() -> String {
    let mut text = "%axes = constant i64[1] [1]\n%sum = abs %x\n".to_string();
    for branch in 0..8 {
        let sum_so_far = if branch == 0 { "%sum".to_string() } else { format!("%sum{}", branch - 1) };
        text += &format!(
            "%column{branch} = unsqueeze %x, %axes
            %square{branch} = mul %column{branch}, %x
            %row{branch} = reduce %square{branch}, %axes reduction=sum
            %sum{branch} = add {sum_so_far}, %row{branch}\n"
        );
    }
    text
}

#[test]
fn lanes_take_little_more_memory_than_they_need_and_no_more_than_the_limit() {
    let text = format!("input %x: f32[512]\n{}output %sum7", swelling_branches());
    let x = ramp(&[512]);
    let inspect =
        |options: Options| compile(&text, options.optimize(false).threads(3)).inspect([("x", x.view())]).unwrap();
    let trace = inspect(Options::default().mode(Mode::Trace));
    let lanes = inspect(Options::default().mode(Mode::Parallel));
    assert!(lanes.lanes > 1 && lanes.arena_bytes < 4 * trace.arena_bytes, "{lanes:?}");
    let limit = trace.weight_bytes + trace.pooled_bytes + trace.arena_bytes * 5 / 2;
    let limited = inspect(Options::default().mode(Mode::Parallel).memory_limit(limit));
    assert!(limited.lanes > 1 && limited.arena_bytes <= trace.arena_bytes * 5 / 2, "{limited:?}");
}

#[test]
fn lanes_meet_every_limit_that_trace_order_meets() {
    // The run holds `%held` while the branch is taken, which no plan of the branch can know.
    let text = format!(
        "input %x: f32[64]\ninput %taken: bool[]\n%size = constant i64[2] [512, 64]\n%held = expand %x, %size
        %branch = if %taken {{\n{}yield %sum7\n}} else {{\nyield %x\n}}\n%y = neg %branch\noutput %y\noutput %held",
        swelling_branches()
    );
    let x = ramp(&[64]);
    let taken = Tensor::new(&[], &[true]).unwrap();
    let inputs = [("x", x.view()), ("taken", taken.view())];
    let options = Options::default().optimize(false).threads(3);
    let trace = compile(&text, options.clone().mode(Mode::Trace));
    let wanted = y(&trace.run(inputs.clone()).unwrap());
    let mut met = 0;
    for limit in (128..224).step_by(8).map(|kibibytes| kibibytes << 10) {
        let run = |mode| compile(&text, options.clone().mode(mode).memory_limit(limit)).run(inputs.clone());
        if run(Mode::Trace).is_ok() {
            assert_eq!(y(&run(Mode::Parallel).unwrap()), wanted, "limit {limit}");
            met += 1;
        }
    }
    assert!((1..12).contains(&met), "the limits must straddle what trace order needs, but {met} were met");
}

#[test]
fn weights_over_the_limit_are_refused_by_name() {
    let text = format!(
        "oarlock 1\ninput %x: f32[512]\n%w = constant f32[512] {:?}\n%y = add %x, %w @\"bias\"(Add)\noutput %y",
        [1; 512]
    );
    let error = Executor::new(Program::parse(&text).unwrap(), Options::default().memory_limit(2047)).unwrap_err();
    assert!(error.to_string().contains("2.0 KiB for the f32[512] weights of node \"bias\" (Add)"), "{error}");
}

#[test]
fn an_impossible_size_is_an_error() {
    let executor = compile("input %x: f32[1]\ninput %n: i64[]\n%y = expand %x, %n\noutput %y", Options::default());
    for size in [1 << 55, 1 << 62] {
        let error = executor.run([("x", ramp(&[1]).view()), ("n", count(size).view())]).unwrap_err();
        assert!(error.to_string().contains("memory"), "{error}");
    }
}

#[test]
fn threads_share_an_executor_and_take_turns_under_a_budget() {
    let lengths = [200, 230, 256, 17];
    let alone = compile(OUTER, Options::default().threads(1));
    let wanted = lengths.map(|length| y(&alone.run([("x", ramp(&[length]).view())]).unwrap()));
    // Room for one of the large runs at a time.
    for options in [Options::default().mode(Mode::Parallel), Options::default().memory_limit(300 << 10)] {
        let executor = compile(OUTER, options.threads(3).cache_capacity(2));
        std::thread::scope(|scope| {
            for thread in 0..6 {
                let executor = &executor;
                let wanted = &wanted;
                scope.spawn(move || {
                    for which in (thread..thread + 40).map(|turn| turn % lengths.len()) {
                        assert_eq!(y(&executor.run([("x", ramp(&[lengths[which]]).view())]).unwrap()), wanted[which]);
                    }
                });
            }
        });
        assert_eq!(executor.statistics().live_bytes, 0);
    }
}

#[test]
fn too_many_threads_or_streams_are_refused_by_their_limit() {
    for (options, limit) in [(Options::default().threads(1025), 1024), (Options::default().streams(65), 64)] {
        let program = Program::parse("oarlock 1\ninput %x: f32[1]\noutput %x").unwrap();
        let error = Executor::new(program, options).unwrap_err();
        assert!(error.to_string().ends_with(&format!("more than the limit of {limit}")), "{error}");
    }
}

#[test]
fn the_weights_and_the_buffers_that_are_kept_share_the_budget() {
    let text = format!("input %x: f32[512]\n%w = constant f32[512] {:?}\n%y = add %x, %w\noutput %y", [1; 512]);
    let executor = compile(&text, Options::default().memory_limit(3 * 2048));
    let x = ramp(&[512]);
    drop([(); 5].map(|()| executor.run([("x", x.view())]).unwrap()));
    let statistics = executor.statistics();
    assert!(statistics.idle_bytes > 0 && statistics.weight_bytes + statistics.idle_bytes <= 3 * 2048, "{statistics:?}");
}

#[test]
fn the_statistics_stay_within_the_budget_while_runs_take_each_others_memory() {
    const BUDGET: usize = 300 << 10;
    let executor = compile(OUTER, Options::default().threads(1).memory_limit(BUDGET));
    std::thread::scope(|scope| {
        let executor = &executor;
        let callers = [100, 180, 256].map(|length| {
            scope.spawn(move || (0..100).for_each(|_| drop(executor.run([("x", ramp(&[length]).view())]).unwrap())))
        });
        while !callers.iter().all(|caller| caller.is_finished()) {
            let now = executor.statistics();
            assert!(now.weight_bytes + now.live_bytes + now.idle_bytes <= BUDGET, "{now:?}");
        }
    });
}
