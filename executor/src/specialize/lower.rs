//! Walks a segment with known shapes: evaluates its shape arithmetic, resolves its views, and prepares its kernels.
//!
//! Three things save copies. A view is only other strides over its operand's bytes, if all its readers take those. The
//! parts of a [concatenation](concat) are offered to the collector as lying inside its result, so that their producers write them
//! there. And a kernel that can work in place offers its operand's buffer for its result. Large element-wise nodes may also
//! [share one kernel](blend), an [append] writes only its new rows, and what [repeats] an earlier node is not computed again.

mod append;
mod blend;
mod concat;
mod repeats;

use std::ops::Range;
use std::sync::Arc;

use index_vec::IndexVec;
use indexmap::IndexMap;
use oarlock_gc::BufferId;
use oarlock_ir::{DType, Effects, Fact, InstructionId, Op, Type};
use oarlock_kernels::{self as kernels, Call, Kernel, Layout, Operand, Part, Request, Sizes, Window, Work};
use oarlock_scheduler::TaskId;
use smallvec::SmallVec;

use self::blend::Blend;
use self::repeats::Computed;
use super::lowered::{Holder, Lowered, NewStep, Site};
use super::plan::{BaseId, Detail, LaneId, Output};
use super::{Argument, Capacity, Planner, Setting, views};
use crate::Error;
use crate::compile::{Leaving, LocalId, Node, NodeId, Role, Segment};
use crate::front::custom;
use crate::front::tensor::Shaped;
use crate::hardware::{KernelSet, Side};
use crate::optimize::evaluate::HostBytes;
use crate::optimize::inference::Inference;
use crate::weights::Weights;

/// What is known of one of the segment's values.
struct Local {
    fact: Fact,
    /// Its type is the one that it is [stored in](Segment::halves).
    layout: Layout,
    /// `None` for a value that only the host knows, or that is never computed.
    site: Option<Site>,
    producer: Option<InstructionId>,
}

impl Local {
    fn shaped(&self) -> Shaped {
        Shaped { dtype: self.layout.dtype, shape: self.layout.shape.clone() }
    }
}

/// What has been made of a node, for its twin to use.
#[derive(Clone, Copy)]
struct LoweredNode {
    first_result: LocalId,
    /// Its step, if it has a kernel of its own.
    task: Option<TaskId>,
}

/// A kernel, and what reports say of it.
struct Prepared {
    kernel: Arc<dyn Kernel>,
    work: Work,
    result: Option<Type>,
}

/// A step that only marks the point at which an observer is shown its inputs.
struct Marker;

impl Kernel for Marker {
    fn run(&self, _: &Call<'_>) -> Result<(), kernels::Error> {
        Ok(())
    }
}

/// Its methods fail with a cause alone, to which [`lower`] adds the instruction.
struct Lowering<'a> {
    planner: &'a Planner,
    segment: &'a Segment,
    weights: &'a Weights,
    kernels: &'a dyn KernelSet,
    locals: IndexVec<LocalId, Local>,
    nodes: IndexVec<NodeId, LoweredNode>,
    /// The nodes that wait for their reader to take them in, by the value that it reads.
    put_off: IndexMap<LocalId, Blend<'a>>,
    /// One for each of the segment's appends.
    capacities: &'a [Capacity],
    /// What has been made of each leaving value that is the result of an append, by its position.
    caches: IndexMap<usize, Output>,
    /// The latest nodes that a later one might repeat.
    computed: Vec<Computed<'a>>,
    lowered: Lowered,
}

