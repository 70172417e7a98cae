//! ONNX's element types, declared types and tensors, as the IR's.

use std::ops::Range;

use oarlock_ir::strings::Strings;
use oarlock_ir::{Constant, DType, Type, WeightFile, geometry};

use super::proto::{SparseTensorProto, TensorProto, TypeProto};
use super::skeleton::{DOUBLE_DATA, FLOAT_DATA, RAW_DATA};
use crate::error::{Result, invalid, unsupported};
use crate::storage::Storage;

/// The element type with this number in `TensorProto.DataType`.
pub fn dtype(code: i64) -> Result<DType> {
    let name = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        8 => return Ok(DType::Char),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        13 => return Ok(DType::U64),
        16 => return Ok(DType::BF16),
        17 => return Ok(DType::F8E4M3FN),
        18 => return Ok(DType::F8E4M3FNUZ),
        19 => return Ok(DType::F8E5M2),
        20 => return Ok(DType::F8E5M2FNUZ),
        21 => return Ok(DType::U4),
        22 => return Ok(DType::I4),
        23 => return Ok(DType::F4E2M1),
        24 => return Ok(DType::F8E8M0),
        25 => return Ok(DType::U2),
        26 => return Ok(DType::I2),
        27 => return Ok(DType::F6E2M3),
        28 => return Ok(DType::F6E3M2),
        14 => "complex64",
        15 => "complex128",
        _ => return Err(unsupported!("element type number {code}")),
    };
    Err(unsupported!("element type {name}"))
}

/// The element type with this name, which is how the first opset gives one.
pub fn named_dtype(name: &[u8]) -> Result<DType> {
    const NAMES: &str = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64";
    let found = (1..).zip(NAMES.split(' ')).find(|(_, known)| known.as_bytes().eq_ignore_ascii_case(name));
    dtype(found.ok_or_else(|| unsupported!("element type {}", name.escape_ascii()))?.0)
}

/// A declared type. Exporters write a size that may vary as a name, as -1 or as 0. Strings get an axis for their bytes.
pub fn declared_type(declared: &TypeProto) -> Result<Type> {
    let tensor = match declared {
        TypeProto { tensor_type: Some(tensor), .. } => tensor,
        TypeProto { map_type: Some(_), .. } => return Err(unsupported!("maps inside other values")),
        _ => return Err(unsupported!("values that are not dense tensors")),
    };
    let dtype = dtype(tensor.elem_type.into())?;
    let Some(shape) = &tensor.shape else { return Ok(Type::unranked(dtype)) };
    let width = (dtype == DType::Char).then_some(None);
    let most = Type::MAX_RANK - width.iter().len();
    if shape.dim.len() > most {
        return Err(invalid!("a rank of {} is over the limit of {most}", shape.dim.len()));
    }
    let size = |size: i64| usize::try_from(size).ok().filter(|&size| size > 0);
    Ok(Type::new(dtype, shape.dim.iter().map(|dim| dim.dim_value.and_then(size)).chain(width)))
}

fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    dims.iter().map(|&size| usize::try_from(size).map_err(|_| invalid!("{size} is not a valid size"))).collect()
}

/// The type that a tensor is declared to have, whatever its data. Strings get no axis for their bytes.
pub fn type_of(tensor: &TensorProto) -> Result<Type> {
    Ok(Type::fixed(dtype(tensor.data_type.into())?, &shape(&tensor.dims)?))
}

/// A tensor as a constant. A large one stays in its file.
pub fn dense(tensor: &TensorProto, storage: &Storage) -> Result<Constant> {
    read_dense(tensor, storage).map_err(|cause| cause.within(format_args!("tensor {:?}", tensor.name)))
}

