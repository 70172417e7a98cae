//! Describes the steps of a plan in the model's names.

use oarlock_executor::Step;

/// The names of the nodes that a kernel computes.
pub fn node_names(step: &Step) -> Vec<&str> {
    step.sources.iter().map(|source| source.name()).collect()
}

/// The name of the first node that a kernel computes.
pub fn node_name(step: &Step) -> &str {
    step.sources.first().map_or("", |source| source.name())
}

/// The type of a kernel's first result.
pub fn result_text(step: &Step) -> String {
    step.result.as_ref().map(ToString::to_string).unwrap_or_default()
}
