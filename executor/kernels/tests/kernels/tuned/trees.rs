//! Ensembles of decision trees.

use oarlock_ir::{Op, Reduction};
use oarlock_kernels::{Bytes, Call, Crew};

use super::harness::{check, machines};
use crate::support::{Draw, Value, for_seeds, prepared};

/// Few enough that features often lie exactly on a bound.
const NUMBERS: [f32; 8] = [f32::NEG_INFINITY, -1.0, -0.0, 0.0, 0.5, 2.0, f32::INFINITY, f32::NAN];

/// Adds a tree of uneven depth, level by level.
fn grow(draw: &mut Draw, nodes: &mut Vec<[u32; 4]>, features: usize, leaves: usize) {
    let mut end = nodes.len() + 1;
    let most = end + draw.below(40);
    while nodes.len() < end {
        if end < most && draw.below(5) > 0 {
            let [low, high] = [&NUMBERS[..5], &NUMBERS[2..]].map(|bounds| draw.pick(bounds).to_bits());
            nodes.push([low, high, draw.below(features) as u32, end as u32]);
            end += 2;
        } else {
            nodes.push([f32::NAN.to_bits(), draw.below(leaves) as u32, 0, nodes.len() as u32]);
        }
    }
}

/// The same operands, with floats and nodes of 64 bits.
fn widened(values: &[Value], nodes: &[[u32; 4]]) -> Vec<Value> {
    let bound = |bits: u32| f64::from(f32::from_bits(bits)).to_bits();
    let widen = |(position, &[low, high, feature, link]): (usize, &[u32; 4])| {
        [bound(low), if link as usize == position { high.into() } else { bound(high) }, feature.into(), link.into()]
    };
    let mut wide = values.to_vec();
    wide[1] = Value::of(&[nodes.len(), 4], &Vec::from_iter(nodes.iter().enumerate().flat_map(widen)));
    for floats in [0, 3] {
        wide[floats] = Value::of(&values[floats].layout.shape, &values[floats].numbers());
    }
    wide
}

#[test]
fn scores_have_the_bits_of_the_reference() {
    for_seeds(60, |draw| {
        let rows = draw.pick(&[1, 7, 8, 21, 300]);
        let features = 1 + draw.below(20);
        let targets = 1 + draw.below(5);
        let width = 1 + draw.below(targets);
        let leaves = 1 + draw.below(30);
        let mut nodes = Vec::new();
        let mut roots = Vec::new();
        for _ in 0..draw.pick(&[0, 1, 8, 19, if rows < 8 { 700 } else { 30 }]) {
            roots.push(nodes.len() as u32);
            grow(draw, &mut nodes, features, leaves);
        }
        let values = [
            Value::of(&[rows, features], &Vec::from_iter((0..rows * features).map(|_| draw.pick(&NUMBERS)))),
            Value::of(&[nodes.len(), 4], nodes.as_flattened()),
            Value::of(&[roots.len()], &roots),
            draw.floats(&[leaves, width]),
            Value::of(&[leaves], &Vec::from_iter((0..leaves).map(|_| draw.below(targets - width + 1) as u32))),
        ];
        let op = Op::Trees { reduction: draw.pick(&[Reduction::Sum, Reduction::Min, Reduction::Max]), targets };
        check(draw, &op, &values, 0.0);
        check(draw, &op, &widened(&values, &nodes), 0.0);
    });
}

#[test]
fn damaged_tables_are_an_error() {
    const NEVER: u32 = f32::NAN.to_bits();
    let leaf = [NEVER, 0, 0, 1];
    let cases = [
        ("a cycle", [[NEVER, 0, 0, 1], [NEVER, 0, 0, 0]], 0),
        ("a link past the end", [[NEVER, 0, 0, u32::MAX], leaf], 0),
        ("a feature past the end", [[NEVER, 0, 1, 1], leaf], 0),
        ("a leaf past the end", [[NEVER, 1, 0, 0], leaf], 0),
        ("a target past the end", [[NEVER, 0, 0, 1], leaf], 1_u32),
    ];
    let op = Op::Trees { reduction: Reduction::Sum, targets: 1 };
    let machine = machines(&op)[0];
    for (what, nodes, offset) in cases {
        for (rows, is_tuned) in [(1, false), (1, true), (8, true)] {
            let values = [
                Value::of(&[rows, 1], &vec![0.0_f32; rows]),
                Value::of(&[2, 4], nodes.as_flattened()),
                Value::of(&[1], &[0_u32]),
                Value::of(&[1, 1], &[1.0_f32]),
                Value::of(&[1], &[offset]),
            ];
            let (kernel, _) = prepared(&op, &values, |request| match is_tuned {
                true => oarlock_kernels::prepare(&machine, request, None).unwrap(),
                false => oarlock_kernels::reference::prepare(request).unwrap(),
            })
            .unwrap();
            let mut fenced = Vec::from_iter(values.iter().map(Value::fenced));
            let inputs = Vec::from_iter(fenced.iter_mut().map(|input| Bytes::of(input.bytes())));
            let mut scores = vec![0.0_f32; rows];
            let outputs = [Bytes::of_mut(&mut scores)];
            let mut scratch = crate::support::Fenced::new(kernel.scratch(), 64);
            // SAFETY: each range is a live buffer of its own, of the size and the alignment that the kernel was prepared for.
            let call = unsafe { Call::new(&inputs, &outputs, Bytes::of_mut(scratch.bytes()), Crew::ALONE, 0) };
            assert!(kernel.run(&call).unwrap_err().0.contains("damaged"), "{what}");
        }
    }
}
