//! The command as a user meets it: its results, its exit status, and what it says about mistakes.

#[path = "../../../ir/import/tests/models/mod.rs"]
mod models;
#[path = "command/pipelines.rs"]
mod pipelines;
mod snapshot;
#[path = "command/values.rs"]
mod values;

use std::collections::BTreeSet;
use std::io::Read;
use std::process::{Command, Stdio};

use models::*;
use serde_json::{Value, json};

/// A folder that holds `model.onnx`, which looks `ids` up in a table of three rows, and `ids.npy`.
struct Folder(tempfile::TempDir);

struct Outcome {
    status: Option<i32>,
    out: String,
    err: String,
}

fn npy(code: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn lookup() -> Message {
    let graph = graph([node("Gather", "table ids", "rows").named("embed")], "rows").input("ids", INT32, &[-1]);
    graph.initializer(floats("table", &[3, 2], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0])).model(18)
}

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("model.onnx", lookup());
        folder.write("ids.npy", npy("|u1", "(2,)", &[2, 0]));
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.0.path().join(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_oarlock"));
        command.args(line.split(' ')).current_dir(self.0.path());
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.0.path().join("hub"));
        command
    }

    fn oarlock(&self, line: &str) -> Outcome {
        let output = self.command(line).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status.code(), out, err }
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> Outcome {
        let outcome = self.oarlock(line);
        assert_eq!(outcome.status, Some(0), "{}", outcome.err);
        outcome
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{line} --json")).out).unwrap()
    }

    /// `run` fails with all these words, prints no result, and leaves an earlier output file alone.
    #[track_caller]
    fn refuses(&self, arguments: &str, words: &[&str]) {
        self.write("out.npz", "earlier results");
        let Outcome { status, out, err } = self.oarlock(&format!("run {arguments} --outputs out.npz"));
        assert_eq!((status, out.as_str()), (Some(1), ""), "{err}");
        assert!(err.contains("error: ") && words.iter().all(|word| err.contains(word)), "{err}");
        assert_eq!(self.read("out.npz"), b"earlier results");
    }
}

#[test]
fn run_summarises_and_saves_the_outputs() {
    let folder = Folder::new();
    let outcome = folder.succeeds("run model.onnx --input ids=ids.npy --outputs out.npz");
    assert_eq!(outcome.out, "rows: f32[2, 2], from 0.00000 to 5.00000\n  [4.00000, 5.00000, 0.00000, 1.00000]\n");
    let mut archive = zip::ZipArchive::new(std::io::Cursor::new(folder.read("out.npz"))).unwrap();
    let mut saved = vec![];
    archive.by_name("rows.npy").unwrap().read_to_end(&mut saved).unwrap();
    assert!(saved.ends_with(&float_bytes(&[4.0, 5.0, 0.0, 1.0])));
    folder.succeeds("run model.onnx --input ids=ids.npy --outputs out.npy");
    assert_eq!(folder.read("out.npy"), saved);

    folder.write("next.onnx", graph([node("Neg", "rows", "y")], "y").input("rows", FLOAT, &[2, 2]).model(18));
    assert_eq!(folder.json("run next.onnx --inputs out.npz")["outputs"][0]["min"], -5.0);
}

