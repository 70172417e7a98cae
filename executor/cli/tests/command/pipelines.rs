//! Pipelines, on threads and on MPI ranks.

use super::*;

/// Three steps, of which the second fails on an index that is out of range, and the third reads an input.
const MODEL: &str = r#"oarlock 1
weights "model.weights"
input %x: f32[?, ?]
input %ids: i64[?]
%table = constant f32[300, 1] at 0
%lifted = exp %x @"lift"(Exp)
%rows = gather %table, %ids axis=0 @"embed"(Gather)
%sum = add %lifted, %rows @"join"(Add)
%shares = softmax %sum axis=1 @"share"(Softmax)
%y = sub %shares, %x @"lower"(Sub)
output %y
output %rows
"#;

const INPUTS: &str = "--shape x=5x3 --shape ids=5";

fn staged() -> Folder {
    let folder = Folder::new();
    folder.write("model.oar", MODEL);
    folder.write("model.weights", float_bytes(&Vec::from_iter((0..300).map(|row| row as f32))));
    folder.write("stray.npy", npy("<i8", "(5,)", &[0_i64, 1, 2, 3, 300].map(i64::to_le_bytes).concat()));
    folder
}

#[test]
fn stages_and_micro_batches_give_the_same_file() {
    let folder = staged();
    folder.succeeds(&format!("run model.oar {INPUTS} --outputs whole.npz"));
    for flags in [
        "--stages 3 --micro-batches 2",
        "--cut-after share --credits 1 --stage-device 0=sim --streams 2",
        "--micro-batches 9 --batch-axis x=0",
    ] {
        folder.succeeds(&format!("run model.oar {INPUTS} {flags} --outputs staged.npz"));
        assert_eq!(folder.read("staged.npz"), folder.read("whole.npz"), "{flags}");
    }
    let report = folder.json(&format!("bench model.oar {INPUTS} --stages 2 --micro-batches 2 --batches 3 --seconds 0"));
    assert_eq!(report["runs"], 3);
}

#[test]
fn inspect_shows_each_stage() {
    let folder = staged();
    let flags = "--cut-after embed --micro-batches 5 --no-optimize";
    let report = folder.json(&format!("inspect model.oar {INPUTS} {flags}"));
    let column = |key: &str| json!([report["stages"][0][key], report["stages"][1][key]]);
    assert_eq!(column("instructions"), json!([2, 3]));
    assert_eq!(column("weight_bytes"), json!([1200, 0]));
    assert_eq!(column("received_bytes"), json!([12 + 8, 12 + 12 + 4]));
    assert_eq!(column("sent_bytes"), json!([12 + 12 + 4, 12 + 4]));
    assert_eq!(column("last_node"), json!(["embed", "lower"]));
    assert_eq!((&report["instructions"], &report["weight_bytes"]), (&json!(5), &json!(1200)));
    let report = folder.json(&format!("inspect model.oar {INPUTS} {flags} --stage-device 1=sim --steps"));
    let place = |node: &str| {
        let is_its = |step: &&Value| step["nodes"] == json!([node]) && step["operation"] != "upload";
        report["steps"].as_array().unwrap().iter().find(is_its).unwrap()["place"].clone()
    };
    assert_eq!([place("embed"), place("share")], ["cpu", "sim"]);
    assert!(folder.succeeds(&format!("inspect model.oar {flags}")).out.contains("ends after"));
    assert!(folder.succeeds(&format!("inspect model.oar {flags} --ir")).out.contains("# stage 1\noarlock 2"));
}

#[test]
fn a_pipeline_that_cannot_run_says_why() {
    let folder = staged();
    let refuses = |flags: &str, words: &[&str]| folder.refuses(&format!("model.oar {INPUTS} {flags}"), words);
    refuses("--stages 9", &["cannot make 9 stages"]);
    refuses("--micro-batches 2 --batch-axis x=1 --batch-axis ids=none", &["\"share\" (Softmax)", "batch axis"]);
    refuses("--no-optimize --cut-after lift --stage-memory-limit 1=1KiB", &["stage 1: not enough memory"]);
    refuses("--stages 2 --timeout 0", &["stage 0: ", "time limit"]);
    folder.refuses(
        "model.oar --shape x=5x3 --input ids=stray.npy --no-optimize --cut-after lift --micro-batches 5",
        &["stage 1: ", "\"embed\""],
    );
    folder.refuses(
        "model.oar --shape x=5x3 --shape ids=4 --no-optimize --cut-after lift",
        &["stage 1: ", "\"join\"", "x [5, 3], ids [4]"],
    );
    for flags in
        ["--stages 0", "--batch-axis x", "--stage-memory-limit 1GiB", "--stage-device 0=moon", "--transport post"]
    {
        assert_eq!(folder.oarlock(&format!("run model.oar {INPUTS} {flags}")).status, Some(2), "{flags}");
    }
    if cfg!(not(feature = "mpi")) {
        refuses("--transport mpi", &["without the `mpi` feature"]);
    }
}

