//! Caches that grow in place, against runs that copy them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use oarlock_executor::ir::{Custom, Program, passes};
use oarlock_executor::{
    Cancellation, Error, ErrorKind, Executor, Mode, Options, OutputBuffer, Outputs, Place, RunOptions, Scope, Tensor,
};

use crate::{Gate, compile, ramp, y};

const INPUTS: &str = "
    input %x: f32[?, 2, ?, 4]
    input %mask: i64[?, ?]
    input %keys: f32[?, 2, ?, 4]
    input %values: f32[?, 2, ?, 4]
    %zero = constant i64[] 0
    %one = constant i64[] 1
    %last = constant i64[1] [-1]
    %totals = reduce %mask, %last reduction=sum
    %mask_shape = shape %mask
    %length = gather %mask_shape, %one axis=0
    %two = constant i64[] 2
    %x_shape = shape %x
    %tokens = gather %x_shape, %two axis=0
    %starts = sub %totals, %tokens
    %negated = neg %x
";

/// A decoder as the importer writes it. The mask says how many tokens each entry has, and how long the caches must be.
pub const GROWING: &str = "
    %next_keys = append %keys, %x, %totals, %length axis=2 ends=true
    %next_values = append %values, %negated, %totals, %length axis=2 ends=true
    %turned = transpose %next_keys permutation=[0, 1, 3, 2]
    %column = constant i64[4] [-1, 1, 1, 1]
    %ends = reshape %totals, %column
    %everything = constant i64[2] [0, 1000000]
    %spans = min %everything, %ends
    %mixed = span_attention %x, %turned, %next_values, %spans
";

/// Caches of a fixed size, which are read whole.
pub const FIXED: &str = "
    %next_keys = append %keys, %x, %starts, %zero axis=2
    %next_values = append %values, %negated, %starts, %zero axis=2
    %mixed = add %next_keys, %next_values
";

/// Caches of a fixed size that some steps replace, as a window that slides does.
const REPLACING: &str = "
    %is_short = less %tokens, %two
    %next_keys, %next_values = if %is_short {
      %same_keys = append %keys, %x, %starts, %zero axis=2
      %same_values = append %values, %negated, %starts, %zero axis=2
      yield %same_keys, %same_values
    } else {
      %other_keys = append %keys, %negated, %starts, %zero axis=2
      %sum = add %other_keys, %values
      %difference = sub %keys, %values
      yield %sum, %difference
    }
    %mixed = add %next_keys, %next_values
";

/// A merged decoder, whose first step has no past. The old values are read again, and the new ones by a kernel that needs
/// them dense.
pub const JOINING: &str = "
    %keys_shape = shape %keys
    %held = gather %keys_shape, %two axis=0
    %has_past = less %zero, %held
    %next_keys, %next_values, %mixed = if %has_past {
      %all_keys = concat %keys, %x axis=2
      %nothing = constant f32[1, 2, 0, 4] []
      %all_values = concat %values, %nothing, %negated axis=-2
      %turned = transpose %all_keys permutation=[0, 1, 3, 2]
      %scores = matmul %x, %turned
      %sums = cum_sum %all_values, %two
      %old = reduce %values reduction=max
      %new = reduce %sums reduction=max
      %both = add %old, %new
      %result = add %scores, %both
      yield %all_keys, %all_values, %result
    } else {
      yield %x, %negated, %x
    }
";

const CARRIED: [(&str, &str); 2] = [("next_keys", "keys"), ("next_values", "values")];

/// A model of one of those bodies, whose last instruction is a `gate`.
fn text(body: &str) -> String {
    let gate = r#"%y = custom %mixed name="gate" results=[f32[?, ?, ?, ?]]"#;
    format!("{INPUTS}{body}{gate}\noutput %y\noutput %next_keys\noutput %next_values")
}

fn with_open_gate(options: Options) -> Options {
    options.kernel("gate", Gate(|_: &Custom| Ok(())))
}

fn carrying(options: Options) -> Options {
    options.carry(CARRIED[0].0, CARRIED[0].1).carry(CARRIED[1].0, CARRIED[1].1)
}

pub fn decoder(body: &str, options: Options) -> Executor {
    compile(&text(body), carrying(with_open_gate(options.threads(1))))
}

/// The same model with its appends spelled out, and nothing carried. It clears what follows the new rows only if it stands
/// for a run that does not append `in_place`.
fn copying(body: &str, in_place: bool) -> Executor {
    let mut text = text(body);
    if in_place {
        text = text.replace("%totals, %length axis=2 ends=true", "%starts, %length axis=2");
    }
    let program = Program::parse(&format!("oarlock 2\n{text}\nend")).unwrap();
    Executor::new(passes::spell_appends(&program).unwrap(), with_open_gate(Options::default().threads(1))).unwrap()
}