fn read_dense(tensor: &TensorProto, storage: &Storage) -> Result<Constant> {
    let dtype = dtype(tensor.data_type.into())?;
    let shape = shape(&tensor.dims)?;
    if dtype == DType::Char {
        let texts = tensor.string_data.iter().map(|bytes| str::from_utf8(bytes).ok()).collect::<Option<Vec<_>>>();
        return strings(&shape, &texts.ok_or_else(|| unsupported!("strings that are not UTF-8"))?, storage);
    }
    // Six bits are packed only as raw data.
    let is_packed = dtype.bits() < 8 && (dtype.bits() != 6 || tensor.int32_data.is_empty());
    if !is_packed {
        return read_elements(tensor, dtype, &shape, storage);
    }
    let bits = dtype.bits() as usize;
    let length = packed_length(dtype, &shape)?;
    let packed = read_elements(tensor, DType::U8, &[length], storage)?.load()?;
    let packed = packed.bytes().unwrap_or_default();
    storage.allow(length.saturating_mul(8) / bits)?;
    Ok(Constant::filled_by(dtype, &shape, |codes| {
        for (start, code) in (0..).step_by(bits).zip(codes) {
            let pair = u16::from_le_bytes([packed[start / 8], packed.get(start / 8 + 1).copied().unwrap_or(0)]);
            *code = (pair >> (start % 8)) as u8 & ((1 << bits) - 1);
        }
        Ok(())
    })?)
}

/// How many bytes these elements take as raw data, in which narrow types are packed.
fn packed_length(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bits = if dtype.bits() < 8 { dtype.bits() as usize } else { 8 * dtype.size() };
    let length = Type::fixed(dtype, shape).element_count().and_then(|count| count.checked_mul(bits));
    Ok(length.ok_or_else(|| invalid!("its shape {shape:?} is too large"))?.div_ceil(8))
}

/// Strings as a constant. They are in rows if all are short, and otherwise packed.
pub fn strings(shape: &[usize], texts: &[impl AsRef<str>], storage: &Storage) -> Result<Constant> {
    /// A cache line. Rows are gathered with no look at their lengths, which pays while they waste no more than this.
    const WIDEST_ROW: usize = 64;
    let is_short = texts.iter().all(|text| text.as_ref().len() <= WIDEST_ROW);
    strings_in(if is_short { DType::Char } else { DType::PackedChar }, shape, texts, storage)
}

fn strings_in(layout: DType, shape: &[usize], texts: &[impl AsRef<str>], storage: &Storage) -> Result<Constant> {
    let width = oarlock_ir::strings::width(layout, texts.iter().map(|text| text.as_ref().len()));
    storage.allow(width.saturating_mul(texts.len()))?;
    Ok(Constant::from_strings_as(layout, shape, texts)?)
}

/// A constant of strings in this layout. Any other stays as it is.
pub fn strings_as(constant: Constant, layout: DType, storage: &Storage) -> Result<Constant> {
    match constant.shape() {
        [shape @ .., _] if constant.dtype().is_text() && constant.dtype() != layout => {
            strings_in(layout, shape, &texts_of(&constant), storage)
        }
        _ => Ok(constant),
    }
}

/// The strings of a constant that [`strings`] has made.
pub fn texts_of(constant: &Constant) -> Vec<&str> {
    let all = Strings::new(constant.dtype(), constant.shape(), constant.bytes().unwrap_or_default());
    all.iter().map(|string| str::from_utf8(string).unwrap_or_default()).collect()
}

/// Elements that each take whole bytes.
fn read_elements(tensor: &TensorProto, dtype: DType, shape: &[usize], storage: &Storage) -> Result<Constant> {
    if tensor.is_external {
        return external(tensor, dtype, shape, storage);
    }
    if let Some(stored) = &tensor.stored
        && matches!((stored.tag, dtype), (RAW_DATA, _) | (FLOAT_DATA, DType::F32) | (DOUBLE_DATA, DType::F64))
    {
        return storage.stored_constant(dtype, shape, stored.start..stored.end);
    }
    if !tensor.raw_data.is_empty() {
        return storage.constant(dtype, shape, &tensor.raw_data);
    }
    let narrow = |words: &mut dyn Iterator<Item = [u8; 8]>| -> Vec<u8> {
        words.flat_map(|word| word.into_iter().take(dtype.size())).collect()
    };
    let bytes = match dtype {
        DType::F32 => tensor.float_data.concat(),
        DType::F64 => tensor.double_data.concat(),
        DType::I64 => narrow(&mut tensor.int64_data.iter().map(|word| word.to_le_bytes())),
        DType::U32 | DType::U64 => narrow(&mut tensor.uint64_data.iter().map(|word| word.to_le_bytes())),
        _ => narrow(&mut tensor.int32_data.iter().map(|&word| i64::from(word).to_le_bytes())),
    };
    storage.constant(dtype, shape, &bytes)
}

