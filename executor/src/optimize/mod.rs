//! From the program that was read to the program that is compiled: defaults, variables and passes.

pub(crate) mod evaluate;
pub(crate) mod inference;
pub(crate) mod variables;

use indexmap::IndexSet;
use oarlock_ir::{Constant, Op, Program, ValueId, passes};

use crate::base::error::catch_panic;
use crate::hardware::{detect_machine, multiplies_integers};
use crate::{Error, ErrorKind, Options, Place};
use variables::{Carry, Variables};

/// The program that an executor with these options would run.
pub fn optimize(program: &Program, options: &Options) -> Result<Program, Error> {
    check_names(program, options)?;
    let bound = bind_defaults(program.clone().define(&options.definitions)?, options)?;
    Ok(run_passes(&bound, options, [options.place])?.unwrap_or(bound))
}

/// A program that is ready for the passes.
pub(crate) struct Prepared {
    /// Its calls have their definitions, its defaults are constants, and its variables are inputs and outputs.
    pub program: Program,
    pub variables: Variables,
    /// The inputs that it no longer has, since their defaults were bound.
    pub bound_inputs: Vec<String>,
}

pub(crate) fn prepare(program: Program, options: &Options) -> Result<Prepared, Error> {
    check_names(&program, options)?;
    let mut program = program.define(&options.definitions)?;
    let bound = program.inputs().iter().filter(|input| input.default.is_some());
    let bound = bound.filter(|input| !options.overridable.contains(&input.name));
    let bound_inputs = bound.map(|input| input.name.clone()).collect();

    let mut loaded = Vec::new();
    let mut stored = Vec::new();
    if let Some(threaded) = passes::thread_variables(&program)? {
        program = threaded.program;
        loaded = threaded.loaded;
        stored = threaded.stored;
    }
    let program = bind_defaults(program, options)?;
    let variables = Variables::new(&program, loaded, stored, options)?;
    Ok(Prepared { program, variables, bound_inputs })
}

/// Refuses options that name an input or an output that the model lacks, since a misspelt name would do nothing.
fn check_names(program: &Program, options: &Options) -> Result<(), Error> {
    for (output, input) in &options.carried {
        Carry::find(program, output, input)?;
    }
    let inputs: IndexSet<&String> = program.inputs().iter().map(|input| &input.name).collect();
    match options.overridable.iter().find(|name| !inputs.contains(name)) {
        Some(name) => Err(Error::input(format!("cannot make {name:?} overridable: the model has no such input"))),
        None => Ok(()),
    }
}

fn bind_defaults(program: Program, options: &Options) -> Result<Program, Error> {
    if program.inputs().iter().all(|input| input.default.is_none()) {
        return Ok(program);
    }
    Ok(passes::bind_defaults(&program, |name| !options.overridable.contains(name))?)
}

/// The program as the passes leave it for the places that will run it, or `None` if no pass applies.
///
/// Arithmetic on 16-bit floats is widened even when optimisation is off. It is a matter of results and not of speed:
/// models are made for runtimes that widen, and their intermediate values often overflow 16 bits. Quantisation is
/// likewise always spelled out for a place that has no kernels for it.
pub(crate) fn run_passes(
    program: &Program,
    options: &Options,
    places: impl IntoIterator<Item = Place>,
) -> Result<Option<Program>, Error> {
    let is_bytes = |&value: &ValueId| program.ty(value).dtype().is_byte();
    let reads_bytes = program.instructions().any(|instruction| instruction.operands().iter().any(is_bytes));
    let mut rewritten = None;
    if reads_bytes && !places.into_iter().all(multiplies_integers) {
        rewritten = Some(passes::spell_quantization(program)?);
    } else if reads_bytes && options.optimize {
        rewritten = Some(passes::multiply_integers(program)?);
    }
    let program = rewritten.as_ref().unwrap_or(program);
    if options.optimize {
        return fold_and_fuse(program, options).map(Some);
    }
    let is_half = |&value: &ValueId| program.ty(value).dtype().is_half();
    if !program.instructions().any(|instruction| instruction.results().iter().any(is_half)) {
        return Ok(rewritten);
    }
    Ok(Some(passes::remove_dead_code(&passes::widen_halves(program)?)?))
}

fn fold_and_fuse(program: &Program, options: &Options) -> Result<Program, Error> {
    let machine = detect_machine(1)?;
    let evaluator = |op: &Op, operands: &[Constant]| evaluate::on_constants(&machine, op, operands);
    let run = || options.passes.run(program, &evaluator);
    let optimized = catch_panic("a pass", run).map_err(|cause| Error::new(ErrorKind::Model, cause))??;
    // A user's pass may have added calls by name alone.
    Ok(optimized.define(&options.definitions)?)
}
