//! `oarlock check`: runs folders in ONNX's test-data layout, and compares the results with those expected.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use oarlock_executor::{Executor, Tensor};
use oarlock_import::onnx::TestData;
use oarlock_ir::{Constant, DType, download};
use serde_json::{Map, json};

use crate::execution::ExecutionArgs;
use crate::inputs::Inputs;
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

pub fn execute(args: &Args) -> Result<()> {
    let mut cases = Vec::new();
    for folder in &args.folders {
        let (verdict, reason) = match first_difference(folder, args) {
            Ok(None) => ("passed", None),
            Ok(Some(difference)) => ("wrong", Some(difference)),
            Err(refusal) => ("refused", Some(format!("{refusal:#}"))),
        };
        if !args.json {
            let words = reason.iter().flat_map(|reason| reason.split_whitespace());
            let reason = words.fold(String::new(), |line, word| line + " " + word);
            output::print(output::one_line(&format!("{verdict:<7} {} {reason}", folder.display())).trim_end())?;
        }
        cases.push(json!({ "folder": folder.to_string_lossy(), "verdict": verdict, "reason": reason }));
    }
    let count = |verdict| cases.iter().filter(|case| case["verdict"] == verdict).count();
    let [passed, wrong, refused] = ["passed", "wrong", "refused"].map(count);
    match args.json {
        true => output::print_json(&json!({ "passed": passed, "wrong": wrong, "refused": refused, "cases": cases }))?,
        false => output::print(format!("{passed} passed, {wrong} wrong, {refused} refused"))?,
    }
    ensure!(passed == cases.len(), "{} of {} did not pass", wrong + refused, cases.len());
    Ok(())
}

/// How the model's results first differ from those expected, if they do.
fn first_difference(folder: &Path, args: &Args) -> Result<Option<String>> {
    let program = oarlock_executor::read_model(folder.join("model.onnx"), &args.execution.options())?;
    let tolerance = Tolerance::read(folder)?;
    let mut sets = folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    sets.retain(|name| name.as_encoded_bytes().starts_with(b"test_data_set_"));
    sets.sort();
    ensure!(!sets.is_empty(), "{folder:?} holds no test_data_set_N folder");
    for set in sets {
        let data = TestData::load(folder.join("model.onnx"), folder.join(&set))?;
        let inputs = Inputs(tensors(data.inputs)?.into_iter().collect());
        let names = inputs.0.iter().map(|(name, _)| name.clone());
        let executor = Executor::new(program.clone(), args.execution.options().overridable(names))?;
        let results = executor.run_with(inputs.views(), args.execution.run_options(None))?;
        for (name, expected) in tensors(data.outputs)? {
            let got = results.get(name.as_str()).with_context(|| format!("the model has no output {name:?}"))?;
            if let Some(difference) = tolerance.difference(got, &expected) {
                return Ok(Some(format!("in {}, output {name:?} {difference}", set.display())));
            }
        }
    }
    Ok(None)
}

fn tensors(constants: Vec<(String, Constant)>) -> Result<Vec<(String, Tensor)>> {
    let read = |(name, constant): (String, Constant)| {
        let constant = constant.load()?;
        Ok((name, Tensor::from_bytes(constant.dtype(), constant.shape(), constant.bytes().unwrap_or_default())?))
    };
    constants.into_iter().map(read).collect()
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
            match download::impostor(&bytes) {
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

    fn difference(&self, got: &Tensor, expected: &Tensor) -> Option<String> {
        if (got.dtype(), values::shape_of(got)) != (expected.dtype(), values::shape_of(expected)) {
            return Some(format!("is {}, not {}", values::type_of(got), values::type_of(expected)));
        }
        if let (Ok(got), Ok(expected)) = (got.strings(), expected.strings()) {
            let (position, (got, expected)) = got.zip(expected).enumerate().find(|(_, pair)| pair.0 != pair.1)?;
            return Some(format!("has {got:?} for {expected:?} at element {position}"));
        }
        // As in ONNX's own runner: one step of a `bf16` is already more than the usual tolerance.
        let relative = if got.dtype() == DType::BF16 { self.relative.max(1.0 / 64.0) } else { self.relative };
        let close = |pair: (Number, Number)| match pair {
            (Number::Float(got), Number::Float(expected)) if expected.is_finite() => {
                (got - expected).abs() <= self.absolute + relative * expected.abs()
            }
            (got, expected) => got == expected || (got.to_f64().is_nan() && expected.to_f64().is_nan()),
        };
        let mut wrong =
            values::numbers(got).zip(values::numbers(expected)).enumerate().filter(|(_, pair)| !close(*pair));
        let (position, (got, expected)) = wrong.next()?;
        Some(format!("has {got} for {expected} at element {position}, and {} more differ", wrong.count()))
    }
}
