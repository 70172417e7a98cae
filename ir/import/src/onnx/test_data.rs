//! Reads the inputs and expected outputs in a folder of ONNX's test data.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use oarlock_ir::{Constant, DType};
use prost::Message;

use super::proto::{MapProto, MapTypeProto, ModelProto, OptionalProto, SequenceProto, TensorProto, ValueInfoProto};
use super::value::Declared;
use super::{decode, read_skeleton, tensor, wire};
use crate::error::{Result, invalid, unsupported};
use crate::files::Reader;
use crate::storage::Storage;
use crate::{Error, ModelFiles};

/// One `test_data_set_N` folder, as values under the model's names.
#[derive(Debug)]
#[non_exhaustive]
pub struct TestData {
    /// What to run the model on.
    pub inputs: Vec<(String, TestValue)>,
    /// What to expect.
    pub outputs: Vec<(String, TestValue)>,
}

/// What one file of test data holds.
#[derive(Debug)]
pub enum TestValue {
    /// One tensor.
    Tensor(Constant),
    /// A sequence of tensors.
    Sequence(Vec<Constant>),
    /// A map.
    Map {
        /// A vector, in ascending order.
        keys: Constant,
        /// A vector of as many elements.
        values: Constant,
    },
    /// A sequence of maps that have the same keys.
    Maps {
        /// A vector, in ascending order.
        keys: Constant,
        /// A matrix with a row for each map.
        values: Constant,
    },
    /// An optional value that is not there.
    Absent,
}

impl TestData {
    /// Reads `input_N.pb` and `output_N.pb` in a folder, which take their names and kinds from the model.
    pub fn load(model: impl AsRef<Path>, folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref();
        let input_files = numbered_files(folder, "input");
        let output_files = numbered_files(folder, "output");
        let graph = ModelFiles::open(model)?.read(|storage| {
            let model: ModelProto = decode(read_skeleton(storage)?, "model")?;
            let mut graph = model.graph.unwrap_or_default();
            let sparse = graph.sparse_initializer.iter().map(|sparse| &sparse.values);
            let defaults: HashSet<_> = graph.initializer.iter().chain(sparse).map(|tensor| &tensor.name).collect();
            let is_required = |input: &ValueInfoProto| !defaults.contains(&input.name);
            // The files have no reliable names. They skip the inputs that have defaults, unless there are too many for that.
            let required = graph.input.iter().filter(|input| is_required(input)).count();
            if model.ir_version < 4 || input_files.len() <= required {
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
            Ok(graph)
        })?;
        Ok(Self { inputs: read_all(&input_files, &graph.input)?, outputs: read_all(&output_files, &graph.output)? })
    }
}

fn numbered_files(folder: &Path, kind: &str) -> Vec<PathBuf> {
    (0..).map(|number: usize| folder.join(format!("{kind}_{number}.pb"))).take_while(|path| path.exists()).collect()
}

fn read_all(paths: &[PathBuf], values: &[ValueInfoProto]) -> Result<Vec<(String, TestValue)>, Error> {
    let mut named = Vec::new();
    for (path, info) in paths.iter().zip(values) {
        named.push((info.name.clone(), ModelFiles::open(path)?.read(|storage| read_value(storage, info))?));
    }
    Ok(named)
}

fn read_value(storage: &Storage, info: &ValueInfoProto) -> Result<TestValue> {
    let one = |proto: TensorProto| tensor::dense(&proto, storage).map(TestValue::Tensor);
    let many = |proto: SequenceProto| {
        let tensors = proto.tensor_values.iter().map(|item| tensor::dense(item, storage));
        tensors.collect::<Result<_>>().map(TestValue::Sequence)
    };
    let whole = info.r#type.as_ref();
    if let Some(ty) = whole.and_then(|ty| ty.map_type.as_ref()) {
        let [keys, values] = read_maps(storage, ty, &[decode_file(storage, "map")?], &[])?;
        return Ok(TestValue::Map { keys, values });
    }
    if let Some(ty) = whole.and_then(|ty| ty.sequence_type.as_ref()?.elem_type.map_type.as_ref()) {
        let maps = decode_file::<SequenceProto>(storage, "sequence")?.map_values;
        let [keys, values] = read_maps(storage, ty, &maps, &[maps.len()])?;
        return Ok(TestValue::Maps { keys, values });
    }
    let composite = whole.filter(|ty| ty.sequence_type.is_some() || ty.optional_type.is_some());
    let Some(declared) = composite.map(Declared::new).transpose()? else {
        return one(decode_file(storage, "tensor")?);
    };
    if !declared.optional {
        return many(decode_file(storage, "sequence")?);
    }
    let optional: OptionalProto = decode_file(storage, "optional")?;
    let content = if declared.sequence { optional.sequence_value.map(many) } else { optional.tensor_value.map(one) };
    content.unwrap_or(Ok(TestValue::Absent))
}

/// The keys that some maps share, and their values, whose axes are `outer` and then one for the keys.
fn read_maps(storage: &Storage, ty: &MapTypeProto, maps: &[MapProto], outer: &[usize]) -> Result<[Constant; 2]> {
    let dtype = tensor::declared_type(&ty.value_type)?.dtype();
    let none = MapProto::default();
    let first = maps.first().unwrap_or(&none);
    let mut order: Vec<usize>;
    let keys = if tensor::dtype(ty.key_type.into())? == DType::Char {
        order = (0..first.string_keys.len()).collect();
        order.sort_by_key(|&entry| &first.string_keys[entry]);
        let sorted = Vec::from_iter(order.iter().map(|&entry| &first.string_keys[entry]));
        tensor::strings(&[order.len()], &sorted, storage)?
    } else {
        order = (0..first.keys.len()).collect();
        order.sort_by_key(|&entry| first.keys[entry]);
        Constant::vector(&Vec::from_iter(order.iter().map(|&entry| first.keys[entry])))
    };

    let mut elements = Vec::new();
    for map in maps {
        if map.keys != first.keys || map.string_keys != first.string_keys {
            return Err(unsupported!("a sequence of maps whose keys differ"));
        }
        for &entry in &order {
            let value = map.values.tensor_values.get(entry).ok_or_else(|| invalid!("a map has a key with no value"))?;
            let value = tensor::dense(value, storage)?.load()?;
            let value = tensor::strings_as(value, DType::Char, storage)?;
            if value.dtype() != dtype {
                return Err(invalid!("a map has a value of {}, not {dtype}", value.dtype()));
            }
            elements.push(value.bytes().unwrap_or_default().to_vec());
        }
    }
    let shape = [outer, &[order.len()]].concat();
    let values = if dtype == DType::Char {
        let texts =
            Vec::from_iter(elements.iter().map(|bytes| String::from_utf8_lossy(oarlock_ir::strings::trimmed(bytes))));
        tensor::strings(&shape, &texts, storage)?
    } else {
        Constant::from_bytes(dtype, &shape, &elements.concat())?
    };
    Ok([keys, values])
}

fn decode_file<M: Message + Default>(storage: &Storage, what: &str) -> Result<M> {
    storage.check_kind_of_file()?;
    let file = storage.main();
    // Stepping through the fields tells a truncated file from a damaged one.
    let mut reader = Reader::new(file);
    let mut rest = 0..file.length();
    while wire::take_field(&mut reader, &mut rest)?.is_some() {}
    decode(file.to_vec()?.into(), what)
}
