//! Operations that users write: the trait that defines one, and the adapter that runs a call as a step.

use std::sync::Arc;

use oarlock_ir::{Custom, Definition, TensorRef, Type};
use oarlock_kernels::{self as kernels, Call, Kernel, Layout};
use smallvec::SmallVec;

use crate::{Failure, TensorMut, TensorView};

/// An operation that the user provides as a type, [registered](crate::Options::kernel) under a name.
///
/// It becomes an [opaque](Definition::opaque) definition, so its calls are never merged or folded. To have that done, or to
/// declare a verifier or effects, give a [`Definition`] to [`Options::operation`](crate::Options::operation) instead.
///
/// An error or a panic in either method fails the run, and leaves the executor as good as new.
///
/// ```
/// use oarlock_executor::ir::{Custom, Program};
/// use oarlock_executor::{CustomKernel, Executor, Failure, Options, TensorMut, TensorView, Type};
///
/// type Result<T> = std::result::Result<T, Failure>;
///
/// struct Sort;
///
/// impl CustomKernel for Sort {
///     fn result_types(&self, _: &Custom, operands: &[Type]) -> Result<Vec<Type>> {
///         Ok(operands.to_vec())
///     }
///
///     fn run(&self, _: &Custom, operands: &[TensorView<'_>], results: &mut [TensorMut<'_>]) -> Result<()> {
///         let sorted = results[0].as_mut_slice::<i32>()?;
///         sorted.copy_from_slice(operands[0].as_slice()?);
///         sorted.sort_unstable();
///         Ok(())
///     }
/// }
///
/// let text = "oarlock 1\ninput %x: i32[?]\n%y = custom %x name=\"sort\" results=[i32[?]]\noutput %y";
/// let executor = Executor::new(Program::parse(text)?, Options::default().kernel("sort", Sort))?;
/// let outputs = executor.run([("x", TensorView::new(&[3], &[3, 1, 2])?)])?;
/// assert_eq!(outputs["y"].as_slice::<i32>()?, [1, 2, 3]);
/// # Result::Ok(())
/// ```
pub trait CustomKernel: Send + Sync {
    /// The results' types. This is asked when an ONNX model is read, where sizes may be unknown, and again whenever
    /// all the operands' sizes are known. Those of the results must then be too.
    fn result_types(&self, call: &Custom, operands: &[Type]) -> Result<Vec<Type>, Failure>;

    /// Computes the results. Several threads may be in here at once.
    fn run(&self, call: &Custom, operands: &[TensorView<'_>], results: &mut [TensorMut<'_>]) -> Result<(), Failure>;
}

/// The definition that a kernel amounts to.
pub(crate) fn define(name: String, kernel: impl CustomKernel + 'static) -> Definition {
    let kernel = Arc::new(kernel);
    let sizer = kernel.clone();
    let definition = Definition::new(name, move |call, operands| {
        let are_sized = operands.iter().all(|ty| ty.element_count().is_some());
        if are_sized || call.results.is_empty() { sizer.result_types(call, operands) } else { Ok(call.results.clone()) }
    });
    definition.opaque().evaluator(move |call, operands, results| {
        let operands: SmallVec<[_; 4]> = operands.iter().map(view).collect();
        kernel.run(call, &operands, results)
    })
}

fn view<'a>(tensor: &TensorRef<'a>) -> TensorView<'a> {
    TensorView { dtype: tensor.dtype(), shape: tensor.shape().into(), bytes: tensor.bytes() }
}

/// A call of a user's operation, for operands and results of known shapes.
pub(crate) struct Adapter {
    call: Custom,
    operands: Vec<Type>,
    results: Vec<Type>,
}

impl Adapter {
    pub fn new<'a>(call: &Custom, operands: impl Iterator<Item = &'a Layout>, results: &[Layout]) -> Self {
        let operands = operands.map(Layout::ty).collect();
        Self { call: call.clone(), operands, results: results.iter().map(Layout::ty).collect() }
    }

    fn evaluate(&self, memory: &Call<'_>) -> Result<(), oarlock_ir::Error> {
        let mut operands = SmallVec::<[_; 4]>::new();
        for (index, ty) in self.operands.iter().enumerate() {
            operands.push(TensorRef::new(ty, memory.input(index))?);
        }
        let mut results = SmallVec::<[_; 4]>::new();
        for (index, ty) in self.results.iter().enumerate() {
            results.push(TensorMut::new(ty, memory.output(index))?);
        }
        self.call.evaluate(&operands, &mut results)
    }
}

impl Kernel for Adapter {
    fn run(&self, call: &Call<'_>) -> Result<(), kernels::Error> {
        self.evaluate(call).map_err(|cause| kernels::Error(cause.to_string()))
    }
}
