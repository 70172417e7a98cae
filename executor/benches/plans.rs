//! Measures lanes against trace order, and memory over many shapes, on programs that it builds itself.

mod programs;

use std::time::{Duration, Instant};

use oarlock_executor::ir::{Builder, Op, Program};
use oarlock_executor::{DType, Executor, Mode, Options, TensorView, Type};
use peak_alloc::PeakAlloc;
use programs::{Result, encoder_block, layer};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// An ensemble: towers of 24 dense layers on one input, joined at the end.
fn ensemble(towers: usize, width: usize) -> Result<Program> {
    let mut builder = Builder::new();
    let x = builder.input("x", Type::new(DType::F32, [None, Some(width)]));
    let tower = |tower| (0..24).try_fold(x, |x, depth| layer(&mut builder, x, width, 24 * tower + depth));
    let ends = (0..towers).map(tower).collect::<Result<Vec<_>>>()?;
    let y = builder.apply(Op::Concat { axis: 1 }, &ends)?;
    builder.output("y", y);
    Ok(builder.finish()?)
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn compare_modes() -> Result<()> {
    println!("Modes on two threads: median microseconds of 300 interleaved runs.\n");
    println!("| Program | Trace | Parallel | Auto | Trace / parallel | Auto / the better |\n|---|---|---|---|---|---|");
    for (towers, rows, width) in [(8, 16, 64), (2, 1, 16), (2, 128, 128), (1, 16, 64)] {
        let executor = |mode| Ok(Executor::new(ensemble(towers, width)?, Options::default().threads(2).mode(mode))?);
        let executors =
            [Mode::Trace, Mode::Parallel, Mode::Auto].into_iter().map(executor).collect::<Result<Vec<_>>>()?;
        let x = vec![0.5_f32; rows * width];
        let mut times = [const { Vec::new() }; 3];
        // In bursts, with a pause, so that one executor's workers are asleep before the next one's turn.
        for _ in 0..10 {
            for (executor, times) in executors.iter().zip(&mut times) {
                std::thread::sleep(Duration::from_millis(2));
                for _ in 0..30 {
                    let start = Instant::now();
                    executor.run([("x", TensorView::new(&[rows, width], &x)?)])?;
                    times.push(start.elapsed());
                }
            }
        }
        let [trace, parallel, auto] = times.map(median);
        let ratios = format!("{:.2} | {:.2}", trace / parallel, auto / trace.min(parallel));
        println!("| {towers} × 24 layers of {rows} × {width} | {trace:.1} | {parallel:.1} | {auto:.1} | {ratios} |");
    }
    Ok(())
}

/// One block of a transformer, narrow enough to run on ten thousand shapes.
fn encoder(width: usize) -> Result<Program> {
    let mut builder = Builder::new();
    let x = builder.input("x", Type::new(DType::F32, [None, None, Some(width)]));
    let y = encoder_block(&mut builder, x, width)?;
    builder.output("y", y);
    Ok(builder.finish()?)
}

fn many_shapes() -> Result<()> {
    const WIDTH: usize = 8;
    let executor = Executor::new(encoder(WIDTH)?, Options::default().threads(1))?;
    let x = vec![0.5_f32; 100 * 100 * WIDTH];
    println!("\nMemory while a transformer block runs on 10,000 different shapes, shuffled.\n");
    println!("| Shapes so far | Heap KiB | Idle buffers KiB | Cached plans |\n|---|---|---|---|");
    for turn in 1..=10_000 {
        let number = turn * 7919 % 10_000;
        let shape = [number / 100 + 1, number % 100 + 1, WIDTH];
        executor.run([("x", TensorView::new(&shape, &x[..shape.iter().product()])?)])?;
        if turn % 2500 == 0 || turn == 1000 {
            let heap = HEAP.current_usage() >> 10;
            let statistics = executor.statistics();
            println!("| {turn} | {heap} | {} | {} |", statistics.idle_bytes >> 10, statistics.cached_plans);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    compare_modes()?;
    many_shapes()
}
