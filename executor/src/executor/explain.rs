//! Puts a run's failure in the model's own terms, for executors and pipelines.

use oarlock_ir::{Program, Type, passes};

use crate::Error;

/// The error of the first node of a program, as it was read, that inputs of these types break. The user knows that node,
/// and not whatever it was fused into.
pub(crate) fn blame_original(original: &Program, input_types: &[Type]) -> Option<Error> {
    match passes::narrow_inputs(original, input_types) {
        Err(oarlock_ir::Error::Rule { node, cause, .. }) => Some(Error::in_node(&node, cause)),
        _ => None,
    }
}

/// Adds a line with the name and the shape of each input.
pub(crate) fn with_inputs<'a>(error: Error, names: impl Iterator<Item = &'a str>, types: &[Type]) -> Error {
    error.with_line(inputs_line(names, types))
}

pub(crate) fn inputs_line<'a>(names: impl Iterator<Item = &'a str>, types: &[Type]) -> String {
    let describe = |(name, ty): (&str, &Type)| format!("{} {:?}", name.escape_debug(), ty.shape().unwrap_or_default());
    let inputs: Vec<String> = names.zip(types).map(describe).collect();
    format!("inputs were: {}", inputs.join(", "))
}
