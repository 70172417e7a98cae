//! Rules of `if` and `loop`, which take their results' types from their regions.

use super::text::any_width;
use super::{Facts, Result, check_limits, require_dtype, require_single, type_error};
use crate::{DType, Fact, Op, Program, RegionId, Type, ValueId};

pub fn infer_control(program: &Program, op: &Op, operands: &[&Fact], regions: &[RegionId]) -> Result<Facts> {
    let types = |values: &[ValueId]| values.iter().map(|&value| program.ty(value)).collect::<Vec<_>>();
    match (op, operands, regions) {
        (Op::If, [condition], &[first, second]) => {
            require_dtype(condition, DType::Bool)?;
            let first = program.region(first);
            let second = program.region(second);
            if !first.parameters().is_empty() || !second.parameters().is_empty() {
                return Err(type_error!("a branch has no parameters"));
            }
            let first = types(first.results());
            let second = types(second.results());
            if first.len() != second.len() || !first.iter().zip(&second).all(|(a, b)| a.differs_only_in_shape(b)) {
                return Err(type_error!("the branches differ in the number or the element types of their results"));
            }
            require_single(condition)?;
            Ok(first.iter().zip(second).map(|(a, b)| a.join(b).into()).collect())
        }
        (Op::Loop, [trips, condition, initial @ ..], &[body]) => {
            require_dtype(trips, DType::I64)?;
            require_dtype(condition, DType::Bool)?;
            let body = program.region(body);
            let results = loop_results(initial, &types(body.parameters()), &types(body.results()))?;
            results.iter().try_for_each(|result| check_limits(result.ty()))?;
            require_single(trips)?;
            require_single(condition)?;
            Ok(results)
        }
        _ => Err(type_error!("{} cannot take {} operands and {} regions", op.name(), operands.len(), regions.len())),
    }
}

fn loop_results(initial: &[&Fact], parameters: &[&Type], yielded: &[&Type]) -> Result<Facts> {
    let ([trip, condition, carried @ ..], [next_condition, rest @ ..]) = (parameters, yielded) else {
        return Err(type_error!("a loop's body takes the trip and the condition, and yields the next condition"));
    };
    if !trip.covers(&Type::fixed(DType::I64, &[]))
        || !condition.covers(&Type::fixed(DType::Bool, &[]))
        || !Type::unranked(DType::Bool).covers(next_condition)
    {
        return Err(type_error!("a loop's trip is i64[], and its condition bool[]"));
    }
    if carried.len() != initial.len() || rest.len() < initial.len() {
        return Err(type_error!("a loop's body must take and yield each of its {} carried values", initial.len()));
    }
    let (next, stacked) = rest.split_at(initial.len());
    for (position, ((declared, initial), next)) in carried.iter().zip(initial).zip(next).enumerate() {
        // Whether each next value has the declared shape is checked on every trip.
        if !declared.covers(initial.ty()) || !declared.differs_only_in_shape(next) {
            let initial = initial.ty();
            return Err(type_error!(
                "carried value {position} is {declared}, but starts as {initial} and becomes {next}"
            ));
        }
    }
    if let Some(sequence) = stacked.iter().find(|ty| ty.is_sequence()) {
        return Err(type_error!("a loop cannot stack {sequence}"));
    }
    let stack = |layer: &Type| {
        let dims = layer.dims().map(|dims| [None].into_iter().chain(dims.iter().copied()).collect());
        any_width(layer.dtype(), dims)
    };
    Ok(carried.iter().map(|&ty| ty.clone()).chain(stacked.iter().map(|ty| stack(ty))).map(Fact::from).collect())
}
