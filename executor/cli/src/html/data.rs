//! What the page is told. Times are in nanoseconds, and the long lists hold arrays, whose fields `page.js` names.

use std::cmp::Reverse;
use std::time::Duration;

use indexmap::{IndexMap, IndexSet};
use oarlock_executor::text::escape_line;
use oarlock_executor::{Place, Report, Span};
use serde_json::{Value, json};

use super::arena::{Arena, Block};
use super::quickest::{Owner, Quickest};
use super::{Run, waits};
use crate::steps::result_text;

/// A long loop's later kernels are counted, and not drawn.
const MOST_DRAWN: usize = 100_000;

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

/// Adds up the spans of each instruction, and gives the instruction of each span.
fn instructions(spans: &[Span], quickest: &Quickest) -> (Vec<Value>, Vec<usize>) {
    let mut groups = IndexMap::<_, Vec<&Span>>::new();
    let mut owners = Vec::new();
    for span in spans {
        let group = groups.entry(Owner::of(span));
        owners.push(group.index());
        group.or_default().push(span);
    }
    let describe = |(owner, spans): (&Owner, &Vec<&Span>)| {
        let Span { step, stage, .. } = spans.iter().max_by_key(|span| span.duration).expect("a group has a span");
        let nodes = step.sources.iter().map(|source| [escape_line(source.name()), escape_line(source.operator())]);
        json!({
            "operation": step.operation,
            "nodes": Vec::from_iter(nodes),
            "result": result_text(step),
            "stage": stage,
            "calls": spans.len(),
            "time": nanoseconds(quickest.time(owner)),
            "operations": spans.iter().map(|span| span.step.operations as f64).sum::<f64>(),
            "bytes": spans.iter().map(|span| span.step.bytes as f64).sum::<f64>(),
        })
    };
    (groups.iter().map(describe).collect(), owners)
}

/// The arena of each stage and place that has one.
fn arenas(spans: &[Span]) -> IndexMap<(usize, Place), Arena> {
    let mut arenas = IndexMap::<_, Arena>::new();
    for (writer, Span { step, stage, start, duration, .. }) in spans.iter().enumerate() {
        let arena = arenas.entry((*stage, step.place)).or_default();
        let end = *start + *duration;
        step.reads.iter().for_each(|bytes| arena.read(bytes, end));
        let results = step.writes.iter().map(|bytes| (bytes, false));
        for (bytes, is_scratch) in results.chain(step.scratch.iter().map(|bytes| (bytes, true))) {
            arena.write(Block { bytes: bytes.clone(), time: *start..end, writer, is_scratch });
        }
    }
    arenas.retain(|_, arena| !arena.blocks.is_empty());
    arenas.sort_by_key(|&(stage, _), _| stage);
    arenas
}

pub fn describe(plans: &[Report], Run { spans, duration }: &Run, quickest: &Quickest) -> Value {
    let (instructions, owners) = instructions(spans, quickest);
    let arenas = arenas(spans);
    let lane_of = |span: &Span| (span.stage, span.step.place, span.step.lane);
    let mut lanes: IndexSet<_> = spans.iter().map(lane_of).collect();
    lanes.sort_by_key(|&(stage, place, lane)| (stage, place != Place::Cpu, lane));

    let mut results = IndexSet::new();
    let mut result_of = |span: &Span| results.insert_full(result_text(&span.step)).0;
    let kernel = |(span, instruction): (&Span, &usize)| {
        let lane = lanes.get_index_of(&lane_of(span));
        json!([
            instruction,
            result_of(span),
            lane,
            span.micro_batch,
            nanoseconds(span.start),
            nanoseconds(span.duration)
        ])
    };
    let kernels: Value = spans.iter().zip(&owners).take(MOST_DRAWN).map(kernel).collect();

    let mut block = |Block { bytes, time, writer, is_scratch }: &Block| {
        let result = (!is_scratch).then(|| result_of(&spans[*writer]));
        json!([owners[*writer], result, bytes.start, bytes.len(), nanoseconds(time.start), nanoseconds(time.end)])
    };
    let arena = |(&(stage, place), arena): (&(usize, Place), &Arena)| {
        let peak = arena.peak();
        let plan = &plans[stage];
        let top = arena.blocks.iter().map(|block| block.bytes.end).max().unwrap_or(0);
        // A report has the larger of a host's and a device's figures, and only the first micro-batch's.
        let is_planned = top <= plan.arena_bytes && arenas.keys().filter(|(other, _)| *other == stage).count() == 1;
        let size = if is_planned { plan.arena_bytes } else { top };
        let lower_bound = if is_planned { plan.lower_bound_bytes } else { peak.bytes };
        let mut fullest: Vec<_> = arena.blocks.iter().filter(|block| block.time.contains(&peak.time)).collect();
        fullest.sort_by_key(|block| Reverse(block.bytes.len()));
        let drawn = arena.blocks.iter().take_while(|block| block.writer < MOST_DRAWN);
        let blocks: Value = drawn.map(&mut block).collect();
        let fullest: Value = fullest.into_iter().map(&mut block).collect();
        json!({
            "stage": stage,
            "place": place.to_string(),
            "size": size,
            "lowerBound": lower_bound,
            "blocks": blocks,
            "fullest": { "time": nanoseconds(peak.time), "bytes": peak.bytes, "blocks": fullest },
        })
    };
    let arenas: Value = arenas.iter().map(arena).collect();

    let total = |figure: fn(&Report) -> usize| plans.iter().map(figure).sum::<usize>();
    let lane = |&(stage, place, lane): &(usize, Place, usize)| json!({ "stage": stage, "place": place.to_string(), "lane": lane });
    json!({
        "duration": nanoseconds(*duration),
        "stages": plans.len(),
        "segments": total(|plan| plan.segments),
        "weightBytes": total(|plan| plan.weight_bytes),
        "pooledBytes": total(|plan| plan.pooled_bytes),
        "instructions": instructions,
        "results": Vec::from_iter(results),
        "lanes": lanes.iter().map(lane).collect::<Value>(),
        "calls": spans.len(),
        "kernels": kernels,
        "waits": waits::find(&spans[..spans.len().min(MOST_DRAWN)]),
        "arenas": arenas,
    })
}
