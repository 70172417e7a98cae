//! The rule of a mixture of experts' products.

use super::{Result, contraction, require_dtype, size_error, type_error, typed, unify};
use crate::{CodeBits, DType, Dim, Fact, Type};

/// The sizes of an operand that must have `N` axes.
fn sizes<const N: usize>(operand: &Fact) -> Result<[Dim; N]> {
    let Some(dims) = operand.dims() else { return Ok([None; N]) };
    dims.try_into().map_err(|_| size_error!("{} does not have {N} axes", operand.ty()))
}

pub fn matmul(operands: &[&Fact], bits: Option<CodeBits>, is_rounded: bool) -> Result<Type> {
    let a = operands[0];
    let choices = operands[operands.len() - 1];
    require_dtype(a, DType::F32)?;
    require_dtype(choices, DType::I64)?;
    if !matches!(operands[1].dtype(), DType::F32 | DType::F16 | DType::BF16) && bits.is_none() {
        return Err(type_error!("the experts' weights are {}, not f32, f16 or bf16", operands[1].dtype()));
    }
    if is_rounded && bits.is_none() {
        return Err(type_error!("rows are rounded only for coded weights"));
    }
    let [rows, each, depth] = sizes(a)?;
    let [tokens, chosen] = sizes(choices)?;
    let misfit = || size_error!("rows of {} do not fit choices of {}", a.ty(), choices.ty());
    let tokens = unify(rows, tokens).ok_or_else(misfit)?;
    if each != Some(1) && unify(each, chosen).is_none() {
        return Err(misfit());
    }

    // The rest is the rule of one expert's product.
    let mut parts = vec![Fact::from(typed(DType::F32, Some([None, depth].into_iter().collect())))];
    let mut experts = None;
    for (position, operand) in operands[..operands.len() - 1].iter().enumerate().skip(1) {
        let is_zeros = position == 3;
        let dims = match operand.dims() {
            Some(&[count, ref rest @ ..]) if rest.len() >= 2 => {
                experts =
                    unify(experts, count).ok_or_else(|| size_error!("the operands have unlike numbers of experts"))?;
                Some(rest.iter().copied().collect())
            }
            Some([]) if is_zeros => Some(Default::default()),
            Some(_) => return Err(size_error!("{} does not have a matrix for each expert", operand.ty())),
            None => None,
        };
        parts.push(typed(operand.dtype(), dims).into());
    }
    let product = match bits {
        Some(bits) => contraction::matmul_coded(&Vec::from_iter(&parts), bits)?,
        None => contraction::matmul(&parts[0], &parts[1])?,
    };
    let [_, columns] = sizes(&product.into())?;
    Ok(typed(DType::F32, Some([tokens, chosen, columns].into_iter().collect())))
}
