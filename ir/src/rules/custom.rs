//! The rule of a user's operation: what its definition gives, narrowed by what the call declares.

use super::{Facts, Result, size_error, type_error};
use crate::{Custom, Fact, Type};

pub fn infer(call: &Custom, operands: &[&Fact]) -> Result<Facts> {
    let Some(definition) = call.definition() else {
        return Ok(call.results.iter().cloned().map(Fact::from).collect());
    };
    let operands: Vec<Type> = operands.iter().map(|fact| fact.ty().clone()).collect();
    let given = definition.result_types(call, &operands)?;
    if call.results.is_empty() {
        return Ok(given.into_iter().map(Fact::from).collect());
    }
    let disagreement = || {
        let list = |types: &[Type]| types.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
        format!("{} gives [{}], but [{}] is declared", call.name.escape_debug(), list(&given), list(&call.results))
    };
    if !given.iter().map(Type::dtype).eq(call.results.iter().map(Type::dtype)) {
        return Err(type_error!("{}", disagreement()));
    }
    let both = given.iter().zip(&call.results).map(|(given, declared)| given.meet(declared).map(Fact::from));
    both.collect::<Option<_>>().ok_or_else(|| size_error!("{}", disagreement()))
}