pub fn scope_of(batch: usize, length: usize) -> Scope {
    let scope = Scope::new();
    CARRIED.iter().for_each(|(_, name)| scope.set(*name, ramp(&[batch, 2, length, 4])).unwrap());
    scope
}

/// The new tokens, and the mask of entries that have these totals with them.
pub struct Step {
    x: Tensor,
    mask: Tensor,
}

impl Step {
    pub fn new(seed: u64, tokens: usize, totals: &[usize]) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let shape = [totals.len(), 2, tokens, 4];
        let x = Vec::from_iter((0..shape.iter().product()).map(|_| random.f32()));
        let length = totals.iter().copied().max().unwrap();
        let mask = Vec::from_iter(totals.iter().flat_map(|&total| (0..length).map(move |at| i64::from(at < total))));
        Self { x: Tensor::new(&shape, &x).unwrap(), mask: Tensor::new(&[totals.len(), length], &mask).unwrap() }
    }

    pub fn run(&self, executor: &Executor, options: RunOptions<'_>) -> Result<Outputs, Error> {
        executor.run_with([("x", self.x.view()), ("mask", self.mask.view())], options)
    }

    fn run_on(&self, executor: &Executor, [keys, values]: &[Tensor; 2]) -> Outputs {
        let inputs = [("x", &self.x), ("mask", &self.mask), ("keys", keys), ("values", values)];
        executor.run(inputs.map(|(name, tensor)| (name, tensor.view()))).unwrap()
    }
}

fn caches(scope: &Scope) -> [Tensor; 2] {
    CARRIED.map(|(_, name)| scope.get(name).unwrap().unwrap())
}

#[track_caller]
fn assert_same(got: &[Tensor], wanted: &[Tensor], what: &str) {
    let contents = |tensors: &[Tensor]| {
        Vec::from_iter(
            tensors.iter().map(|tensor| (tensor.shape().to_vec(), tensor.as_slice::<f32>().unwrap().to_vec())),
        )
    };
    assert_eq!(contents(got), contents(wanted), "{what}");
}

fn first_rows(tensor: &Tensor, length: usize) -> Tensor {
    let &[batch, heads, held, size] = tensor.shape() else { panic!("a cache has four axes") };
    if length >= held {
        return tensor.clone();
    }
    let series = tensor.as_slice::<f32>().unwrap().chunks(held * size);
    let kept = Vec::from_iter(series.flat_map(|rows| &rows[..length * size]).copied());
    Tensor::new(&[batch, heads, length, size], &kept).unwrap()
}

/// One scope of a tree, and what it should hold.
struct Branch {
    /// It has none once it has been dropped.
    scope: Option<Scope>,
    parent: usize,
    own: Option<[Tensor; 2]>,
}

fn expected(tree: &[Branch], mut branch: usize) -> [Tensor; 2] {
    loop {
        match &tree[branch].own {
            Some(own) => return own.clone(),
            None => branch = tree[branch].parent,
        }
    }
}

/// Runs, failures, children and cuts at random. Every scope, and every tensor that was taken on the way, must hold what
/// copying runs give.
fn check_random_history(body: &str, options: Options, seed: u64) {
    const FIXED_LENGTH: usize = 12;
    let mut random = fastrand::Rng::with_seed(seed);
    let must_fail = Arc::new(AtomicBool::new(false));
    let flag = must_fail.clone();
    let gate = Gate(move |_: &Custom| if flag.load(Ordering::Relaxed) { Err("shut".into()) } else { Ok(()) });
    let executor = compile(&text(body), carrying(options.seed(seed).kernel("gate", gate)));
    let oracle = copying(body, true);
    let observed_oracle = copying(body, false);
    let is_fixed = [FIXED, REPLACING].contains(&body);
    let batch = random.usize(1..=3);
    let root = scope_of(batch, if is_fixed { FIXED_LENGTH } else { 0 });
    let mut tree = vec![Branch { own: Some(caches(&root)), scope: Some(root), parent: 0 }];
    let mut taken = Vec::new();

    for turn in 0..40 {
        let what = format!("seed {seed}, turn {turn}");
        let chosen = random.usize(..tree.len());
        let Some(scope) = tree[chosen].scope.clone() else { continue };
        let before = expected(&tree, chosen);
        let held = before[0].shape()[2];
        match random.u8(..10) {
            0 => tree.push(Branch { scope: Some(scope.child()), parent: chosen, own: None }),
            1 if chosen > 0 => tree[chosen].scope = None,
            2 => {
                let length = random.usize(..=held);
                scope.truncate(length).unwrap();
                if !is_fixed && held > length {
                    tree[chosen].own = Some(before.each_ref().map(|cache| first_rows(cache, length)));
                }
            }
            action => {
                let tokens = if body == GROWING && random.u8(..20) == 0 { 150 } else { random.usize(1..=3) };
                let latest = if is_fixed { FIXED_LENGTH - tokens } else { held };
                let start = |_| if is_fixed || random.u8(..5) == 0 { random.usize(..=latest) } else { held };
                let totals = Vec::from_iter((0..batch).map(start).map(|start| start + tokens));
                let step = Step::new(turn, tokens, &totals);
                let options = RunOptions::default().scope(&scope).check_finite(action == 3);
                must_fail.store(action == 4, Ordering::Relaxed);
                let outcome = step.run(&executor, options);
                assert_eq!(must_fail.swap(false, Ordering::Relaxed), outcome.is_err(), "{what}: {outcome:?}");
                if let Ok(outputs) = outcome {
                    let wanted =
                        step.run_on(if action == 3 { &observed_oracle } else { &oracle }, &before).into_tensors();
                    let outputs = outputs.into_tensors();
                    assert_same(&outputs[..1], &wanted[..1], &what);
                    tree[chosen].own = Some([wanted[1].clone(), wanted[2].clone()]);
                    if action == 5 {
                        taken.push((outputs, wanted));
                    }
                }
            }
        }
        for (number, branch) in tree.iter().enumerate() {
            if let Some(scope) = &branch.scope {
                assert_same(&caches(scope), &expected(&tree, number), &what);
            }
        }
    }
    for (outputs, wanted) in taken {
        assert_same(&outputs, &wanted, &format!("seed {seed}, an output that was kept"));
    }
    drop(tree);
    assert_eq!((executor.statistics().state_bytes, executor.statistics().live_bytes), (0, 0), "seed {seed}");
}

