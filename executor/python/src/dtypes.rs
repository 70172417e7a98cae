//! Element types as NumPy and DLPack know them.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use oarlock_executor::DType;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::bad_input;

/// What NumPy and DLPack call an element type.
struct Names {
    dtype: DType,
    numpy: &'static str,
    dlpack: Option<Code>,
}

/// The names from `bfloat16` on are those of `ml_dtypes`. DLPack packs types of under 8 bits, which we do not.
const TYPES: [Names; 26] = [
    Names { dtype: DType::F32, numpy: "float32", dlpack: Some(Code::FLOAT) },
    Names { dtype: DType::I64, numpy: "int64", dlpack: Some(Code::INT) },
    Names { dtype: DType::F64, numpy: "float64", dlpack: Some(Code::FLOAT) },
    Names { dtype: DType::F16, numpy: "float16", dlpack: Some(Code::FLOAT) },
    Names { dtype: DType::I8, numpy: "int8", dlpack: Some(Code::INT) },
    Names { dtype: DType::I16, numpy: "int16", dlpack: Some(Code::INT) },
    Names { dtype: DType::I32, numpy: "int32", dlpack: Some(Code::INT) },
    Names { dtype: DType::U8, numpy: "uint8", dlpack: Some(Code::UINT) },
    Names { dtype: DType::U16, numpy: "uint16", dlpack: Some(Code::UINT) },
    Names { dtype: DType::U32, numpy: "uint32", dlpack: Some(Code::UINT) },
    Names { dtype: DType::U64, numpy: "uint64", dlpack: Some(Code::UINT) },
    Names { dtype: DType::Bool, numpy: "bool", dlpack: Some(Code::BOOL) },
    Names { dtype: DType::Char, numpy: "str", dlpack: None },
    Names { dtype: DType::BF16, numpy: "bfloat16", dlpack: Some(Code::BFLOAT) },
    Names { dtype: DType::F8E4M3FN, numpy: "float8_e4m3fn", dlpack: Some(Code::FLOAT8_E4M3FN) },
    Names { dtype: DType::F8E4M3FNUZ, numpy: "float8_e4m3fnuz", dlpack: Some(Code::FLOAT8_E4M3FNUZ) },
    Names { dtype: DType::F8E5M2, numpy: "float8_e5m2", dlpack: Some(Code::FLOAT8_E5M2) },
    Names { dtype: DType::F8E5M2FNUZ, numpy: "float8_e5m2fnuz", dlpack: Some(Code::FLOAT8_E5M2FNUZ) },
    Names { dtype: DType::F8E8M0, numpy: "float8_e8m0fnu", dlpack: Some(Code::FLOAT8_E8M0FNU) },
    Names { dtype: DType::F6E2M3, numpy: "float6_e2m3fn", dlpack: None },
    Names { dtype: DType::F6E3M2, numpy: "float6_e3m2fn", dlpack: None },
    Names { dtype: DType::F4E2M1, numpy: "float4_e2m1fn", dlpack: None },
    Names { dtype: DType::I4, numpy: "int4", dlpack: None },
    Names { dtype: DType::U4, numpy: "uint4", dlpack: None },
    Names { dtype: DType::I2, numpy: "int2", dlpack: None },
    Names { dtype: DType::U2, numpy: "uint2", dlpack: None },
];

fn position(dtype: DType) -> Option<usize> {
    let dtype = if dtype.is_text() { DType::Char } else { dtype };
    TYPES.iter().position(|row| row.dtype == dtype)
}

/// NumPy's name for it.
pub fn name(dtype: DType) -> &'static str {
    position(dtype).map_or(dtype.name(), |position| TYPES[position].numpy)
}

pub fn from_name(name: &str) -> Option<DType> {
    TYPES.iter().find(|row| row.numpy == name).map(|row| row.dtype)
}

pub fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static MADE: [PyOnceLock<Py<PyArrayDescr>>; TYPES.len()] = [const { PyOnceLock::new() }; TYPES.len()];
    let position = position(dtype).ok_or_else(|| bad_input(format!("NumPy has no type for {dtype}")))?;
    let make =
        || py.import("oarlock._arrays")?.call_method1("dtype_named", (name(dtype),))?.extract().map_err(PyErr::from);
    Ok(MADE[position].get_or_try_init(py, make)?.bind(py).clone())
}

/// The type of NumPy's elements, whatever their byte order.
pub fn from_numpy(descriptor: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    const FIRST_OF_OTHER_LIBRARIES: i32 = 256;
    if descriptor.num() >= FIRST_OF_OTHER_LIBRARIES {
        let named = from_name(descriptor.typeobj().name().ok()?.to_str().ok()?);
        // NumPy's strings of any length are called `str` too, and hold pointers.
        return named.filter(|dtype| dtype.size() == descriptor.itemsize());
    }
    let code = match descriptor.kind() {
        b'f' => Code::FLOAT,
        b'i' => Code::INT,
        b'u' => Code::UINT,
        b'b' => Code::BOOL,
        _ => return None,
    };
    from_dlpack(DLDataType::scalar(code, descriptor.itemsize().checked_mul(8)?.try_into().ok()?))
}

pub fn to_dlpack(dtype: DType) -> Option<DLDataType> {
    Some(DLDataType::scalar(TYPES[position(dtype)?].dlpack?, 8 * dtype.size() as u8))
}

pub fn from_dlpack(given: DLDataType) -> Option<DType> {
    let row =
        TYPES.iter().find(|row| row.dlpack == Some(given.code) && 8 * row.dtype.size() == usize::from(given.bits));
    if given.lanes == 1 { row.map(|row| row.dtype) } else { None }
}