pub(super) fn lower(
    planner: &Planner,
    segment: &Segment,
    arguments: &[Argument<'_>],
    Setting { is_observed, capacities }: Setting<'_>,
) -> Result<Lowered, Error> {
    let mut lowering = Lowering {
        planner,
        segment,
        weights: &planner.weights[segment.side],
        kernels: planner.hardware.kernels(segment.side),
        locals: IndexVec::with_capacity(segment.accepts.len()),
        nodes: IndexVec::with_capacity(segment.nodes.len()),
        put_off: IndexMap::new(),
        capacities,
        caches: IndexMap::new(),
        computed: Vec::new(),
        lowered: Lowered::new(segment.side, is_observed, planner.hardware.machine.threads(), segment.kernels().count()),
    };
    let failure = |id, cause| Error::in_instruction(planner.program.instruction(id), cause);
    lowering.add_arguments(arguments);
    lowering.add_constants();
    for node in &segment.nodes {
        lowering.lower_node(node).map_err(|cause| failure(node.instruction, cause))?;
    }
    for (position, leaving) in segment.leaving.iter().enumerate() {
        if let Some(cache) = lowering.caches.swap_remove(&position) {
            lowering.lowered.outputs.push(cache);
            continue;
        }
        let producer = lowering.locals[leaving.local].producer.expect("only results leave");
        let base = lowering.base_of_leaving(position);
        lowering.add_output(leaving, base, producer).map_err(|cause| failure(producer, cause))?;
    }
    Ok(lowering.lowered)
}

impl<'a> Lowering<'a> {
    fn base_of_leaving(&self, position: usize) -> BaseId {
        BaseId::FIRST_VALUE + self.segment.entering.len() + position
    }

    fn add_arguments(&mut self, arguments: &[Argument<'_>]) {
        for (position, (entering, argument)) in self.segment.entering.iter().zip(arguments).enumerate() {
            let layout = Layout::dense(argument.shaped.dtype, &argument.shaped.shape);
            let ty = layout.ty();
            let fact = if entering.is_guarded { Fact::from_bytes(ty, argument.host_bytes) } else { ty.into() };
            let site =
                Site { holder: Holder::Base(BaseId::FIRST_VALUE + position), offset: 0, length: layout.extent() };
            if self.segment.side == Side::Device {
                self.lowered.entering_bytes.push(if entering.is_read { site.length } else { 0 });
            }
            self.locals.push(Local { fact, layout, site: Some(site), producer: None });
        }
    }

    fn add_constants(&mut self) {
        for constant in &self.segment.constants {
            // Without some outputs, what only infers shapes may fall in a segment of the other side.
            let long_size = self.planner.weights.iter().find_map(|weights| weights.long_size(constant.value));
            let fact = long_size.unwrap_or(self.planner.program.fact(constant.value));
            let layout = Layout::of(fact.ty()).expect("a constant's shape is known");
            let site = self.weights.plain(constant.value).map(Site::absolute);
            self.locals.push(Local { fact: fact.clone(), layout, site, producer: None });
        }
    }

    fn lower_node(&mut self, node: &'a Node) -> Result<(), String> {
        let instruction = self.planner.program.instruction(node.instruction);
        let op = instruction.op();
        let first_result = self.locals.next_idx();
        let twin = self.usable_twin(node, op);
        match twin {
            None if node.is_append => self.lower_append(node, op)?,
            Some(twin) => {
                self.copy_results(node, op, twin.first_result..twin.first_result + instruction.results().len())
            }
            None => self.infer_results(node, op)?,
        }

        let mut task = None;
        let has_elements = self.locals[first_result..].iter().any(|result| result.layout.count() > 0);
        if node.role == Role::Kernel && !node.is_append && (has_elements || op.effects().must_run()) {
            if op.is_view() || self.is_cast_in_name_only(node, op, first_result) {
                self.lower_view(node, op, first_result)?;
            } else if let Some(site) = self.find_repeated(node, op, first_result) {
                self.locals[first_result].site = Some(site);
            } else if let Op::Concat { axis } = *op {
                self.lower_concat(node, axis, first_result)?;
            } else if !self.blend(node, op, first_result)? {
                task = Some(self.lower_kernel(node, op, first_result, twin.and_then(|twin| twin.task))?);
            }
        }
        self.nodes.push(LoweredNode { first_result, task });
        if self.lowered.is_observed && node.role != Role::ShapeOnly {
            self.show_results(node, first_result)?;
        }
        Ok(())
    }

    /// Whether a node is a cast between 16 bits and an `f32` that is stored in those.
    fn is_cast_in_name_only(&self, node: &Node, op: &Op, result: LocalId) -> bool {
        let stored = |value: LocalId| self.locals[value].layout.dtype;
        let is_narrowed = |value: LocalId| self.segment.half_type(value).is_some();
        matches!(op, Op::Cast(_))
            && (is_narrowed(node.operands[0]) || is_narrowed(result))
            && stored(node.operands[0]) == stored(result)
    }

    fn operand_facts(&self, node: &Node) -> SmallVec<[&Fact; 4]> {
        node.operands.iter().map(|&operand| &self.locals[operand].fact).collect()
    }

    /// The results of the latest node, which start at `first`.
    fn results(&self, first: LocalId) -> impl Iterator<Item = LocalId> + use<> {
        (first.index()..self.locals.len()).map(LocalId::new)
    }

    fn result_layouts(&self, first: LocalId) -> SmallVec<[Layout; 1]> {
        self.locals[first..].iter().map(|result| result.layout.clone()).collect()
    }

    /// What was made of the node's twin, if that had the same layouts, sizes and packing.
    fn usable_twin(&self, node: &Node, op: &Op) -> Option<LoweredNode> {
        let id = node.twin?;
        let twin = &self.segment.nodes[id];
        for (position, (&ours, &theirs)) in node.operands.iter().zip(&twin.operands).enumerate() {
            let ours = &self.locals[ours];
            let theirs = &self.locals[theirs];
            if ours.layout != theirs.layout || (node.role.reads_early(op, position) && ours.fact != theirs.fact) {
                return None;
            }
        }
        // A kernel that converts halves has one result, and the results of a view follow its operand.
        if self.segment.half_type(self.locals.next_idx()) != self.segment.half_type(self.nodes[id].first_result) {
            return None;
        }
        let packing =
            |node: &Node| self.weights.packed(node.instruction).map(|packed| (packed.operand, packed.packing));
        if packing(node) == packing(twin) { Some(self.nodes[id]) } else { None }
    }

    /// Gives a node results like its twin's.
    fn copy_results(&mut self, node: &Node, op: &Op, twins: Range<LocalId>) {
        for twin in twins.start.index()..twins.end.index() {
            let Local { fact, layout, .. } = &self.locals[LocalId::new(twin)];
            let fact = if node.role == Role::ShapeArithmetic { fact.clone() } else { fact.ty().clone().into() };
            // The twin's view may have been left as strides. This one has other readers, so it starts out dense.
            let may_be_strided = op.is_view() || matches!(op, Op::Cast(_));
            let layout = if may_be_strided { Layout::dense(layout.dtype, &layout.shape) } else { layout.clone() };
            self.locals.push(Local { fact, layout, site: None, producer: Some(node.instruction) });
        }
    }

    fn infer_results(&mut self, node: &Node, op: &Op) -> Result<(), String> {
        let inference = Inference { machine: &self.planner.hardware.machine };
        let operands = self.operand_facts(node);
        let mut results = inference.apply_rule(op, &operands)?;
        if node.role == Role::ShapeArithmetic {
            inference.evaluate(op, &operands, &mut results)?;
        }
        drop(operands);
        if op.custom().is_some() {
            self.check_user_results(node, &results)?;
        }
        for fact in results {
            let mut layout =
                Layout::of(fact.ty()).ok_or_else(|| format!("its result, {}, cannot be sized", fact.ty()))?;
            layout.dtype = self.segment.half_type(self.locals.next_idx()).unwrap_or(layout.dtype);
            self.locals.push(Local { fact, layout, site: None, producer: Some(node.instruction) });
        }
        Ok(())
    }

    /// All that follows was compiled for what a user's shape rule said at load, so it must not say otherwise now.
    fn check_user_results(&self, node: &Node, results: &[Fact]) -> Result<(), String> {
        let program = &self.planner.program;
        let promised = program.instruction(node.instruction).results().iter().map(|&result| program.ty(result));
        if promised.len() == results.len() && promised.clone().zip(results).all(|(ty, fact)| ty.covers(fact.ty())) {
            return Ok(());
        }
        let promised: Vec<_> = promised.map(Type::to_string).collect();
        let given: Vec<_> = results.iter().map(|fact| fact.ty().to_string()).collect();
        Err(format!("its shape rule gives [{}], but gave [{}] at load", given.join(", "), promised.join(", ")))
    }

    /// Where a kernel can read a value. One that only the host knows becomes a literal of the plan.
    fn site(&mut self, id: LocalId) -> Result<Site, String> {
        let local = &mut self.locals[id];
        if local.layout.count() == 0 {
            return Ok(Site::NOWHERE);
        }
        if let Some(site) = local.site {
            return Ok(site);
        }
        let bytes = local.fact.to_bytes().ok_or("a size is not known before the run")?;
        Ok(*local.site.insert(self.lowered.add_literal(&bytes)))
    }

    /// Gives a result a dense buffer of its own.
    fn allocate(&mut self, id: LocalId) -> Site {
        let local = &mut self.locals[id];
        *local.site.insert(self.lowered.add_buffer(local.layout.extent(), local.layout.dtype.size()))
    }

    /// The buffer that a value fills exactly, if there is one.
    fn whole_buffer(&self, id: LocalId) -> Option<BufferId> {
        let Local { layout, site, .. } = &self.locals[id];
        let buffer = site.as_ref()?.buffer()?;
        let is_whole = layout.is_dense() && layout.extent() == self.lowered.buffer_infos[buffer].byte_count;
        if is_whole { Some(buffer) } else { None }
    }

    fn add_step(&mut self, id: InstructionId, prepared: Prepared, inputs: &[Site], outputs: &[Site]) -> TaskId {
        let instruction = self.planner.program.instruction(id);
        let Prepared { kernel, work, result } = prepared;
        self.lowered.add_step(NewStep {
            kernel,
            inputs,
            outputs,
            detail: Detail { instruction: id, work, result, lane: LaneId::MAIN, shown: None, blended: Box::default() },
            is_ordered: instruction.effects().contains(Effects::ORDERED),
            call: instruction.op().custom(),
        })
    }

    fn prepare_copy(
        &self,
        parts: impl IntoIterator<Item = Part>,
        target: &Layout,
        work: Work,
    ) -> Result<Prepared, String> {
        let kernel = self.kernels.copy(&mut parts.into_iter(), target).map_err(|cause| cause.0)?;
        Ok(Prepared { kernel: kernel.into(), work, result: Some(target.ty()) })
    }

    /// Adds a step that copies a window of `source` to a new buffer, densely.
    fn copy_window(&mut self, id: InstructionId, source: Site, window: Window, dtype: DType) -> Result<Site, String> {
        let layout = Layout::dense(dtype, &window.axes.iter().map(|&(length, _)| length).collect::<Sizes>());
        let target = self.lowered.add_buffer(layout.extent(), dtype.size());
        let copy =
            self.prepare_copy([Part { input: 0, source: window, offset: 0 }], &layout, Work::of_copy(&layout))?;
        self.add_step(id, copy, &[source], &[target]);
        Ok(target)
    }

    /// Adds a step that copies all of a value to a new buffer, densely. The value itself stays where it is.
    fn copy_value(&mut self, id: InstructionId, value: LocalId) -> Result<Site, String> {
        let source = self.site(value)?;
        let layout = &self.locals[value].layout;
        self.copy_window(id, source, layout.into(), layout.dtype)
    }

    fn lower_view(&mut self, node: &Node, op: &Op, first_result: LocalId) -> Result<(), String> {
        let operand = node.operands[0];
        let source = self.site(operand)?;
        let dense_results = self.result_layouts(first_result);
        let windows = views::windows(op, &self.operand_facts(node), &self.locals[operand].layout, &dense_results);
        let Some(windows) = windows.map_err(|cause| cause.to_string())? else {
            self.locals[first_result].site = Some(self.copy_value(node.instruction, operand)?);
            return Ok(());
        };
        for ((result, window), dense) in self.results(first_result).zip(windows).zip(&dense_results) {
            if dense.count() == 0 {
                continue;
            }
            let site = match views::forward_layout(&window, dense) {
                Some(layout) if self.segment.accepts[result].allows(&layout) => {
                    let offset = source.offset + window.start * dense.dtype.size();
                    let site = Site { holder: source.holder, offset, length: layout.extent() };
                    self.locals[result].layout = layout;
                    site
                }
                _ => self.copy_window(node.instruction, source, window, dense.dtype)?,
            };
            self.locals[result].site = Some(site);
        }
        Ok(())
    }

    /// Adds the node's step. `twin` is an earlier step whose kernel suits it.
    fn lower_kernel(
        &mut self,
        node: &Node,
        op: &Op,
        first_result: LocalId,
        twin: Option<TaskId>,
    ) -> Result<TaskId, String> {
        let packed = self.weights.packed(node.instruction);
        let mut inputs = SmallVec::<[Site; 4]>::new();
        for (position, &operand) in node.operands.iter().enumerate() {
            inputs.push(match packed {
                Some(packed) if packed.holds(position) => Site::absolute(packed.bytes),
                _ if op.reads_as_size(position) => Site::NOWHERE,
                _ => self.site(operand)?,
            });
        }
        let outputs: SmallVec<[Site; 1]> = self.results(first_result).map(|result| self.allocate(result)).collect();
        let prepared = match twin {
            Some(twin) => {
                let Detail { work, result, .. } = &self.lowered.details[twin];
                Prepared { kernel: self.lowered.steps[twin].kernel.clone(), work: *work, result: result.clone() }
            }
            None => self.prepare(node, op, first_result)?,
        };

        let overwritable = self.overwritable_buffers(node, &*prepared.kernel, &inputs, first_result);
        let task = self.add_step(node.instruction, prepared, &inputs, &outputs);
        if let Some(output) = outputs.first().and_then(Site::buffer) {
            for input in overwritable {
                self.lowered.buffers.offer_in_place(task, input, output);
            }
        }
        Ok(task)
    }

    fn prepare(&self, node: &Node, op: &Op, first_result: LocalId) -> Result<Prepared, String> {
        let results = self.result_layouts(first_result);
        let operands = node.operands.iter().map(|&operand| &self.locals[operand]);
        let operands: SmallVec<[_; 4]> =
            operands.map(|local| Operand { layout: &local.layout, fact: &local.fact }).collect();
        let request = Request { op, operands: &operands, results: &results };
        let kernel: Arc<dyn Kernel> = if let Op::Custom(call) = op {
            Arc::new(custom::Adapter::new(call, operands.iter().map(|operand| operand.layout), &results))
        } else {
            let packing = self.weights.packed(node.instruction).map(|packed| packed.packing);
            self.kernels.prepare(&request, packing).map_err(|cause| cause.0)?.into()
        };
        Ok(Prepared { kernel, work: Work::of(&request), result: results.first().map(Layout::ty) })
    }

    /// The buffers whose place a kernel's first result could take. Every operand that lies in such a buffer is all of
    /// it, has as many elements as the result, and may be overwritten.
    fn overwritable_buffers(
        &self,
        node: &Node,
        kernel: &dyn Kernel,
        inputs: &[Site],
        result: LocalId,
    ) -> SmallVec<[BufferId; 2]> {
        let can_overwrite = |position: usize| {
            let operand = node.operands[position];
            kernel.works_in_place(position)
                && self.whole_buffer(operand).is_some()
                && self.locals[operand].layout.count() == self.locals[result].layout.count()
        };
        let mut buffers = SmallVec::new();
        for (position, input) in inputs.iter().enumerate() {
            if kernel.works_in_place(position)
                && let Some(buffer) = input.buffer()
                && (0..inputs.len()).all(|other| inputs[other].buffer() != Some(buffer) || can_overwrite(other))
            {
                buffers.push(buffer);
            }
        }
        buffers
    }

    /// Adds the step at which an observer sees a node's results. A view is copied for the observer alone, so that kernels
    /// read what they always do.
    fn show_results(&mut self, node: &Node, first_result: LocalId) -> Result<(), String> {
        let mut sites = Vec::new();
        for result in self.results(first_result) {
            let is_dense = self.locals[result].layout.is_dense();
            sites.push(if is_dense { self.site(result)? } else { self.copy_value(node.instruction, result)? });
        }
        let marker = Prepared { kernel: Arc::new(Marker), work: Work::default(), result: None };
        let task = self.add_step(node.instruction, marker, &sites, &[]);
        self.lowered.details[task].shown = Some(self.locals[first_result..].iter().map(Local::shaped).collect());
        Ok(())
    }

    fn add_output(&mut self, leaving: &Leaving, base: BaseId, producer: InstructionId) -> Result<(), String> {
        let local = &self.locals[leaving.local];
        let mut output = Output { shaped: local.shaped(), byte_count: 0, known: None };
        if leaving.with_elements && output.shaped.byte_count() > 0 {
            if self.segment.side == Side::Device && local.fact.is_known() {
                output.known = Some(HostBytes::of(&local.fact)?);
            } else {
                output.byte_count = output.shaped.byte_count();
                self.move_out_of_arena(leaving.local, base, producer)?;
            }
        }
        self.lowered.outputs.push(output);
        Ok(())
    }

    /// Makes a value lie at `base`, with no copy if it fills a buffer that is free to move.
    fn move_out_of_arena(&mut self, value: LocalId, base: BaseId, producer: InstructionId) -> Result<(), String> {
        if let Some(buffer) = self.whole_buffer(value)
            && self.lowered.make_external(buffer, base)
        {
            return Ok(());
        }
        let copy = self.copy_value(producer, value)?.buffer().expect("a copy has a buffer");
        assert!(self.lowered.make_external(copy, base), "a new buffer is free to move");
        Ok(())
    }
}
