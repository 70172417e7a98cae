//! Takes a program through the phases that come before any run.

use indexmap::IndexSet;
use oarlock_device::CallersContext;
use oarlock_ir::{Definition, Op, Program};

use super::Executor;
use super::selection::{Selections, Variant};
use crate::base::threads::available_threads;
use crate::compile::{CompiledRegion, Request, compile, host_kernels, refuse_host_kernels};
use crate::front::interface::OutputSet;
use crate::front::signature::Signature;
use crate::hardware::{Hardware, PerSide, Side, detect_machine, open_device};
use crate::optimize::{Prepared, prepare, run_passes};
use crate::run::Runtime;
use crate::specialize::Planner;
use crate::weights::{WeightLayout, Weights};
use crate::{Error, ErrorKind, Options};

impl Executor {
    /// Optimises a program, compiles it, and lays out and fills its weights.
    pub(super) fn build(program: Program, options: Options) -> Result<Self, Error> {
        // What is quick to refuse comes before the passes and the weights.
        let machine = detect_machine(options.threads.unwrap_or_else(available_threads))?;
        let contexts = Runtime::start_contexts(machine.threads(), &options)?;
        let device = open_device(&options)?;
        let _caller = device.keep_callers_context();
        let hardware = Hardware::new(machine, device, &options)?;

        let Prepared { mut program, variables, bound_inputs } = prepare(program, &options)?;
        let mut original = None;
        if let Some(optimized) = run_passes(&program, &options, [options.place])? {
            program.forget_weights();
            original = Some(program);
            program = optimized;
        }

        // A user's pass may have replaced calls that could not run.
        refuse_unregistered_kernels(&program)?;
        let wanted = OutputSet::from_elem(true, program.outputs().len());
        let compiled =
            compile(&program, &hardware, &Request { wanted: &wanted, links: &Vec::from_iter(variables.links()) })?;
        let root = &compiled.root;
        if !options.allow_host {
            refuse_host_kernels(&program, root, &hardware)?;
        }
        let weights = load_weights(&program, root, &hardware, &options)?;
        let signature = Signature::new(&program, bound_inputs, variables.hidden_inputs, variables.hidden_outputs)?;

        let planner = Planner::new(program, weights, hardware, options);
        log_compiled(&planner, root);
        for instruction in host_kernels(&planner.program, root, &planner.hardware) {
            planner.tally.note_host_kernel(instruction);
        }
        let runtime = Runtime::new(planner, contexts)?;
        let selections = Selections::new(Variant::new(wanted, compiled), signature.output_names.clone());
        Ok(Self { runtime, selections, original, signature, variables, caller: CallersContext::default() })
    }
}

fn refuse_unregistered_kernels(program: &Program) -> Result<(), Error> {
    let mut unregistered = IndexSet::new();
    for instruction in program.instructions() {
        if let Op::Custom(call) = instruction.op()
            && !call.definition().is_some_and(Definition::has_evaluator)
        {
            unregistered.insert(&call.name);
        }
    }
    if unregistered.is_empty() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Model, format!("no kernel is registered for {unregistered:?}")))
}

fn load_weights(
    program: &Program,
    root: &CompiledRegion,
    hardware: &Hardware,
    options: &Options,
) -> Result<PerSide<Weights>, Error> {
    let layouts = PerSide::try_new(|side| {
        WeightLayout::new(program, root, hardware, side, hardware.memory_limit(side, options))
    })?;
    Ok(PerSide {
        host: Weights::fill(layouts.host, program, hardware.device_of(Side::Host))?,
        device: Weights::fill(layouts.device, program, hardware.device_of(Side::Device))?,
    })
}

fn log_compiled(planner: &Planner, root: &CompiledRegion) {
    let count_segments = || {
        let mut count = 0_usize;
        root.for_each_segment(&mut |_| count += 1);
        count
    };
    tracing::info!(
        place = %planner.hardware.device.place(),
        threads = planner.hardware.machine.threads(),
        segments = count_segments(),
        weight_bytes = planner.weight_bytes(),
        "compiled a program",
    );
}
