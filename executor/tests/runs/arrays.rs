//! Tensors to and from `ndarray`.

use ndarray::{Array, Array2, ArrayD, ArrayView1, ArrayView2, arr0, array, s};
use oarlock_executor::{Tensor, TensorView};

#[test]
fn an_array_of_any_layout_is_copied_in_row_major_order() {
    let whole = array![[1_i64, 2, 3], [4, 5, 6]];
    let views = [whole.view(), whole.t(), whole.slice(s![..;-1, 1..]), whole.slice(s![..0, ..])];
    let wanted: [&[i64]; 4] = [&[1, 2, 3, 4, 5, 6], &[1, 4, 2, 5, 3, 6], &[5, 6, 2, 3], &[]];
    for (view, wanted) in views.iter().zip(wanted) {
        let tensor = Tensor::try_from(view).unwrap();
        assert_eq!((tensor.shape(), tensor.as_slice().unwrap()), (view.shape(), wanted));
        assert_eq!(Array2::<i64>::try_from(&tensor).unwrap(), view);
    }
    assert_eq!(ArrayD::<bool>::try_from(&Tensor::try_from(&arr0(true)).unwrap()).unwrap(), arr0(true).into_dyn());
}

#[test]
fn views_copy_nothing_and_refuse_what_does_not_fit() {
    let whole = Array::from_elem((2, 3), 1.5_f32);
    let tensor = TensorView::try_from(whole.view()).unwrap();
    assert_eq!(ArrayView2::<f32>::try_from(tensor.clone()).unwrap().as_ptr(), whole.as_ptr());

    assert!(TensorView::try_from(whole.t()).unwrap_err().to_string().contains("not contiguous"));
    let rank = ArrayView1::<f32>::try_from(tensor.clone()).unwrap_err();
    assert_eq!(rank.to_string(), "the tensor has shape [2, 3], which is not of rank 1");
    assert_eq!(ArrayView2::<u8>::try_from(tensor).unwrap_err().to_string(), "the tensor holds f32, not u8");
}
