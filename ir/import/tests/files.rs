//! Where weights are read from, and what files that are not models are called.

mod models;
mod paddle;

use std::path::{Path, PathBuf};

use models::*;
use oarlock_import::{Error, ModelFiles, Options, load, load_bytes, onnx};
use oarlock_ir::Constant;

/// A model whose output is the tensor `w`.
fn holding(tensor: Message) -> Message {
    graph([], "w").initializer(tensor).model(18)
}

fn save(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, bytes).unwrap();
    path
}

fn weight(path: PathBuf) -> Result<Constant, Error> {
    let program = load(path, &Options::default())?;
    Ok(program.constant(program.outputs()[0].value).unwrap().clone())
}

fn external(location: &str) -> Message {
    holding(tensor("w", FLOAT, &[2]).external("location", location))
}

#[test]
fn large_weights_stay_in_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let values = Vec::from_iter((0..1000).map(|at| at as f32));
    let raw_data = 9;
    let float_data = 4;
    for field in [raw_data, float_data] {
        let model = holding(tensor("w", FLOAT, &[1000]).field(field, float_bytes(&values)));
        let weight = weight(save(folder.path(), "model.onnx", model)).unwrap();
        assert!(weight.bytes().is_none());
        assert_eq!(weight.to_vec::<f32>().unwrap(), values);
    }
}

#[test]
fn narrow_elements_are_read_from_their_wider_fields() {
    let folder = tempfile::tempdir().unwrap();
    let read = |tensor| weight(save(folder.path(), "model.onnx", holding(tensor))).unwrap();
    let int8 = 3;
    assert_eq!(read(tensor("w", int8, &[2]).numbers(5, &[-3, 4])).to_vec::<i8>().unwrap(), [-3, 4]);
    assert_eq!(read(tensor("w", FLOAT16, &[]).number(5, 0x3c00)).bytes().unwrap(), [0, 0x3c]);
    assert_eq!(read(tensor("w", BOOL, &[2]).numbers(5, &[0, 1])).to_vec::<bool>().unwrap(), [false, true]);
}

#[test]
fn a_sparse_initializer_becomes_dense() {
    let folder = tempfile::tempdir().unwrap();
    let read = |indices| {
        let sparse = Message::default().field(1, floats("w", &[2], &[7.0, 8.0])).field(2, indices).numbers(3, &[2, 3]);
        weight(save(folder.path(), "model.onnx", graph([], "w").field(15, sparse).model(18)))
    };
    for indices in [ints("", &[2], &[1, 5]), ints("", &[2, 2], &[0, 1, 1, 2])] {
        assert_eq!(read(indices).unwrap().to_vec::<f32>().unwrap(), [0.0, 7.0, 0.0, 0.0, 0.0, 8.0]);
    }
    assert!(read(ints("", &[2], &[1, 6])).unwrap_err().to_string().contains("outside its shape"));
}

#[test]
fn a_small_file_cannot_unpack_to_any_size() {
    let sparse = Message::default().field(1, floats("w", &[1], &[7.0])).field(2, ints("", &[1], &[0]));
    let model = graph([], "w").field(15, sparse.numbers(3, &[1 << 29])).model(18);
    assert!(load_bytes(&model.0, &Options::default()).unwrap_err().to_string().contains("over the limit of 1 GiB"));
}

#[test]
fn external_data_is_read_at_its_offset_and_checked_for_length() {
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), "data/weights.bin", float_bytes(&[1.0, 2.0, 3.0]));
    let with = |key, value| {
        let model = holding(tensor("w", FLOAT, &[2]).external("location", "data/weights.bin").external(key, value));
        save(folder.path(), "model.onnx", model)
    };
    assert_eq!(weight(with("offset", "4")).unwrap().to_vec::<f32>().unwrap(), [2.0, 3.0]);
    assert!(weight(with("offset", "8")).unwrap_err().to_string().contains("has only 12"));
    assert!(weight(with("length", "4")).unwrap_err().to_string().contains("holds 4 bytes"));
    assert_eq!(ModelFiles::open(with("offset", "0")).unwrap().weight_locations().unwrap(), ["data/weights.bin"]);
    assert!(load_bytes(&external("data/weights.bin").0, &Options::default()).is_err());
}

