//! The products of a mixture of experts, a row at a time.

use super::{Prepared, kernel};
use crate::Request;
use crate::experts::Experts;

pub fn multiply(request: &Request<'_>) -> Prepared {
    let experts = Experts::new(request);
    let product = experts.product(request, 1, super::prepare)?;
    kernel(product.scratch().div_ceil(8), move |call| {
        for (pair, &choice) in call.halt.cut(call.input::<i64>(experts.choices).iter().enumerate()) {
            let inputs = experts.inputs(call.inputs, experts.chosen(choice)?, experts.row(call.inputs[0], pair));
            let outputs = [experts.result_row(call.outputs[0], pair)];
            // SAFETY: these are parts of this call's own ranges, in the layouts that the product was prepared for.
            product.run(&unsafe { call.on(&inputs, &outputs, call.scratch) })?;
        }
        Ok(())
    })
}