#[test]
fn any_history_of_scopes_gives_what_copying_runs_give() {
    let ways = [
        Options::default().threads(1),
        Options::default().threads(2).mode(Mode::Parallel).memory_limit(1 << 24),
        Options::default().threads(1).optimize(false),
        Options::default().threads(1).device(Place::Sim).streams(2),
    ];
    for body in [GROWING, FIXED, REPLACING, JOINING] {
        for (seed, options) in (0..6).zip(ways.iter().cycle()) {
            check_random_history(body, options.clone(), seed);
        }
    }
}

#[test]
fn a_step_of_generation_makes_no_plan_until_the_cache_is_full() {
    let executor = decoder(GROWING, Options::default());
    let scope = scope_of(2, 0);
    let misses_after = |totals: std::ops::RangeInclusive<usize>| {
        for total in totals {
            Step::new(0, 1, &[total; 2]).run(&executor, RunOptions::default().scope(&scope)).unwrap();
        }
        executor.statistics().plan_misses
    };
    let first = misses_after(1..=1);
    assert_eq!([misses_after(2..=256), misses_after(257..=300)], [first, first + 1]);
    assert_eq!(executor.statistics().last_miss.unwrap(), "a cache has room for another number of rows");
}

#[test]
fn texts_continue_one_prompt_in_its_memory_and_leave_none_behind() {
    for body in [GROWING, JOINING] {
        let executor = decoder(body, Options::default());
        let prompt = scope_of(1, 0);
        let run = |step: &Step, scope| step.run(&executor, RunOptions::default().scope(scope).outputs(&["y"])).unwrap();
        run(&Step::new(0, 20, &[20]), &prompt);
        let prompt_bytes = executor.statistics().state_bytes;
        let step = Step::new(1, 1, &[21]);
        let mut settled = None;
        for _ in 0..1000 {
            let text = prompt.child();
            step.run(&executor, RunOptions::default().scope(&text)).unwrap();
            let statistics = executor.statistics();
            assert_eq!(statistics.state_bytes, prompt_bytes);
            assert!(statistics.idle_bytes <= 2 * *settled.get_or_insert(statistics.idle_bytes));
        }
        let texts = [prompt.child(), prompt.child()];
        let results = texts.each_ref().map(|text| y(&run(&step, text)));
        assert_eq!((executor.statistics().state_bytes, &results[0]), (2 * prompt_bytes, &results[1]));
    }
}

#[test]
fn a_run_that_is_stopped_or_refused_leaves_the_caches_as_they_were() {
    for (body, held) in [(GROWING, 0), (FIXED, 6)] {
        let has_appended = Arc::new(AtomicBool::new(false));
        let flag = has_appended.clone();
        let gate = Gate(move |_: &Custom| {
            flag.store(true, Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(20));
            Ok(())
        });
        let executor = compile(&text(body), carrying(Options::default().kernel("gate", gate)));
        let scope = scope_of(1, held);
        let options = RunOptions::default().scope(&scope).outputs(&["y"]);
        Step::new(0, 4, &[4]).run(&executor, options).unwrap();
        let before = caches(&scope);

        let late = Step::new(1, 2, &[5]).run(&executor, options.timeout(Duration::from_millis(20)));
        assert_eq!(late.unwrap_err().kind(), ErrorKind::Timeout);
        has_appended.store(false, Ordering::Relaxed);
        let signal = Cancellation::when(move || has_appended.load(Ordering::Relaxed));
        let cancelled = Step::new(2, 2, &[5]).run(&executor, options.cancellation(&signal));
        assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
        let gap = Step::new(3, 1, &[9]).run(&executor, options).unwrap_err();
        assert!(gap.to_string().contains("new rows start at 8, but the cache holds only"), "{gap}");
        assert_same(&caches(&scope), &before, "after three failures");
    }
}

