//! Kernels that users write, and the adapter that runs one as a step.

use std::sync::Arc;

use oarlock_ir::{Custom, Fact, Type};
use oarlock_kernels::{self as kernels, Call, Kernel, Layout};
use smallvec::SmallVec;

use crate::base::error::catch_panic;
use crate::{Failure, TensorMut, TensorView};

/// An operation that the user provides, [registered](crate::Options::kernel) under a name.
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
    /// The results' types. This is asked when an ONNX model is read, where sizes may be unknown, and again for each
    /// set of input shapes, where all are known and those of the results must be too.
    fn result_types(&self, call: &Custom, operands: &[Type]) -> Result<Vec<Type>, Failure>;

    /// Computes the results. Several threads may be in here at once.
    fn run(&self, call: &Custom, operands: &[TensorView<'_>], results: &mut [TensorMut<'_>]) -> Result<(), Failure>;
}

pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T, Failure>) -> Result<T, String> {
    catch_panic("its kernel", call)?.map_err(|failure| failure.to_string())
}

/// The results' facts for operands whose shapes are known.
pub(crate) fn infer(kernel: &dyn CustomKernel, call: &Custom, operands: &[&Fact]) -> Result<Vec<Fact>, String> {
    let operands: Vec<_> = operands.iter().map(|fact| fact.ty().clone()).collect();
    let results = guarded(|| kernel.result_types(call, &operands))?;
    let fits = |(declared, given): (&Type, &Type)| declared.covers(given) && given.shape().is_some();
    if results.len() != call.results.len() || !call.results.iter().zip(&results).all(fits) {
        let list = |types: &[Type]| types.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
        return Err(format!(
            "its kernel gives {}, where known sizes that fit {} are needed",
            list(&results),
            list(&call.results)
        ));
    }
    // The rule checks the limits on rank and size.
    let sized = oarlock_ir::Op::Custom(Box::new(Custom::new("", results)));
    oarlock_ir::infer(&sized, &[]).map(Iterator::collect).map_err(|cause| cause.to_string())
}

pub(crate) struct Adapter {
    pub kernel: Arc<dyn CustomKernel>,
    pub call: Custom,
    pub operands: Vec<Layout>,
    pub results: Vec<Layout>,
}

impl Kernel for Adapter {
    fn run(&self, call: &Call<'_>) -> Result<(), kernels::Error> {
        let operands: SmallVec<[_; 4]> = (self.operands.iter().enumerate())
            .map(|(index, layout)| TensorView {
                dtype: layout.dtype,
                shape: layout.shape.clone(),
                bytes: call.input(index),
            })
            .collect();
        let mut results: SmallVec<[_; 4]> = (self.results.iter().enumerate())
            .map(|(index, layout)| TensorMut { dtype: layout.dtype, shape: &layout.shape, bytes: call.output(index) })
            .collect();
        // What a kernel leaves unwritten must not show what the arena held before.
        results.iter_mut().for_each(|result| result.bytes.fill(0));
        guarded(|| self.kernel.run(&self.call, &operands, &mut results)).map_err(kernels::Error)
    }
}
