//! Walks a segment with known shapes: evaluates its shape arithmetic, resolves its views, and prepares its kernels.

use std::sync::Arc;

use oarlock_gc::BufferId;
use oarlock_ir::{Effects, Fact, InstructionId, Op, Type, geometry};
use oarlock_kernels::{self as kernels, Call, Kernel, Layout, Operand, Part, Request, Window, Work};
use smallvec::SmallVec;

use super::lowered::{Holder, Lowered, Site};
use super::{Detail, Shaped, base, views};
use crate::Error;
use crate::compile::accelerator::Side;
use crate::compile::{Node, Role, Segment};
use crate::front::custom;
use crate::optimize::evaluate::{self, HostBytes};
use crate::run::Held;
use crate::run::compiled::Compiled;
use crate::weights::Weights;

struct State {
    fact: Fact,
    layout: Layout,
    /// `None` for a value that only the host knows, or that is never computed.
    site: Option<Site>,
    producer: Option<InstructionId>,
}

struct Lowering<'a> {
    compiled: &'a Compiled,
    weights: &'a Weights,
    segment: &'a Segment,
    observed: bool,
    states: Vec<State>,
    /// For each node so far: its first result, and its step if it has a kernel of its own.
    prepared: Vec<(usize, Option<usize>)>,
    out: Lowered,
}

/// A step that only marks a point in the plan.
struct Marker;

impl Kernel for Marker {
    fn run(&self, _: &Call<'_>) -> Result<(), kernels::Error> {
        Ok(())
    }
}

fn dense(fact: &Fact) -> Result<Layout, String> {
    Layout::of(fact.ty()).ok_or_else(|| format!("its result, {}, cannot be sized", fact.ty()))
}

fn shaped(layout: &Layout) -> Shaped {
    Shaped { dtype: layout.dtype, shape: layout.shape.clone() }
}

pub fn lower(compiled: &Compiled, segment: &Segment, entering: &[&Held], observed: bool) -> Result<Lowered, Error> {
    let (program, mut states) = (&compiled.program, Vec::with_capacity(segment.accepts.len()));
    let weights = &compiled.memory(segment.side).weights;
    for (position, (declared, value)) in segment.entering.iter().zip(entering).enumerate() {
        let layout = Layout::dense(value.shaped.dtype, &value.shaped.shape);
        let fact = if declared.guarded { Fact::from_bytes(layout.ty(), value.as_slice()) } else { layout.ty().into() };
        let site = Site { holder: Holder::Base(base::FIRST_VALUE + position), offset: 0, length: layout.extent() };
        states.push(State { fact, layout, site: Some(site), producer: None });
    }
    for &(value, _) in &segment.constants {
        let fact = weights.size_fact(value).unwrap_or(program.fact(value)).clone();
        let layout = Layout::of(fact.ty()).expect("a constant's shape is known");
        states.push(State { fact, layout, site: weights.plain(value).map(Site::absolute), producer: None });
    }
    let kernels = segment.nodes.iter().filter(|node| node.role == Role::Kernel).count();
    let mut lowering = Lowering {
        compiled,
        weights,
        segment,
        observed,
        states,
        prepared: Vec::with_capacity(segment.nodes.len()),
        out: Lowered::with_capacity(kernels),
    };
    if segment.side == Side::Device {
        let bytes = segment
            .entering
            .iter()
            .zip(entering)
            .map(|(declared, value)| usize::from(declared.read) * value.shaped.byte_count());
        lowering.out.entering.extend(bytes);
    }
    let failed = |id, cause| Error::in_instruction(program.instruction(id), cause);
    for node in &segment.nodes {
        lowering.lower_node(node).map_err(|cause| failed(node.instruction, cause))?;
    }
    for (position, leaving) in segment.leaving.iter().enumerate() {
        let State { layout, producer, fact, .. } = &lowering.states[leaving.local];
        let (value, producer) = (shaped(layout), producer.expect("only results leave"));
        let mut bytes = if leaving.with_elements { value.byte_count() } else { 0 };
        if bytes > 0 && segment.side == Side::Device && fact.is_known() {
            lowering.out.early.push((position, HostBytes::of(fact).map_err(|cause| failed(producer, cause))?));
            bytes = 0;
        }
        if bytes > 0 {
            let base = base::FIRST_VALUE + entering.len() + position;
            lowering.send_out(leaving.local, base, producer).map_err(|cause| failed(producer, cause))?;
        }
        lowering.out.leaving.push((value, bytes));
    }
    Ok(lowering.out)
}

