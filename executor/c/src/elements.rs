//! `ONNXTensorElementDataType`, and the packing of elements that are narrower than a byte.

use std::ffi::c_int;

use oarlock_executor::DType;

use crate::status::{Result, lacking};

/// The C interface's number for each type. From 24 on, these are not the numbers of ONNX's files.
const CODES: [(c_int, DType); 24] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (8, DType::Char),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
    (17, DType::F8E4M3FN),
    (18, DType::F8E4M3FNUZ),
    (19, DType::F8E5M2),
    (20, DType::F8E5M2FNUZ),
    (21, DType::U4),
    (22, DType::I4),
    (23, DType::F4E2M1),
    (24, DType::U2),
    (25, DType::I2),
    (26, DType::F8E8M0),
];

pub const UNDEFINED: c_int = 0;

/// The type with this number. For strings, it is `Char`.
pub fn dtype_of(code: c_int) -> Result<DType> {
    let found = CODES.iter().find(|(known, _)| *known == code);
    found.map(|&(_, dtype)| dtype).ok_or_else(|| lacking(format!("Oarlock has no element type with the number {code}")))
}

pub fn code_of(dtype: DType) -> c_int {
    CODES.iter().find(|(_, known)| *known == dtype).map_or(UNDEFINED, |&(code, _)| code)
}

/// How many elements share a byte in C, where the first has the lowest bits. An executor gives each its own.
pub fn per_byte(dtype: DType) -> usize {
    (8 / dtype.bits() as usize).max(1)
}

/// The bytes that so many elements take in C.
pub fn byte_count(dtype: DType, elements: usize) -> Option<usize> {
    elements.div_ceil(per_byte(dtype)).checked_mul(dtype.size())
}

/// One byte for each of the first `count` packed elements.
pub fn unpack(dtype: DType, packed: &[u8], count: usize) -> Vec<u8> {
    let bits = dtype.bits() as usize;
    (0..count).map(|element| (packed[element * bits / 8] >> (element * bits % 8)) & ((1 << bits) - 1)).collect()
}

/// Packs elements that each have a byte.
pub fn pack(dtype: DType, elements: &[u8]) -> Vec<u8> {
    let bits = dtype.bits();
    let join = |group: &[u8]| group.iter().rfold(0, |byte, element| (byte << bits) | (element & ((1 << bits) - 1)));
    elements.chunks(per_byte(dtype)).map(join).collect()
}
