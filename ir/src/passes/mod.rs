//! Passes: each takes a program and returns one that computes the same values, up to the rounding of floats.
//!
//! All of them drop dead code, inline branches whose condition is known, and narrow the types that loops carry.
//!
//! A pass of your own can copy a program through a [`Rule`], or change it with an [`Editor`](crate::Editor). A [`Matcher`] finds
//! patterns for either, and [`Passes`] runs it among these.

mod activations;
mod appends;
mod attention;
mod convolution;
mod fuse;
mod halves;
mod layout;
mod list;
mod matching;
mod normalization;
mod quantized;
mod rewrite;
mod siblings;
mod simplify;
mod softmax;
mod variables;

pub use list::{Pass, Passes};
pub use matching::Matcher;
use rewrite::{Each, Result, rewrite_trusted};
pub use rewrite::{Rewriter, Rule, rewrite, rewrite_each};
pub use variables::{Threaded, thread_variables};

pub use crate::program::Values;
use crate::{Builder, Constant, Input, Instruction, Op, Program, Type, ValueId};

/// Computes a built-in operation on constants, or declines to.
pub type Evaluator<'a> = dyn Fn(&Op, &[Constant]) -> Option<Vec<Constant>> + 'a;

/// Runs every pass that suits any back end: folding, recognising what was spelled out, channels last, and fusion.
/// They are [`Passes::standard`].
///
/// Which instructions come out may change from one release to the next.
pub fn optimize(program: &Program, evaluator: &Evaluator<'_>) -> Result<Program> {
    Passes::standard().run(program, evaluator)
}

/// Drops what neither an output nor an instruction that [must run](crate::Effects::must_run) depends on.
pub fn remove_dead_code(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut Each(|_: &mut Rewriter<'_>, _: &Instruction| Ok(None)))
}

/// Folds constants and known shape arithmetic, removes identities, and merges common subexpressions.
pub fn simplify(program: &Program, evaluator: &Evaluator<'_>) -> Result<Program> {
    rewrite_trusted(program, &mut simplify::Simplify::new(program, evaluator))
}

/// Multiplies and convolves the integers of dequantised tensors, and scales the sums. What only moves or picks their elements
/// is done on the integers too. It is for back ends that have such products, and goes before [`optimize`], which would
/// dequantise the weights.
pub fn multiply_integers(program: &Program) -> Result<Program> {
    let moved = rewrite_trusted(program, &mut quantized::movement::OnBytes)?;
    rewrite_trusted(&moved, &mut Each(quantized::products::rewrite))
}

/// Spells `quantize`, `dequantize`, `conv_integer` and `gather_coded` in arithmetic on floats, for back ends that lack them.
pub fn spell_quantization(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut Each(quantized::spelling::rewrite))
}

/// Spells each `append` of a known rank as a pad and a scatter, for back ends that lack it.
pub fn spell_appends(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut Each(appends::rewrite))
}

/// Replaces each quantised function of one tensor of bytes by a gather from a table, which `evaluator` fills.
pub fn tabulate(program: &Program, evaluator: &Evaluator<'_>) -> Result<Program> {
    rewrite_trusted(program, &mut quantized::tables::Tables::new(evaluator))
}

/// Folds the scale by which a value is quantised into the constants that made it: those after a sum of integers, or those of
/// two dequantised addends.
pub fn requantize(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut Each(quantized::scales::rewrite))
}

/// Moves each dynamic quantisation whose bytes only one product reads into that product.
pub fn quantize_in_products(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut quantized::dynamic::IntoProducts::new(program))
}

/// Computes on `f16` and `bf16` in `f32`, and rounds only where a value is stored, compared or made whole. The weights of
/// a matrix product or a convolution stay as they are. Each widened result keeps its [half type](Program::half_type).
pub fn widen_halves(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut halves::Widen::default())
}

/// Finds activations, normalisations, softmax and attention that an exporter spelled out, by their meaning.
pub fn recognize(program: &Program) -> Result<Program> {
    let rule = |rewriter: &mut Rewriter<'_>, instruction: &Instruction| {
        let matchers = [activations::rewrite, normalization::rewrite, softmax::rewrite, attention::rewrite];
        matchers.iter().find_map(|matcher| matcher(rewriter, instruction).transpose()).transpose()
    };
    rewrite_trusted(program, &mut Each(rule))
}

/// Folds zero padding before a convolution, and per-channel scales and offsets after it, into it and one bias.
pub fn fold_into_convolutions(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut convolution::Fold::default())
}

/// Gives convolutions their channels last, and moves the transposes that this takes as far as they will go.
/// [`simplify`] then cancels those that meet.
pub fn move_channels_last(program: &Program) -> Result<Program> {
    rewrite_trusted(program, &mut layout::ChannelsLast::new(program))
}

/// Makes one product of those that multiply one value by constant matrices and go into views, as an attention's queries, keys
/// and values do.
pub fn join_products(program: &Program) -> Result<Program> {
    match siblings::Siblings::find(program) {
        Some(mut siblings) => rewrite_trusted(program, &mut siblings),
        None => Ok(program.clone()),
    }
}

/// Joins element-wise instructions into formulas, and those into the epilogue of what they follow.
pub fn fuse(program: &Program) -> Result<Program> {
    remove_dead_code(&fuse::fuse_in_place(program.clone())?)
}

/// Replaces inputs and keeps everything else.
struct Inputs<F>(F);

impl<F: FnMut(&mut Builder, &Input, &Type) -> ValueId> Rule for Inputs<F> {
    fn rewrite(&mut self, _: &mut Rewriter<'_>, _: &Instruction) -> Result<Option<Values>> {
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
    rewrite_trusted(program, &mut Inputs(rule))
}

/// Gives the first inputs these types, and no defaults. It fails at the first instruction that cannot take them.
pub fn narrow_inputs(program: &Program, types: &[Type]) -> Result<Program> {
    let mut types = types.iter();
    let rule = |builder: &mut Builder, input: &Input, ty: &Type| match types.next() {
        Some(ty) => builder.input(&*input.name, ty.clone()),
        None => builder.add_input(input.name.clone(), ty.clone(), input.default.clone()),
    };
    rewrite_trusted(program, &mut Inputs(rule))
}
