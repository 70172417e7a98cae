//! Measures the scheduler and the memory planner together, on graphs of a hundred to a million tasks.

mod budgets;

use std::error::Error;
use std::hint::black_box;
use std::time::Duration;

use cpu_time::ThreadTime;
use oarlock_gc::{Buffers, Options, Order};
use oarlock_scheduler::{Graph, LaneOptions, Schedule, Strategy, TaskId, Tasks};
use peak_alloc::PeakAlloc;

/// Resident memory would hide what the allocator keeps from one graph to the next, so the heap is counted instead.
#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const SIZES: [usize; 5] = [100, 1_000, 10_000, 100_000, 1_000_000];
const LANES: usize = 4;
const STAGES: [&str; 5] = ["Graph", "Order", "Lanes", "Releases", "Offsets"];
/// The tiles of each buffer of [`Shape::Tiled`].
const TILES: usize = 8;
/// Under [`Mode::Constrained`], one task in this many is pinned to a lane of its own.
const TASKS_PER_PIN: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// One lane, in the order for the lowest memory.
    Trace,
    /// Lanes for the shortest run.
    Lanes,
    /// Lanes with pins, under a budget of one and a half times trace order's peak, and round a fixed buffer.
    Constrained,
    /// The order of the graph itself, as threads with a ready queue have it. Its buffers are released, not placed.
    Threads,
}

