//! `oarlock check`: runs folders in ONNX's test-data layout, and compares the results with those expected.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use oarlock_executor::text::escape_line;
use oarlock_executor::{Executor, Model, Tensor, Value};
use oarlock_import::files::failed_download;
use oarlock_import::onnx::{TestData, TestValue};
use oarlock_ir::{Constant, DType};
use serde_json::{Map, json};

use crate::execution::ExecutionArgs;
use crate::output;
use crate::values::{self, Number};

#[derive(clap::Args)]
pub struct Args {
    /// Folders that each hold model.onnx and test_data_set_N/{input,output}_N.pb
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    execution: ExecutionArgs,
}

fn verdict_of(outcome: &Result<Option<String>>) -> &'static str {
    match outcome {
        Ok(None) => "passed",
        Ok(Some(_)) => "wrong",
        Err(_) => "refused",
    }
}

pub fn execute(args: &Args) -> Result<()> {
    let mut cases = Vec::new();
    for folder in &args.folders {
        let outcome = first_difference(folder, args);
        let verdict = verdict_of(&outcome);
        let reason = outcome.unwrap_or_else(|refusal| Some(format!("{refusal:#}")));
        if !args.json {
            let words: Vec<&str> = reason.as_deref().unwrap_or_default().split_whitespace().collect();
            output::print(escape_line(&format!("{verdict:<7} {}  {}", folder.display(), words.join(" "))).trim_end())?;
        }
        cases.push(json!({ "folder": folder.to_string_lossy(), "verdict": verdict, "reason": reason }));
    }
    let count = |verdict| cases.iter().filter(|case| case["verdict"] == verdict).count();
    let passed = count("passed");
    let wrong = count("wrong");
    let refused = count("refused");
    if args.json {
        output::print_json(&json!({ "passed": passed, "wrong": wrong, "refused": refused, "cases": cases }))?;
    } else {
        output::print(format!("{passed} passed, {wrong} wrong, {refused} refused"))?;
    }
    ensure!(passed == cases.len(), "{} of {} did not pass", wrong + refused, cases.len());
    Ok(())
}

/// How the model's results first differ from those expected, if they do.
fn first_difference(folder: &Path, args: &Args) -> Result<Option<String>> {
    let model = Model::open(folder.join("model.onnx"), &args.execution.options())?;
    let tolerance = Tolerance::read(folder)?;
    let mut sets = folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    sets.retain(|name| name.as_encoded_bytes().starts_with(b"test_data_set_"));
    sets.sort();
    ensure!(!sets.is_empty(), "{folder:?} holds no test_data_set_N folder");
    for set in sets {
        let data = TestData::load(folder.join("model.onnx"), folder.join(&set))?;
        let mut inputs = Vec::new();
        for (name, value) in &data.inputs {
            inputs.push((name, to_value(value)?));
        }
        let options = args.execution.options().overridable(inputs.iter().map(|&(name, _)| name));
        let executor = Executor::from_model(model.clone(), options)?;
        let results = executor.run_values(inputs, args.execution.run_options(None))?;
        for (name, expected) in &data.outputs {
            let got = results.get(name).with_context(|| format!("the model has no output {name:?}"))?;
            if let Some(difference) = tolerance.difference_of_values(got, &to_value(expected)?) {
                return Ok(Some(format!("in {}, output {name:?} {difference}", set.display())));
            }
        }
    }
    Ok(None)
}

fn to_tensor(constant: &Constant) -> Result<Tensor> {
    let constant = constant.load()?;
    Ok(Tensor::from_bytes(constant.dtype(), constant.shape(), constant.bytes().unwrap_or_default())?)
}

fn to_value(value: &TestValue) -> Result<Value> {
    Ok(match value {
        TestValue::Tensor(constant) => Value::Tensor(to_tensor(constant)?),
        TestValue::Sequence(items) => Value::Sequence(items.iter().map(to_tensor).collect::<Result<_>>()?),
        TestValue::Map { keys, values } => Value::Map { keys: to_tensor(keys)?, values: to_tensor(values)? },
        TestValue::Maps { keys, values } => Value::Maps { keys: to_tensor(keys)?, values: to_tensor(values)? },
        TestValue::Absent => Value::Absent,
    })
}

