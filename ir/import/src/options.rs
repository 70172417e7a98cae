//! What a caller can tell the importer.

use oarlock_ir::{Custom, Definition, Definitions, Type};

/// How to import a model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) definitions: Definitions,
    pub(crate) packed_strings: bool,
}

impl Options {
    /// Whether an ONNX model takes its strings as [`PackedChar`](oarlock_ir::DType::PackedChar), and may give them so. By
    /// default it takes and gives [`Char`](oarlock_ir::DType::Char), in which each takes the room of the longest.
    #[must_use]
    pub fn packed_strings(self, packed_strings: bool) -> Self {
        Self { packed_strings, ..self }
    }

    /// Defines an operation of your own. ONNX nodes of that operator become calls of it, with their attributes, and so do the
    /// `custom` instructions of that name in an `.oar` file.
    ///
    /// For ONNX, its name is `DOMAIN.OpType`, and ONNX's own domain is `ai.onnx`.
    #[must_use]
    pub fn operation(mut self, definition: Definition) -> Self {
        self.definitions.insert(definition);
        self
    }

    /// Defines an [operation](Self::operation) by its shape rule alone. Its calls are never merged or folded.
    #[must_use]
    pub fn custom_operator(
        self,
        name: impl Into<String>,
        result_types: impl Fn(&Custom, &[Type]) -> Result<Vec<Type>, String> + Send + Sync + 'static,
    ) -> Self {
        self.operation(Definition::new(name, move |call, operands| Ok(result_types(call, operands)?)).opaque())
    }
}
