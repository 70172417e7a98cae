//! Chats with a language model: each line of the standard input gets a reply, which is printed as it is made.
//!
//! `chat FOLDER [TEMPERATURE [SEED]]`
//!
//! The folder is one that onnxruntime-genai's builder has written. A temperature of 0 always picks the likeliest token.

mod decoder;
mod sampler;
mod template;

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use decoder::{Decoder, Text};
use sampler::Sampler;
use template::{Message, Template};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const DEFAULT_TEMPERATURE: f32 = 0.4;
/// A reply is cut short after this many tokens.
const LONGEST_REPLY: usize = 512;

fn read_json(path: &Path) -> Result<Value> {
    let text = std::fs::read_to_string(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
    Ok(serde_json::from_str(&text)?)
}

struct Chat {
    decoder: Decoder,
    tokenizer: Tokenizer,
    template: Template,
    sampler: Sampler,
    messages: Vec<Message>,
    /// The model's state after the conversation so far.
    text: Text,
    /// What that state has read.
    transcript: String,
}

impl Chat {
    fn open(folder: &Path, sampler: Sampler) -> Result<Self> {
        let decoder = Decoder::open(folder)?;
        Ok(Self {
            text: decoder.start(),
            decoder,
            tokenizer: tokenizers::from_file(folder.join("tokenizer.json"))?,
            template: Template::open(folder)?,
            sampler,
            messages: Vec::new(),
            transcript: String::new(),
        })
    }

    /// Gives the model the part of the conversation that it has not read, and returns the logits of its reply's first token.
    fn catch_up(&mut self) -> Result<Vec<f32>> {
        let prompt = self.template.render(&self.messages)?;
        // Some templates rewrite earlier turns, for instance to drop their reasoning.
        if !prompt.starts_with(&self.transcript) {
            self.text = self.decoder.start();
            self.transcript.clear();
        }
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        let encodings = self.tokenizer.encode(&prompt[self.transcript.len()..], &options).wait()?;
        self.transcript = prompt;
        self.decoder.read(&mut self.text, encodings[0].ids())
    }

    fn answer(&mut self, question: String) -> Result<()> {
        self.messages.push(Message { role: "user", content: question });
        let mut logits = self.catch_up()?;
        let mut stream = self.tokenizer.decode_stream(Vec::new(), DecodeOptions::keep_specials());
        let mut reply = String::new();
        for _ in 0..LONGEST_REPLY {
            let token = self.sampler.pick(&logits);
            if self.decoder.ends_reply(token) {
                break;
            }
            // One character may take several tokens.
            if let Some(piece) = stream.step(&[token])? {
                print!("{piece}");
                io::stdout().flush()?;
                reply += &piece;
            }
            logits = self.decoder.read(&mut self.text, &[token])?;
        }
        println!();
        self.transcript += &reply;
        self.messages.push(Message { role: "assistant", content: reply });
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let folder = arguments.first().ok_or("usage: chat FOLDER [TEMPERATURE [SEED]]")?;
    let temperature = arguments.get(1).map_or(Ok(DEFAULT_TEMPERATURE), |text| text.parse())?;
    let seed = arguments.get(2).map_or_else(|| Ok(fastrand::u64(..)), |text| text.parse())?;
    let mut chat = Chat::open(Path::new(folder), Sampler::new(temperature, seed))?;
    loop {
        if io::stdin().is_terminal() {
            eprint!("> ");
        }
        let Some(question) = io::stdin().lines().next() else { return Ok(()) };
        chat.answer(question?)?;
    }
}
