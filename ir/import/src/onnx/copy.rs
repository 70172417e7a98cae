//! Writes a copy of a model that needs none of the original's files. All but the place of external data stays as it is.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use oarlock_ir::WeightFile;
use prost::Message;

use super::proto::{StringStringEntryProto, TensorProto};
use super::skeleton::RAW_DATA;
use super::tensor;
use super::wire::{Splice, edit_tensors, take_field};
use crate::error::{Result, invalid};
use crate::files::write_whole;
use crate::storage::Storage;

/// The longest message that protobuf's own readers take.
const MOST_BYTES: u64 = i32::MAX as u64;
/// Where tensors start in a file of external data. ONNX asks for the size of a page, so that they can be mapped.
const ALIGNMENT: u64 = 4096;
/// The tags of the fields of `TensorProto` that place its elements outside the model's file.
const EXTERNAL_DATA: u32 = 13;
const DATA_LOCATION: u32 = 14;

pub fn copy(storage: &Storage, path: &Path) -> Result<()> {
    copy_within(storage, path, MOST_BYTES)
}

fn copy_within(storage: &Storage, path: &Path, most_bytes: u64) -> Result<()> {
    let main = storage.main();
    let mut data = Splice::default();
    let mut offsets = Vec::new();
    let single = move_external_data(storage, |tensor, file, range| {
        data.push_new(vec![0; (data.length().next_multiple_of(ALIGNMENT) - data.length()) as usize]);
        offsets.push(data.length());
        data.push_other(file.clone(), range.clone());
        let mut elements = Splice::default();
        elements.push_other(file, range);
        tensor.push_field(RAW_DATA, elements);
    })?;
    if single.length() <= most_bytes || offsets.is_empty() {
        return write_whole(path, |file| single.write_to(main, file));
    }

    let mut hasher = HashingWriter(DefaultHasher::new());
    data.write_to(main, &mut hasher)?;
    let location = format!("{}.{:016x}.data", path.file_name().unwrap_or_default().display(), hasher.0.finish());
    let mut offsets = offsets.into_iter();
    let model = move_external_data(storage, |tensor, _, range| {
        let entry = |key: &str, value: String| StringStringEntryProto { key: key.into(), value };
        let external_data = vec![
            entry("location", location.clone()),
            entry("offset", offsets.next().expect("both walks meet the same tensors").to_string()),
            entry("length", (range.end - range.start).to_string()),
        ];
        tensor.push_new(TensorProto { external_data, is_external: true, ..TensorProto::default() }.encode_to_vec());
    })?;
    // The model gets its name last, so that it never lacks its data.
    write_whole(path, |file| {
        model.write_to(main, file)?;
        write_whole(&path.with_file_name(&location), |file| data.write_to(main, file))
    })
}

/// The model, in which `place` has said where the elements of each external tensor are from now on. It is given the
/// tensor's other fields to add to, and where the elements have been.
fn move_external_data(storage: &Storage, mut place: impl FnMut(&mut Splice, WeightFile, Range<u64>)) -> Result<Splice> {
    edit_tensors(storage.main(), 0, |reader, whole| {
        let mut others = Splice::default();
        let mut names_a_file = false;
        let mut rest = whole.clone();
        while let Some(field) = take_field(reader, &mut rest)? {
            names_a_file |= field.tag == EXTERNAL_DATA;
            if !matches!(field.tag, RAW_DATA | EXTERNAL_DATA | DATA_LOCATION) {
                others.push_kept(field.whole);
            }
        }
        if names_a_file {
            let proto = TensorProto::decode(reader.bytes(whole.clone())?).map_err(|cause| invalid!("{cause}"))?;
            if proto.is_external {
                let (file, range) = tensor::external_range(&proto, storage)?;
                place(&mut others, file, range);
                return Ok(others);
            }
        }
        let mut unchanged = Splice::default();
        unchanged.push_kept(whole);
        Ok(unchanged)
    })
}

struct HashingWriter(DefaultHasher);

impl Write for HashingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::proto::{GraphProto, ModelProto, OperatorSetIdProto, ValueInfoProto};
    use super::*;
    use crate::{ModelFiles, Options};

    #[test]
    fn a_copy_that_is_too_large_for_one_file_gets_data_of_its_own() {
        let byte = |name: &str, offset: &str| TensorProto {
            name: name.into(),
            data_type: 2,
            is_external: true,
            external_data: [("location", "data"), ("offset", offset)]
                .map(|(key, value)| StringStringEntryProto { key: key.into(), value: value.into() })
                .into(),
            ..TensorProto::default()
        };
        let output = ["a", "b"].map(|name| ValueInfoProto { name: name.into(), ..ValueInfoProto::default() }).into();
        let graph = GraphProto { initializer: vec![byte("a", "2"), byte("b", "0")], output, ..GraphProto::default() };
        let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 18 }];
        let model = ModelProto { ir_version: 8, graph: Some(graph), opset_import, ..ModelProto::default() };

        let source = tempfile::tempdir().unwrap();
        let target = tempfile::tempdir().unwrap();
        std::fs::write(source.path().join("model.onnx"), model.encode_to_vec()).unwrap();
        for (name, data) in [("first.onnx", [5, 6, 7]), ("second.onnx", [1, 2, 3])] {
            std::fs::write(source.path().join("data"), data).unwrap();
            let storage = Storage::new(ModelFiles::open(source.path().join("model.onnx")).unwrap());
            copy_within(&storage, &target.path().join("copy.onnx"), 0).unwrap();
            std::fs::rename(target.path().join("copy.onnx"), target.path().join(name)).unwrap();
        }
        drop(source);

        assert_eq!(target.path().read_dir().unwrap().count(), 4);
        for (name, expected) in [("first.onnx", [7, 5]), ("second.onnx", [3, 1])] {
            let program = crate::load(target.path().join(name), &Options::default()).unwrap();
            let values = program.outputs().iter().map(|output| program.constant(output.value).unwrap());
            assert!(values.map(|constant| constant.bytes().unwrap()[0]).eq(expected));
        }
    }
}