impl Lowering<'_> {
    fn facts(&self, node: &Node) -> SmallVec<[&Fact; 4]> {
        node.operands.iter().map(|&local| &self.states[local].fact).collect()
    }

    /// What was prepared for the node's twin, if that had the same layouts and sizes.
    fn reusable(&self, node: &Node, op: &Op) -> Option<(usize, Option<usize>)> {
        let twin = &self.segment.nodes[node.twin?];
        let packing =
            |node: &Node| self.weights.packed(node.instruction).map(|(packed, _)| (packed.operand, packed.packing));
        let is_alike = |(position, (&ours, &theirs)): (usize, (&usize, &usize))| {
            let (ours, theirs) = (&self.states[ours], &self.states[theirs]);
            ours.layout == theirs.layout && (!node.role.reads_early(op, position) || ours.fact == theirs.fact)
        };
        let is_same =
            node.operands.iter().zip(&twin.operands).enumerate().all(is_alike) && packing(node) == packing(twin);
        is_same.then_some(self.prepared[node.twin?])
    }

    fn infer(&mut self, node: &Node, op: &Op) -> Result<(), String> {
        let (compiled, facts) = (self.compiled, self.facts(node));
        let mut results: SmallVec<[Fact; 1]> = match op {
            Op::Custom(call) => custom::infer(&*compiled.options.kernels[&call.name], call, &facts)?.into(),
            _ => oarlock_ir::infer(op, &facts).map_err(|cause| cause.to_string())?.collect(),
        };
        if node.role == Role::Host && !results.iter().all(Fact::is_known) {
            evaluate::on_facts(&compiled.machine, op, &facts, &mut results)?;
        }
        drop(facts);
        for fact in results {
            self.states.push(State { layout: dense(&fact)?, fact, site: None, producer: Some(node.instruction) });
        }
        Ok(())
    }

    fn lower_node(&mut self, node: &Node) -> Result<(), String> {
        let (instruction, first) = (self.compiled.program.instruction(node.instruction), self.states.len());
        let (op, mut step) = (instruction.op(), None);
        let twin = self.reusable(node, op);
        match twin {
            Some((theirs, _)) => {
                for local in theirs..theirs + instruction.results().len() {
                    let State { fact, layout, .. } = &self.states[local];
                    let fact = if node.role == Role::Host { fact.clone() } else { fact.ty().clone().into() };
                    let layout = if op.is_view() { Layout::dense(layout.dtype, &layout.shape) } else { layout.clone() };
                    self.states.push(State { fact, layout, site: None, producer: Some(node.instruction) });
                }
            }
            None => self.infer(node, op)?,
        }
        let has_effect = op.effects().contains(Effects::ORDERED);
        match op {
            _ if node.role != Role::Kernel => {}
            _ if !has_effect && self.states[first..].iter().all(|state| state.layout.count() == 0) => {}
            _ if op.is_view() => self.lower_view(node, op, first)?,
            Op::Concat { axis } => self.lower_concat(node, *axis, first)?,
            _ => step = Some(self.lower_kernel(node, op, first, twin.and_then(|(_, step)| step))?),
        }
        self.prepared.push((first, step));
        if self.observed && node.role != Role::ShapeOnly {
            let sites = (first..self.states.len())
                .map(|local| self.dense_site(local, node.instruction))
                .collect::<Result<Vec<_>, _>>()?;
            let shown = self.states[first..].iter().map(|state| shaped(&state.layout)).collect();
            self.push_step(node.instruction, Arc::new(Marker), &sites, &[], Work::default(), None).shown = Some(shown);
        }
        Ok(())
    }

    /// Where a kernel can read a value.
    fn site(&mut self, local: usize) -> Result<Site, String> {
        let state = &mut self.states[local];
        if state.layout.count() == 0 {
            return Ok(Site::NOWHERE);
        }
        if state.site.is_none() {
            let bytes = state.fact.to_bytes().ok_or("a size is not known before the run")?;
            state.site = Some(self.out.hold(&bytes));
        }
        Ok(state.site.unwrap_or(Site::NOWHERE))
    }

    /// The same in row-major order. A view is copied for this reader alone, so that others see what they always do.
    fn dense_site(&mut self, local: usize, reader: InstructionId) -> Result<Site, String> {
        let (site, layout) = (self.site(local)?, &self.states[local].layout);
        if layout.is_dense() { Ok(site) } else { self.push_copy(reader, site, layout.into(), layout.dtype) }
    }

    /// Gives a result a dense buffer of its own.
    fn allocate(&mut self, local: usize) -> Site {
        let layout = &self.states[local].layout;
        let site = self.out.add_buffer(layout.extent(), layout.dtype.size());
        *self.states[local].site.insert(site)
    }

    /// The buffer that a value fills exactly, if there is one.
    fn whole_buffer(&self, local: usize) -> Option<BufferId> {
        let State { layout, site, .. } = &self.states[local];
        site.as_ref()?.buffer().filter(|&buffer| layout.is_dense() && layout.extent() == self.out.extents[buffer].0)
    }

    fn push_step(
        &mut self,
        instruction: InstructionId,
        kernel: Arc<dyn Kernel>,
        inputs: &[Site],
        outputs: &[Site],
        work: Work,
        result: Option<Type>,
    ) -> &mut Detail {
        let ordered = self.compiled.program.instruction(instruction).effects().contains(Effects::ORDERED);
        let detail = Detail { instruction, work, result, lane: 0, shown: None, written: None };
        self.out.add_step(kernel, inputs, outputs, detail, ordered, self.compiled.machine.threads())
    }

    fn copy_kernel(&self, parts: impl IntoIterator<Item = Part>, target: &Layout) -> Result<Arc<dyn Kernel>, String> {
        Ok(match self.compiled.gpu(self.segment.side) {
            Some(gpu) => gpu.copy(parts, target).map_err(|cause| cause.0)?,
            None => kernels::copy(&self.compiled.machine, parts, target),
        }
        .into())
    }

    /// Copies a window of `source` to a new buffer, densely.
    fn push_copy(
        &mut self,
        instruction: InstructionId,
        source: Site,
        window: Window,
        dtype: oarlock_ir::DType,
    ) -> Result<Site, String> {
        let layout = Layout::dense(dtype, &window.axes.iter().map(|&(length, _)| length).collect::<kernels::Sizes>());
        let target = self.out.add_buffer(layout.extent(), dtype.size());
        let kernel = self.copy_kernel([Part { input: 0, source: window, offset: 0 }], &layout)?;
        self.push_step(instruction, kernel, &[source], &[target], Work::of_copy(&layout), Some(layout.ty()));
        Ok(target)
    }

    fn lower_view(&mut self, node: &Node, op: &Op, first: usize) -> Result<(), String> {
        let source = self.site(node.operands[0])?;
        let results: SmallVec<[Layout; 1]> = self.states[first..].iter().map(|state| state.layout.clone()).collect();
        let from = &self.states[node.operands[0]].layout;
        let (dtype, windows) = (from.dtype, views::windows(op, &self.facts(node), from, &results));
        let Some(windows) = windows.map_err(|cause| cause.to_string())? else {
            self.states[first].site = Some(self.push_copy(node.instruction, source, from.into(), dtype)?);
            return Ok(());
        };
        for ((local, window), dense) in (first..).zip(windows).zip(&results).filter(|(_, dense)| dense.count() > 0) {
            let accepts = self.segment.accepts[local];
            self.states[local].site =
                Some(match views::forward_layout(&window, dense).filter(|layout| accepts.allows(layout)) {
                    Some(layout) => {
                        let site = Site {
                            offset: source.offset + window.start * dtype.size(),
                            length: layout.extent(),
                            ..source
                        };
                        self.states[local].layout = layout;
                        site
                    }
                    None => self.push_copy(node.instruction, source, window, dtype)?,
                });
        }
        Ok(())
    }

    fn lower_concat(&mut self, node: &Node, axis: i64, result: usize) -> Result<(), String> {
        let (target, layout) = (self.allocate(result), self.states[result].layout.clone());
        let axis = geometry::axis(axis, layout.rank()).map_err(|cause| cause.to_string())?;
        // Only then is each part one run of the result's bytes, into which its producer can write.
        let whole = target.buffer().filter(|_| layout.shape[..axis].iter().all(|&length| length == 1));
        let (mut sites, mut parts, mut offset, mut work) = (Vec::new(), Vec::new(), 0, Work::default());
        for (input, &local) in node.operands.iter().enumerate() {
            sites.push(self.site(local)?);
            let (source, bytes) = (&self.states[local].layout, offset * layout.dtype.size());
            let offer = self.whole_buffer(local).zip(whole);
            if !offer.is_some_and(|(part, whole)| self.out.buffers.offer_inside(part, whole, bytes)) {
                parts.push(Part { input, source: source.into(), offset });
                work.bytes = work.bytes.saturating_add(Work::of_copy(source).bytes);
            }
            offset += source.shape[axis] * layout.strides[axis];
        }
        let bytes = |part: &Part| {
            let (start, count) = (part.offset, part.source.axes.iter().map(|&(length, _)| length).product::<usize>());
            start * layout.dtype.size()..(start + count) * layout.dtype.size()
        };
        let written = (whole.is_some() && self.segment.side == Side::Device).then(|| parts.iter().map(bytes).collect());
        let kernel = self.copy_kernel(parts, &layout)?;
        self.push_step(node.instruction, kernel, &sites, &[target], work, Some(layout.ty())).written = written;
        Ok(())
    }

    fn prepare(&self, node: &Node, op: &Op, first: usize) -> Result<(Arc<dyn Kernel>, Work), String> {
        let results: SmallVec<[Layout; 1]> = self.states[first..].iter().map(|state| state.layout.clone()).collect();
        let states = node.operands.iter().map(|&local| &self.states[local]);
        let operands: SmallVec<[Operand<'_>; 4]> =
            states.map(|state| Operand { layout: &state.layout, fact: &state.fact }).collect();
        let request = Request { op, operands: &operands, results: &results };
        let packing = self.weights.packed(node.instruction).map(|(packed, _)| packed.packing);
        let kernel = match (op, self.compiled.gpu(self.segment.side)) {
            (Op::Custom(call), _) => Box::new(custom::Adapter {
                kernel: self.compiled.options.kernels[&call.name].clone(),
                call: (**call).clone(),
                operands: operands.iter().map(|operand| operand.layout.clone()).collect(),
                results: results.to_vec(),
            }),
            (_, Some(gpu)) => gpu.prepare(&request).map_err(|cause| cause.0)?,
            (_, None) => kernels::prepare(&self.compiled.machine, &request, packing).map_err(|cause| cause.0)?,
        };
        Ok((kernel.into(), Work::of(&request)))
    }

    /// Gives the node's step. `twin` is an earlier step whose kernel suits it.
    fn lower_kernel(&mut self, node: &Node, op: &Op, first: usize, twin: Option<usize>) -> Result<usize, String> {
        let packed = self.weights.packed(node.instruction);
        let mut inputs = SmallVec::<[Site; 4]>::new();
        for (position, &local) in node.operands.iter().enumerate() {
            inputs.push(match packed {
                Some((packed, bytes)) if packed.operand == position => Site::absolute(bytes),
                _ if op.reads_as_size(position) => Site::NOWHERE,
                _ => self.site(local)?,
            });
        }
        let outputs: SmallVec<[Site; 1]> = (first..self.states.len()).map(|local| self.allocate(local)).collect();
        let (kernel, work) = match twin {
            Some(step) => (self.out.steps[step].kernel.clone(), self.out.details[step].work),
            None => self.prepare(node, op, first)?,
        };
        let task = self.out.steps.len();

        // The result can take a buffer's place if every operand that lies in it is all of it, and may be overwritten.
        let can_overwrite = |position: usize| {
            let local = node.operands[position];
            kernel.works_in_place(position)
                && self.whole_buffer(local).is_some()
                && self.states[local].layout.count() == self.states[first].layout.count()
        };
        let is_free =
            |buffer: &BufferId| (0..inputs.len()).filter(|&at| inputs[at].buffer() == Some(*buffer)).all(can_overwrite);
        let candidates = (0..inputs.len())
            .filter(|&position| kernel.works_in_place(position))
            .filter_map(|position| inputs[position].buffer());
        let offers: SmallVec<[BufferId; 2]> = candidates.filter(is_free).collect();
        let result = self.states.get(first).map(|state| state.fact.ty().clone());
        self.push_step(node.instruction, kernel, &inputs, &outputs, work, result);
        for (input, output) in offers.into_iter().filter_map(|input| Some((input, outputs.first()?.buffer()?))) {
            self.out.buffers.offer_in_place(task, input, output);
        }
        Ok(task)
    }

    /// Puts a value in a buffer of its own outside the arena, with no copy if it already fills one.
    fn send_out(&mut self, local: usize, base: usize, producer: InstructionId) -> Result<(), String> {
        let own = self.whole_buffer(local).filter(|&buffer| self.out.extents[buffer].1.is_none());
        let buffer = match own.filter(|&buffer| self.out.buffers.mark_external(buffer).is_ok()) {
            Some(buffer) => buffer,
            None => {
                let (source, layout) = (self.site(local)?, &self.states[local].layout);
                let copy = self.push_copy(producer, source, layout.into(), layout.dtype)?;
                let buffer = copy.buffer().expect("a copy has a buffer");
                self.out.buffers.mark_external(buffer).map_err(|cause| cause.to_string())?;
                buffer
            }
        };
        self.out.extents[buffer].1 = Some(base);
        self.out.tasks.set_bytes(buffer, 0);
        Ok(())
    }
}