#[test]
fn a_reader_never_sees_rows_that_a_failing_run_has_written_over() {
    let meeting = Arc::new(Barrier::new(2));
    let in_run = meeting.clone();
    let is_first = AtomicBool::new(true);
    let scope = scope_of(1, 6);
    let own_scope = scope.clone();
    let gate = Gate(move |_: &Custom| {
        if is_first.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        in_run.wait();
        std::thread::sleep(Duration::from_millis(5));
        Err(own_scope.get("keys").unwrap_err().into())
    });
    let executor = compile(&text(FIXED), carrying(Options::default().threads(1).kernel("gate", gate)));
    Step::new(0, 2, &[2]).run(&executor, RunOptions::default().scope(&scope)).unwrap();
    let before = caches(&scope);
    std::thread::scope(|threads| {
        let run = threads.spawn(|| Step::new(1, 2, &[3]).run(&executor, RunOptions::default().scope(&scope)));
        meeting.wait();
        assert_same(&caches(&scope.child()), &before, "during the run");
        assert!(run.join().unwrap().unwrap_err().to_string().contains("cannot be read from within the run"));
    });
}

#[test]
fn caches_count_against_the_memory_limit() {
    const LIMIT: usize = 40_000;
    let executor = decoder(GROWING, Options::default().memory_limit(LIMIT));
    let run = |scope: &Scope, total| Step::new(0, 10, &[total]).run(&executor, RunOptions::default().scope(scope));
    let scope = scope_of(1, 0);
    let (total, error) =
        (1..).map(|turn| 10 * turn).find_map(|total| Some((total, run(&scope, total).err()?))).unwrap();
    assert!(error.kind() == ErrorKind::Memory && error.to_string().contains("the caches in scopes"), "{error}");
    // Both caches have 8 floats for each token.
    let used_bytes = (total - 10) * 2 * 8 * 4;
    let state_bytes = executor.statistics().state_bytes;
    assert!(total > 100 && (used_bytes..=LIMIT).contains(&state_bytes), "{total} tokens, {state_bytes} bytes: {error}");
    assert_eq!(caches(&scope).map(|cache| cache.shape()[2]), [total - 10; 2]);

    drop(scope);
    let other = scope_of(1, 0);
    (10..total).step_by(10).for_each(|total| drop(run(&other, total).unwrap()));
}

#[test]
fn a_cache_in_the_callers_memory_is_touched_only_where_rows_are_new() {
    const SHAPE: [usize; 4] = [2, 2, 2048, 4];
    for place in [Place::Cpu, Place::Sim] {
        let oracle = copying(GROWING, place == Place::Cpu);
        // The host has no room for a copy of a cache.
        let limit = if place == Place::Cpu { 4 * SHAPE.iter().product::<usize>() - 1 } else { usize::MAX };
        let executor =
            compile(&text(GROWING), with_open_gate(Options::default().threads(1).device(place).memory_limit(limit)));
        let mut memory = [(); 2].map(|()| vec![-7.0_f32; SHAPE.iter().product()]);
        let mut misses = Vec::new();
        for (tokens, totals) in [(3, [3, 3]), (1, [4, 2]), (1, [5, 3]), (1, [6, 4])] {
            let step = Step::new(totals[0] as u64, tokens, &totals);
            let wanted = step.run_on(&oracle, &memory.each_ref().map(|cache| Tensor::new(&SHAPE, cache).unwrap()));
            let buffers = CARRIED.iter().zip(&mut memory);
            let buffers = buffers
                .map(|((output, input), cache)| (output, OutputBuffer::new(&SHAPE, cache).unwrap().also_input(input)));
            let inputs = [("x", step.x.view()), ("mask", step.mask.view())];
            let mut outputs = executor.run_into(inputs, buffers, RunOptions::default()).unwrap().into_tensors();
            outputs.extend(memory.iter().map(|cache| Tensor::new(&SHAPE, cache).unwrap()));
            assert_same(&outputs, &wanted.into_tensors(), "a step");
            misses.push(executor.statistics().plan_misses);
        }
        assert_eq!(misses[1], misses[3]);
    }
}
