//! The `.pdiparams` file: a bare run of records without names, in the order of the parameters' sorted names.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use oarlock_ir::{Constant, DType, Type};
use prost::Message;

use super::schema::{Block, Declared, PARAMETER};
use crate::ErrorKind;
use crate::error::{Result, invalid};
use crate::storage::Storage;

pub type Weights = HashMap<String, Constant>;

#[derive(Message)]
struct Descriptor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(int64, repeated, tag = "2")]
    dims: Vec<i64>,
}

const DTYPES: [(i32, DType); 10] = {
    use DType::*;
    [(0, Bool), (1, I16), (2, I32), (3, I64), (4, F16), (5, F32), (6, F64), (20, U8), (21, I8), (22, BF16)]
};

/// The graph's parameters, in the order of their records.
pub fn parameters(graph: &Block) -> BTreeMap<&str, &Declared> {
    let operations = graph.operations.iter().filter(|operation| operation.name == PARAMETER);
    operations.filter_map(|one| Some((one.text("parameter_name")?, &one.results.first()?.declared))).collect()
}

/// The graph's weights. Large ones are not read.
pub fn read(graph_path: &Path, graph: &Block) -> Result<Weights> {
    let (parameters, path) = (parameters(graph), &super::files::weights_of(graph_path));
    if parameters.is_empty() {
        return Ok(Weights::new());
    }
    let storage = Storage::open(path).map_err(|cause| {
        invalid!("its weights must be beside it in {path:?}, which cannot be opened: {cause}\n  copy or download that file too")
    })?;
    // In a download cache both files are links into one other folder.
    let (stored, folder) = (path.canonicalize()?, std::path::absolute(path)?.with_file_name("").canonicalize()?);
    if !stored.starts_with(folder) && stored.parent() != graph_path.canonicalize()?.parent() {
        return Err(invalid!("its weights are in {path:?}, a link that leads out of the model's folder"));
    }
    if let Some(instead) = storage.impostor() {
        return Err(invalid!("its weights must be in {path:?}, but {instead}"));
    }
    let mut records = Records { path, storage: &storage, rest: storage.bytes() };
    let weights = parameters.iter().map(|(&name, declared)| Ok((name.into(), records.next(name, declared)?)));
    let weights = weights.collect::<Result<_>>()?;
    match records.rest.len() {
        0 => Ok(weights),
        surplus => Err(records.mismatch(format!("{surplus} bytes follow the graph's {} parameters", parameters.len()))),
    }
}

struct Records<'a> {
    path: &'a Path,
    storage: &'a Storage,
    rest: &'a [u8],
}

impl<'a> Records<'a> {
    fn mismatch(&self, how: String) -> ErrorKind {
        invalid!(
            "{:?} does not hold this graph's weights: {how}\n  use the two files that were saved together",
            self.path
        )
    }

    fn take(&mut self, count: u64, name: &str) -> Result<&'a [u8]> {
        usize::try_from(count).ok().and_then(|count| self.rest.split_off(..count)).ok_or_else(|| {
            let (path, length) = (self.path, self.storage.bytes().len());
            invalid!(
                "{path:?} ends after {length} bytes, before the end of the parameter {name:?}\n  it is truncated, or \
                belongs to another graph; download or copy it again"
            )
        })
    }

    /// A little-endian number of so many bytes.
    fn number(&mut self, width: u64, name: &str) -> Result<u64> {
        Ok(self.take(width, name)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn version(&mut self, name: &str) -> Result<()> {
        match self.number(4, name)? {
            0 => Ok(()),
            _ => Err(self.mismatch(format!("there is no record where that of {name:?} should start"))),
        }
    }

    fn next(&mut self, name: &str, declared: &Declared) -> Result<Constant> {
        self.version(name)?;
        // The offsets of ragged sequences, which no supported operation reads.
        for _ in 0..self.number(8, name)? {
            let length = self.number(8, name)?;
            self.take(length, name)?;
        }
        self.version(name)?;
        let length = self.number(4, name)?;
        let described = Descriptor::decode(self.take(length, name)?).ok().and_then(|descriptor| {
            let &(_, dtype) = DTYPES.iter().find(|(code, _)| *code == descriptor.dtype)?;
            let shape: Option<Vec<usize>> = descriptor.dims.iter().map(|&size| size.try_into().ok()).collect();
            Some((dtype, shape.filter(|shape| shape.len() <= Type::MAX_RANK)?))
        });
        let (Some((dtype, shape)), Declared::Tensor(wanted)) = (described, declared) else {
            return Err(self.mismatch(format!("the record of {name:?} is not that of a tensor")));
        };
        let ty = Type::fixed(dtype, &shape);
        if !wanted.covers(&ty) {
            return Err(self.mismatch(format!("the parameter {name:?} is {wanted}, but its record is {ty}")));
        }
        let length = ty.element_count().and_then(|count| count.checked_mul(dtype.size())).unwrap_or(usize::MAX);
        self.storage.constant(dtype, &shape, self.take(length as u64, name)?)
    }
}
