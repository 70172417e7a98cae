//! Finds speech in several audio streams at once, with one executor and a scope for each stream.
//!
//! `cargo run --release --example voice -- silero_vad.onnx first.wav second.wav`
//!
//! The model is Silero VAD, version 5 or 6, which the Python package `silero-vad` ships in its `data` folder. The files
//! are 16-bit mono at 16 kHz. The model's state passes from each run to the next through the stream's scope.

use oarlock_executor::{Executor, Options, RunOptions, Scope, Tensor, TensorView};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RATE: u32 = 16_000;
/// The model takes this many new samples at a time, after the last few of the chunk before.
const CHUNK: usize = 512;
const CONTEXT: usize = 64;

/// The stretches of speech in one stream, in seconds.
fn listen(executor: &Executor, scope: &Scope, path: &str) -> Result<Vec<[f32; 2]>> {
    let mut audio = hound::WavReader::open(path)?;
    let format = audio.spec();
    if (format.sample_rate, format.channels, format.bits_per_sample) != (RATE, 1, 16) {
        return Err("it is not 16-bit mono at 16 kHz".into());
    }
    let rate = Tensor::new(&[], &[i64::from(RATE)])?;
    let mut samples = audio.samples::<i16>();
    let mut window = [0.0_f32; CONTEXT + CHUNK];
    let mut speech = Vec::<[f32; 2]>::new();
    let mut was_speech = false;
    for chunk in 0..samples.len() / CHUNK {
        window.copy_within(CHUNK.., 0);
        for (slot, sample) in window[CONTEXT..].iter_mut().zip(&mut samples) {
            *slot = f32::from(sample?) / 32768.0;
        }
        let inputs = [("input", TensorView::new(&[1, window.len()], &window)?), ("sr", rate.view())];
        let outputs = executor.run_with(inputs, RunOptions::default().scope(scope))?;
        let is_speech = outputs["output"].as_slice::<f32>()?[0] > 0.5;
        let [start, end] = [chunk, chunk + 1].map(|edge| (edge * CHUNK) as f32 / RATE as f32);
        match speech.last_mut() {
            Some(last) if is_speech && was_speech => last[1] = end,
            _ => speech.extend(is_speech.then_some([start, end])),
        }
        was_speech = is_speech;
    }
    Ok(speech)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, paths @ ..] = &arguments[..] else { return Err("usage: voice silero_vad.onnx AUDIO.wav...".into()) };
    let executor = Executor::load(model, Options::default().threads(1).carry("stateN", "state"))?;

    // Each stream's first run finds the initial state here, and stores the next in the stream's own scope.
    let root = Scope::new();
    root.set("state", Tensor::new(&[2, 1, 128], &[0.0_f32; 256])?)?;
    std::thread::scope(|threads| {
        let listeners: Vec<_> =
            paths.iter().map(|path| threads.spawn(|| listen(&executor, &root.child(), path))).collect();
        for (path, listener) in paths.iter().zip(listeners) {
            let speech = listener.join().expect("a listener panicked").map_err(|cause| format!("{path}: {cause}"))?;
            speech.iter().for_each(|[start, end]| println!("{path}: speech from {start:.2} s to {end:.2} s"));
        }
        Ok(())
    })
}
