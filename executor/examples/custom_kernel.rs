//! Supplies an operator's kernel, and with it runs a support vector machine from scikit-learn on the rows of a CSV file.
//!
//! `cargo run --release --example custom_kernel -- model.onnx rows.csv`
//!
//! The operator is `SVMRegressor`, from ONNX's `ai.onnx.ml` domain. A registered kernel takes the place of Oarlock's own, if
//! there is one. `README.md` says how to make such a model.

use oarlock_executor::ir::{Custom, Definition, TensorRef};
use oarlock_executor::{DType, Executor, Options, TensorMut, TensorView, Type};

type Result<T> = std::result::Result<T, oarlock_executor::Failure>;

/// A node's attributes, once they are known to be ones that this kernel can compute.
struct Machine<'a> {
    gamma: f32,
    offset: f32,
    coefficients: &'a [f32],
    /// One row of `features` for each coefficient.
    vectors: &'a [f32],
    features: usize,
}

impl<'a> Machine<'a> {
    fn of(call: &'a Custom) -> Result<Self> {
        let floats = |name: &str| match call.floats(name)? {
            [] => Result::Err(format!("the attribute {name:?} is empty").into()),
            values => Ok(values),
        };
        let is_rbf = call.text("kernel_type").unwrap_or("LINEAR") == "RBF";
        let is_transformed = call.text("post_transform").unwrap_or("NONE") != "NONE";
        let is_one_class = call.int("one_class").unwrap_or(0) != 0;
        if !is_rbf || is_transformed || is_one_class {
            return Err("only plain regression with an RBF kernel is implemented".into());
        }
        let coefficients = floats("coefficients")?;
        let vectors = floats("support_vectors")?;
        if !vectors.len().is_multiple_of(coefficients.len()) {
            return Err("the support vectors and their coefficients differ in number".into());
        }
        let gamma = floats("kernel_params")?[0];
        let offset = floats("rho")?[0];
        Ok(Self { gamma, offset, coefficients, vectors, features: vectors.len() / coefficients.len() })
    }

    fn predict(&self, row: &[f32]) -> f32 {
        let distance = |vector: &[f32]| vector.iter().zip(row).map(|(a, b)| (a - b) * (a - b)).sum::<f32>();
        let terms = self.vectors.chunks(self.features).zip(self.coefficients);
        self.offset + terms.map(|(vector, weight)| weight * (-self.gamma * distance(vector)).exp()).sum::<f32>()
    }
}

/// Refuses a node that no input could make work.
fn verify(call: &Custom, operands: &[Type]) -> Result<()> {
    Machine::of(call)?;
    if operands[0].dtype() == DType::F32 { Ok(()) } else { Err("it takes f32".into()) }
}

/// This is first asked as the model is read, with the rows unknown, and then for each number of rows.
fn result_types(call: &Custom, operands: &[Type]) -> Result<Vec<Type>> {
    let features = Machine::of(call)?.features;
    let rows = match operands[0].dims() {
        None => None,
        Some(&[rows, width]) if width.is_none_or(|width| width == features) => rows,
        Some(_) => return Err(format!("it takes f32[?, {features}], not {}", operands[0]).into()),
    };
    Ok(vec![Type::new(DType::F32, [rows, Some(1)])])
}

fn evaluate(call: &Custom, operands: &[TensorRef<'_>], results: &mut [TensorMut<'_>]) -> Result<()> {
    let machine = Machine::of(call)?;
    for (row, result) in operands[0].as_slice()?.chunks(machine.features).zip(results[0].as_mut_slice()?) {
        *result = machine.predict(row);
    }
    Ok(())
}

/// The shape and the numbers of a CSV file with no header.
fn read_rows(path: &str) -> Result<([usize; 2], Vec<f32>)> {
    let parse = |line: &str| line.split(',').map(|cell| Ok(cell.trim().parse()?)).collect::<Result<Vec<f32>>>();
    let rows = std::fs::read_to_string(path)?.lines().map(parse).collect::<Result<Vec<_>>>()?;
    let width = rows.first().ok_or("it is empty")?.len();
    if rows.iter().any(|row| row.len() != width) {
        return Err("its rows differ in length".into());
    }
    Ok(([rows.len(), width], rows.concat()))
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, path] = &arguments[..] else { return Err("usage: custom_kernel model.onnx ROWS.csv".into()) };
    let regressor = Definition::new("ai.onnx.ml.SVMRegressor", result_types);
    let regressor = regressor.operands(1).verifier(verify).evaluator(evaluate);
    let executor = Executor::load(model, Options::default().operation(regressor))?;
    let [input] = executor.inputs() else { return Err("the model must have one input".into()) };

    let (shape, cells) = read_rows(path).map_err(|cause| format!("{path}: {cause}"))?;
    let outputs = executor.run([(&input.name, TensorView::new(&shape, &cells)?)])?;
    for (_, predictions) in outputs.iter() {
        predictions.as_slice::<f32>()?.iter().for_each(|prediction| println!("{prediction}"));
    }
    Ok(())
}
