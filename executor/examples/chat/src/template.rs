//! The model's own chat template, which writes a conversation as the text that the model was trained on.

use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, context};

use crate::{Result, read_json};

const NAME: &str = "chat";

pub struct Message {
    pub role: &'static str,
    pub content: String,
}

pub struct Template(Environment<'static>);

impl Template {
    pub fn open(folder: &Path) -> Result<Self> {
        let settings = read_json(&folder.join("tokenizer_config.json"))?;
        let source = match settings["chat_template"].as_str() {
            Some(source) => source.to_owned(),
            None => std::fs::read_to_string(folder.join("chat_template.jinja"))
                .map_err(|cause| format!("the model has no chat template: {cause}"))?,
        };
        // Templates are written for Python's Jinja, as `transformers` sets it up.
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        for token in ["bos_token", "eos_token"] {
            environment.add_global(token, settings[token].as_str().unwrap_or_default());
        }
        environment.add_template_owned(NAME, source)?;
        Ok(Self(environment))
    }

    /// The conversation, up to where the model's next reply begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let as_value = |message: &Message| context! { role => message.role, content => message.content.as_str() };
        let messages = Vec::from_iter(messages.iter().map(as_value));
        Ok(self.0.get_template(NAME)?.render(context! { messages, add_generation_prompt => true })?)
    }
}