#[test]
fn external_data_cannot_be_named_outside_the_folder() {
    let folder = tempfile::tempdir().unwrap();
    let outside = save(folder.path(), "outside.bin", [0; 8]);
    for location in ["../outside.bin", outside.to_str().unwrap()] {
        let model = save(folder.path(), "inner/model.onnx", external(location));
        assert!(ModelFiles::open(&model).unwrap().weight_locations().is_err());
        assert!(weight(model).unwrap_err().to_string().contains("must be inside the model's folder"));
    }
}

#[cfg(unix)]
#[test]
fn a_link_may_leave_the_folder_only_for_the_hub_caches_blobs() {
    let folder = tempfile::tempdir().unwrap();
    let model = save(folder.path(), "repository/snapshots/revision/onnx/model.onnx", external("weights.bin"));
    let targets = [
        ("repository/blobs/1234", true),
        ("blobs/12/1234", true),
        ("blobs/99/1234", false),
        ("other/blobs/1234", false),
        ("secret", false),
    ];
    for (target, allowed) in targets {
        let link = model.with_file_name("weights.bin");
        std::os::unix::fs::symlink(save(folder.path(), target, [0; 8]), &link).unwrap();
        assert_eq!(weight(model.clone()).is_ok(), allowed, "{target}");
        std::fs::remove_file(link).unwrap();
    }
}

#[cfg(unix)]
#[test]
fn data_may_lie_beside_the_file_that_the_models_link_leads_to() {
    use std::os::unix::fs::symlink;

    let folder = tempfile::tempdir().unwrap();
    let stored = save(folder.path(), "store/model.onnx", external("weights.bin"));
    let data = save(folder.path(), "store/weights.bin", float_bytes(&[1.0, 2.0]));
    let view = save(folder.path(), "view/notes", "").with_file_name("model.onnx");
    symlink(stored, &view).unwrap();
    assert_eq!(weight(view.clone()).unwrap().to_vec::<f32>().unwrap(), [1.0, 2.0]);

    let link = view.with_file_name("weights.bin");
    symlink(data, &link).unwrap();
    assert!(weight(view.clone()).is_ok());
    std::fs::remove_file(&link).unwrap();
    symlink(save(folder.path(), "private/weights.bin", [0; 8]), &link).unwrap();
    assert!(weight(view).unwrap_err().to_string().contains("leads out of the model's folder"));
}

/// More floats than are copied to memory when a model is opened.
const MANY: usize = 5 << 18;

/// Saves `model.onnx`, whose output is `count` times `value`, in the model's file or in `data` beside it.
fn save_constant(folder: &Path, count: usize, value: f32, is_external: bool) -> PathBuf {
    let bytes = value.to_le_bytes().repeat(count);
    let weight = tensor("w", FLOAT, &[count as i64]);
    if !is_external {
        return save(folder, "model.onnx", holding(weight.field(9, bytes)));
    }
    save(folder, "data", bytes);
    save(folder, "model.onnx", holding(weight.external("location", "data")))
}

fn last_element(files: &mut ModelFiles) -> Result<f32, String> {
    let program = files.import(&Options::default()).map_err(|error| error.to_string())?.program;
    let constant = program.constant(program.outputs()[0].value).unwrap();
    Ok(*constant.to_vec().map_err(|error| error.to_string())?.last().unwrap())
}

#[test]
fn open_files_stay_the_same_model_when_they_are_removed_and_replaced() {
    for is_external in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let mut files = ModelFiles::open(save_constant(folder.path(), MANY, 1.0, is_external)).unwrap();
        assert_eq!(last_element(&mut files), Ok(1.0));
        std::fs::remove_dir_all(folder.path()).unwrap();
        save_constant(folder.path(), MANY, 2.0, is_external);
        assert_eq!(last_element(&mut files), Ok(1.0));
    }
}

