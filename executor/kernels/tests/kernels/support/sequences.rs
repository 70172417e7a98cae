//! Seeded cases of attention within spans, of rotations and of recurrent layers. The CPU's kernels and CUDA's both run them.

use oarlock_ir::{Cell, Direction, Op, Recurrent, SpanAttention};

use super::sampling::Case;
use super::{Draw, Value};

/// Attention of two groups of heads to at most so many keys. What lies past a cache's length is NaN.
pub fn span_attention(draw: &mut Draw, most_keys: usize) -> Case {
    let [queries, depth, width] = [60, 40, 70].map(|most| draw.size(most));
    let queries = draw.pick(&[1, 1, 2, 4, queries, queries]);
    let keys = 1 + draw.below(most_keys);
    let heads = [2, draw.size(if queries == 1 { 15 } else { 3 })];
    let shared = [2, draw.pick(&[1, heads[1]])];
    let mut operands = vec![
        draw.floats(&[heads[0], heads[1], queries, depth]),
        draw.floats(&[shared[0], shared[1], depth, keys]),
        draw.floats(&[shared[0], shared[1], keys, width]),
    ];

    let window = 1 + draw.below(keys) as i64;
    let window = draw.pick(&[window, 1 << 60]);
    let is_causal = draw.below(4) > 0;
    let rows = if draw.below(8) == 0 { 1 } else { queries };
    let mut spans = Vec::new();
    for group in 0..2 {
        let length = 1 + draw.below(keys);
        let length = draw.pick(&[length, length, keys]);
        for row in 0..rows {
            let end = (length + row + 1) as i64 - rows as i64;
            let mut any = || draw.below(length + 3) as i64 - 2;
            spans.extend(if is_causal { [end - window, end] } else { [any(), any()] });
        }
        for head in group * shared[1]..(group + 1) * shared[1] {
            for key in length..keys {
                operands[1].set(head * depth * keys + key, f32::NAN);
                operands[2].set((head * keys + key) * width, f32::NAN);
            }
        }
    }
    operands.push(Value::of(&[2, 1, rows, 2], &spans));

    let extras = draw.below(3);
    if extras > 0 {
        let shape = draw.within(&[heads[0], heads[1], queries, keys]);
        let mut mask = draw.floats(&shape);
        draw.sprinkle(&mut mask, &[f32::NEG_INFINITY, f32::MIN]);
        operands.push(mask);
    }
    if extras > 1 {
        let mut sinks = draw.floats(&[heads[0], heads[1], 1, 1]);
        draw.sprinkle(&mut sinks, &[f32::NEG_INFINITY, 9.0]);
        operands.push(sinks);
    }
    let mut attention = SpanAttention::new(0.25);
    attention.cap = draw.pick(&[None, None, Some(1.5)]);
    (Op::SpanAttention(attention), operands)
}

/// Heads of which some pairs, or all, are turned.
pub fn rotate(draw: &mut Draw) -> Case {
    let rows = [draw.size(2), draw.size(4), draw.size(30)];
    let pairs = draw.size(40);
    let width = 2 * pairs + draw.pick(&[0, 0, 1, 6]);
    let table = [draw.within(&rows), vec![pairs]].concat();
    let operands = vec![draw.floats(&[&rows[..], &[width]].concat()), draw.floats(&table), draw.floats(&table)];
    (Op::Rotate { interleaved: draw.flag() }, operands)
}

/// A layer of at most so many hidden units. Its weights are small enough that errors do not grow from step to step.
pub fn recurrent(draw: &mut Draw, most_hidden: usize) -> Case {
    let layer = Recurrent::new(draw.pick(Cell::ALL), draw.pick(Direction::ALL));
    let [steps, batch, hidden] = [5, 30, most_hidden].map(|most| draw.size(most));
    let batch = draw.pick(&[1, 2, batch]);
    let directions = layer.direction.count();
    let columns = layer.cell.gates() * hidden;
    let weights = draw.floats(&[directions, columns, hidden]);
    let small = Vec::from_iter(weights.numbers().iter().map(|weight| (weight / (2.0 * hidden as f64).sqrt()) as f32));
    let mut operands = vec![
        draw.floats(&[steps, batch, directions, columns]),
        Value::of(&weights.layout.shape, &small),
        draw.floats(&[directions, columns]),
    ];
    operands.extend((0..layer.cell.states()).map(|_| draw.floats(&[directions, batch, hidden])));
    if draw.flag() {
        operands.push(Value::of(&[batch], &Vec::from_iter((0..batch).map(|_| draw.below(steps + 3) as i64 - 1))));
    }
    (Op::Recurrent(layer), operands)
}
