//! Measures what an order and a memory budget do to the arena of lanes, and to their speed. Nothing here is timed.

use std::error::Error;

use oarlock_gc::{Options, Order};
use oarlock_scheduler::{Graph, LaneOptions, Strategy};

use super::{Mode, Node, Random, declare_buffers, declare_tasks, order_of_lanes};

const GRAPHS: usize = 20;
const BRANCHES: usize = 12;
const DEPTH: usize = 6;
const LANES: usize = 3;

/// Branches of one source, whose values swell to between 2 and 32 KiB and then shrink again, and their join.
fn towers(random: &mut Random) -> Vec<Node> {
    let node = |operands, bytes| Node { operands, bytes, tile: None };
    let mut nodes = vec![node(Vec::new(), 1024)];
    let mut tops = Vec::new();
    for _ in 0..BRANCHES {
        for level in 1..=DEPTH {
            let below = if level == 1 { 0 } else { nodes.len() - 1 };
            nodes.push(node(vec![below], if level == DEPTH { 1024 } else { 2048 << random.below(5) }));
        }
        tops.push(nodes.len() - 1);
    }
    nodes.push(node(tops, 1024));
    nodes
}

/// Multiples of what one lane has.
struct Outcome {
    arena: f64,
    speed: f64,
}

/// The budget is a multiple of the lowest peak.
fn measure(nodes: &[Node], strategy: Strategy, budget: Option<f64>) -> Result<Outcome, Box<dyn Error>> {
    let graph = Graph::new(declare_tasks(nodes, Mode::Lanes))?;
    let buffers = declare_buffers(nodes);
    let lean_order = graph.order(Strategy::LowestMemory);
    let mut options = LaneOptions::new(LANES);
    if let Some(budget) = budget {
        options = options.memory_budget((graph.peak_bytes(&lean_order)? as f64 * budget) as usize);
    }
    let schedule = graph.schedule(&graph.order(strategy), options)?;
    let on_one_lane = buffers.plan(&Order::sequence(&lean_order)?, Options::default())?;
    let on_lanes = buffers.plan(&order_of_lanes(&schedule)?, Options::default())?;
    Ok(Outcome {
        arena: on_lanes.arena_size() as f64 / on_one_lane.arena_size() as f64,
        speed: graph.total_cost() as f64 / schedule.makespan() as f64,
    })
}

/// Prints a Markdown table with a row for each order and budget.
pub fn report() {
    println!("{LANES} lanes for {GRAPHS} graphs of {BRANCHES} branches, as multiples of one lane.\n");
    println!(
        "| Order | Budget | Arena, mean | Arena, worst | Speed by the tasks' costs, mean |\n|---|---|---|---|---|"
    );
    let mut random = Random::new();
    let graphs: Vec<Vec<Node>> = (0..GRAPHS).map(|_| towers(&mut random)).collect();
    let lean = [None, Some(2.0), Some(1.5), Some(1.0)].map(|budget| (Strategy::LowestMemory, budget));
    for (strategy, budget) in [(Strategy::CriticalPath, None)].into_iter().chain(lean) {
        let outcomes = graphs.iter().map(|nodes| measure(nodes, strategy, budget).expect("the graph is valid"));
        let outcomes: Vec<Outcome> = outcomes.collect();
        let arena = outcomes.iter().map(|outcome| outcome.arena).sum::<f64>() / GRAPHS as f64;
        let worst = outcomes.iter().map(|outcome| outcome.arena).fold(0.0, f64::max);
        let speed = outcomes.iter().map(|outcome| outcome.speed).sum::<f64>() / GRAPHS as f64;
        let budget = budget.map_or("None".to_owned(), |budget| budget.to_string());
        println!("| `{strategy:?}` | {budget} | {arena:.2} | {worst:.2} | {speed:.2} |");
    }
}
