//! Reads the inputs and expected outputs in a folder of ONNX's test data.

use std::path::Path;

use oarlock_ir::{Constant, DType};

use super::proto::{ModelProto, OptionalProto, SequenceProto, TensorProto, ValueInfoProto};
use super::value::{Declared, PRESENT, SHAPES};
use super::{decode, tensor};
use crate::Error;
use crate::error::{Result, invalid, unsupported};
use crate::storage::Storage;

/// One `test_data_set_N` folder, as tensors under the names that the model's program has for them.
#[derive(Debug)]
#[non_exhaustive]
pub struct TestData {
    /// What to run the model on.
    pub inputs: Vec<(String, Constant)>,
    /// What to expect. Nothing is expected of the content of an optional output that is absent.
    pub outputs: Vec<(String, Constant)>,
}

impl TestData {
    /// Reads `input_N.pb` and `output_N.pb` in a folder, which take their names and kinds from the model.
    pub fn load(model: impl AsRef<Path>, folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref();
        let [input_files, output_files] = ["input", "output"].map(|kind| {
            let paths = (0..).map(|number: usize| folder.join(format!("{kind}_{number}.pb")));
            Vec::from_iter(paths.take_while(|path| path.exists()))
        });
        let (inputs, outputs) = Storage::with_file(model.as_ref(), |storage| {
            let model: ModelProto = decode(storage, "model")?;
            let mut graph = model.graph.unwrap_or_default();
            let sparse = graph.sparse_initializer.iter().map(|sparse| &sparse.values);
            let defaults: std::collections::HashSet<_> =
                graph.initializer.iter().chain(sparse).map(|tensor| &tensor.name).collect();
            let is_required = |input: &ValueInfoProto| !defaults.contains(&input.name);
            // The files have no reliable names. They skip the inputs that have defaults, unless there are too many for that.
            if model.ir_version < 4
                || input_files.len() <= graph.input.iter().filter(|input| is_required(input)).count()
            {
                graph.input.retain(is_required);
            }
            if input_files.len() > graph.input.len() {
                return Err(invalid!(
                    "{folder:?} has {} inputs, and the model {}",
                    input_files.len(),
                    graph.input.len()
                ));
            }
            if output_files.len() != graph.output.len() {
                return Err(invalid!("{folder:?} has {} outputs, not {}", output_files.len(), graph.output.len()));
            }
            Ok((graph.input, graph.output))
        })?;
        let mut data = Self { inputs: Vec::new(), outputs: Vec::new() };
        for (path, info) in input_files.iter().zip(&inputs) {
            data.inputs.extend(Storage::with_file(path, |storage| parts(storage, info, true))?);
        }
        for (path, info) in output_files.iter().zip(&outputs) {
            data.outputs.extend(Storage::with_file(path, |storage| parts(storage, info, false))?);
        }
        Ok(data)
    }
}

fn parts(storage: &Storage, info: &ValueInfoProto, is_input: bool) -> Result<Vec<(String, Constant)>> {
    let part = |suffix, constant| (format!("{}{suffix}", info.name), constant);
    let composite = info.r#type.as_ref().filter(|ty| ty.sequence_type.is_some() || ty.optional_type.is_some());
    let Some(declared) = composite.map(Declared::new).transpose()? else {
        return Ok(vec![part("", tensor::dense(&decode(storage, "tensor")?, storage)?)]);
    };
    let tensors = match (declared.optional, declared.sequence) {
        (false, _) => Some(decode::<SequenceProto>(storage, "sequence")?.tensor_values),
        (true, true) => decode::<OptionalProto>(storage, "optional")?.sequence_value.map(|all| all.tensor_values),
        (true, false) => decode::<OptionalProto>(storage, "optional")?.tensor_value.map(|only| vec![only]),
    };
    let mut parts = Vec::from_iter(declared.optional.then(|| part(PRESENT, Constant::scalar(tensors.is_some()))));
    match tensors.or(is_input.then(Vec::new)).as_deref() {
        // Equal sequences of strings may be filled up to different widths.
        Some(_) if declared.sequence && !is_input && declared.tensor.dtype() == DType::Char => {
            return Err(unsupported!("a sequence of strings as an expected output"));
        }
        Some(tensors) if declared.sequence => {
            let [elements, shapes] = pack(tensors, &declared, storage)?;
            parts.extend([part("", elements), part(SHAPES, shapes)]);
        }
        Some([only]) => parts.push(part("", tensor::dense(only, storage)?)),
        Some(_) => parts.push(part("", declared.placeholder()?)),
        None => {}
    }
    Ok(parts)
}

fn pack(tensors: &[TensorProto], declared: &Declared, storage: &Storage) -> Result<[Constant; 2]> {
    let (dtype, mut bytes, mut shapes) = (declared.tensor.dtype(), Vec::new(), Vec::new());
    for tensor in tensors {
        let constant = tensor::dense(tensor, storage)?.load()?;
        if constant.dtype() != dtype {
            return Err(invalid!("a sequence of {dtype} cannot hold {}", constant.ty()));
        }
        bytes.extend(constant.bytes().unwrap_or_default());
        shapes.push(Vec::from_iter(constant.shape().iter().map(|&size| size as i64)));
    }
    let width = shapes.iter().map(Vec::len).max().unwrap_or(0);
    let rows = shapes.into_iter().flat_map(|shape| shape.into_iter().chain(std::iter::repeat(-1)).take(width));
    let shapes = Constant::new(&[tensors.len(), width], &Vec::from_iter(rows))?;
    Ok([Constant::from_bytes(dtype, &[bytes.len() / dtype.size()], &bytes)?, shapes])
}
