//! The names of axes, sequences, optional values, metadata and the log.

use serde_json::json;

use super::Folder;
use super::models::*;

/// A folder whose `decoder.onnx` gives back inputs that are declared as a language model's are.
fn with_decoder() -> Folder {
    let graph = graph([], "ids mask cache")
        .declared_input("ids", tensor_type(INT64, "batch_size,length"))
        .declared_input("mask", tensor_type(INT64, "batch_size,past + length"))
        .declared_input("cache", tensor_type(FLOAT, "batch_size,3,past"));
    let folder = Folder::new();
    folder.write("decoder.onnx", graph.model(18).field(14, Message::default().field(1, "labels").field(2, "a b")));
    folder
}

#[test]
fn the_names_of_axes_size_every_made_up_input() {
    let folder = with_decoder();
    let shapes = |flags: &str| {
        let report = folder.json(&format!("run decoder.onnx {flags}"));
        json!([0, 1, 2].map(|output| &report["outputs"][output]["shape"]))
    };
    assert_eq!(shapes("--dim batch_size=2 --dim length=5 --dim past=0"), json!([[2, 5], [2, 5], [2, 3, 0]]));
    assert_eq!(shapes("--shape ids=4x1 --dim past=7"), json!([[4, 1], [4, 8], [4, 3, 7]]));
    folder.refuses("decoder.onnx --dim batch_size=1", &["add --dim length=SIZE --dim past=SIZE"]);
    folder.refuses("decoder.onnx --dim batch=1", &["axis named \"batch\"", "\"batch_size\""]);
    folder.refuses("model.onnx --dim batch=1", &["names no axes"]);
}

#[test]
fn errors_and_inspect_show_the_names_of_axes() {
    let folder = with_decoder();
    for flags in ["", " --stages 1"] {
        let arguments =
            format!("decoder.onnx --dim length=1 --dim batch_size=1 --dim past=1 --shape cache=1x4x1{flags}");
        folder.refuses(&arguments, &["must be f32[batch_size, 3, past]", "ids i64[batch_size, length]"]);
    }
    let text = folder.succeeds("inspect decoder.onnx").out;
    assert!(text.contains("f32[batch_size, 3, past]") && text.contains("labels  \"a b\""), "{text}");
    let report = folder.json("inspect decoder.onnx");
    assert_eq!(report["inputs"][2]["axis_names"], json!(["batch_size", null, "past"]));
    assert_eq!(report["metadata"]["properties"]["labels"], "a b");
}

#[test]
fn a_sequence_goes_in_by_its_items_or_as_it_was_saved() {
    let graph = graph([node("Identity", "items", "same"), node("Identity", "maybe", "again")], "same again")
        .declared_input("items", sequence_of(tensor_type(INT32, "n")))
        .declared_input("maybe", optional(tensor_type(FLOAT, "n")));
    let folder = Folder::new();
    folder.write("values.onnx", graph.model(18));
    let text = folder.succeeds("run values.onnx --input items[0]=ids.npy --shape items[1]=1").out;
    let expected =
        "same: a sequence of 2\nsame[0]: i32[2], from 0 to 2\n  [2, 0]\nsame[1]: i32[1]\n  [1]\nagain: absent\n";
    assert_eq!(text, expected);

    let report = folder.json("run values.onnx --input items=ids.npy --shape items.shapes=2x1 --shape maybe=3");
    assert_eq!(report["outputs"][0]["items"][0]["first"], json!([2]));
    assert_eq!(report["outputs"][3]["name"], "again.present");
    folder.refuses("values.onnx --shape items[1]=1", &["no input \"items[1]\"", "sequence of i32[n]"]);
    folder.refuses("values.onnx --shape items[0]=1x1", &["item 0", "i32[1, 1]"]);
}

#[test]
fn the_log_says_what_was_read_only_when_it_is_asked_to() {
    let folder = Folder::new();
    let log = |level: &str| {
        let output = folder.command("run model.onnx --input ids=ids.npy").env("OARLOCK_LOG", level).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(log("info").contains("info: read a model path=\"model.onnx\""));
    assert_eq!(log("") + &log("off"), "");
    assert!(log("loud").contains("must be off, warn, info or debug"));
}

#[test]
fn the_log_and_inspect_name_new_plans_and_slow_kernels() {
    let folder = Folder::new();
    // Each trip meets a new shape. Floats have a tuned sum, and `u16` has no tuned running sum.
    let text = "oarlock 1
        input %x: f32[2]
        input %n: u16[2]
        %yes = constant bool[] true
        %trips = constant i64[] 2
        %axis = constant i64[] 0
        %y, %m = loop %trips, %yes, %x, %n (%trip: i64[], %going: bool[], %floats: f32[?], %integers: u16[?]) {
          %sum = add %floats, %floats
          %longer = concat %sum, %floats axis=0
          %totals = cum_sum %integers, %axis
          yield %going, %longer, %totals
        }
        output %y
        output %m";
    folder.write("growing.oar", text);
    let output = folder.command("run growing.oar --shape x=2 --shape n=2").env("OARLOCK_LOG", "info").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains("made a plan, because the segment had none"), "{log}");
    assert!(log.contains("made a plan, because a loop's parameter has shape [4], not [2]"), "{log}");
    let slow: Vec<&str> = log.lines().filter(|line| line.contains("runs a reference kernel")).collect();
    assert!(slow.len() == 1 && slow[0].contains("operation=\"cum_sum\""), "{log}");

    let plan = folder.json("inspect growing.oar --steps");
    assert_eq!(plan["reference_kernels"], 1);
    for step in plan["steps"].as_array().unwrap() {
        assert_eq!(step["is_reference"], step["operation"] == "cum_sum");
    }
    assert!(folder.succeeds("inspect growing.oar").out.contains("Reference kernels"));

    let bench = "bench growing.oar --seconds 0 --by-operation";
    assert!(folder.succeeds(bench).out.contains("Reference kernels"));
    for row in folder.json(bench)["by_operation"]["operations"].as_array().unwrap() {
        assert_eq!(row["reference_calls"], if row["operation"] == "cum_sum" { 2 } else { 0 });
    }
}

#[test]
fn a_map_is_given_as_values_and_keys_and_shown_by_its_entries() {
    let folder = Folder::new();
    folder.write("maps.onnx", renaming());
    folder.write("values.npy", super::npy("<f4", "(1,)", &2.0_f32.to_le_bytes()));
    folder.write("keys.npy", super::npy("<i8", "(1,)", &7_i64.to_le_bytes()));
    let text = folder.succeeds("run maps.onnx --input x=values.npy --input x.keys=keys.npy").out;
    assert_eq!(text, "y: a sequence of 1 maps\n  {\"five\": 0.00000, \"seven\": 2.00000, \"three\": 0.00000}\n");
    folder.refuses("maps.onnx --input x=values.npy", &["map from i64 to f32", "\"x.keys\""]);
}
