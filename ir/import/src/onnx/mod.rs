//! ONNX files. [`load`](crate::load) reads a model; this module tells what its file says about itself.

mod description;
mod graph;
mod model;
mod node;
mod operators;
mod order;
mod proto;
mod survey;
pub(crate) mod table;
mod tensor;
mod test_data;
mod value;

use std::path::Path;

use indexmap::IndexSet;
use oarlock_ir::{Constant, Program};
use prost::Message;

pub use self::description::{Axis, Declaration, Description};
#[doc(hidden)]
pub use self::test_data::TestData;
use crate::error::{Result, invalid};
use crate::storage::{Storage, check_location};
use crate::{Error, Options};

/// Reads a file that holds one `TensorProto`, such as the `.pb` files of ONNX's test data.
#[doc(hidden)]
pub fn load_tensor(path: impl AsRef<Path>) -> Result<Constant, Error> {
    Storage::with_file(path.as_ref(), |storage| tensor::dense(&decode(storage, "tensor")?, storage))
}

/// The files that hold a model's external data, relative to its folder. They need not exist yet.
#[doc(hidden)]
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>, Error> {
    Storage::with_file(path.as_ref(), |storage| {
        let model = decode(storage, "model")?;
        let tensors = survey::tensors(&model).into_iter().filter(|tensor| tensor.is_external);
        let locations: IndexSet<_> = tensors.filter_map(|tensor| tensor::external_entry(tensor, "location")).collect();
        locations.into_iter().map(|location| check_location(location).map(|()| location.into())).collect()
    })
}

/// What a model's file says about itself: its metadata, and the names of its axes. Other formats than ONNX say nothing.
pub fn describe(path: impl AsRef<Path>) -> Result<Description, Error> {
    let path = path.as_ref();
    if crate::paddle::claims(path) || path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("oar")) {
        return Ok(Description::default());
    }
    Storage::with_file(path, |storage| Ok(decode::<description::ModelProto>(storage, "model")?.describe()))
}

/// The same, for an ONNX model in memory.
pub fn describe_bytes(bytes: &[u8]) -> Result<Description, Error> {
    let damaged = |cause| Error::new(None, invalid!("it is not an ONNX model, or it is damaged ({cause})"));
    Ok(description::ModelProto::decode(bytes).map_err(damaged)?.describe())
}

pub(crate) fn import(storage: &Storage, options: &Options) -> Result<Program> {
    let proto = decode(storage, "model")?;
    let model = model::Model::new(&proto, storage, options)?;
    survey::check(&model)?;
    let builder = graph::import(&model)?;
    drop(model);
    drop(proto);
    Ok(builder.finish()?)
}

fn decode<M: Message + Default>(storage: &Storage, what: &str) -> Result<M> {
    if let Some(instead) = storage.impostor() {
        return Err(invalid!("{instead}"));
    }
    M::decode(storage.bytes().clone()).map_err(|cause| {
        // Writers put the fields in order, so a model starts with the tag of its IR version.
        if storage.bytes().starts_with(&[0x08]) && cause.to_string().contains("buffer underflow") {
            invalid!("the file is truncated after {} bytes; download or copy it again", storage.bytes().len())
        } else {
            invalid!("it is not an ONNX {what}, or it is damaged ({cause})")
        }
    })
}
