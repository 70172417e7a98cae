//! Applies an instruction's epilogue: inside its kernel, or as a kernel of its own.

use oarlock_ir::{BinaryOp, Formula, Term};
use oarlock_kernels::{Error, Request};
use smallvec::SmallVec;

use crate::map::{map, with_formula, with_operands};
use crate::plan::{Plan, Tensor};
use crate::source::Source;

/// A formula over an operation's result and these further operands.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub formula: &'a Formula,
    pub operands: &'a [Tensor],
}

impl Epilogue<'_> {
    /// Runs it as a kernel of its own. `bare` may be `y`.
    pub fn apply(self, plan: &mut Plan<'_>, bare: &Tensor, y: &Tensor) -> Result<(), Error> {
        let operands = [bare].into_iter().chain(self.operands);
        map(plan, operands, y, |source, body| with_formula(source, self.formula, 1, body))
    }

    /// Whether it does nothing but add each of its inputs once.
    pub fn only_adds(self) -> bool {
        let terms = self.formula.terms();
        // For each term that is such a sum, the inputs in it, as bits.
        let mut sums = SmallVec::<[Option<u32>; 8]>::new();
        for term in terms {
            sums.push(match *term {
                Term::Input(input) => Some(1 << input),
                Term::Binary(BinaryOp::Add, a, b) => {
                    sums[a].zip(sums[b]).filter(|(a, b)| a & b == 0).map(|(a, b)| a | b)
                }
                _ => None,
            });
        }
        sums[terms.len() - 1] == Some((1 << self.formula.inputs()) - 1)
    }
}

/// Gives a kernel the function `finish(value, position)`, which applies the epilogue to an element of the dense `y`.
pub fn with_finish(source: Source, epilogue: Option<Epilogue<'_>>, y: &Tensor) -> Result<Source, Error> {
    let Some(Epilogue { formula, operands }) = epilogue else {
        return Ok(source.declare(format_args!("template <class F> DEVICE F finish(F x, i64) const {{ return x; }}")));
    };
    let (source, mut body) = with_operands(source, "epilogue", operands, y);
    let source = with_formula(source, formula, 0, &mut body)?;
    let start = if operands.is_empty() { "" } else { "auto at = epilogue(position);" };
    Ok(source.declare(format_args!("DEVICE f32 finish(f32 x0, i64 position) const {{ {start} {body} }}")))
}

/// Lets `prepare` add an operation with its epilogue. One that enlarges the result is kept from it, and runs after.
pub fn with_epilogue(
    plan: &mut Plan<'_>,
    request: &Request<'_>,
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
    prepare: impl FnOnce(&mut Plan<'_>, Option<Epilogue<'_>>, &Tensor) -> Result<(), Error>,
) -> Result<(), Error> {
    let Some(epilogue) = epilogue else { return prepare(plan, None, y) };
    let layout = request.without_epilogue()?.layout;
    if layout.shape == y.shape {
        return prepare(plan, Some(epilogue), y);
    }
    let bare = plan.temporary(layout.dtype, &layout.shape)?;
    prepare(plan, None, &bare)?;
    epilogue.apply(plan, &bare, y)
}
