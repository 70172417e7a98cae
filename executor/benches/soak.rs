//! Eight threads share one executor under a memory budget, with random shapes, bad inputs, timeouts and cancellations.
//! It fails if an answer is wrong, the budget is passed, or memory grows. An argument gives its minutes, by default 10.

mod programs;

use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use oarlock_executor::ir::{BinaryOp, Builder, Constant, Op, Program, Reduce, Reduction};
use oarlock_executor::{
    Cancellation, DType, Error, ErrorKind, Executor, Options, Outputs, RunOptions, TensorView, Type,
};
use peak_alloc::PeakAlloc;
use programs::Result;

/// The buffers here are too small to be mapped, so it sees them all.
#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const CALLERS: u64 = 8;
const WORDS: usize = 500;
const WIDTH: usize = 48;
const MOST_ROWS: usize = 8;
const MOST_TOKENS: usize = 128;
/// Room for the weights and about two of the largest runs, so that callers often wait for each other.
const BUDGET: usize = 2 << 20;
/// Plans, inputs and the results that callers hold are outside the budget.
const OUTSIDE: usize = 2 << 20;
const OUTCOMES: [&str; 6] = ["Right", "Bad input", "Over the budget", "Timed out", "Cancelled", "Crowded out"];

/// A small encoder, and a second segment whose size depends on the tokens.
fn program() -> Result<Program> {
    let mut builder = Builder::new();
    let ids = builder.input("ids", Type::new(DType::I64, [None, None]));
    let table: Vec<_> = (0..WORDS * WIDTH).map(|index| (index * 37 % 101) as f32 / 50.0 - 1.0).collect();
    let table = builder.constant(Constant::new(&[WORDS, WIDTH], &table)?);
    let embedded = builder.apply(Op::Gather { axis: 0 }, &[table, ids])?;
    let hidden = (0..2).try_fold(embedded, |x, _| programs::encoder_block(&mut builder, x, WIDTH))?;
    let rare = builder.constant(Constant::scalar(WORDS as i64 / 4));
    let is_rare = builder.binary(BinaryOp::Less, ids, rare)?;
    let ones = builder.apply(Op::Cast(DType::I64), &[is_rare])?;
    let count = builder.apply(Op::Reduce(Reduce::new(Reduction::Sum, false)), &[ones])?;
    let places = builder.apply(Op::NonZero, &[is_rare, count])?;
    let places = builder.apply(Op::Transpose { permutation: None }, &[places])?;
    let chosen = builder.apply(Op::GatherNd { batch_axes: 0 }, &[hidden, places])?;
    let y = programs::layer(&mut builder, chosen, WIDTH, 2)?;
    builder.output("y", y);
    Ok(builder.finish()?)
}

/// The shape and tokens of one of the requests whose answers are known.
fn request(number: usize) -> ([usize; 2], Vec<i64>) {
    let shape = [number / MOST_TOKENS + 1, number % MOST_TOKENS + 1];
    let mut random = fastrand::Rng::with_seed(number as u64);
    (shape, (0..shape[0] * shape[1]).map(|_| random.i64(0..WORDS as i64)).collect())
}

fn digest(outputs: &Outputs) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(outputs["y"].bytes());
    hasher.finish()
}

