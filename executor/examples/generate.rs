//! Continues a text, a token at a time, with the model's cache of keys and values kept in a scope.
//!
//! `cargo run --release --example generate -- model.onnx tokenizer.json "A prompt" [TOKENS]`
//!
//! The model is a GPT-2-like decoder. Each of its outputs `present.NAME` goes back in as `past.NAME` or
//! `past_key_values.NAME`, so that after the prompt a run computes only one token. `README.md` says where to get one.

use std::io::Write;

use oarlock_executor::{Executor, Model, Options, RunOptions, Scope, Tensor, TensorView};
use rten_text::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Compiles the model so that its cache is carried from run to run, and gives a scope in which that is empty.
fn load(path: &str) -> Result<(Executor, Scope)> {
    let mut options = Options::default();
    let model = Model::open(path, &options)?;
    let empty = Scope::new();
    for input in model.interface().input_ports() {
        let Some(("past" | "past_key_values", part)) = input.name.split_once('.') else { continue };
        let ty = &input.ty;
        let Some(&[_, Some(heads), _, Some(width)]) = ty.dims() else {
            return Err(format!("input {:?} is {input}, not [batch, heads, tokens, width]", input.name).into());
        };
        empty.set(&input.name, Tensor::from_bytes(ty.dtype(), &[1, heads, 0, width], &[])?)?;
        options = options.carry(format!("present.{part}"), &input.name);
    }
    Ok((Executor::from_model(model, options)?, empty))
}

/// Gives the model new tokens, after the `cached` ones in the scope, and picks the likeliest to follow them.
fn step(executor: &Executor, scope: &Scope, cached: usize, tokens: &[u32]) -> Result<u32> {
    let ids: Vec<i64> = tokens.iter().map(|&token| token.into()).collect();
    let positions: Vec<i64> = (cached as i64..).take(ids.len()).collect();
    let mask = vec![1_i64; cached + ids.len()];
    let inputs = [
        ("input_ids", TensorView::new(&[1, ids.len()], &ids)?),
        ("position_ids", TensorView::new(&[1, ids.len()], &positions)?),
        ("attention_mask", TensorView::new(&[1, mask.len()], &mask)?),
    ];
    let outputs = executor.run_with(inputs, RunOptions::default().scope(scope))?;
    let logits = outputs.get("logits").ok_or("the model has no output \"logits\"")?;
    let &[1, _, words] = logits.shape() else { return Err("the logits are not [1, tokens, words]".into()) };
    let last = logits.as_slice::<f32>()?.rchunks(words).next().unwrap_or_default();
    let best = (0..).zip(last).max_by(|a, b| a.1.total_cmp(b.1)).ok_or("the logits are empty")?;
    Ok(best.0)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (model, tokenizer, prompt, most) = match &arguments[..] {
        [model, tokenizer, prompt] => (model, tokenizer, prompt, 30),
        [model, tokenizer, prompt, most] => (model, tokenizer, prompt, most.parse()?),
        _ => return Err("usage: generate model.onnx tokenizer.json PROMPT [TOKENS]".into()),
    };
    let tokenizer = Tokenizer::from_file(tokenizer).map_err(|cause| format!("{tokenizer}: {cause}"))?;
    let mut fresh = tokenizer.encode(prompt, None)?.into_token_ids();
    let end = tokenizer.get_token_id("<|endoftext|>");
    if fresh.is_empty() {
        return Err("the prompt is empty".into());
    }
    let (executor, empty) = load(model)?;

    // Another child of `empty` would be another text, on the same executor.
    let scope = empty.child();
    let mut cached = 0;
    let mut unprinted = Vec::new();
    print!("{prompt}");
    for _ in 0..most {
        let token = step(&executor, &scope, cached, &fresh)?;
        if end.as_ref().is_ok_and(|&end| token == end) {
            break;
        }
        (cached, fresh) = (cached + fresh.len(), vec![token]);
        // One character may take several tokens.
        unprinted.push(token);
        if let Ok(text) = tokenizer.decode(&unprinted) {
            print!("{text}");
            std::io::stdout().flush()?;
            unprinted.clear();
        }
    }
    println!();
    Ok(())
}
