//! Recipes for views, and for the shape arithmetic that exporters put around them.

use oarlock_ir::{BinaryOp, Constant, Op, ValueId};

use crate::generator::{Generator, Recipe};

pub const RECIPES: &[Recipe] =
    &[transpose, transpose, slice, slice, expand, split, reshape, reshape_by_shape, squeeze, unsqueeze, flatten];

pub fn transpose(make: &Generator, x: ValueId) -> Option<ValueId> {
    let permutation = (!make.one_in(6)).then(|| make.shuffled(make.shape(x).len()));
    make.apply(Op::Transpose { permutation }, &[x])
}

/// An axis's length as `i64[1]`, computed in one of the usual ways.
pub fn length(make: &Generator, x: ValueId, axis: usize) -> Option<ValueId> {
    let shape = make.apply(Op::Shape, &[x])?;
    let axis = axis as i64;
    if make.one_in(2) {
        return make.apply(Op::Slice, &[shape, make.ints(&[axis]), make.ints(&[axis + 1])]);
    }
    let scalar = make.apply(Op::Gather { axis: 0 }, &[shape, make.constant(Constant::scalar(axis))])?;
    make.apply(Op::Unsqueeze, &[scalar, make.ints(&[0])])
}

fn slice(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (axis, signed) = make.axis(x)?;
    let step = make.pick(&[1, 1, 1, 2, 3, -1, -2]);
    let (start, end) = if step > 0 {
        (make.pick(&[0, 0, 1, 2, -2]), make.pick(&[i64::MAX, i64::MAX, -1, 3]))
    } else {
        (make.pick(&[-1, i64::MAX, 2]), make.pick(&[i64::MIN, i64::MIN, 0]))
    };
    let end = match make.number(..8) {
        0 => make.binary(BinaryOp::Sub, length(make, x, axis)?, make.ints(&[1]))?,
        1 => make.input_of([end, 2].map(|end| Constant::vector(&[end]))),
        _ => make.ints(&[end]),
    };
    make.apply(Op::Slice, &[x, make.ints(&[start]), end, make.ints(&[signed]), make.ints(&[step])])
}

fn expand(make: &Generator, x: ValueId) -> Option<ValueId> {
    let x = if make.one_in(2) { unsqueeze(make, x)? } else { x };
    if make.one_in(3) {
        return make.apply(Op::Expand, &[x, make.apply(Op::Shape, &[make.partner(make.dtype(x), x)?])?]);
    }
    let sizes = make.shape(x).into_iter().map(|size| if size == [1, 1] { make.number(1..4) as i64 } else { 1 });
    make.apply(Op::Expand, &[x, make.ints(&make.one_in(3).then_some(2).into_iter().chain(sizes).collect::<Vec<_>>())])
}

fn split(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (axis, signed) = make.axis(x)?;
    let parts = if make.one_in(2) {
        make.push(Op::Split { axis: signed, parts: make.number(1..4) }, &[x])?
    } else {
        let first = make.ints(&[make.pick(&[0, 1, 1, 2])]);
        let rest = make.binary(BinaryOp::Sub, length(make, x, axis)?, first)?;
        make.push(Op::Split { axis: signed, parts: 2 }, &[x, make.apply(Op::Concat { axis: 0 }, &[first, rest])?])?
    };
    parts.iter().filter(|_| make.one_in(2)).for_each(|&part| _ = make.offer(part));
    Some(make.pick(&parts))
}

fn reshape(make: &Generator, x: ValueId) -> Option<ValueId> {
    let mut sizes = vec![0; make.number(..=make.shape(x).len())];
    sizes.extend(make.pick::<&[i64]>(&[&[-1], &[-1], &[-1, 2], &[2, -1], &[3, -1], &[1, -1]]));
    make.apply(Op::Reshape { allow_zero: false }, &[x, make.ints(&sizes)])
}

/// The same lengths in another order, perhaps with two multiplied.
fn reshape_by_shape(make: &Generator, x: ValueId) -> Option<ValueId> {
    let order = make.shuffled(make.shape(x).len());
    let mut lengths = order.into_iter().map(|axis| length(make, x, axis)).collect::<Option<Vec<_>>>()?;
    if lengths.len() > 1 && make.one_in(2) {
        let last = lengths.pop()?;
        lengths[0] = make.binary(BinaryOp::Mul, lengths[0], last)?;
    }
    make.apply(Op::Reshape { allow_zero: !make.one_in(3) }, &[x, make.apply(Op::Concat { axis: 0 }, &lengths)?])
}

fn squeeze(make: &Generator, x: ValueId) -> Option<ValueId> {
    match make.shape(x).iter().rposition(|&size| size == [1, 1]) {
        Some(axis) if !make.one_in(4) => make.apply(Op::Squeeze, &[x, make.ints(&[axis as i64])]),
        _ => make.apply(Op::Squeeze, &[x]),
    }
}

pub fn unsqueeze(make: &Generator, x: ValueId) -> Option<ValueId> {
    make.apply(Op::Unsqueeze, &[x, make.ints(&[make.number(..=make.shape(x).len() + 1) as i64 - 1])])
}

fn flatten(make: &Generator, x: ValueId) -> Option<ValueId> {
    make.apply(Op::Flatten { axis: make.number(..=make.shape(x).len()) as i64 }, &[x])
}
