//! ONNX files. [`load`](crate::load) reads a model; this module tells what its file says about itself.

mod alternatives;
mod copy;
mod description;
mod graph;
mod model;
mod node;
mod operators;
mod order;
mod proto;
mod skeleton;
mod survey;
pub(crate) mod table;
mod tensor;
mod test_data;
mod value;
mod wire;

use std::collections::HashMap;
use std::path::Path;

use bytes::Bytes;
use indexmap::IndexSet;
use oarlock_ir::Type;
use prost::Message;

pub(crate) use self::copy::copy;
pub use self::description::{Axis, Declaration, Description};
pub use self::test_data::{TestData, TestValue};
pub use self::value::{KEYS, PRESENT, SHAPES};
use crate::error::{Result, invalid};
use crate::files::check_location;
use crate::storage::Storage;
use crate::{Error, Imported, ModelFiles, Options};

/// What a model's file says about itself: its metadata, and the names of its axes. Other formats than ONNX say nothing.
pub fn describe(path: impl AsRef<Path>) -> Result<Description, Error> {
    let files = ModelFiles::open(path)?;
    if !files.is_onnx() {
        return Ok(Description::default());
    }
    files.read(|storage| Ok(decode::<description::ModelProto>(read_skeleton(storage)?, "model")?.describe()))
}

pub(crate) fn weight_locations(storage: &Storage) -> Result<Vec<String>> {
    let model = decode(read_skeleton(storage)?, "model")?;
    let mut locations = IndexSet::new();
    for tensor in survey::tensors(&model).into_iter().filter(|tensor| tensor.is_external) {
        if let Some(location) = tensor::external_entry(tensor, "location") {
            check_location(location.as_ref())?;
            locations.insert(location);
        }
    }
    Ok(locations.into_iter().map(String::from).collect())
}

pub(crate) fn initializers(storage: &Storage) -> Result<HashMap<String, Type>> {
    let model: proto::ModelProto = decode(read_skeleton(storage)?, "model")?;
    let tensors = model.graph.iter().flat_map(|graph| &graph.initializer);
    tensors.map(|tensor| Ok((tensor.name.clone(), tensor::type_of(tensor)?))).collect()
}

pub(crate) fn import(storage: &Storage, options: &Options) -> Result<Imported> {
    let skeleton = read_skeleton(storage)?;
    let description = decode::<description::ModelProto>(skeleton.clone(), "model")?.describe();
    let proto = decode(skeleton, "model")?;
    let model = model::Model::new(&proto, storage, options)?;
    survey::check(&model)?;
    let builder = graph::import(&model)?;
    // The decoded nodes go before the program is finished, which lowers the peak of a very long model.
    drop(model);
    drop(proto);
    Ok(Imported { program: builder.finish()?, description })
}

fn read_skeleton(storage: &Storage) -> Result<Bytes> {
    storage.check_kind_of_file()?;
    skeleton::read(storage.main())
}

fn decode<M: Message + Default>(bytes: Bytes, what: &str) -> Result<M> {
    M::decode(bytes).map_err(|cause| invalid!("it is not an ONNX {what}, or it is damaged ({cause})"))
}
