//! `oarlock inspect`: a model's inputs, outputs and weights, and its plan once the inputs' shapes are known.

use std::path::PathBuf;

use anyhow::Result;
use oarlock_executor::pipeline::{Partition, Pipeline};
use oarlock_executor::{
    DType, Declaration, Executor, Interface, Metadata, Place, Port, Report, RunOptions, Step, ValueKind, Weight,
};
use serde_json::{Value, json};

use crate::html::Page;
use crate::inputs::{self, Inputs};
use crate::output;
use crate::pipeline::Transport;
use crate::session::ModelArgs;
use crate::stages::Stages;
use crate::steps::{node_name, node_names, reference_kernels_text, result_text};
use crate::summary::shortened;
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

/// What compiling a model shows.
struct Findings {
    weight_bytes: usize,
    largest_weights: Vec<Weight>,
    /// If the inputs' shapes are known.
    plan: Option<Report>,
    /// If it is a pipeline.
    stages: Option<Stages>,
}

/// What a model is inspected with.
struct Inspection<'a> {
    inputs: Option<&'a Inputs>,
    page: Option<Page<'a>>,
    options: RunOptions<'a>,
}

impl Inspection<'_> {
    fn of_executor(&self, executor: &Executor) -> Result<Findings> {
        let plan = self.inputs.map(|inputs| executor.inspect_with(inputs.views(), self.options)).transpose()?;
        if let Some(page) = self.page {
            page.save(plan.as_slice(), |profile| {
                executor.run_with(page.inputs.views(), self.options.profile(profile))
            })?;
        }
        Ok(Findings {
            weight_bytes: executor.statistics().weight_bytes,
            largest_weights: executor.largest_weights(),
            plan,
            stages: None,
        })
    }

    fn of_partition(&self, partition: Partition) -> Result<Findings> {
        let plans = match self.inputs {
            Some(inputs) => partition.inspect(inputs.views(), self.options)?,
            None => Vec::new(),
        };
        let stages = Stages::new(&partition, &plans);
        if let Some(page) = self.page {
            let pipeline = Pipeline::new(partition)?;
            page.save(&plans, |profile| pipeline.run_with(page.inputs.views(), self.options.profile(profile)))?;
        }
        let largest_weights = Weight::largest_of(plans.iter().flat_map(|plan| &plan.largest_weights));
        Ok(Findings {
            weight_bytes: stages.weight_bytes(),
            largest_weights,
            plan: stages.whole_plan(),
            stages: Some(stages),
        })
    }
}

pub fn execute(args: &Args) -> Result<()> {
    let mut opened = args.model.open(Transport::Threads)?;
    if args.ir && opened.pipeline.is_none() {
        return output::print(oarlock_executor::optimize(opened.model.program(), &opened.options)?.to_string());
    }
    let interface = opened.model.interface().clone();
    opened.offered.default_to_fixed_shapes(&interface);
    let lacks_shapes = opened.offered.is_empty() && inputs::required(&interface).next().is_some();
    let given = if lacks_shapes && args.html.is_none() {
        output::tell(
            "note: the plan depends on the inputs' shapes; give them with --dim NAME=SIZE, --shape NAME=1x128 or --inputs",
        );
        None
    } else {
        Some(opened.offered.fit(&interface, opened.seed)?)
    };

    let mut inspection =
        Inspection { inputs: given.as_ref(), page: None, options: args.model.execution.run_options(None) };
    if let Some(path) = &args.html {
        inspection.page = given.as_ref().map(|inputs| Page { path, model: &args.model.model, inputs });
    }
    let findings = match opened.pipeline {
        Some(options) => {
            let partition = Partition::from_model(opened.model, options, given.iter().flat_map(Inputs::views))?;
            if args.ir {
                let text = |(stage, program)| format!("# stage {stage}\n{program}\n");
                return output::print(partition.programs().enumerate().map(text).collect::<String>());
            }
            inspection.of_partition(partition)?
        }
        None => inspection.of_executor(&Executor::from_model(opened.model, opened.options)?)?,
    };
    if args.model.json {
        output::print_json(&findings.to_json(&interface, args.steps))
    } else {
        output::print(findings.to_text(&interface, args.steps))
    }
}

impl Findings {
    fn to_text(&self, interface: &Interface, with_steps: bool) -> String {
        let mut text = format!("Inputs:\n{}", values_text(interface.inputs()));
        text += &format!("Outputs:\n{}", values_text(interface.outputs()));
        text += &metadata_text(interface.metadata());
        text += &format!("Weights: {}\n", bytes_text(self.weight_bytes));
        if !self.largest_weights.is_empty() {
            text += &format!("The largest, and the nodes that read them:\n{}", weights_text(&self.largest_weights));
        }
        if let Some(stages) = &self.stages {
            text += &stages.to_text();
        }
        if let Some(plan) = &self.plan {
            text += &plan_text(plan);
            text += &reference_kernels_text(&plan.steps);
            if with_steps {
                text += &steps_text(&plan.steps);
            }
        }
        text
    }

