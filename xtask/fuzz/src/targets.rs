//! What is fuzzed. A model that loads is then compiled and run. Files are written in the current folder.

use std::fs;
use std::time::Duration;

use oarlock_executor::ir::Program;
use oarlock_executor::{Executor, Options, Port, RunOptions, Tensor};

const MEMORY_LIMIT: usize = 4 << 20;

/// Writing over an old file would make some file systems wait for the disk.
fn save(name: &str, bytes: &[u8]) {
    _ = fs::remove_file(name);
    fs::write(name, bytes).unwrap();
}

pub fn feed(target: &str, bytes: &[u8]) {
    let options = oarlock_import::Options::default();
    let command = |line: &str| _ = oarlock_cli::main(line.split(' ').map(Into::into));
    let program = match target {
        "text" => str::from_utf8(bytes).ok().and_then(|text| Program::parse(text).ok()),
        "onnx" => oarlock_import::load_bytes(bytes, &options).ok(),
        "paddle" => {
            // The graph ends at the first zero byte, with which the weights begin.
            let (graph, weights) = bytes.split_at(bytes.iter().take_while(|&&byte| byte != 0).count());
            save("model.json", graph);
            save("model.pdiparams", weights);
            oarlock_import::load("model.json", &options).ok()
        }
        "arrays" => {
            save("arrays", bytes);
            save("model.oar", b"oarlock 1\ninput %x: i32[*]\noutput %x \"y\"");
            let flag = if bytes.starts_with(b"PK") { "--inputs " } else { "--input x=" };
            return command(&format!("oarlock run model.oar --threads 1 {flag}arrays"));
        }
        "csv" => {
            save("buffers.csv", bytes);
            return command("oarlock pack buffers.csv --output /dev/null --effort 1");
        }
        _ => panic!("OARLOCK_FUZZ_TARGET names no target: {target:?}"),
    };
    let Some(program) = program else { return };
    if target == "text" {
        let text = format!("{program:#}");
        Program::parse(&text).unwrap_or_else(|cause| panic!("a printed program does not parse: {cause}\n{text}"));
    }
    run(program, bytes.len());
}

fn made_up(port: &Port, random: &mut fastrand::Rng, unknown: usize) -> Option<Tensor> {
    let shape: Vec<_> = port.ty.dims().unwrap_or(&[None]).iter().map(|dim| dim.unwrap_or(unknown)).collect();
    let size = port.ty.dtype().size();
    let length = shape.iter().try_fold(size, |length, &dim| length.checked_mul(dim)).filter(|&n| n <= MEMORY_LIMIT)?;
    let mut bytes = vec![0; length];
    if port.ty.dtype().is_integer() && random.u8(..8) > 0 {
        bytes.iter_mut().step_by(size).for_each(|byte| *byte = random.u8(..3))
    } else {
        bytes.fill(if size == 1 { 1 } else { random.u8(..) })
    }
    Tensor::from_bytes(port.ty.dtype(), &shape, &bytes).ok()
}

fn run(program: Program, seed: usize) {
    let random = &mut fastrand::Rng::with_seed(seed as u64);
    let options = Options::default().threads(1).memory_limit(MEMORY_LIMIT).optimize(random.u8(..4) > 0);
    let Ok(executor) = Executor::new(program, options) else { return };
    // The second run meets the first one's plans, or what its error left.
    for _ in 0..2 {
        let unknown = [0, 1, 1, 2, 2, 3, 3, 4][random.usize(..8)];
        let inputs: Vec<_> =
            executor.inputs().iter().filter_map(|port| Some((&port.name, made_up(port, random, unknown)?))).collect();
        let views = inputs.iter().map(|(name, tensor)| (name, tensor.view()));
        _ = executor.run_with(views, RunOptions::default().timeout(Duration::from_millis(10)));
    }
}
