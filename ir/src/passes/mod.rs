//! Passes: each takes a program and returns one that computes the same values, up to the rounding of floats.
//!
//! All of them drop dead code, inline branches whose condition is known, and narrow the types that loops carry.

mod activations;
mod attention;
mod convolution;
mod fuse;
mod halves;
mod layout;
mod matching;
mod normalization;
mod quantized;
mod rewrite;
mod simplify;
mod softmax;
mod variables;

use rewrite::{Each, Result, Rule, rewrite};
pub use variables::{Threaded, thread_variables};

use crate::{Builder, Constant, Input, Op, Program, Type, ValueId};

/// Computes an operation on constants, or declines to.
pub type Evaluator<'a> = dyn Fn(&Op, &[Constant]) -> Option<Vec<Constant>> + 'a;

/// Runs every pass that suits any back end: folding, recognising what was spelled out, channels last, and fusion.
///
/// Which instructions come out may change from one release to the next.
pub fn optimize(program: &Program, evaluator: &Evaluator<'_>) -> Result<Program> {
    let mut program = simplify(program, evaluator)?;
    if program.values.values().any(|value| halves::is_half(value.fact.dtype())) {
        program = simplify(&widen_halves(&program)?, evaluator)?;
    }
    if program.instructions().any(|instruction| *instruction.op() == Op::Loop) {
        // What folded inside a body tells more about the values that it carries.
        program = simplify(&program, evaluator)?;
    }
    program = recognize(&program)?;
    if program.instructions().any(|instruction| layout::wants_channels_last(&program, instruction)) {
        program = simplify(&move_channels_last(&fold_into_convolutions(&program)?)?, evaluator)?;
    }
    remove_dead_code(&fuse(&program)?)
}

/// Drops what neither an output nor an ordered effect depends on.
pub fn remove_dead_code(program: &Program) -> Result<Program> {
    rewrite(program, &mut Each(|_: &mut rewrite::Rewriter<'_>, _: &crate::Instruction| Ok(None)))
}

/// Folds constants and known shape arithmetic, removes identities, and merges common subexpressions.
pub fn simplify(program: &Program, evaluator: &Evaluator<'_>) -> Result<Program> {
    rewrite(program, &mut simplify::Simplify::new(program, evaluator))
}

/// Multiplies the integers of dequantised tensors, and scales the product. It is for back ends that have such a product,
/// and goes before [`optimize`], which would dequantise the weights.
pub fn multiply_integers(program: &Program) -> Result<Program> {
    rewrite(program, &mut Each(quantized::rewrite))
}

/// Computes on `f16` and `bf16` in `f32`, and rounds only where a value is stored, compared or made whole. The weights of
/// a matrix product or a convolution stay as they are.
pub fn widen_halves(program: &Program) -> Result<Program> {
    rewrite(program, &mut halves::Widen::default())
}

/// Finds activations, normalisations, softmax and attention that an exporter spelled out, by their meaning.
pub fn recognize(program: &Program) -> Result<Program> {
    let rule = |rewriter: &mut rewrite::Rewriter<'_>, instruction: &crate::Instruction| {
        let matchers = [activations::rewrite, normalization::rewrite, softmax::rewrite, attention::rewrite];
        matchers.iter().find_map(|matcher| matcher(rewriter, instruction).transpose()).transpose()
    };
    rewrite(program, &mut Each(rule))
}

/// Folds zero padding before a convolution, and per-channel scales and offsets after it, into it and one bias.
pub fn fold_into_convolutions(program: &Program) -> Result<Program> {
    rewrite(program, &mut convolution::Fold::default())
}

/// Gives convolutions their channels last, and moves the transposes that this takes as far as they will go.
/// [`simplify`] then cancels those that meet.
pub fn move_channels_last(program: &Program) -> Result<Program> {
    rewrite(program, &mut layout::ChannelsLast::new(program))
}

/// Joins element-wise instructions into formulas, and those into the epilogue of what they follow.
pub fn fuse(program: &Program) -> Result<Program> {
    rewrite(program, &mut fuse::Fuse::new(program))
}

/// Replaces inputs and keeps everything else.
struct Inputs<F>(F);

impl<F: FnMut(&mut Builder, &Input, &Type) -> ValueId> Rule for Inputs<F> {
    fn rewrite(
        &mut self,
        _: &mut rewrite::Rewriter<'_>,
        _: &crate::Instruction,
    ) -> Result<Option<crate::program::Values>> {
        Ok(None)
    }

    fn input(&mut self, builder: &mut Builder, input: &Input, ty: &Type) -> ValueId {
        self.0(builder, input, ty)
    }
}

/// Turns each input that has a default, and whose name `bind` picks, into that constant.
pub fn bind_defaults(program: &Program, bind: impl Fn(&str) -> bool) -> Result<Program> {
    let rule = |builder: &mut Builder, input: &Input, ty: &Type| match &input.default {
        Some(default) if bind(&input.name) => builder.constant(default.clone()),
        default => builder.add_input(input.name.clone(), ty.clone(), default.clone()),
    };
    rewrite(program, &mut Inputs(rule))
}

/// Gives the first inputs these types, and no defaults. It fails at the first instruction that cannot take them.
pub fn narrow_inputs(program: &Program, types: &[Type]) -> Result<Program> {
    let mut types = types.iter();
    let rule = |builder: &mut Builder, input: &Input, ty: &Type| match types.next() {
        Some(ty) => builder.input(&*input.name, ty.clone()),
        None => builder.add_input(input.name.clone(), ty.clone(), input.default.clone()),
    };
    rewrite(program, &mut Inputs(rule))
}
