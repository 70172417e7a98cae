//! What a caller can tell the importer.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use oarlock_ir::{Custom, Type};

type ResultTypes = dyn Fn(&Custom, &[Type]) -> Result<Vec<Type>, String> + Send + Sync;

/// How to import a model.
#[derive(Clone, Default)]
pub struct Options {
    custom_operators: IndexMap<String, Arc<ResultTypes>>,
}

impl Options {
    /// Imports ONNX nodes of an operator that Oarlock does not know as [`Op::Custom`](oarlock_ir::Op::Custom).
    ///
    /// `name` is `DOMAIN.OpType`, and ONNX's own domain is `ai.onnx`. `result_types` is given the call, with the
    /// node's attributes, and the operands' types.
    #[must_use]
    pub fn custom_operator(
        mut self,
        name: impl Into<String>,
        result_types: impl Fn(&Custom, &[Type]) -> Result<Vec<Type>, String> + Send + Sync + 'static,
    ) -> Self {
        self.custom_operators.insert(name.into(), Arc::new(result_types));
        self
    }

    pub(crate) fn result_types(&self, name: &str) -> Option<&ResultTypes> {
        self.custom_operators.get(name).map(Arc::as_ref)
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("custom_operators", &self.custom_operators.keys()).finish()
    }
}