#[test]
fn overwriting_in_place_is_an_error_unless_there_is_a_copy() {
    for is_external in [false, true] {
        for count in [1000, MANY] {
            let folder = tempfile::tempdir().unwrap();
            let mut files = ModelFiles::open(save_constant(folder.path(), count, 1.0, is_external)).unwrap();
            files.import(&Options::default()).unwrap();
            let mut snapshot = files.snapshot().unwrap();
            save_constant(folder.path(), count, 2.0, is_external);
            assert_eq!(last_element(&mut snapshot), Ok(1.0));
            match last_element(&mut files) {
                Ok(element) => assert!(element == 1.0 && count < MANY),
                Err(message) => assert!(message.contains("overwritten") && count == MANY, "{message}"),
            }
        }
    }
}

#[test]
fn a_model_that_was_replaced_does_not_take_its_successors_weights() {
    let folder = tempfile::tempdir().unwrap();
    let path = save_constant(folder.path(), 1000, 1.0, true);
    let mut files = ModelFiles::open(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    save_constant(folder.path(), 100_000, 2.0, true);
    assert!(last_element(&mut files).unwrap_err().contains("replaced"));
}

#[test]
fn a_copy_has_its_weights_and_leaves_its_neighbours_alone() {
    let source = tempfile::tempdir().unwrap();
    let target = tempfile::tempdir().unwrap();
    let neighbour = save_constant(target.path(), 1000, 2.0, true);
    let mut files = ModelFiles::open(save_constant(source.path(), 1000, 1.0, true)).unwrap();
    files.import(&Options::default()).unwrap();
    assert!(files.copy_to(source.path().join("data")).unwrap_err().to_string().contains("holds the weights"));
    let copy = target.path().join("copy.onnx");
    files.copy_to(&copy).unwrap();
    drop(source);
    assert_eq!(last_element(&mut ModelFiles::open(copy).unwrap()), Ok(1.0));
    assert_eq!(last_element(&mut ModelFiles::open(neighbour).unwrap()), Ok(2.0));
}

#[test]
fn a_file_that_is_no_model_is_called_what_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let whole = holding(floats("w", &[64], &[0.0; 64]));
    let files: [(&[u8], _); 6] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"some notes about a model", "not an ONNX model"),
        (&whole.0[..100], "truncated after 100 bytes"),
        (&holding(tensor("w", FLOAT, &[1 << 40]).field(9, [0; 8])).0, "\"w\":\n  it is declared as f32[1099511627776]"),
    ];
    for (bytes, words) in files {
        let message = weight(save(folder.path(), "odd.onnx", bytes)).unwrap_err().to_string();
        assert!(message.contains("odd.onnx") && message.contains(words), "{message}");
    }
}

#[test]
fn every_truncation_is_an_error() {
    let whole =
        graph([node("Softmax", "w", "y").int("axis", 0)], "y").initializer(floats("w", &[2], &[1.0; 2])).model(18);
    assert!(load_bytes(&whole.0, &Options::default()).is_ok());
    for length in 0..whole.0.len() {
        assert!(load_bytes(&whole.0[..length], &Options::default()).is_err(), "{length}");
    }
}

#[test]
fn a_model_describes_itself_even_in_text_that_is_not_utf_8() {
    let field = |tag, bytes: &[u8]| Message::default().field(tag, bytes);
    let dims = [field(2, b"batch"), Message::default().number(1, 3), Message::default().number(1, -1)];
    let shape = dims.iter().fold(Message::default(), |shape, dim| shape.field(1, dim));
    let ty = field(1, &Message::default().number(1, FLOAT).field(2, shape).0);
    let main = graph([], "x").field(2, "main").field(11, field(1, b"x").field(2, ty));
    let model = main.model(18).field(6, b"caf\xe9").field(14, field(1, b"labels").field(2, "cat dog"));

    let folder = tempfile::tempdir().unwrap();
    let description = onnx::describe(save(folder.path(), "model.onnx", &model)).unwrap();
    assert_eq!(description, ModelFiles::from_bytes(model.0).import(&Options::default()).unwrap().description);
    assert_eq!([description.graph_name, description.documentation], ["main", "caf\u{fffd}"]);
    assert_eq!(description.metadata, [("labels".into(), "cat dog".into())]);
    let axes = description.inputs[0].axes.iter().flatten().map(|axis| (axis.size, axis.name.as_deref()));
    assert_eq!(Vec::from_iter(axes), [(None, Some("batch")), (Some(3), None), (None, None)]);
    assert_eq!(description.outputs[0].axes, None);
}