impl Folder {
    /// Starts a rank for each line, on this machine's shared memory and loopback only. A job that hangs is ended.
    fn on_ranks(&self, lines: &[impl AsRef<str>]) -> Outcome {
        let flags = "--allow-run-as-root --oversubscribe --bind-to none --timeout 120 --mca pml ob1 --mca btl self,vader \
                     --mca oob_tcp_if_include lo --mca odls_base_sigkill_timeout 0";
        let mut command = Command::new("mpirun");
        command.args(flags.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        for (rank, line) in lines.iter().enumerate() {
            command.args((rank > 0).then_some(":")).args(["-n", "1", env!("CARGO_BIN_EXE_oarlock")]);
            command.args(line.as_ref().split(' ')).args(["--transport", "mpi"]);
        }
        let output = command.output().expect("Open MPI's mpirun is on the path");
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status.code(), out, err }
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature `mpi`")]
fn ranks_give_the_same_file_and_only_the_first_reads_and_writes() {
    let folder = staged();
    // Each micro-batch's tensors take more than one message.
    let inputs = "--shape x=3x600000 --shape ids=3";
    let whole = folder.succeeds(&format!("run model.oar {inputs} --outputs whole.npz"));
    let first = format!("run model.oar {inputs} --micro-batches 2 --outputs ranks.npz");
    let other = "run model.oar --inputs absent.npz --micro-batches 2 --outputs never.npz";
    let Outcome { status, out, err } = folder.on_ranks(&[&*first, other, other]);
    assert_eq!((status, out), (Some(0), whole.out), "{err}");
    assert!(folder.read("ranks.npz") == folder.read("whole.npz") && !folder.0.path().join("never.npz").exists());

    let bench = format!("bench model.oar {INPUTS} --micro-batches 5 --credits 1 --batches 10 --seconds 0 --json");
    let Outcome { status, out, err } = folder.on_ranks(&[&bench, &bench]);
    assert_eq!((status, &serde_json::from_str::<Value>(&out).unwrap()["runs"]), (Some(0), &json!(3)), "{err}");
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature `mpi`")]
fn a_failing_rank_ends_the_job_with_its_message() {
    let folder = staged();
    folder.write("other.oar", MODEL.replace("sub", "add"));
    folder.write("tuned/model.oar", MODEL);
    folder.write("tuned/model.weights", [0; 1200]);
    let endless = "oarlock 1\ninput %x: f32[?]\ninput %n: i64[]\n%yes = constant bool[] true\n%a = neg %x\n\
                   %y = loop %n, %yes, %a (%trip: i64[], %going: bool[], %v: f32[?]) {\nyield %going, %v\n}\noutput %y\n";
    folder.write("endless.oar", endless);
    folder.write("many.npy", npy("<i8", "()", &i64::MAX.to_le_bytes()));

    let good = format!("run model.oar {INPUTS} --no-optimize --cut-after lift");
    let stray = "run model.oar --shape x=5x3 --input ids=stray.npy";
    let stray = format!("{stray} --no-optimize --cut-after lift --micro-batches 5");
    let late = "run endless.oar --shape x=1 --input n=many.npy --timeout 1";
    for (first, second, words) in [
        (&*stray, &*stray, "rank 1: stage 1: cannot run node \"embed\""),
        (late, late, "time limit of 1s"),
        (&good, &good.replace("model.oar", "other.oar"), "rank 1: its model is not the same"),
        (&good, &good.replace("model.oar", "tuned/model.oar"), "rank 1: its model's weights are not the same"),
        (&good, &good.replace("lift", "share"), "rank 1: its version, stages, micro-batches, cuts"),
        (&good, "run absent.oar", "rank 1: cannot load \"absent.oar\""),
        ("run model.oar --inputs absent.npz", &good, "rank 0: cannot read \"absent.npz\""),
        (
            &format!("{good} --stages 3"),
            &format!("{good} --stages 3"),
            "3 stages need as many ranks, but the job has 2",
        ),
    ] {
        let Outcome { status, out, err } = folder.on_ranks(&[first, second]);
        assert!(status == Some(1) && out.is_empty() && err.contains(words), "{first} and {second}: {status:?}\n{err}");
    }
}

#[test]
#[ignore = "needs the feature `mpi`, and 5 GiB of memory"]
fn a_tensor_of_more_than_2_gib_crosses_between_ranks() {
    const COUNT: i64 = 300_000_000;
    let folder = Folder::new();
    folder.write("count.npy", npy("<i8", "()", &COUNT.to_le_bytes()));
    let model = "oarlock 1\ninput %n: i64[]\n%zero = constant i64[] 0\n%one = constant i64[] 1\n\
                 %all = range %zero, %n, %one\n%y = reduce %all reduction=sum\noutput %y\n";
    folder.write("large.oar", model);
    let Outcome { status, out, err } = folder.on_ranks(&["run large.oar --input n=count.npy --json"; 2]);
    assert_eq!(status, Some(0), "{err}");
    assert_eq!(serde_json::from_str::<Value>(&out).unwrap()["outputs"][0]["first"][0], COUNT * (COUNT - 1) / 2);
}
