//! `oarlock inspect`: a model's inputs, outputs and weights, and its plan once the inputs' shapes are known.

use std::path::PathBuf;

use anyhow::Result;
use oarlock_executor::pipeline::{Partition, Pipeline};
use oarlock_executor::{Executor, Place, Report, Step};
use serde_json::{Value, json};

use crate::html::Page;
use crate::inputs::{Declared, Inputs};
use crate::output;
use crate::pipeline::Transport;
use crate::profile::{node_name, node_names, result_text};
use crate::session::ModelArgs;
use crate::stages::Stages;
use crate::units::bytes_text;

#[derive(clap::Args)]
pub struct Args {
    /// Print the program that would run, in the text form, and nothing else
    #[arg(long, conflicts_with_all = ["json", "steps", "html"])]
    ir: bool,
    /// List every kernel of the plan, in trace order
    #[arg(long)]
    steps: bool,
    /// Run the model, and save a page that shows where its time and memory go
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn execute(args: &Args) -> Result<()> {
    let mut opened = args.model.open(Transport::Threads)?;
    if args.ir && opened.pipeline.is_none() {
        return output::print(oarlock_executor::optimize(&opened.program, &opened.options)?.to_string());
    }
    let (program, inputs) = (&opened.program, &opened.declared);
    let outputs = program.outputs().iter().map(|output| Declared {
        name: output.name.clone(),
        ty: program.ty(output.value).clone(),
        has_default: false,
    });
    let outputs: Vec<_> = outputs.collect();
    opened.offered.default_to_fixed_shapes(inputs);
    let given = if args.html.is_none() && opened.offered.is_empty() && inputs.iter().any(|input| !input.has_default) {
        output::tell("note: the plan depends on the inputs' shapes; give them with --shape NAME=1x128 or --inputs");
        None
    } else {
        Some(opened.offered.fit(inputs, opened.seed)?)
    };
    let run_options = args.model.execution.run_options(None);
    let page =
        args.html.as_deref().zip(given.as_ref()).map(|(path, inputs)| Page { path, model: &args.model.model, inputs });
    let (weight_bytes, plan, stages) = if let Some(options) = opened.pipeline {
        let partition = Partition::new(opened.program, options, given.iter().flat_map(Inputs::views))?;
        if args.ir {
            let text = |(stage, program)| format!("# stage {stage}\n{program}\n");
            return output::print(partition.programs().enumerate().map(text).collect::<String>());
        }
        let plans = given.as_ref().map(|given| partition.inspect(given.views(), run_options)).transpose()?;
        let stages = Stages::new(&partition, plans.clone().unwrap_or_default());
        if let Some((page, plans)) = page.zip(plans) {
            let pipeline = Pipeline::new(partition)?;
            page.save(&plans, |profile| pipeline.run_with(page.inputs.views(), run_options.profile(profile)))?;
        }
        (stages.weight_bytes(), stages.whole_plan(), Some(stages))
    } else {
        let executor = Executor::new(opened.program, opened.options)?;
        let plan = given.as_ref().map(|given| executor.inspect_with(given.views(), run_options)).transpose()?;
        if let Some(page) = page {
            page.save(plan.as_slice(), |profile| executor.run_with(page.inputs.views(), run_options.profile(profile)))?;
        }
        (executor.statistics().weight_bytes, plan, None)
    };
    if args.model.json {
        let mut report = plan.map_or_else(|| json!({}), |plan| plan_json(&plan, args.steps));
        report["inputs"] = inputs.iter().map(input_json).collect();
        report["outputs"] = outputs.iter().map(port_json).collect();
        report["weight_bytes"] = weight_bytes.into();
        if let Some(stages) = stages {
            report["stages"] = stages.to_json();
        }
        return output::print_json(&report);
    }
    let plan = plan.map(|plan| plan_text(&plan, args.steps)).unwrap_or_default();
    let (inputs, outputs, weights) = (ports_text(inputs), ports_text(&outputs), bytes_text(weight_bytes));
    let stages = stages.map(|stages| stages.to_text()).unwrap_or_default();
    output::print(format!("Inputs:\n{inputs}Outputs:\n{outputs}Weights: {weights}\n{stages}{plan}"))
}

fn ports_text(ports: &[Declared]) -> String {
    let row = |port: &Declared| {
        vec![port.name.clone(), port.ty.to_string(), if port.has_default { "has a default" } else { "" }.into()]
    };
    output::table(&ports.iter().map(row).collect::<Vec<_>>(), 3)
}

fn port_json(port: &Declared) -> Value {
    json!({ "name": port.name, "type": port.ty.dtype().name(), "shape": port.ty.dims() })
}

fn input_json(input: &Declared) -> Value {
    let mut json = port_json(input);
    json["has_default"] = input.has_default.into();
    json
}

fn plan_text(plan: &Report, with_steps: bool) -> String {
    let rows = [
        ("instructions", plan.instructions.to_string()),
        ("kernels", plan.steps.len().to_string()),
        ("segments", plan.segments.to_string()),
        ("lanes", plan.lanes.to_string()),
        ("arena", bytes_text(plan.arena_bytes)),
        ("peak of live bytes", bytes_text(plan.lower_bound_bytes)),
        ("outside the arena", bytes_text(plan.pooled_bytes)),
    ];
    let count = |test: fn(&Step) -> bool| plan.steps.iter().filter(|step| test(step)).count().to_string();
    let split = [
        ("kernels on the host", count(|step| step.place == Place::Cpu)),
        ("copies between places", count(|step| matches!(step.operation, "upload" | "download"))),
    ];
    let rows =
        rows.into_iter().chain(split.into_iter().filter(|_| plan.steps.iter().any(|step| step.place != Place::Cpu)));
    let mut text =
        format!("Plan:\n{}", output::table(&Vec::from_iter(rows.map(|(title, figure)| vec![title.into(), figure])), 1));
    if with_steps {
        let header = ["operation", "result", "node", "place", "lane", "waits for"].map(String::from).to_vec();
        let rows = plan.steps.iter().map(|step| {
            let (place, lane, waits) =
                (step.place.to_string(), step.lane.to_string(), step.waits.iter().map(usize::to_string));
            vec![
                step.operation.into(),
                result_text(step),
                node_name(step).into(),
                place,
                lane,
                Vec::from_iter(waits).join(", "),
            ]
        });
        text += &format!("Kernels:\n{}", output::table(&Vec::from_iter([header].into_iter().chain(rows)), 3));
    }
    text
}

fn plan_json(plan: &Report, with_steps: bool) -> Value {
    let mut report = json!({
        "instructions": plan.instructions,
        "kernels": plan.steps.len(),
        "segments": plan.segments,
        "lanes": plan.lanes,
        "arena_bytes": plan.arena_bytes,
        "lower_bound_bytes": plan.lower_bound_bytes,
        "pooled_bytes": plan.pooled_bytes,
        "stages": [{ "instructions": plan.instructions }],
    });
    if with_steps {
        let steps = plan.steps.iter().map(|step| {
            json!({
                "operation": step.operation,
                "result": result_text(step),
                "nodes": node_names(step),
                "place": step.place.to_string(),
                "lane": step.lane,
                "waits": step.waits,
            })
        });
        report["steps"] = steps.collect();
    }
    report
}
