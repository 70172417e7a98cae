//! Turns a script into an optimised program. A line is `[NAME =] OPERATION IMAGE... ATTRIBUTE=NUMBER...`.

use std::collections::HashMap;

use oarlock_ir::passes::{Matcher, Pass, Passes};
use oarlock_ir::{Builder, Definitions, Program, ValueId};

use crate::Result;

/// The script's program, after the standard passes and our own.
pub fn compile(script: &str, definitions: &Definitions) -> Result<Program> {
    let mut parser = Parser { definitions, builder: Builder::new(), images: HashMap::new() };
    for (index, line) in script.lines().enumerate() {
        parser.add_line(line).map_err(|cause| format!("line {}: {cause}", index + 1))?;
    }
    let passes = Passes::standard().insert_after("simplify", join_growth())?;
    // The language has no built-in operations for an evaluator to fold.
    Ok(passes.run(&parser.builder.finish()?, &|_, _| None)?)
}

struct Parser<'a> {
    definitions: &'a Definitions,
    builder: Builder,
    images: HashMap<&'a str, ValueId>,
}

impl<'a> Parser<'a> {
    fn add_line(&mut self, line: &'a str) -> Result<()> {
        let words: Vec<&str> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        match words[..] {
            [] => {}
            [name, "=", operation, ref arguments @ ..] => {
                let results = self.add_call(operation, arguments)?;
                self.images.insert(name, *results.first().ok_or(format!("{operation} gives no image"))?);
            }
            [operation, ref arguments @ ..] => _ = self.add_call(operation, arguments)?,
        }
        Ok(())
    }

    /// The builder holds the call to its definition, so nothing here checks operands or attributes.
    fn add_call(&mut self, operation: &str, arguments: &[&str]) -> Result<Vec<ValueId>> {
        let mut call = self.definitions.get(operation).ok_or(format!("there is no operation {operation}"))?.call();
        let mut operands = Vec::new();
        for &argument in arguments {
            match argument.split_once('=') {
                Some((attribute, number)) => call = call.with(attribute, number.parse::<i64>()?),
                None => operands.push(*self.images.get(argument).ok_or(format!("there is no image {argument}"))?),
            }
        }
        Ok(self.builder.push(call, &operands, &[])?.to_vec())
    }
}

/// Growing by one radius and then by another is growing once by their sum.
fn join_growth() -> Pass {
    Pass::editing("join_growth", |editor| {
        for id in editor.program().walk() {
            let &[result] = editor.program().instruction(id).results() else { continue };
            let mut matcher = Matcher::new(editor.program());
            let Some((outer, &[between])) = matcher.custom("grow", result) else { continue };
            let Some((inner, &[image])) = matcher.custom("grow", between) else { continue };
            if editor.has_one_use(between)? {
                let joined = outer.clone().with("radius", inner.int("radius")?.saturating_add(outer.int("radius")?));
                editor.replace(id, joined, &[image])?;
            }
        }
        Ok(())
    })
}
