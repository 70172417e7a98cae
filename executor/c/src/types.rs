//! `OrtTypeInfo` and its kinds: what a session declares of a value, or what a value is.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::ptr;

use oarlock_executor::{DType, Declaration, Dimension, ValueKind};

use crate::elements::{UNDEFINED, code_of};
use crate::pointers::{Count, In, List, Mut, New, Out, Room, Text, c_string};
use crate::status::{Outcome, Status, failure, guarded};

/// `ONNXType`.
pub const UNKNOWN: c_int = 0;
pub const TENSOR: c_int = 1;
pub const SEQUENCE: c_int = 2;
pub const MAP: c_int = 3;
const OPTIONAL: c_int = 6;

/// The size of an axis that may vary.
const VARYING: i64 = -1;

/// To C, the type inside a sequence or an optional value is `OrtSequenceTypeInfo` or `OrtOptionalTypeInfo` itself.
#[derive(Clone)]
pub enum TypeInfo {
    Unknown,
    Tensor(TensorInfo),
    Sequence(Box<TypeInfo>),
    Map(MapInfo),
    Optional(Box<TypeInfo>),
}

/// `OrtTensorTypeAndShapeInfo`.
#[derive(Clone)]
pub struct TensorInfo {
    element: c_int,
    /// Unless even the rank may vary.
    shape: Option<Vec<i64>>,
    /// Those of the first axes. The others have the empty name.
    names: Vec<CString>,
}

#[derive(Clone)]
pub struct MapInfo {
    key: c_int,
    value: Box<TypeInfo>,
}

impl TensorInfo {
    pub fn new(dtype: DType, shape: Option<&[i64]>) -> Self {
        Self { element: code_of(dtype), shape: shape.map(Vec::from), names: Vec::new() }
    }

    fn sizes(&self) -> &[i64] {
        self.shape.as_deref().unwrap_or_default()
    }

    fn declared(declaration: &Declaration, sizes: &HashMap<String, i64>) -> Self {
        let mut info = Self::new(declaration.dtype, None);
        let Some(axes) = &declaration.shape else { return info };
        let shape = info.shape.insert(Vec::new());
        for axis in axes {
            let (size, name) = match axis {
                Dimension::Fixed(size) => (*size as i64, ""),
                Dimension::Named(name) => sizes.get(name).map_or((VARYING, name.as_str()), |&size| (size, "")),
                Dimension::Unknown => (VARYING, ""),
            };
            shape.push(size);
            info.names.push(c_string(name));
        }
        info
    }
}

impl TypeInfo {
    /// `sizes` are shown for the axes of their names.
    pub fn declared(declaration: &Declaration, sizes: &HashMap<String, i64>) -> Self {
        let item = match declaration.key_dtype {
            Some(key) => Self::map(key, declaration.dtype),
            None => Self::Tensor(TensorInfo::declared(declaration, sizes)),
        };
        let is_sequence = matches!(declaration.kind, ValueKind::Sequence | ValueKind::Maps);
        let present = if is_sequence { Self::Sequence(item.into()) } else { item };
        if declaration.is_optional { Self::Optional(present.into()) } else { present }
    }

    pub fn map(key: DType, value: DType) -> Self {
        Self::Map(MapInfo { key: code_of(key), value: Self::Tensor(TensorInfo::new(value, None)).into() })
    }

    /// Its `ONNXType`.
    pub fn kind(&self) -> c_int {
        match self {
            Self::Unknown => UNKNOWN,
            Self::Tensor(_) => TENSOR,
            Self::Sequence(_) => SEQUENCE,
            Self::Map(_) => MAP,
            Self::Optional(_) => OPTIONAL,
        }
    }
}

pub extern "C" fn GetOnnxTypeFromTypeInfo(info: In<TypeInfo>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(info.get()?.kind()))
}

/// Denotations are not read from a model, so it is always empty.
pub extern "C" fn GetDenotationFromTypeInfo(
    info: In<TypeInfo>,
    text: Out<*const c_char>,
    length: Out<usize>,
) -> Outcome {
    guarded(|| {
        info.get()?;
        text.write(c"".as_ptr())?;
        length.write(0)
    })
}

pub extern "C" fn CastTypeInfoToTensorInfo(info: In<TypeInfo>, out: Out<*const TensorInfo>) -> Outcome {
    guarded(|| out.write(if let TypeInfo::Tensor(tensor) = info.get()? { tensor } else { ptr::null() }))
}

