//! The observer that finds where a NaN or an infinity comes from.

use std::sync::OnceLock;

use oarlock_ir::Instruction;

use crate::{DeviceTensor, Error, ErrorKind, Failure, Observer, Outputs, TensorView};

/// Checks each instruction's results, after showing them to the user's own observer.
pub(crate) struct FiniteCheck<'a> {
    inner: Option<&'a dyn Observer>,
    first_infinity: OnceLock<String>,
}

/// The position of the first element that passes `test`, if the tensor holds floats.
fn find(tensor: &TensorView<'_>, test: fn(f64) -> bool) -> Option<usize> {
    let dtype = tensor.dtype();
    if !dtype.is_float() {
        return None;
    }
    tensor.bytes().chunks_exact(dtype.size()).position(|bytes| test(dtype.read(bytes).to_f64()))
}

impl<'a> FiniteCheck<'a> {
    pub fn new(inner: Option<&'a dyn Observer>) -> Self {
        Self { inner, first_infinity: OnceLock::new() }
    }

    pub fn check_input(&self, name: &str, tensor: &TensorView<'_>) -> Result<(), Error> {
        if find(tensor, f64::is_infinite).is_some() {
            self.first_infinity.get_or_init(|| format!("input {name:?}"));
        }
        match find(tensor, f64::is_nan) {
            Some(position) => Err(Error::input(format!("input {name:?} holds a NaN, at element {position}"))),
            None => Ok(()),
        }
    }

    pub fn check_outputs(&self, outputs: &Outputs) -> Result<(), Error> {
        self.check_named(outputs.iter().map(|(name, tensor)| (name, &tensor.0)))
    }

    pub fn check_named<'b>(&self, outputs: impl Iterator<Item = (&'b str, &'b DeviceTensor)>) -> Result<(), Error> {
        for (name, tensor) in outputs {
            self.check_output(name, &tensor.download()?.view())?;
        }
        Ok(())
    }

    pub fn check_output(&self, name: &str, tensor: &TensorView<'_>) -> Result<(), Error> {
        if find(tensor, |value| !value.is_finite()).is_some() {
            return Err(Error::new(ErrorKind::Instruction, format!("output {name:?} is not finite{}", self.origin())));
        }
        Ok(())
    }

    /// A line to add to a message, if an infinity has been seen.
    fn origin(&self) -> String {
        match self.first_infinity.get() {
            Some(origin) => format!("\n  the first infinity came from {origin}"),
            None => String::new(),
        }
    }
}

impl Observer for FiniteCheck<'_> {
    fn observe(&self, instruction: &Instruction, results: &[TensorView<'_>]) -> Result<(), Failure> {
        if let Some(inner) = self.inner {
            inner.observe(instruction, results)?;
        }
        for result in results {
            if let Some(position) = find(result, f64::is_nan) {
                return Err(format!(
                    "it is the first to make a NaN, at element {position} of {:?}{}",
                    result.shape(),
                    self.origin()
                )
                .into());
            }
            if self.first_infinity.get().is_none() && find(result, f64::is_infinite).is_some() {
                self.first_infinity.get_or_init(|| instruction.describe());
            }
        }
        Ok(())
    }
}
