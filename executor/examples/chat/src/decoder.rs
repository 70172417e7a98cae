//! The model, with its caches of keys and values, and any other state, kept in a scope from one run to the next.

use std::path::Path;

use oarlock_executor::{Executor, Model, Options, Port, RunOptions, Scope, Tensor, TensorView};
use serde_json::Value;

use crate::{Result, read_json};

/// A prompt is read this many tokens at a time, because most models give logits for every token.
const PIECE_TOKENS: usize = 256;

pub struct Decoder {
    executor: Executor,
    /// The state before any token.
    empty: Scope,
    end_tokens: Vec<u64>,
    longest_text: usize,
    /// How many positions the model takes for each token. Most count their tokens themselves, and take none.
    position_streams: usize,
}

/// The state of one text. Any number of them can share a decoder.
pub struct Text {
    scope: Scope,
    length: usize,
}

fn size(value: &Value) -> Result<usize> {
    Ok(value.as_u64().ok_or("genai_config.json lacks a size")? as usize)
}

/// Zeros in the shape of a state for one text. A cache starts with no tokens, unless it only ever holds a window of them.
fn empty_state(input: &Port, settings: &Value) -> Result<Tensor> {
    let mut shape = Vec::new();
    for (axis, &known) in input.ty.dims().unwrap_or_default().iter().enumerate() {
        shape.push(match (known, input.axis_name(axis)) {
            (Some(size), _) => size,
            (None, Some("batch_size")) => 1,
            (None, Some("kv_cache_dim")) => size(&settings["head_size"])?,
            (None, Some("past_sliding_length")) => size(&settings["sliding_window"]["window_size"])?,
            (None, _) => 0,
        });
    }
    let dtype = input.ty.dtype();
    Ok(Tensor::from_bytes(dtype, &shape, &vec![0; shape.iter().product::<usize>() * dtype.size()])?)
}

impl Decoder {
    /// Compiles the model so that each output `present.NAME` goes back in as `past_key_values.NAME` or `past.NAME`.
    pub fn open(folder: &Path) -> Result<Self> {
        let settings = &read_json(&folder.join("genai_config.json"))?["model"];
        let mut options = Options::default();
        let model = Model::open(folder.join("model.onnx"), &options)?;
        let empty = Scope::new();
        let mut position_streams = 0;
        for input in model.interface().input_ports() {
            if let Some(("past" | "past_key_values", part)) = input.name.split_once('.') {
                empty.set(&input.name, empty_state(input, &settings["decoder"])?)?;
                options = options.carry(format!("present.{part}"), &input.name);
            } else if input.name == "position_ids" {
                // A model that can also see images takes a time, a row and a column. For text they are all the same.
                position_streams = if input.ty.rank() == Some(3) { 3 } else { 1 };
            }
        }
        let end_tokens = match &settings["eos_token_id"] {
            Value::Array(tokens) => tokens.iter().filter_map(Value::as_u64).collect(),
            token => Vec::from_iter(token.as_u64()),
        };
        let longest_text = size(&settings["context_length"])?;
        Ok(Self { executor: Executor::from_model(model, options)?, empty, end_tokens, longest_text, position_streams })
    }

    pub fn start(&self) -> Text {
        Text { scope: self.empty.child(), length: 0 }
    }

    pub fn ends_reply(&self, token: u32) -> bool {
        self.end_tokens.contains(&token.into())
    }

    /// Adds tokens to a text, and gives the logits of the token that follows them.
    pub fn read(&self, text: &mut Text, tokens: &[u32]) -> Result<Vec<f32>> {
        if text.length + tokens.len() > self.longest_text {
            return Err(format!("the model can read at most {} tokens", self.longest_text).into());
        }
        let mut logits = Vec::new();
        for piece in tokens.chunks(PIECE_TOKENS) {
            logits = self.run(text, piece)?;
            text.length += piece.len();
        }
        Ok(logits)
    }

    fn run(&self, text: &Text, tokens: &[u32]) -> Result<Vec<f32>> {
        let ids = Vec::from_iter(tokens.iter().map(|&token| i64::from(token)));
        let mask = vec![1_i64; text.length + ids.len()];
        let positions = Vec::from_iter(text.length as i64..mask.len() as i64).repeat(self.position_streams);
        let mut inputs = vec![
            ("input_ids", TensorView::new(&[1, ids.len()], &ids)?),
            ("attention_mask", TensorView::new(&[1, mask.len()], &mask)?),
        ];
        match self.position_streams {
            0 => {}
            1 => inputs.push(("position_ids", TensorView::new(&[1, ids.len()], &positions)?)),
            streams => inputs.push(("position_ids", TensorView::new(&[streams, 1, ids.len()], &positions)?)),
        }
        let options = RunOptions::default().scope(&text.scope).outputs(&["logits"]);
        let outputs = self.executor.run_with(inputs, options)?;
        let logits = &outputs["logits"];
        let &[1, _, words] = logits.shape() else { return Err("the logits are not [1, tokens, words]".into()) };
        Ok(logits.as_slice::<f32>()?.rchunks(words).next().unwrap_or_default().to_vec())
    }
}
