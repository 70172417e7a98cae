//! Times a list of calls whose shapes differ, for `cargo xtask bench`, which gives ONNX Runtime the same list.
//!
//! It reads `{"model", "threads", "feedback": {input: output}, "calls": [{input: {"dtype", "shape", "values"}}]}` from
//! standard input, and prints each call's milliseconds. An input that a call leaves out is the last call's output.

use std::error::Error;
use std::time::Instant;

use oarlock_executor::{Executor, Options, Outputs, Tensor};
use serde_json::{Map, Value, from_value};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn tensor(mut given: Value) -> Result<Tensor> {
    let (shape, values): (Vec<usize>, _) = (from_value(given["shape"].take())?, given["values"].take());
    Ok(match given["dtype"].as_str() {
        Some("int64") => Tensor::new(&shape, &from_value::<Vec<i64>>(values)?)?,
        Some("float32") => Tensor::new(&shape, &from_value::<Vec<f32>>(values)?)?,
        other => return Err(format!("no tensors of {other:?}").into()),
    })
}

fn main() -> Result<()> {
    if !std::env::args().any(|argument| argument == "--stdin") {
        println!("skipped: `cargo xtask bench shapes` drives this benchmark");
        return Ok(());
    }
    let mut job: Value = serde_json::from_reader(std::io::stdin().lock())?;
    let options = Options::default().threads(from_value(job["threads"].take())?);
    let executor = Executor::load(from_value::<String>(job["model"].take())?, options)?;
    let mut last = None::<Outputs>;
    let mut times = Vec::new();
    for call in from_value::<Vec<Map<String, Value>>>(job["calls"].take())? {
        let fed_back =
            job["feedback"].as_object().into_iter().flatten().filter(|(input, _)| !call.contains_key(*input));
        let mut inputs: Vec<_> = fed_back
            .filter_map(|(input, output)| Some((input.clone(), last.as_ref()?.get(output.as_str()?)?.clone())))
            .collect();
        for (name, given) in call {
            inputs.push((name, tensor(given)?));
        }
        let start = Instant::now();
        last = Some(executor.run(inputs.iter().map(|(name, tensor)| (name, tensor.view())))?);
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    println!("{}", Value::from(times));
    Ok(())
}