impl Mode {
    fn title(self) -> String {
        match self {
            Self::Trace => "in trace order".to_owned(),
            Self::Lanes => format!("for {LANES} lanes"),
            Self::Constrained => format!("for {LANES} lanes with pins, a memory budget and a fixed offset"),
            Self::Threads => "for threads, with a dry run and a `happens_before` a task in place of offsets".to_owned(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Shape {
    /// Each task reads the one before.
    Chain,
    /// One task feeds all the others, and the last reads them all.
    Wide,
    /// Layers of 32 tasks, each reading two of the layer before.
    Layered,
    /// Each task reads one of the last 16 and any earlier one, so that a fixed share of all results is live.
    Random,
    /// Each task writes one tile of a buffer, and reads two tiles of the buffer before.
    Tiled,
}

/// A task that writes one new buffer, or one tile of one.
struct Node {
    /// Buffers, or views of tiles. A buffer with tiles is declared just before the first of them.
    operands: Vec<usize>,
    bytes: usize,
    tile: Option<usize>,
}

/// A linear congruential generator, so that every run measures the same graphs.
struct Random(u64);

impl Random {
    fn new() -> Self {
        Self(1)
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }
}

fn generate(shape: Shape, count: usize) -> Vec<Node> {
    const LAYER: usize = 32;
    let mut random = Random::new();
    let mut below = |bound: usize| random.below(bound);
    let node = |task: usize| {
        let operands = match shape {
            _ if task == 0 => Vec::new(),
            Shape::Chain => vec![task - 1],
            Shape::Wide if task + 1 == count => (1..task).collect(),
            Shape::Wide => vec![0],
            Shape::Layered if task < LAYER => Vec::new(),
            Shape::Layered => (0..2).map(|_| (task / LAYER - 1) * LAYER + below(LAYER)).collect(),
            Shape::Random => vec![task - 1 - below(task.min(16)), below(task)],
            Shape::Tiled if task < TILES => Vec::new(),
            Shape::Tiled => (0..2).map(|_| (task / TILES - 1) * (TILES + 1) + 1 + below(TILES)).collect(),
        };
        match shape {
            Shape::Tiled => Node { operands, bytes: 1024, tile: Some(task % TILES) },
            _ => Node { operands, bytes: 1024 << below(6), tile: None },
        }
    };
    (0..count).map(node).collect()
}

struct Measurement {
    stages: [Duration; STAGES.len()],
    heap_bytes: usize,
    arena_over_bound: Option<f64>,
}

impl Measurement {
    fn total(&self) -> Duration {
        self.stages.iter().sum()
    }
}

fn declare_tasks(nodes: &[Node], mode: Mode) -> Tasks {
    let mut tasks = Tasks::with_capacity(nodes.len(), nodes.len());
    let mut whole = 0;
    for (task, node) in nodes.iter().enumerate() {
        if node.tile == Some(0) {
            whole = tasks.add_resource(TILES * node.bytes);
        }
        let result = match node.tile {
            Some(tile) => tasks.add_view(whole, tile * node.bytes, node.bytes),
            None => tasks.add_resource(node.bytes),
        };
        let builder = tasks.add_task().reads(node.operands.iter().copied()).writes([result]).cost(node.bytes as u64);
        if mode == Mode::Constrained && task % TASKS_PER_PIN == 0 {
            builder.lane(LANES - 1);
        }
    }
    tasks
}

fn declare_buffers(nodes: &[Node]) -> Buffers {
    let mut buffers = Buffers::with_capacity(nodes.len());
    let mut whole = 0;
    for (task, node) in nodes.iter().enumerate() {
        if node.tile == Some(0) {
            whole = buffers.add(TILES * node.bytes, 4);
        }
        let result = match node.tile {
            Some(tile) => buffers.add_view(whole, tile * node.bytes, node.bytes),
            None => buffers.add(node.bytes, 4),
        };
        buffers.add_uses(task, node.operands.iter().copied(), [result]);
    }
    buffers
}

/// The collector's form of the order in which the tasks will run.
fn order_of_run(graph: &Graph, sequence: &[TaskId], mode: Mode) -> Result<Order, Box<dyn Error>> {
    let lanes = LaneOptions::new(LANES).wait_cost(1024);
    let options = match mode {
        Mode::Trace => return Ok(Order::sequence(sequence)?),
        Mode::Threads => return Ok(Order::from_edges(sequence, graph.edges())?),
        Mode::Lanes => lanes,
        Mode::Constrained => lanes.reserve([LANES - 1]).memory_budget(graph.peak_bytes(sequence)? / 2 * 3),
    };
    Ok(order_of_lanes(&graph.schedule(sequence, options)?)?)
}

fn order_of_lanes(schedule: &Schedule) -> Result<Order, oarlock_gc::Error> {
    let happens_before = |first, second| schedule.happens_before(first, second);
    Order::lanes(schedule.order(), |task| schedule.lane_of(task), happens_before)
}

/// Makes one whole plan.
fn measure(nodes: &[Node], mode: Mode) -> Result<Measurement, Box<dyn Error>> {
    let heap_before = HEAP.current_usage();
    HEAP.reset_peak_usage();
    let mut start = ThreadTime::now();
    let mut lap = || std::mem::replace(&mut start, ThreadTime::now()).elapsed();

    let graph = Graph::new(declare_tasks(nodes, mode))?;
    let graph_time = lap();

    let sequence = graph.order(if mode == Mode::Lanes { Strategy::CriticalPath } else { Strategy::LowestMemory });
    let order_time = lap();

    let order = order_of_run(&graph, &sequence, mode)?;
    // Only a ready queue needs the graph any longer.
    let graph = (mode == Mode::Threads).then_some(graph);
    let lanes_time = lap();

    let mut buffers = declare_buffers(nodes);
    let releases = black_box(buffers.releases(&order)?);
    let releases_time = lap();

    let mut arena_over_bound = None;
    if let Some(graph) = graph {
        let countdown = releases.countdown();
        let queue = graph.ready_queue(&sequence)?;
        while let Some(claim) = queue.take() {
            black_box(graph.happens_before(claim.task().saturating_sub(1), claim.task()));
            countdown.end_task(claim.task(), |buffer| _ = black_box(buffer));
            claim.finish();
        }
    } else {
        drop(releases);
        if mode == Mode::Constrained {
            buffers.fix_offset(0, 4096)?;
        }
        let plan = buffers.plan(&order, Options::default().alignment(64))?;
        arena_over_bound = Some(plan.arena_size() as f64 / plan.lower_bound() as f64);
    }
    Ok(Measurement {
        stages: [graph_time, order_time, lanes_time, releases_time, lap()],
        heap_bytes: HEAP.peak_usage().saturating_sub(heap_before),
        arena_over_bound,
    })
}

/// Prints Markdown tables of planning time and memory for each shape and size of graph, and then one of budgets.
pub fn report() {
    for mode in [Mode::Trace, Mode::Lanes, Mode::Constrained, Mode::Threads] {
        println!("Planning {}: CPU time, best of several runs, with each stage in ns a task.\n", mode.title());
        println!("| Shape | Tasks | Total ms | Growth | Heap MiB | {} | Arena / bound |", STAGES.join(" | "));
        println!("{}|", "|---".repeat(STAGES.len() + 6));
        for shape in [Shape::Chain, Shape::Wide, Shape::Layered, Shape::Random, Shape::Tiled] {
            report_shape(shape, mode);
        }
        println!();
    }
    budgets::report();
}

fn report_shape(shape: Shape, mode: Mode) {
    let mut previous = None;
    for count in SIZES {
        let nodes = generate(shape, count);
        let runs = (0..(300_000 / count).clamp(2, 100)).map(|_| measure(&nodes, mode).expect("the graph is valid"));
        let fastest = runs.min_by_key(Measurement::total).expect("there are several runs");
        let total = fastest.total().as_secs_f64() * 1e3;
        let growth = previous.replace(total).map_or(String::new(), |before| format!("{:.1}x", total / before));
        let heap = fastest.heap_bytes as f64 / f64::from(1 << 20);
        let stages = fastest.stages.map(|time| (time.as_nanos() / count as u128).to_string()).join(" | ");
        let arena = fastest.arena_over_bound.map_or(String::new(), |ratio| format!("{ratio:.3}"));
        println!("| {shape:?} | {count} | {total:.2} | {growth} | {heap:.2} | {stages} | {arena} |");
    }
}
