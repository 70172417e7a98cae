//! The memory limit, and many threads on one executor.

use oarlock_executor::ir::Program;
use oarlock_executor::{ErrorKind, Executor, Mode, Options};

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
