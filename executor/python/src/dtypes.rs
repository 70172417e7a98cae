//! Element types as NumPy and DLPack know them.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use oarlock_executor::DType;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::bad_input;

/// The names from `bfloat16` on are those of `ml_dtypes`. DLPack packs types of under 8 bits, which we do not.
const TYPES: [(DType, &str, Option<Code>); 26] = [
    (DType::F32, "float32", Some(Code::FLOAT)),
    (DType::I64, "int64", Some(Code::INT)),
    (DType::F64, "float64", Some(Code::FLOAT)),
    (DType::F16, "float16", Some(Code::FLOAT)),
    (DType::I8, "int8", Some(Code::INT)),
    (DType::I16, "int16", Some(Code::INT)),
    (DType::I32, "int32", Some(Code::INT)),
    (DType::U8, "uint8", Some(Code::UINT)),
    (DType::U16, "uint16", Some(Code::UINT)),
    (DType::U32, "uint32", Some(Code::UINT)),
    (DType::U64, "uint64", Some(Code::UINT)),
    (DType::Bool, "bool", Some(Code::BOOL)),
    (DType::Char, "str", None),
    (DType::BF16, "bfloat16", Some(Code::BFLOAT)),
    (DType::F8E4M3FN, "float8_e4m3fn", Some(Code::FLOAT8_E4M3FN)),
    (DType::F8E4M3FNUZ, "float8_e4m3fnuz", Some(Code::FLOAT8_E4M3FNUZ)),
    (DType::F8E5M2, "float8_e5m2", Some(Code::FLOAT8_E5M2)),
    (DType::F8E5M2FNUZ, "float8_e5m2fnuz", Some(Code::FLOAT8_E5M2FNUZ)),
    (DType::F8E8M0, "float8_e8m0fnu", Some(Code::FLOAT8_E8M0FNU)),
    (DType::F6E2M3, "float6_e2m3fn", None),
    (DType::F6E3M2, "float6_e3m2fn", None),
    (DType::F4E2M1, "float4_e2m1fn", None),
    (DType::I4, "int4", None),
    (DType::U4, "uint4", None),
    (DType::I2, "int2", None),
    (DType::U2, "uint2", None),
];

fn position(dtype: DType) -> Option<usize> {
    TYPES.iter().position(|row| row.0 == dtype)
}

/// NumPy's name for it.
pub fn name(dtype: DType) -> &'static str {
    position(dtype).map_or(dtype.name(), |position| TYPES[position].1)
}

pub fn from_name(name: &str) -> Option<DType> {
    TYPES.iter().find(|row| row.1 == name).map(|row| row.0)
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
        // What `oarlock._arrays` makes of strings.
        b'V' if descriptor.itemsize() == 1 => return Some(DType::Char),
        _ => return None,
    };
    from_dlpack(DLDataType::scalar(code, descriptor.itemsize().checked_mul(8)?.try_into().ok()?))
}

pub fn to_dlpack(dtype: DType) -> Option<DLDataType> {
    Some(DLDataType::scalar(TYPES[position(dtype)?].2?, 8 * dtype.size() as u8))
}

pub fn from_dlpack(given: DLDataType) -> Option<DType> {
    let row = TYPES.iter().find(|row| row.2 == Some(given.code) && 8 * row.0.size() == usize::from(given.bits));
    row.filter(|_| given.lanes == 1).map(|row| row.0)
}