    fn to_json(&self, interface: &Interface, with_steps: bool) -> Value {
        let mut report = self.plan.as_ref().map_or_else(|| json!({}), |plan| plan_json(plan, with_steps));
        let input = |port: &Port| {
            let mut entry = port_json(port, interface.input(&port.name));
            entry["has_default"] = port.has_default.into();
            entry
        };
        let output = |port: &Port| port_json(port, interface.output(&port.name));
        report["inputs"] = interface.input_ports().iter().map(input).collect();
        report["outputs"] = interface.output_ports().iter().map(output).collect();
        report["metadata"] = metadata_json(interface.metadata());
        report["weight_bytes"] = self.weight_bytes.into();
        report["largest_weights"] = self.largest_weights.iter().map(weight_json).collect();
        if let Some(stages) = &self.stages {
            report["stages"] = stages.to_json();
        }
        report
    }
}

fn values_text<'a>(values: impl Iterator<Item = &'a Declaration>) -> String {
    let row = |value: &Declaration| {
        let remark = if value.has_default { "has a default" } else { "" };
        vec![value.name.clone(), value.to_string(), remark.into()]
    };
    output::table(&Vec::from_iter(values.map(row)), 3)
}

/// `value` is the input or output that has the tensor's name, unless the tensor is a further part of one.
fn port_json(port: &Port, value: Option<&Declaration>) -> Value {
    let axis_names = port.ty.rank().map(|rank| Vec::from_iter((0..rank).map(|axis| port.axis_name(axis))));
    // Packed strings are shown as `char`, whose last axis would be as long as the longest.
    let is_packed = port.ty.dtype() == DType::PackedChar;
    let dtype = if is_packed { DType::Char } else { port.ty.dtype() };
    let mut shape = port.ty.dims().map(Vec::from);
    if is_packed && let Some([.., width]) = shape.as_deref_mut() {
        *width = None;
    }
    json!({
        "name": port.name,
        "type": dtype.name(),
        "shape": shape,
        "axis_names": axis_names,
        "is_sequence": value.is_some_and(|value| matches!(value.kind, ValueKind::Sequence | ValueKind::Maps)),
        "is_optional": value.is_some_and(|value| value.is_optional),
    })
}

/// The producer, and the start of each property. A whole one may be a vocabulary.
fn metadata_text(metadata: &Metadata) -> String {
    let mut rows = Vec::new();
    if !metadata.producer.is_empty() {
        rows.push(vec!["producer".into(), shortened(&metadata.producer)]);
    }
    for (key, value) in &metadata.properties {
        rows.push(vec![key.clone(), shortened(value)]);
    }
    if rows.is_empty() { String::new() } else { format!("Metadata:\n{}", output::table(&rows, 2)) }
}

fn metadata_json(metadata: &Metadata) -> Value {
    json!({
        "producer": metadata.producer,
        "domain": metadata.domain,
        "version": metadata.version,
        "documentation": metadata.documentation,
        "graph_name": metadata.graph_name,
        "graph_documentation": metadata.graph_documentation,
        "properties": Value::from_iter(metadata.properties.iter().cloned()),
    })
}

fn plan_text(plan: &Report) -> String {
    let row = |title: &str, figure: String| vec![title.into(), figure];
    let mut rows = vec![
        row("instructions", plan.instructions.to_string()),
        row("kernels", plan.steps.len().to_string()),
        row("segments", plan.segments.to_string()),
        row("lanes", plan.lanes.to_string()),
        row("arena", bytes_text(plan.arena_bytes)),
        row("peak of live bytes", bytes_text(plan.lower_bound_bytes)),
        row("outside the arena", bytes_text(plan.pooled_bytes)),
    ];
    let on_host = plan.steps.iter().filter(|step| step.place == Place::Cpu).count();
    if on_host < plan.steps.len() {
        let copies = plan.steps.iter().filter(|step| matches!(step.operation, "upload" | "download")).count();
        rows.push(row("kernels on the host", on_host.to_string()));
        rows.push(row("copies between places", copies.to_string()));
    }
    format!("Plan:\n{}", output::table(&rows, 1))
}

fn weights_text(weights: &[Weight]) -> String {
    let row = |weight: &Weight| {
        let node = weight.sources.first().map(ToString::to_string).unwrap_or_default();
        vec![weight.ty.to_string(), node, bytes_text(weight.bytes)]
    };
    output::table(&Vec::from_iter(weights.iter().map(row)), 2)
}

fn weight_json(weight: &Weight) -> Value {
    json!({
        "type": weight.ty.dtype().name(),
        "shape": weight.ty.dims(),
        "bytes": weight.bytes,
        "node": weight.sources.first().map(|source| source.name()),
    })
}

fn steps_text(steps: &[Step]) -> String {
    let mut rows = vec![["operation", "result", "node", "place", "lane", "waits for"].map(String::from).to_vec()];
    for step in steps {
        let waits: Vec<String> = step.waits.iter().map(usize::to_string).collect();
        rows.push(vec![
            step.operation.into(),
            result_text(step),
            node_name(step).into(),
            step.place.to_string(),
            step.lane.to_string(),
            waits.join(", "),
        ]);
    }
    format!("Kernels:\n{}", output::table(&rows, 3))
}

fn plan_json(plan: &Report, with_steps: bool) -> Value {
    let mut report = json!({
        "instructions": plan.instructions,
        "kernels": plan.steps.len(),
        "reference_kernels": plan.steps.iter().filter(|step| step.is_reference).count(),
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
                "is_reference": step.is_reference,
                "chunks": step.chunks,
                "place": step.place.to_string(),
                "lane": step.lane,
                "waits": step.waits,
            })
        });
        report["steps"] = steps.collect();
    }
    report
}