pub extern "C" fn CastTypeInfoToMapTypeInfo(info: In<TypeInfo>, out: Out<*const MapInfo>) -> Outcome {
    guarded(|| out.write(if let TypeInfo::Map(map) = info.get()? { map } else { ptr::null() }))
}

pub extern "C" fn CastTypeInfoToSequenceTypeInfo(info: In<TypeInfo>, out: Out<*const TypeInfo>) -> Outcome {
    guarded(|| out.write(if let TypeInfo::Sequence(item) = info.get()? { &**item } else { ptr::null() }))
}

pub extern "C" fn CastTypeInfoToOptionalTypeInfo(info: In<TypeInfo>, out: Out<*const TypeInfo>) -> Outcome {
    guarded(|| out.write(if let TypeInfo::Optional(present) = info.get()? { &**present } else { ptr::null() }))
}

pub extern "C" fn GetMapKeyType(map: In<MapInfo>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(map.get()?.key))
}

pub extern "C" fn GetMapValueType(map: In<MapInfo>, out: New<TypeInfo>) -> Outcome {
    guarded(|| out.write(map.get()?.value.clone()))
}

pub extern "C" fn GetSequenceElementType(item: In<TypeInfo>, out: New<TypeInfo>) -> Outcome {
    guarded(|| out.give(item.get()?.clone()))
}

pub extern "C" fn GetOptionalContainedTypeInfo(present: In<TypeInfo>, out: New<TypeInfo>) -> Outcome {
    guarded(|| out.give(present.get()?.clone()))
}

pub extern "C" fn CreateTensorTypeAndShapeInfo(out: New<TensorInfo>) -> Outcome {
    guarded(|| out.give(TensorInfo { element: UNDEFINED, shape: None, names: Vec::new() }))
}

pub extern "C" fn SetTensorElementType(info: Mut<TensorInfo>, element: c_int) -> Outcome {
    guarded(|| info.get().map(|info| info.element = element))
}

pub extern "C" fn SetDimensions(info: Mut<TensorInfo>, sizes: List<i64>, count: Count) -> Outcome {
    guarded(|| {
        let sizes = sizes.get(count)?;
        if sizes.iter().any(|&size| size < VARYING) {
            return Err(Status::invalid(format!("{sizes:?} has a size that is less than -1")));
        }
        info.get()?.shape = Some(sizes.into());
        Ok(())
    })
}

/// Axes are added for any names that have none.
pub extern "C" fn SetSymbolicDimensions(info: Mut<TensorInfo>, names: List<Text>, count: Count) -> Outcome {
    guarded(|| {
        let info = info.get()?;
        info.names = names.get(count)?.iter().map(|name| name.c_str().map(CString::from)).collect::<Result<_, _>>()?;
        if info.names.len() > info.sizes().len() {
            info.shape.get_or_insert_default().resize(info.names.len(), VARYING);
        }
        Ok(())
    })
}

pub extern "C" fn GetTensorElementType(info: In<TensorInfo>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(info.get()?.element))
}

pub extern "C" fn TensorTypeAndShape_HasShape(info: In<TensorInfo>) -> bool {
    info.optional().is_some_and(|info| info.shape.is_some())
}

pub extern "C" fn GetDimensionsCount(info: In<TensorInfo>, out: Out<usize>) -> Outcome {
    guarded(|| out.write(info.get()?.sizes().len()))
}

pub extern "C" fn GetDimensions(info: In<TensorInfo>, room: Room<i64>, count: Count) -> Outcome {
    guarded(|| room.fill(count, info.get()?.sizes().iter().copied()))
}

pub extern "C" fn GetSymbolicDimensions(info: In<TensorInfo>, room: Room<*const c_char>, count: Count) -> Outcome {
    guarded(|| {
        let info = info.get()?;
        let name = |axis: usize| info.names.get(axis).map_or(c"", CString::as_c_str).as_ptr();
        room.fill(count, (0..info.sizes().len()).map(name))
    })
}

pub extern "C" fn GetTensorShapeElementCount(info: In<TensorInfo>, out: Out<usize>) -> Outcome {
    guarded(|| {
        let sizes = info.get()?.sizes();
        let count = sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.try_into().ok()?));
        out.write(count.ok_or_else(|| failure(format!("the elements of the shape {sizes:?} cannot be counted")))?)
    })
}
