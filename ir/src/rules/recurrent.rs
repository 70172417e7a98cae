//! The rule of recurrent layers.

use super::{Facts, Result, dims_of_rank, require_dtype, size_error};
use crate::types::unify;
use crate::{DType, Dim, Fact, Recurrent, Type};

/// One size that several operands must agree on.
fn agree(what: &str, size: &mut Dim, other: Dim) -> Result<()> {
    match unify(*size, other) {
        Some(agreed) => *size = agreed,
        None => {
            let [first, second] = [*size, other].map(Option::unwrap_or_default);
            return Err(size_error!("the operands disagree on the number of {what}: {first} or {second}"));
        }
    }
    Ok(())
}

pub fn layer(layer: Recurrent, operands: &[&Fact]) -> Result<Facts> {
    let (floats, lengths) = operands.split_at(layer.lengths_operand());
    floats.iter().try_for_each(|operand| require_dtype(operand, DType::F32))?;

    let [steps, mut batch, mut directions, mut columns] =
        dims_of_rank(floats[0], "[steps, batch, directions, gates * hidden]")?;
    let [weight_directions, weight_rows, mut hidden] = dims_of_rank(floats[1], "[directions, gates * hidden, hidden]")?;
    let [bias_directions, bias_columns] = dims_of_rank(floats[2], "[directions, gates * hidden]")?;
    for other in [Some(layer.direction.count()), weight_directions, bias_directions] {
        agree("directions", &mut directions, other)?;
    }
    for state in &floats[Recurrent::FIRST_STATE..] {
        let [own_directions, own_batch, own_hidden] = dims_of_rank(state, "[directions, batch, hidden]")?;
        agree("directions", &mut directions, own_directions)?;
        agree("batch entries", &mut batch, own_batch)?;
        agree("hidden units", &mut hidden, own_hidden)?;
    }
    for other in [weight_rows, bias_columns, hidden.map(|hidden| hidden.saturating_mul(layer.cell.gates()))] {
        agree("the gates' units", &mut columns, other)?;
    }
    if let [lengths] = lengths {
        require_dtype(lengths, DType::I64)?;
        let [entries] = dims_of_rank(lengths, "[batch]")?;
        agree("batch entries", &mut batch, entries)?;
    }

    let outputs = Type::new(DType::F32, [steps, batch, directions, hidden]);
    let states = std::iter::repeat_n(Type::new(DType::F32, [directions, batch, hidden]), layer.cell.states());
    Ok([outputs].into_iter().chain(states).map(Fact::from).collect())
}
