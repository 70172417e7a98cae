//! Conversions between tensors and the arrays of `ndarray`.

use ndarray::{Array, ArrayBase, ArrayView, Data, Dimension};

use crate::{Element, Error, Tensor, TensorView};

/// Borrows the elements, which must be in row-major order with no gaps.
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for TensorView<'a> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self, Error> {
        let elements = array.to_slice().ok_or_else(|| {
            Error::input("the array cannot be borrowed, as it is not contiguous in row-major order")
                .with_line("copy it with `Tensor::try_from`")
        })?;
        Self::new(array.shape(), elements)
    }
}

/// Copies the elements, whatever their layout.
impl<T: Element, S: Data<Elem = T>, D: Dimension> TryFrom<&ArrayBase<S, D>> for Tensor {
    type Error = Error;

    fn try_from(array: &ArrayBase<S, D>) -> Result<Self, Error> {
        TensorView::try_from(array.as_standard_layout().view())?.to_tensor()
    }
}

/// Borrows the elements. The element type and the rank must be the tensor's.
impl<'a, T: Element, D: Dimension> TryFrom<TensorView<'a>> for ArrayView<'a, T, D> {
    type Error = Error;

    fn try_from(tensor: TensorView<'a>) -> Result<Self, Error> {
        let array = ArrayView::from_shape(tensor.shape(), tensor.as_slice()?).expect("a tensor fills its shape");
        array.into_dimensionality().map_err(|_| {
            let shape = tensor.shape();
            let rank = D::NDIM.unwrap_or_default();
            Error::input(format!("the tensor has shape {shape:?}, which is not of rank {rank}"))
        })
    }
}

/// Borrows the elements. The element type and the rank must be the tensor's.
///
/// ```
/// use ndarray::{ArrayView2, array};
/// use oarlock_executor::{Executor, Options, ir::Program};
///
/// let program = Program::parse("oarlock 1\ninput %x: f32[?, 2]\n%y = matmul %x, %x\noutput %y")?;
/// let executor = Executor::new(program, Options::default())?;
///
/// let x = array![[1.0_f32, 2.0], [3.0, 4.0]];
/// let outputs = executor.run([("x", x.view().try_into()?)])?;
/// assert_eq!(ArrayView2::<f32>::try_from(&outputs["y"])?, x.dot(&x));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<&'a Tensor> for ArrayView<'a, T, D> {
    type Error = Error;

    fn try_from(tensor: &'a Tensor) -> Result<Self, Error> {
        tensor.view().try_into()
    }
}

/// Copies the elements. The element type and the rank must be the tensor's.
impl<T: Element, D: Dimension> TryFrom<&Tensor> for Array<T, D> {
    type Error = Error;

    fn try_from(tensor: &Tensor) -> Result<Self, Error> {
        Ok(ArrayView::<T, D>::try_from(tensor)?.to_owned())
    }
}