/// Makes one call, checks how it ends, and gives that as a position in [`OUTCOMES`].
fn call(executor: &Executor, answers: &[u64], canceller: &Sender<Cancellation>, random: &mut fastrand::Rng) -> usize {
    let number = random.usize(..answers.len());
    let signal = Cancellation::new();
    let (mut shape, mut ids) = request(number);
    let mut name = "ids";
    let mut options = RunOptions::default();
    let (expected, outcome, is_certain) = match random.u8(..20) {
        0 => {
            *random.choice(&mut ids).unwrap() = [WORDS as i64, i64::MIN][random.usize(..2)];
            (Some(ErrorKind::Instruction), 1, true)
        }
        1 => {
            name = "tokens";
            (Some(ErrorKind::Input), 1, true)
        }
        2 => {
            (shape, ids) = ([200, MOST_TOKENS], vec![0; 200 * MOST_TOKENS]);
            (Some(ErrorKind::Memory), 2, true)
        }
        3 | 4 => {
            options = options.timeout(Duration::from_micros(random.u64(..1000)));
            (Some(ErrorKind::Timeout), 3, false)
        }
        5 | 6 => {
            options = options.cancellation(&signal);
            canceller.send(signal.clone()).unwrap();
            (Some(ErrorKind::Cancelled), 4, false)
        }
        _ => (None, 0, false),
    };
    match executor.run_with([(name, TensorView::new(&shape, &ids).unwrap())], options) {
        Ok(outputs) if !is_certain && digest(&outputs) == answers[number] => 0,
        Err(error) if Some(error.kind()) == expected => outcome,
        // In its second segment a run holds memory, so it may not wait for more.
        Err(error) if error.kind() == ErrorKind::Memory && error.to_string().contains("cannot wait for more") => 5,
        other => {
            eprintln!("request {number} should have ended with {expected:?}, and gave {other:?}");
            std::process::exit(1)
        }
    }
}

fn main() -> Result<()> {
    let minutes: f64 = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(10.0);
    let alone = Executor::new(program()?, Options::default().threads(1))?;
    let answer = |(shape, ids): ([usize; 2], Vec<i64>)| -> std::result::Result<u64, Error> {
        Ok(digest(&alone.run([("ids", TensorView::new(&shape, &ids)?)])?))
    };
    let answers =
        (0..MOST_ROWS * MOST_TOKENS).map(|number| Ok(answer(request(number))?)).collect::<Result<Vec<_>>>()?;
    drop(alone);

    let before = HEAP.current_usage();
    let executor = Executor::new(program()?, Options::default().threads(2).memory_limit(BUDGET))?;
    let counts = OUTCOMES.map(|_| AtomicU64::new(0));
    let ended = AtomicBool::new(false);
    let (canceller, signals) = channel();
    println!("{CALLERS} threads on one executor, with a budget of {} KiB.\n", BUDGET >> 10);
    println!(
        "| Minutes | {} | Peak KiB in the budget | Peak heap KiB |\n|{}",
        OUTCOMES.join(" | "),
        "---|".repeat(OUTCOMES.len() + 3)
    );
    let peaks: Vec<[usize; 2]> = std::thread::scope(|threads| {
        threads.spawn(|| signals.into_iter().for_each(|signal: Cancellation| signal.cancel()));
        for (seed, canceller) in (0..CALLERS).zip(std::iter::repeat_n(canceller, CALLERS as usize)) {
            let executor = &executor;
            let answers = &answers;
            let counts = &counts;
            let ended = &ended;
            threads.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                while !ended.load(Relaxed) {
                    counts[call(executor, answers, &canceller, &mut random)].fetch_add(1, Relaxed);
                }
            });
        }
        let watch = |tenth: u32| {
            HEAP.reset_peak_usage();
            let sample = |_| {
                std::thread::sleep(Duration::from_secs_f64(minutes * 6.0 / 1000.0));
                let statistics = executor.statistics();
                statistics.weight_bytes + statistics.live_bytes + statistics.idle_bytes
            };
            let peaks = [(0..1000).map(sample).max().unwrap_or(0), HEAP.peak_usage() - before];
            let counts = counts.each_ref().map(|count| count.load(Relaxed).to_string()).join(" | ");
            println!("| {} | {counts} | {} | {} |", minutes * f64::from(tenth) / 10.0, peaks[0] >> 10, peaks[1] >> 10);
            peaks
        };
        let peaks = (1..=10).map(watch).collect();
        ended.store(true, Relaxed);
        peaks
    });
    let promises = [
        (peaks.iter().all(|peak| peak[0] <= BUDGET), "the budget holds"),
        (peaks.iter().all(|peak| peak[1] <= BUDGET + OUTSIDE), "the heap stays near the budget"),
        (peaks[9][1] <= peaks[0][1] + peaks[0][1] / 4, "memory is flat"),
        (executor.statistics().live_bytes == 0, "nothing is held at the end"),
    ];
    match promises.iter().find(|(holds, _)| !holds) {
        Some((_, promise)) => Err(format!("it is not so that {promise}").into()),
        None => Ok(()),
    }
}