pub fn external_entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

fn external_number(tensor: &TensorProto, key: &str) -> Result<Option<u64>> {
    let parse = |text: &str| text.parse::<u64>().map_err(|_| invalid!("its data has the {key} {text:?}"));
    external_entry(tensor, key).map(parse).transpose()
}

/// The file that holds an external tensor's raw data, and where in it that starts.
fn external_start(tensor: &TensorProto, storage: &Storage) -> Result<(WeightFile, u64)> {
    let location = external_entry(tensor, "location").ok_or_else(|| invalid!("its external data has no location"))?;
    Ok((storage.neighbour(location)?, external_number(tensor, "offset")?.unwrap_or(0)))
}

/// The file that holds an external tensor's raw data, and which of its bytes that is.
pub fn external_range(tensor: &TensorProto, storage: &Storage) -> Result<(WeightFile, Range<u64>)> {
    let (file, start) = external_start(tensor, storage)?;
    let length = packed_length(dtype(tensor.data_type.into())?, &shape(&tensor.dims)?)?;
    match start.checked_add(length as u64) {
        Some(end) if end <= file.length() => Ok((file, start..end)),
        _ => Err(invalid!("the data of tensor {:?} goes past the end of {:?}", tensor.name, file.path())),
    }
}

fn external(tensor: &TensorProto, dtype: DType, shape: &[usize], storage: &Storage) -> Result<Constant> {
    let (file, start) = external_start(tensor, storage)?;
    let constant = Constant::from_file(dtype, shape, &file, start)?;
    match external_number(tensor, "length")? {
        Some(length) if length != constant.byte_count() as u64 => {
            Err(invalid!("it is declared as {}, but holds {length} bytes", constant.ty()))
        }
        _ => Ok(constant),
    }
}

/// A sparse tensor as a dense constant.
pub fn sparse(tensor: &SparseTensorProto, storage: &Storage) -> Result<Constant> {
    read_sparse(tensor, storage).map_err(|cause| cause.within(format_args!("sparse tensor {:?}", tensor.values.name)))
}

fn read_sparse(tensor: &SparseTensorProto, storage: &Storage) -> Result<Constant> {
    let values = read_dense(&tensor.values, storage)?.load()?;
    let shape = shape(&tensor.dims)?;
    let dtype = values.dtype();
    let indices = read_dense(&tensor.indices, storage)?;
    if dtype.is_text() {
        return Err(unsupported!("sparse tensors of strings"));
    }
    let count = Type::fixed(dtype, &shape).element_count();
    let count = count.ok_or_else(|| invalid!("its shape {shape:?} is too large"))?;
    storage.allow(count.saturating_mul(dtype.size()).saturating_add(values.byte_count() + indices.byte_count()))?;
    let axes = match *indices.shape() {
        [rows] if rows == values.element_count() => &[count][..],
        [rows, rank] if rows == values.element_count() && rank == shape.len() && rank > 0 => &shape,
        _ => return Err(invalid!("indices of type {} do not fit values of type {}", indices.ty(), values.ty())),
    };
    let position = |coordinates: &[i64]| {
        let step = |position, (&index, &size)| Some(position * size + geometry::index(index, size)?);
        let position = coordinates.iter().zip(axes).try_fold(0, step);
        position.ok_or_else(|| invalid!("index {coordinates:?} is outside its shape {shape:?}"))
    };
    let positions = indices.to_vec::<i64>()?.chunks(axes.len()).map(position).collect::<Result<Vec<_>>>()?;
    Ok(Constant::filled_by(dtype, &shape, |bytes| {
        for (position, value) in positions.into_iter().zip(values.bytes().unwrap_or_default().chunks(dtype.size())) {
            bytes[position * value.len()..][..value.len()].copy_from_slice(value);
        }
        Ok(())
    })?)
}
