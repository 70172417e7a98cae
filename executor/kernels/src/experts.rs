//! What both kernels of `matmul_experts` need: the product of one expert, and where that expert's weights lie.

use oarlock_ir::{DType, Fact};
use smallvec::SmallVec;

use crate::{Bytes, Error, Kernel, Layout, Operand, Request};

/// The operands of one expert's product. There are at most four.
pub type Inputs = SmallVec<[Bytes; 4]>;

/// Where each expert's part of an operand lies, in bytes.
#[derive(Clone, Copy)]
pub struct Stack {
    pub stride: usize,
    pub length: usize,
}

/// The sizes of a `matmul_experts`. A *pair* is a token and one of its choices, and has one row of the result.
pub struct Experts {
    pub count: usize,
    pub tokens: usize,
    pub pairs: usize,
    /// How many pairs in turn read the same row of operand 0.
    pub pairs_a_row: usize,
    pub depth: usize,
    pub columns: usize,
    /// The position of the choices among the operands.
    pub choices: usize,
    /// One for each operand between the rows and the choices. `None` for one that all experts get whole.
    pub stacks: Vec<Option<Stack>>,
}

/// One expert's part of an operand. A single number serves them all.
fn part_of(stacked: &Layout) -> Layout {
    let skipped = stacked.rank().min(1);
    Layout { dtype: stacked.dtype, shape: stacked.shape[skipped..].into(), strides: stacked.strides[skipped..].into() }
}

impl Experts {
    pub fn new(request: &Request<'_>) -> Self {
        let rows = &request.operands[0].layout.shape;
        let result = &request.results[0].shape;
        let choices = request.operands.len() - 1;
        let stack = |operand: &Operand<'_>| {
            let layout = operand.layout;
            Some(Stack { stride: layout.strides.first()? * layout.dtype.size(), length: part_of(layout).extent() })
        };
        Self {
            count: request.operands[1].layout.shape[0],
            tokens: result[0],
            pairs: result[0] * result[1],
            pairs_a_row: result[1] / rows[1],
            depth: rows[2],
            columns: result[2],
            choices,
            stacks: request.operands[1..choices].iter().map(stack).collect(),
        }
    }

    /// Has `prepare` make the kernel of one expert's product with so many rows.
    pub fn product(
        &self,
        request: &Request<'_>,
        rows: usize,
        prepare: impl Fn(&Request<'_>) -> Result<Box<dyn Kernel>, Error>,
    ) -> Result<Box<dyn Kernel>, Error> {
        let op = request.op.expert_product().expect("the operation is a matmul_experts");
        let mut layouts = vec![Layout::dense(DType::F32, &[rows, self.depth])];
        layouts.extend(request.operands[1..self.choices].iter().map(|operand| part_of(operand.layout)));
        let facts = Vec::from_iter(layouts.iter().map(|layout| Fact::from(layout.ty())));
        let operands = Vec::from_iter(layouts.iter().zip(&facts).map(|(layout, fact)| Operand { layout, fact }));
        prepare(&Request { op: &op, operands: &operands, results: &[Layout::dense(DType::F32, &[rows, self.columns])] })
    }

    /// The expert that a choice names.
    pub fn chosen(&self, choice: i64) -> Result<usize, Error> {
        let expert = usize::try_from(choice).ok().filter(|&expert| expert < self.count);
        expert.ok_or_else(|| Error(format!("there is no expert {choice} among {}", self.count)))
    }

    /// The row of operand 0 that a pair reads.
    pub fn row(&self, rows: Bytes, pair: usize) -> Bytes {
        let length = self.depth * size_of::<f32>();
        rows.part(pair / self.pairs_a_row * length, length)
    }

    /// A pair's row of the result.
    pub fn result_row(&self, result: Bytes, pair: usize) -> Bytes {
        let length = self.columns * size_of::<f32>();
        result.part(pair * length, length)
    }

    /// The operands of an expert's product with these rows, out of those of the whole operation.
    pub fn inputs(&self, whole: &[Bytes], expert: usize, rows: Bytes) -> Inputs {
        let part = |(stack, &bytes): (&Option<Stack>, &Bytes)| match stack {
            Some(Stack { length: 0, .. }) => Bytes::EMPTY,
            Some(stack) => bytes.part(expert * stack.stride, stack.length),
            None => bytes,
        };
        [rows].into_iter().chain(self.stacks.iter().zip(&whole[1..]).map(part)).collect()
    }
}
