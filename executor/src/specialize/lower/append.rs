//! Lowers an append to a cache, whose old rows are in its result's place before the plan starts.
//!
//! The result is a buffer outside the arena, with the strides of the cache's capacity. Its one step reads that buffer as well as
//! writing it. The collector thus knows that it has contents from before the run, and puts nothing else in it.

use oarlock_ir::{DType, Fact, Op, Type};
use oarlock_kernels::{InPlaceAppend, Layout, Part, Work};
use smallvec::SmallVec;

use super::{Local, Lowering, Prepared};
use crate::compile::{APPEND_CACHE, APPEND_POSITIONS, APPEND_ROWS, Node, Placing, SegmentAppend};
use crate::optimize::inference::Inference;
use crate::specialize::Capacity;
use crate::specialize::lowered::Site;
use crate::specialize::plan::{Output, PlannedAppend};

/// The kernel that writes an append's new rows.
struct RowStep {
    prepared: Prepared,
    inputs: SmallVec<[Site; 2]>,
}

impl Lowering<'_> {
    pub(super) fn lower_append(&mut self, node: &Node, op: &Op) -> Result<(), String> {
        let number = self.lowered.appends.len();
        let append = &self.segment.appends[number];
        let result = self.locals.next_idx();
        match &append.placing {
            Some(placing) if placing.is_elastic => self.infer_elastic_result(node, op, append, placing)?,
            _ => self.infer_results(node, op)?,
        }
        let Layout { dtype, shape, .. } = self.locals[result].layout.clone();
        let mut whole = shape.clone();
        whole[append.axis] = match self.capacities[number] {
            Capacity::Exact => shape[append.axis],
            Capacity::Given(capacity) => capacity,
            Capacity::Growing(capacity) => self.planner.capacity_for(capacity, &shape, append.axis, dtype.size()),
        };
        let whole = Layout::dense(dtype, &whole);
        let length_of = |operand: usize| self.locals[node.operands[operand]].layout.shape[append.axis];
        let held = length_of(APPEND_CACHE);
        let rows = if append.placing.is_some() { length_of(APPEND_ROWS) } else { shape[append.axis] - held };
        self.lowered.appends.push(PlannedAppend { capacity: whole.shape[append.axis], rows });
        let output = Output { shaped: self.locals[result].shaped(), byte_count: whole.extent(), known: None };
        self.caches.insert(append.leaving, output);
        if shape.contains(&0) {
            return Ok(());
        }

        let target = self.lowered.add_buffer(whole.extent(), dtype.size());
        let buffer = target.buffer().expect("a new buffer has an id");
        assert!(
            self.lowered.make_external(buffer, self.base_of_leaving(append.leaving)),
            "a new buffer is free to move"
        );
        let RowStep { prepared, inputs } = match &append.placing {
            Some(placing) => self.prepare_placed_rows(node, append.axis, placing, &whole)?,
            None => self.prepare_following_rows(node, append.axis, &whole)?,
        };
        let task = self.add_step(node.instruction, prepared, &inputs, &[target]);
        self.lowered.buffers.read(task, buffer);

        let strided = Layout { dtype, shape, strides: whole.strides };
        let site = Site { length: strided.extent(), ..target };
        self.locals[result].site = Some(if strided.is_dense() {
            site
        } else if self.segment.accepts[result].allows(&strided) {
            self.locals[result].layout = strided;
            site
        } else {
            self.copy_window(node.instruction, site, (&strided).into(), dtype)?
        });
        Ok(())
    }

    /// Adds a result that is as long as its memory. Keys and values must agree on that, so it is the least capacity of the
    /// caches whose rows end in the same place.
    fn infer_elastic_result(
        &mut self,
        node: &Node,
        op: &Op,
        append: &SegmentAppend,
        placing: &Placing,
    ) -> Result<(), String> {
        let capacity_if_alike = |(other, capacity): (&SegmentAppend, &Capacity)| match (&other.placing, capacity) {
            (Some(other), &Capacity::Given(capacity)) if other.positions == placing.positions => Some(capacity),
            _ => None,
        };
        let least = self.segment.appends.iter().zip(self.capacities).filter_map(capacity_if_alike).min();
        let mut past = self.locals[node.operands[APPEND_CACHE]].shaped();
        past.shape[append.axis] = least.expect("an elastic append is given its capacity");

        let cache = Fact::from(Type::fixed(past.dtype, &past.shape));
        let no_longer = Fact::from_bytes(Type::fixed(DType::I64, &[]), &0_i64.to_ne_bytes());
        let fact = |operand: usize| &self.locals[node.operands[operand]].fact;
        let operands = [&cache, fact(APPEND_ROWS), fact(APPEND_POSITIONS), &no_longer];
        Inference { machine: &self.planner.hardware.machine }.apply_rule(op, &operands)?;
        let layout = Layout::dense(past.dtype, &past.shape);
        self.locals.push(Local { fact: cache, layout, site: None, producer: Some(node.instruction) });
        Ok(())
    }

    /// The step of an `append`, whose rows go where its positions say.
    fn prepare_placed_rows(
        &mut self,
        node: &Node,
        axis: usize,
        placing: &Placing,
        whole: &Layout,
    ) -> Result<RowStep, String> {
        let [rows, positions] = [APPEND_ROWS, APPEND_POSITIONS].map(|operand| node.operands[operand]);
        let inputs = [self.site(rows)?, self.site(positions)?].into();
        let rows = &self.locals[rows].layout;
        let positions = self.locals[positions].layout.count();
        let append = InPlaceAppend { cache: whole, rows, positions, axis, ends: placing.ends };
        let kernel = self.kernels.append_in_place(&append).map_err(|cause| cause.0)?;
        Ok(RowStep {
            prepared: Prepared { kernel: kernel.into(), work: Work::of_copy(rows), result: Some(whole.ty()) },
            inputs,
        })
    }

    /// The step of a `concat`, whose other parts follow the old rows.
    fn prepare_following_rows(&mut self, node: &Node, axis: usize, whole: &Layout) -> Result<RowStep, String> {
        let mut inputs = SmallVec::new();
        let mut parts = Vec::new();
        let mut work = Work::default();
        let mut start = self.locals[node.operands[APPEND_CACHE]].layout.shape[axis];
        for (input, &operand) in node.operands[1..].iter().enumerate() {
            inputs.push(self.site(operand)?);
            let source = &self.locals[operand].layout;
            parts.push(Part { input, source: source.into(), offset: start * whole.strides[axis] });
            work.bytes = work.bytes.saturating_add(Work::of_copy(source).bytes);
            start += source.shape[axis];
        }
        Ok(RowStep { prepared: self.prepare_copy(parts, whole, work)?, inputs })
    }
}
