//! Recipes for branches and loops, whose regions are made of further random steps.

use oarlock_ir::{BinaryOp, Constant, DType, Op, Reduce, Reduction, RegionId, Type, UnaryOp, ValueId};

use crate::generator::{Generator, Recipe};
use crate::{operations, views};

pub const RECIPES: &[Recipe] = &[branch, repeat];

/// A truth that is a constant, an input, or follows from the shape or the elements of `x`.
fn condition(make: &Generator, x: ValueId) -> ValueId {
    let computed = || match make.number(..5) {
        0 => Some(make.constant(Constant::scalar(make.one_in(2)))),
        1 => make.binary(BinaryOp::Less, views::length(make, x, make.axis(x)?.0)?, make.ints(&[3])),
        2 => make.apply(Op::Reduce(Reduce::new(Reduction::Max, false)), &[operations::compare(make, x)?]),
        _ => None,
    };
    computed().unwrap_or_else(|| make.input(DType::Bool, &[]))
}

/// A region whose parameters first hold these tensors. `finish` gets them and what the steps made, and picks results.
fn region(
    make: &Generator,
    parameters: Vec<(Type, [Constant; 2])>,
    finish: impl FnOnce(&[ValueId], &[ValueId]) -> Vec<ValueId>,
) -> RegionId {
    let (types, tensors): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
    let outer = make.pool.borrow().len();
    let values = make.builder.borrow_mut().begin_region(types).unwrap();
    make.depth.update(|depth| depth + 1);
    for (&value, tensors) in values.iter().zip(tensors) {
        make.pool.borrow_mut().push(make.define(value, tensors, false));
    }
    (0..make.number(..4)).for_each(|_| _ = make.step());
    let results = finish(&values, &make.unused(outer + values.len()));
    make.depth.update(|depth| depth - 1);
    make.pool.borrow_mut().truncate(outer);
    make.mark_used(&results);
    make.builder.borrow_mut().end_region(&results).unwrap()
}

fn offer_all(make: &Generator, results: &[ValueId]) -> Option<ValueId> {
    let (last, others) = results.split_last()?;
    others.iter().for_each(|&result| _ = make.offer(result));
    Some(*last)
}

fn branch(make: &Generator, x: ValueId) -> Option<ValueId> {
    let holds = condition(make, x);
    let like = [x, make.earlier()];
    let like = &like[..make.number(1..3)];
    let regions = [(); 2].map(|()| {
        region(make, Vec::new(), |_, made| {
            let result = |&outer: &ValueId| {
                let any_rank = make.one_in(6);
                let fits = |&value: &ValueId| {
                    make.dtype(value) == make.dtype(outer)
                        && (any_rank || make.shape(value).len() == make.shape(outer).len())
                };
                made.iter().copied().rfind(fits).or_else(|| operations::elementwise(make, outer)).unwrap_or(outer)
            };
            like.iter().map(|outer| if make.one_in(6) { *outer } else { result(outer) }).collect()
        })
    });
    offer_all(make, &make.push_control(Op::If, &[holds], &regions)?)
}

fn repeat(make: &Generator, x: ValueId) -> Option<ValueId> {
    let count = || Constant::scalar(make.pick(&[0_i64, 1, 2, 3, 3]));
    let trips = if make.one_in(3) { make.constant(count()) } else { make.input_of([count(), count()]) };
    let starts = if make.one_in(4) { condition(make, x) } else { make.constant(Constant::scalar(true)) };
    let twin = make.shaped(make.dtype(x), &make.shape(x))?;
    let initial = [x, make.pick(&[twin, twin, x, make.earlier()]), make.earlier()];
    let initial = &initial[..make.pick(&[0, 1, 1, 2, 2, 3])];
    let changes_shape = make.one_in(3);

    let own = [Constant::scalar(0_i64), Constant::scalar(true)].map(|first| (first.ty(), [first.clone(), first]));
    let carried = initial.iter().map(|&value| {
        let ty = make.builder.borrow().program().ty(value).clone();
        let loose = ty.dims().filter(|_| changes_shape).map(|dims| Type::new(ty.dtype(), dims.iter().map(|_| None)));
        (loose.unwrap_or(ty), make.tensors(value))
    });
    let body = region(make, own.into_iter().chain(carried).collect(), |parameters, made| {
        let stops = || make.binary(BinaryOp::Less, parameters[0], make.constant(Constant::scalar(1_i64)));
        let mut results = vec![make.one_in(4).then(stops).flatten().unwrap_or(parameters[1])];
        let others = [made, &parameters[2..], initial].concat();
        results.extend(parameters[2..].iter().map(|&own| next(make, own, &others, changes_shape).unwrap_or(own)));
        let steady = [&parameters[..2], if changes_shape { initial } else { &others }].concat();
        results.extend(made.last().filter(|_| !changes_shape));
        results.extend((0..make.number(usize::from(results.len() == 1)..2)).map(|_| make.pick(&steady)));
        results
    });
    offer_all(make, &make.push_control(Op::Loop, &[&[trips, starts], initial].concat(), &[body])?)
}

/// A carried value for the next trip: itself, another that fits, a function of both, or a longer or shorter one.
fn next(make: &Generator, own: ValueId, others: &[ValueId], changes_shape: bool) -> Option<ValueId> {
    let fits = |&value: &ValueId| make.dtype(value) == make.dtype(own) && make.shape(value) == make.shape(own);
    let other = make.pick(&others.iter().copied().filter(fits).collect::<Vec<_>>());
    let axis = make.axis(own).map(|(_, axis)| axis).filter(|_| changes_shape);
    match (make.number(..6), axis) {
        (0..3, Some(axis)) => make.apply(Op::Concat { axis }, &[own, other]),
        (3, Some(axis)) => make.apply(Op::Slice, &[own, make.ints(&[1]), make.ints(&[99]), make.ints(&[axis])]),
        (0 | 4, _) => Some(other),
        (1, _) => make.unary(UnaryOp::Neg, own),
        _ => make.either(make.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Max]), own, other),
    }
}
