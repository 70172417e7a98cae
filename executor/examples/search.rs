//! Finds the lines of a text file that are nearest in meaning to each query.
//!
//! `cargo run --release --example search -- model.onnx tokenizer.json lines.txt "a query"...`
//!
//! The model is a BERT-like sentence encoder, such as all-MiniLM-L6-v2. `README.md` says where to get it.

use oarlock_executor::{Executor, Options, TensorView};
use rten_text::Tokenizer;
use rten_text::tokenizer::EncodeOptions;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 32;
/// A longer text is cut short.
const MOST_TOKENS: usize = 256;
const SHOWN: usize = 3;

struct Encoder {
    executor: Executor,
    tokenizer: Tokenizer,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Encoder {
    /// One vector of length 1 for each text.
    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let mut rows = Vec::new();
        for (index, &text) in texts.iter().enumerate() {
            let options = EncodeOptions { max_chunk_len: Some(MOST_TOKENS), ..EncodeOptions::default() };
            rows.push((index, self.tokenizer.encode(text, Some(options))?.into_token_ids()));
        }
        // Texts of like length share a batch, so that little of it is padding.
        rows.sort_by_key(|(_, tokens)| tokens.len());
        let mut vectors = vec![Vec::new(); texts.len()];
        for batch in rows.chunks(BATCH) {
            let tokens: Vec<_> = batch.iter().map(|(_, tokens)| &tokens[..]).collect();
            batch.iter().zip(self.embed_batch(&tokens)?).for_each(|(&(index, _), vector)| vectors[index] = vector);
        }
        Ok(vectors)
    }

    fn embed_batch(&self, rows: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let length = rows.iter().map(|row| row.len()).max().unwrap_or(0);
        let cells = || rows.iter().flat_map(|row| (0..length).map(|position| row.get(position)));
        let ids: Vec<i64> = cells().map(|token| token.map_or(0, |&id| id.into())).collect();
        let mask: Vec<i64> = cells().map(|token| token.is_some().into()).collect();
        let types = vec![0_i64; ids.len()];
        let shape = [rows.len(), length];
        let outputs = self.executor.run([
            ("input_ids", TensorView::new(&shape, &ids)?),
            ("attention_mask", TensorView::new(&shape, &mask)?),
            ("token_type_ids", TensorView::new(&shape, &types)?),
        ])?;
        let states = outputs.get("last_hidden_state").ok_or("the model has no output \"last_hidden_state\"")?;
        let &[_, _, width] = states.shape() else { return Err("the model gives no vector for each token".into()) };

        // A text's direction is that of the mean of its tokens, without the padding.
        let pool = |(states, row): (&[f32], &&[u32])| {
            let column = |at: usize| states[at..].iter().step_by(width).take(row.len()).sum();
            let sum: Vec<f32> = (0..width).map(column).collect();
            let norm = dot(&sum, &sum).sqrt();
            sum.iter().map(|element| element / norm).collect()
        };
        Ok(states.as_slice()?.chunks(length * width).zip(rows).map(pool).collect())
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, tokenizer, path, queries @ ..] = &arguments[..] else {
        return Err("usage: search model.onnx tokenizer.json LINES.txt QUERY...".into());
    };
    let text = std::fs::read_to_string(path).map_err(|cause| format!("{path}: {cause}"))?;
    let tokenizer = Tokenizer::from_file(tokenizer).map_err(|cause| format!("{tokenizer}: {cause}"))?;
    let encoder = Encoder { executor: Executor::load(model, Options::default())?, tokenizer };

    let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let index = encoder.embed(&lines)?;
    for query in queries {
        let wanted = encoder.embed(&[query])?.remove(0);
        let mut ranked: Vec<_> = index.iter().map(|vector| dot(vector, &wanted)).zip(&lines).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        println!("{query}");
        ranked.iter().take(SHOWN).for_each(|(score, line)| println!("  {score:.3}  {line}"));
    }
    Ok(())
}
