//! Describes the steps of a plan in the model's names.

use oarlock_executor::Step;

use crate::output;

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

/// The model's own operator of that node, or else the name of the kernel's operation.
fn operator(step: &Step) -> &str {
    step.sources.first().map_or(step.operation, |source| source.operator())
}

/// How many kernels of each of the model's operators are slow ones, and the first of each. It is empty if there are none.
pub fn reference_kernels_text<'a>(steps: impl IntoIterator<Item = &'a Step>) -> String {
    let mut slow: Vec<&Step> = steps.into_iter().filter(|step| step.is_reference).collect();
    if slow.is_empty() {
        return String::new();
    }
    slow.sort_by_key(|step| (operator(step), step.operation));
    let mut rows = vec![["operator", "operation", "first result", "first node", "kernels"].map(String::from).to_vec()];
    for kind in slow.chunk_by(|left, right| operator(left) == operator(right) && left.operation == right.operation) {
        let first = kind[0];
        let count = kind.len().to_string();
        rows.push(vec![
            operator(first).into(),
            first.operation.into(),
            result_text(first),
            node_name(first).into(),
            count,
        ]);
    }
    format!("Reference kernels, which are slow on large tensors:\n{}", output::table(&rows, 4))
}
