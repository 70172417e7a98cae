//! A tensor in a test.

use oarlock_ir::Constant;
use oarlock_kernels::Layout;

use super::Fenced;

#[derive(Clone)]
pub struct Value {
    pub layout: Layout,
    pub bytes: Vec<u8>,
}

impl Value {
    pub fn of<T: oarlock_ir::Element>(shape: &[usize], elements: &[T]) -> Self {
        Self { layout: Layout::dense(T::DTYPE, shape), bytes: bytemuck::cast_slice(elements).to_vec() }
    }

    pub fn numbers(&self) -> Vec<f64> {
        self.bytes.chunks_exact(self.layout.dtype.size()).map(|bytes| self.layout.dtype.read(bytes).to_f64()).collect()
    }

    pub fn fenced(&self) -> Fenced {
        let mut fenced = Fenced::new(self.bytes.len(), self.layout.dtype.size());
        fenced.bytes().copy_from_slice(&self.bytes);
        fenced
    }

    /// Replaces one `f32`.
    pub fn set(&mut self, position: usize, number: f32) {
        self.bytes[size_of::<f32>() * position..][..size_of::<f32>()].copy_from_slice(&number.to_ne_bytes());
    }

    pub fn constant(&self) -> Constant {
        Constant::from_bytes(self.layout.dtype, &self.layout.shape, &self.bytes).unwrap()
    }
}

pub fn ints(elements: &[i64]) -> Value {
    Value::of(&[elements.len()], elements)
}
