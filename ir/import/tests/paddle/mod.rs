//! Paddle's files: where they are found, how weights meet parameters, and what faulty ones are told.

mod writer;

use std::fs;
use std::path::Path;

use oarlock_import::{ErrorKind, ModelFiles, Options, load};
use serde_json::json;
use writer::*;

/// Gives two parameters, whose names sort the other way round from their numbers. A third has no record.
fn two_parameters() -> [Operation; 5] {
    [
        parameter(1, "w_2", &[2]),
        parameter(2, "w_10", &[20, 30]),
        parameter(3, "state", &[]).unsaved(),
        fetch(2, 1),
        fetch(1, 0),
    ]
}

fn two_records() -> [Vec<u8>; 2] {
    [record(&[20, 30], &[0.5; 600]), record(&[2], &[1.0, 2.0])]
}

#[track_caller]
fn assert_refused(path: impl AsRef<Path>, wanted: &str) {
    let message = load(path, &Options::default()).unwrap_err().to_string();
    assert!(message.contains(wanted), "{message}");
}

#[test]
fn records_follow_the_sorted_names_and_large_ones_stay_in_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = save(folder.path(), &two_parameters(), &two_records());
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    for (version, path) in [(1, &*path), (4, folder.path())] {
        fs::write(folder.path().join("model.json"), graph(version, &two_parameters())).unwrap();
        let program = load(path, &Options::default()).unwrap();
        assert!(program.outputs().iter().map(|output| &output.name).eq(["fetch_name_0", "fetch_name_1"]));
        let [small, large] = [0, 1].map(|place| program.constant(program.outputs()[place].value).unwrap());
        assert_eq!(small.to_vec::<f32>().unwrap(), [1.0, 2.0]);
        assert!(large.bytes().is_none());
        assert_eq!(large.to_vec::<f32>().unwrap(), [0.5; 600]);
    }
}

#[test]
fn a_graph_tells_whether_it_needs_a_file_of_weights() {
    let folder = tempfile::tempdir().unwrap();
    let path = save(folder.path(), &two_parameters(), &[]);
    assert_eq!(ModelFiles::open(&path).unwrap().weight_locations().unwrap(), ["model.pdiparams"]);
    assert_refused(&path, "model.pdiparams\", which cannot be opened");
    save(folder.path(), &[data(1, "x", &[-1]), fetch(1, 0)], &[]);
    assert!(ModelFiles::open(&path).unwrap().weight_locations().unwrap().is_empty());
    load(folder.path(), &Options::default()).unwrap();
}

#[cfg(unix)]
#[test]
fn weights_may_leave_the_folder_only_along_with_their_graph() {
    let [store, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let stored = save(store.path(), &two_parameters(), &two_records());
    let path = folder.path().join("model.json");
    std::os::unix::fs::symlink(stored.with_extension("pdiparams"), path.with_extension("pdiparams")).unwrap();
    fs::copy(&stored, &path).unwrap();
    assert_refused(&path, "leads out of the model's folder");
    fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink(stored, &path).unwrap();
    load(path, &Options::default()).unwrap();
}

#[test]
fn weights_must_be_those_of_the_graph() {
    let folder = tempfile::tempdir().unwrap();
    let [large, small] = two_records();
    let with = |records: &[Vec<u8>]| save(folder.path(), &two_parameters(), records);
    assert_refused(with(&[small.clone(), large.clone()]), "\"w_10\" is f32[20, 30], but its record is f32[2]");
    assert_refused(with(&[large.clone(), small.clone(), small.clone()]), "32 bytes follow the graph's 2 parameters");
    let mut integers = small.clone();
    integers[21] = 2;
    assert_refused(with(&[large.clone(), integers]), "\"w_2\" is f32[2], but its record is i32[2]");
    assert_refused(with(&[b"version https://git-lfs.github.com/spec/v1".into()]), "git lfs pull");
    for length in 0..small.len() {
        assert_refused(with(&[large.clone(), small[..length].into()]), "before the end of the parameter \"w_2\"");
    }
}

#[test]
fn other_files_are_told_what_to_do() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    assert_refused(folder.path(), "a folder with no Paddle model");
    assert_refused(file("old.pdiparams", ""), "weights, and no graph");
    assert_refused(file("old.pdmodel", ""), "legacy .pdmodel format; load it in Paddle 3");
    assert_refused(file("config.json", "{}"), "not a Paddle model");
    assert_refused(folder.path(), "legacy .pdmodel format");
    assert_refused(file("a.json", &graph(4, &[])[..50]), "truncated after 50 bytes");
    assert_refused(file("a.json", &graph(5, &[])), "version 5, and the newest that Oarlock reads is 4; update");
    assert_refused(file("a.pdiparams", ""), "a.json\" instead");
    file("config.pdiparams", "");
    assert_refused(folder.path(), "holds [\"a.json\", \"config.json\"]");
}

#[test]
fn all_that_a_graph_lacks_is_listed_once() {
    let folder = tempfile::tempdir().unwrap();
    let inner = [op("3.fancy", &[1]).floats(5, 0), op("2.yield", &[5])];
    let operations = [
        op("data", &[]).with(json!({"name": "x"})).gives(1, "c64", &[]),
        op("lgamma", &[1]).floats(2, 0),
        op("relu", &[2]).with(json!({"slope": 1, "struct_name": "/Net/"})).floats(3, 0),
        op("dropout", &[3]).with(json!({"is_test": false})).floats(4, 0),
        op("if", &[4]).region(&[], &inner).region(&[], &inner).floats(6, 0),
    ];
    let error = load(save(folder.path(), &operations, &[]), &Options::default()).unwrap_err();
    let ErrorKind::Unsupported(lacks) = error.kind() else { panic!("{error}") };
    let wanted = [
        "element type c64",
        "operation lgamma",
        "attribute \"slope\" of relu",
        "dropout with is_test = 0",
        "operation custom_op.fancy",
    ];
    assert_eq!(lacks, &wanted);
}

#[test]
fn nothing_that_a_graph_says_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let around = |operation| save(folder.path(), &[data(1, "x", &[2, 2]), operation, fetch(2, 0)], &[]);
    let named = op("relu", &[1, 1]).with(json!({"struct_name": "/Net/ReLU/"}));
    assert_refused(around(named.floats(2, 2)), "an operand at position 1, in node \"/Net/ReLU/%2\" (relu)");
    assert_refused(around(op("relu", &[1]).floats(3, 2).floats(2, 2)), "reading value 2, which only training needs");
    assert_refused(around(op("relu", &[1]).gives(2, "i32", &[2, 2])), "a result of i32");
    assert_refused(around(op("relu", &[7]).floats(2, 2)), "value 7 is read before it is defined");
}

#[test]
fn a_list_has_a_limit_on_its_length() {
    let folder = tempfile::tempdir().unwrap();
    let operations = [data(1, "x", &[1]), op("0.combine", &[1; 65537]).list(2, 1), fetch(1, 0)];
    assert_refused(save(folder.path(), &operations, &[]), "65537 tensors is over the limit of 65536");
}
