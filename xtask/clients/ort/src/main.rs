//! MiniLM through the `ort` crate.

use std::time::{Duration, Instant};

use ort::session::Session;
use ort::value::TensorRef;

const TOKENS: usize = 32;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().nth(1).ok_or("name the model's folder")?;
    let env = ort::init().with_telemetry(false).build()?;
    let mut session = Session::builder(&env)?.commit_from_file(folder + "/onnx/model.onnx")?;
    let ids = Vec::from_iter((2000_i64..).take(TOKENS));
    let mut quickest = Duration::MAX;
    let mut states = Vec::new();
    for _ in 0..10 {
        let start = Instant::now();
        let outputs = session.run(ort::inputs![
            "input_ids" => TensorRef::from_array_view(([1, TOKENS], &ids[..]))?,
            "attention_mask" => TensorRef::from_array_view(([1, TOKENS], &[1_i64; TOKENS][..]))?,
            "token_type_ids" => TensorRef::from_array_view(([1, TOKENS], &[0_i64; TOKENS][..]))?,
        ])?;
        quickest = quickest.min(start.elapsed());
        states = outputs[0].try_extract_tensor::<f32>()?.1.iter().map(f32::to_string).collect();
    }
    println!("{} {}", quickest.as_secs_f64(), states.join(" "));
    Ok(())
}
