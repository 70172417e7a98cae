//! The `.pdiparams` file: a bare run of records without names, in the order of the parameters' sorted names.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use oarlock_ir::{Constant, DType, Type};
use prost::Message;

use super::schema::{Block, Declared, PARAMETER};
use crate::ErrorKind;
use crate::error::{Result, invalid};
use crate::files::Reader;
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

/// The name of the file that holds the weights of this graph.
pub fn location(storage: &Storage) -> PathBuf {
    super::files::weights_of(Path::new(storage.main().path().file_name().unwrap_or_default()))
}

/// The graph's weights. Large ones are not read.
pub fn read(storage: &Storage, graph: &Block) -> Result<Weights> {
    let parameters = parameters(graph);
    if parameters.is_empty() {
        return Ok(Weights::new());
    }
    let path = location(storage);
    let file = storage.neighbour(&path)?;
    let mut records = Records { path: &path, reader: Reader::new(&file), position: 0 };
    let mut weights = Weights::new();
    for (&name, declared) in &parameters {
        weights.insert(name.into(), records.next(name, declared)?);
    }
    match file.length() - records.position {
        0 => Ok(weights),
        surplus => Err(records.mismatch(format!("{surplus} bytes follow the graph's {} parameters", parameters.len()))),
    }
}

struct Records<'a> {
    path: &'a Path,
    reader: Reader<'a>,
    position: u64,
}

impl Records<'_> {
    fn mismatch(&self, how: String) -> ErrorKind {
        invalid!(
            "{:?} does not hold this graph's weights: {how}\n  use the two files that were saved together",
            self.path
        )
    }

    /// Steps over so many bytes of the record of `name`, and gives their place.
    fn skip(&mut self, count: u64, name: &str) -> Result<Range<u64>> {
        let length = self.reader.file.length();
        if count > length - self.position {
            return Err(invalid!(
                "{:?} ends after {length} bytes, before the end of the parameter {name:?}\n  it is truncated, or \
                belongs to another graph; download or copy it again",
                self.path
            ));
        }
        self.position += count;
        Ok(self.position - count..self.position)
    }

    fn take(&mut self, count: u64, name: &str) -> Result<&[u8]> {
        let range = self.skip(count, name)?;
        self.reader.bytes(range)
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
            self.skip(length, name)?;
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
        let elements = self.skip(length as u64, name)?;
        Ok(Constant::from_file(dtype, &shape, self.reader.file, elements.start)?)
    }
}
