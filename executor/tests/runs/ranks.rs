//! The ways in which an MPI job can end. The test starts itself again on each rank.

use std::process::{Command, Stdio};

use oarlock_executor::ir::Program;
use oarlock_executor::pipeline::{Job, Partition, PipelineOptions};
use oarlock_executor::{Error, Options, RunOptions};

use crate::{count, floats, y};

const SCENE: &str = "OARLOCK_TEST_SCENE";

fn play(job: &Job, scene: &str) -> Result<(), Error> {
    let program = Program::parse("oarlock 1\ninput %x: f32[?]\n%a = neg %x\n%y = add %a, %a\noutput %y")?;
    let options = PipelineOptions::new(Options::default().optimize(false).threads(1)).stages(2).micro_batches(2);
    match (scene, job.rank()) {
        ("server panics", 1) | ("leader panics", 0) => panic!("planted"),
        ("server leaves", 1) | ("leader leaves", 0) => return Ok(()),
        (_, 1) => return job.serve(program, options),
        _ => {}
    }
    let x = floats(&[1.0, 2.0, 3.0]);
    let pipeline = job.lead(Partition::new(program, options, [("x", x.view())])?)?;
    assert!(pipeline.run([("x", count(0).view())]).is_err());
    assert_eq!(y(&pipeline.run([("x", x.view())])?), [-2.0, -4.0, -6.0]);
    if scene == "consumer panics" {
        pipeline.stream(std::iter::repeat([("x", x)]), RunOptions::default(), |_| panic!("planted"))?;
    }
    Ok(())
}

#[test]
fn no_rank_is_left_waiting() {
    if let Ok(scene) = std::env::var(SCENE) {
        return Job::run(|job| play(job, &scene)).unwrap();
    }
    for (scene, status, words) in [
        ("a refused batch does no harm", 0, ""),
        ("leader leaves", 0, ""),
        ("server leaves", 1, "rank 1: it ended without serving its stage"),
        ("server panics", 1, "rank 1: its main thread panicked: planted"),
        ("leader panics", 1, "rank 0: its main thread panicked: planted"),
        ("consumer panics", 1, "rank 0: the consumer of results panicked: planted"),
    ] {
        // On this machine's shared memory and loopback only.
        let flags = "--allow-run-as-root --oversubscribe --bind-to none --timeout 120 -H localhost:2 -n 2 --mca pml ob1 \
                     --mca btl self,vader --mca oob_tcp_if_include lo --mca odls_base_sigkill_timeout 0";
        let mut command = Command::new("mpirun");
        command.args(flags.split_whitespace()).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "ranks::no_rank_is_left_waiting"]).env(SCENE, scene).env("RUST_BACKTRACE", "0");
        let output = command.stdin(Stdio::null()).output().expect("Open MPI's mpirun is on the path");
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let has_run = status != 0 || out.matches("1 passed").count() == 2;
        assert!(output.status.code() == Some(status) && has_run && err.contains(words), "{scene}: {out}\n{err}");
    }
}