fn describe(value: &Value) -> String {
    match value {
        Value::Tensor(tensor) => values::type_of(tensor).to_string(),
        Value::Sequence(items) => format!("a sequence of {}", items.len()),
        Value::Map { .. } => "a map".into(),
        Value::Maps { values, .. } => format!("a sequence of {} maps", values.shape()[0]),
        _ => "absent".into(),
    }
}

struct Tolerance {
    relative: f64,
    absolute: f64,
}

impl Tolerance {
    /// The folder's own tolerances, or those of ONNX's test runner.
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("data.json");
        let read = || {
            let bytes = std::fs::read(&path)?;
            match failed_download(&bytes) {
                Some(instead) => bail!(instead),
                None => serde_json::from_slice::<Map<_, _>>(&bytes).context("it is not a whole JSON object"),
            }
        };
        let data = if path.exists() { read().with_context(|| format!("cannot read {path:?}"))? } else { Map::new() };
        let number = |key: &str, default| match data.get(key) {
            Some(value) => (value.as_f64().filter(|&number| number >= 0.0))
                .with_context(|| format!("{key} in {path:?} is {value}, and must be a number from 0 up")),
            None => Ok(default),
        };
        Ok(Self { relative: number("rtol", 1e-3)?, absolute: number("atol", 1e-7)? })
    }

    fn difference_of_values(&self, got: &Value, expected: &Value) -> Option<String> {
        match (got, expected) {
            (Value::Tensor(got), Value::Tensor(expected)) => self.difference(got, expected),
            (Value::Sequence(got), Value::Sequence(expected)) if got.len() == expected.len() => (0..got.len())
                .find_map(|item| {
                    let difference = self.difference(&got[item], &expected[item])?;
                    Some(format!("has an item {item} that {difference}"))
                }),
            // A file of no maps cannot say what their keys would be.
            (Value::Maps { values: got, .. }, Value::Maps { values, .. })
                if got.shape()[0] + values.shape()[0] == 0 =>
            {
                None
            }
            (Value::Map { keys: got_keys, values: got }, Value::Map { keys, values })
            | (Value::Maps { keys: got_keys, values: got }, Value::Maps { keys, values }) => {
                let of_keys = self.difference(got_keys, keys).map(|how| format!("has a list of keys that {how}"));
                of_keys.or_else(|| self.difference(got, values))
            }
            (Value::Absent, Value::Absent) => None,
            _ => Some(format!("is {}, not {}", describe(got), describe(expected))),
        }
    }

    fn difference(&self, got: &Tensor, expected: &Tensor) -> Option<String> {
        if values::type_of(got).dtype() != values::type_of(expected).dtype()
            || values::shape_of(got) != values::shape_of(expected)
        {
            return Some(format!("is {}, not {}", values::type_of(got), values::type_of(expected)));
        }
        if let Ok(got) = got.strings()
            && let Ok(expected) = expected.strings()
        {
            let mut pairs = got.zip(expected).enumerate();
            return pairs.find_map(|(position, (got, expected))| {
                (got != expected).then(|| format!("has {got:?} for {expected:?} at element {position}"))
            });
        }
        // As in ONNX's own runner: one step of a `bf16` is already more than the usual tolerance.
        let relative = if got.dtype() == DType::BF16 { self.relative.max(1.0 / 64.0) } else { self.relative };
        let tolerance = Self { relative, ..*self };
        let mut first = None;
        let mut count = 0;
        for (position, (got, expected)) in values::numbers(got).zip(values::numbers(expected)).enumerate() {
            if !tolerance.allows(got, expected) {
                first.get_or_insert_with(|| format!("has {got} for {expected} at element {position}"));
                count += 1;
            }
        }
        first.map(|first| format!("{first}, and {} more differ", count - 1))
    }

    fn allows(&self, got: Number, expected: Number) -> bool {
        match (got, expected) {
            (Number::Float(got), Number::Float(expected)) if expected.is_finite() => {
                (got - expected).abs() <= self.absolute + self.relative * expected.abs()
            }
            _ => got == expected || (got.to_f64().is_nan() && expected.to_f64().is_nan()),
        }
    }
}