#[test]
fn a_report_is_written_only_after_a_run_that_succeeds() {
    let folder = Folder::new();
    folder.write("far.npy", npy("|u1", "(1,)", &[77]));
    folder.write("page.html", "earlier");
    for (inputs, cause) in [("", "\"ids\" is missing"), (" --input ids=far.npy", "index 77")] {
        let Outcome { status, out, err } = folder.oarlock(&format!("inspect model.onnx --html page.html{inputs}"));
        assert!(status == Some(1) && out.is_empty() && err.contains(cause), "{err}");
        assert_eq!(folder.read("page.html"), b"earlier");
    }
    assert_eq!(folder.json("inspect model.onnx --input ids=ids.npy --html page.html")["kernels"], 1);
    assert!(String::from_utf8(folder.read("page.html")).unwrap().contains(r#"[["embed","Gather"]]"#));
}

#[test]
fn a_mistake_in_the_inputs_is_named() {
    let folder = Folder::new();
    folder.write("floats.npy", npy("<f4", "(1,)", &[0; 4]));
    folder.write("wide.npy", npy("<i8", "(1,)", &(1_i64 << 40).to_le_bytes()));
    folder.write("matrix.npy", npy("|u1", "(1, 2)", &[0, 0]));
    folder.write("far.npy", npy("|u1", "(1,)", &[77]));
    folder.refuses("model.onnx", &["\"ids\" is missing", "i32[?]"]);
    folder.refuses("model.onnx --input idz=ids.npy", &["no input \"idz\"", "\"ids\""]);
    folder.refuses("model.onnx --input ids=floats.npy", &["\"ids\" is f32", "astype(\"int32\")"]);
    folder.refuses("model.onnx --input ids=wide.npy", &["\"ids\" holds 1099511627776"]);
    folder.refuses("model.onnx --input ids=matrix.npy", &["\"ids\"", "[1, 2]", "[?]"]);
    folder.refuses("model.onnx --input ids=far.npy", &["\"embed\" (Gather)", "77"]);
    folder.refuses("model.onnx --input ids=absent.npy", &["absent.npy"]);
    folder.refuses("model.onnx --inputs ids.npy", &["ids.npy", "--input NAME=FILE"]);
    folder.refuses("model.onnx --shape ids=4611686018427387904", &["memory"]);
}

#[test]
fn every_reader_names_what_a_failed_download_left() {
    let folder = Folder::new();
    let weight = tensor("w", FLOAT, &[2]).external("location", "left.bin");
    folder.write("external.onnx", graph([], "w").initializer(weight).model(18));
    folder.write("stored.oar", "oarlock 1\nweights \"left.bin\"\n%w = constant f32[2] at 0\noutput %w");
    folder.write("case/model.onnx", lookup());
    let pages = ["<!DOCTYPE html>", "\u{feff}<html>", "<?xml version=\"1.0\"?><Error>"];
    let pages = pages.into_iter().zip(["HTML", "HTML", "XML"]);
    for (bytes, name) in pages.chain([("version https://git-lfs.github.com/spec/v1\n", "Git LFS")]) {
        folder.write("case/data.json", bytes);
        assert!(folder.oarlock("check case").out.contains(name));
        folder.write("left.bin", bytes);
        folder.write("left.oar", bytes);
        let arrays = ["model.onnx --input ids=left.bin", "model.onnx --inputs left.bin"];
        for arguments in ["left.oar", "stored.oar", "external.onnx"].into_iter().chain(arrays) {
            folder.refuses(arguments, &["left.", name]);
        }
        assert!(folder.oarlock("pack left.bin --output packed.csv").err.contains(name));
    }
}

#[test]
fn half_an_array_file_is_called_truncated() {
    let folder = Folder::new();
    folder.succeeds("run model.onnx --input ids=ids.npy --outputs whole.npz");
    for (flag, whole) in [("--inputs ", folder.read("whole.npz")), ("--input ids=", folder.read("ids.npy"))] {
        for (length, word) in [(0, "empty"), (20, "truncated"), (whole.len() - 1, "truncated")] {
            folder.write("part", &whole[..length]);
            folder.refuses(&format!("model.onnx {flag}part"), &["part", word]);
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_one_line() {
    let folder = Folder::new();
    for line in ["run --outputs", "run --profile", "inspect --html"] {
        let Outcome { status, err, .. } = folder.oarlock(&format!("{line} /dev/full model.onnx --input ids=ids.npy"));
        assert_eq!(status, Some(1));
        assert_eq!(err, "error: cannot write \"/dev/full\": No space left on device (os error 28)\n");
    }
}

#[test]
fn a_file_that_is_no_model_is_named() {
    let folder = Folder::new();
    folder.write("half.onnx", &lookup().0[..40]);
    folder.write("notes.onnx", "these are my notes");
    folder.refuses("half.onnx --input ids=ids.npy", &["half.onnx", "truncated"]);
    folder.refuses("notes.onnx --input ids=ids.npy", &["notes.onnx", "not an ONNX model"]);
    folder.refuses("absent.onnx", &["absent.onnx"]);
}

#[test]
fn limits_and_checks_reach_the_executor() {
    let folder = Folder::new();
    folder.refuses("model.onnx --shape ids=100000 --memory-limit 64KiB", &["memory", "64.0 KiB"]);
    let root = graph([node("Neg", "x", "a"), node("Sqrt", "a", "y").named("root")], "y").input("x", FLOAT, &[4]);
    folder.write("root.onnx", root.model(18));
    assert_eq!(folder.json("run root.onnx --shape x=4")["outputs"][0]["nans"], 4);
    folder.refuses("root.onnx --shape x=4 --check-finite", &["\"root\"", "NaN"]);
    let body =
        graph([node("Neg", "v", "w")], "go w").input("i", INT64, &[]).input("go", BOOL, &[]).input("v", FLOAT, &[]);
    let endless = graph([node("Loop", "_ _ x", "y").subgraph("body", body)], "y").input("x", FLOAT, &[]);
    folder.write("endless.onnx", endless.model(18));
    folder.refuses("endless.onnx --shape x= --timeout 0.01", &["time limit"]);
}

#[test]
fn wrong_usage_exits_with_2() {
    let folder = Folder::new();
    for flags in ["--threads 0", "--shape ids=2y3", "--memory-limit lots", "--timeout=-1", "--mode fast", "--colour"] {
        assert_eq!(folder.oarlock(&format!("run model.onnx {flags}")).status, Some(2), "{flags}");
    }
}

#[test]
fn made_up_inputs_are_announced_and_follow_the_seed() {
    let folder = Folder::new();
    folder.write("copy.onnx", graph([], "x").input("x", FLOAT, &[-1]).model(18));
    let [first, again, other] =
        [1, 1, 2].map(|seed| folder.succeeds(&format!("run copy.onnx --shape x=4 --seed {seed}")));
    assert!(first.err.contains("\"x\" is made up"));
    assert!(first.out == again.out && first.out != other.out);
}

#[test]
fn a_default_is_used_unless_it_is_overridden() {
    let folder = Folder::new();
    let graph = graph([node("Neg", "k", "y")], "y").input("k", INT64, &[2]).initializer(ints("k", &[2], &[7, 8]));
    folder.write("default.onnx", graph.model(18));
    assert_eq!(folder.json("run default.onnx")["outputs"][0]["first"], json!([-7, -8]));
    assert_eq!(folder.json("run default.onnx --input k=ids.npy")["outputs"][0]["first"], json!([-2, 0]));
}

#[test]
fn names_cannot_control_the_terminal() {
    let folder = Folder::new();
    let name = "\u{1b}[2J\u{9b}0m\u{202e}";
    let graph = graph([node("Neg", "x", name).named(name)], name).input("x", FLOAT, &[1]);
    folder.write("loud.onnx", graph.model(18));
    folder.write("unknown.onnx", models::graph([node(name, "", "y")], "y").model(18));
    let lines =
        ["run loud.onnx --shape x=1", "inspect loud.onnx --steps", "inspect loud.onnx --json", "run unknown.onnx"];
    for line in lines.into_iter().chain(["inspect loud.onnx --ir", "inspect loud.onnx --stages 1"]) {
        let Outcome { out, err, .. } = folder.oarlock(line);
        let text = out + &err;
        assert!(text.contains("[2J") && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{line}: {text:?}");
    }
    assert_eq!(folder.json("inspect loud.onnx")["outputs"][0]["name"], name);
    folder.succeeds("run loud.onnx --shape x=1 --profile trace.json");
    assert!(folder.read("trace.json").is_ascii());
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = folder.command("run model.onnx --input ids=ids.npy");
    let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn bench_counts_runs_and_attributes_kernels_to_nodes() {
    let folder = Folder::new();
    let report = folder.json("bench model.onnx --shape ids=5 --seconds 0 --by-operation --profile trace.json");
    assert_eq!(report["runs"], 3);
    assert!(["load_ms", "median_ms", "p90_ms"].iter().all(|key| report[key].is_f64()));
    assert_eq!(report["by_operation"]["nodes"][0]["node"], "embed");
    let trace: Value = serde_json::from_slice(&folder.read("trace.json")).unwrap();
    assert_eq!(trace["traceEvents"][0]["args"]["nodes"], json!(["embed"]));
}

#[test]
fn inspect_shows_the_plan_once_shapes_are_known() {
    let folder = Folder::new();
    let vague = folder.json("inspect model.onnx");
    let ids = json!({
        "name": "ids", "type": "i32", "shape": [null], "axis_names": [null],
        "has_default": false, "is_sequence": false, "is_optional": false,
    });
    assert_eq!(vague["inputs"], json!([ids]));
    assert!(vague["weight_bytes"].as_u64() >= Some(24) && vague["arena_bytes"].is_null());
    assert_eq!(vague["largest_weights"], json!([{ "type": "f32", "shape": [3, 2], "bytes": 24, "node": "embed" }]));
    let exact = folder.json("inspect model.onnx --shape ids=5");
    assert_eq!(exact["stages"], json!([{ "instructions": 1 }]));
    assert!(exact["arena_bytes"].is_u64() && exact["lower_bound_bytes"].is_u64());
    folder.write("model.oar", folder.succeeds("inspect model.onnx --ir").out);
    assert_eq!(folder.json("run model.oar --input ids=ids.npy")["outputs"][0]["max"], 5.0);
}

#[test]
fn check_judges_every_data_set_by_the_folders_tolerance() {
    let folder = Folder::new();
    for (case, second) in [("right", 3.0), ("off", 3.1), ("lenient", 3.1)] {
        folder.write(&format!("{case}/model.onnx"), lookup());
        for (set, expected) in [3.0, second].into_iter().enumerate() {
            let set = format!("{case}/test_data_set_{set}");
            folder.write(&format!("{set}/input_0.pb"), tensor("", INT32, &[1]).number(5, 1));
            folder.write(&format!("{set}/output_0.pb"), floats("", &[1, 2], &[2.0, expected]));
        }
    }
    folder.write("lenient/data.json", r#"{"rtol": 0, "atol": 0.2}"#);
    assert!(folder.succeeds("check right lenient").out.ends_with("2 passed, 0 wrong, 0 refused\n"));
    for (tolerances, cause) in [("[0.2]", "JSON object"), (r#"{"atol": -1}"#, "from 0 up")] {
        folder.write("lenient/data.json", tolerances);
        assert!(folder.oarlock("check lenient").out.contains(cause));
    }
    let Outcome { status, out, .. } = folder.oarlock("check right off absent");
    assert_eq!(status, Some(1));
    assert!(out.contains("test_data_set_1") && out.ends_with("1 passed, 1 wrong, 1 refused\n"), "{out}");
}

#[cfg(feature = "hub")]
#[test]
fn a_hub_model_runs_from_the_cache_with_its_external_data() {
    let folder = Folder::new();
    let commit = "0".repeat(40);
    let snapshot = format!("hub/models--owner--repository/snapshots/{commit}");
    folder.write("hub/models--owner--repository/refs/main", &commit);
    let model = graph([], "w").initializer(tensor("w", FLOAT, &[1]).external("location", "weights.bin")).model(18);
    folder.write(&format!("{snapshot}/onnx/model.onnx"), model);
    folder.refuses("hf://owner/repository/onnx/model.onnx", &["onnx/weights.bin", "HF_HUB_OFFLINE"]);
    folder.write(&format!("{snapshot}/onnx/weights.bin"), float_bytes(&[2.5]));
    assert_eq!(folder.json("run hf://owner/repository/onnx/model.onnx")["outputs"][0]["max"], 2.5);
    folder.refuses("hf://owner/repository", &["hf://OWNER/REPO/PATH"]);
}

#[test]
fn the_simulated_device_gives_the_same_results_and_errors_and_shows_its_copies() {
    let folder = Folder::new();
    let model = "model.onnx --input ids=ids.npy";
    let on_sim = format!("{model} --device sim --streams 3 --seed 5");
    assert_eq!(folder.json(&format!("run {on_sim}"))["outputs"], folder.json(&format!("run {model}"))["outputs"]);
    let plan = folder.json(&format!("inspect {on_sim} --steps"));
    let steps = plan["steps"].as_array().unwrap().iter().map(|step| json!([step["operation"], step["place"]]));
    assert_eq!(steps.collect::<Value>(), json!([["upload", "sim"], ["gather", "sim"], ["download", "sim"]]));

    folder.write("ids.npy", npy("|u1", "(1,)", &[3]));
    folder.refuses(&on_sim, &["\"embed\" (Gather)", "index 3"]);
    folder.refuses(&format!("{model} --device cuda:4096"), &["cannot open cuda:4096", "driver"]);
    assert_eq!(folder.oarlock(&format!("run {model} --device gpu")).status, Some(2));
}

/// Adds the way to each key in `value`.
fn collect_keys(way: String, value: &Value, keys: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| collect_keys(format!("{way}.{key}"), field, keys))
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            items.iter().for_each(|item| collect_keys(format!("{way}[]"), item, keys));
        }
        _ => _ = keys.insert(way + "\n"),
    }
}

#[test]
fn the_json_keys_are_those_of_the_snapshot() {
    let folder = Folder::new();
    let mut keys = BTreeSet::new();
    folder.write("buffers.csv", "id,lower,upper,size\na,0,1,8\n");
    for line in [
        "run model.onnx --shape ids=2",
        "bench model.onnx --shape ids=2 --seconds 0 --by-operation",
        "inspect model.onnx --shape ids=2 --steps --stages 1",
        "check absent",
        "pack buffers.csv --output packed.csv",
    ] {
        let report = serde_json::from_str(&folder.oarlock(&format!("{line} --json")).out).unwrap();
        collect_keys(format!("oarlock {} ", line.split(' ').next().unwrap()), &report, &mut keys);
    }
    snapshot::compare("command-json.txt", &String::from_iter(keys));
}
