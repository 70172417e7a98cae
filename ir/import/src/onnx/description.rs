//! What an ONNX file says about itself. None of it can change a result, so it has its own small part of the schema, and
//! decoding skips the nodes and the weights.

use prost::Message;

use super::proto::{DimensionProto, ValueInfoProto};

/// A model's own account of itself. Nothing in it has been checked, and whatever the file leaves out is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The program that wrote the file.
    pub producer: String,
    /// The model's namespace, such as `org.example`.
    pub domain: String,
    /// The version that its authors gave it.
    pub version: Option<i64>,
    /// Their documentation of the model.
    pub documentation: String,
    /// The name of the main graph.
    pub graph_name: String,
    /// Their documentation of that graph.
    pub graph_documentation: String,
    /// Keys and values, which often hold labels or a vocabulary.
    pub metadata: Vec<(String, String)>,
    /// The inputs, with any initialisers that are listed among them.
    pub inputs: Vec<Declaration>,
    /// The outputs.
    pub outputs: Vec<Declaration>,
}

/// An input or an output, as the file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Declaration {
    /// Its name.
    pub name: String,
    /// The axes of the tensor, or of each tensor in the sequence, if their number is written.
    pub axes: Option<Vec<Axis>>,
}

/// What is written about one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Axis {
    /// Its length, if that is written as a number that is not negative.
    pub size: Option<usize>,
    /// Its name, such as `batch`.
    pub name: Option<String>,
}

/// Text is declared as bytes, so that a model with a comment in another encoding can still be described.
#[derive(Clone, PartialEq, Message)]
pub(super) struct ModelProto {
    #[prost(bytes = "vec", tag = "2")]
    producer_name: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    domain: Vec<u8>,
    #[prost(int64, optional, tag = "5")]
    model_version: Option<i64>,
    #[prost(bytes = "vec", tag = "6")]
    doc_string: Vec<u8>,
    #[prost(message, required, tag = "7")]
    graph: GraphProto,
    #[prost(message, repeated, tag = "14")]
    metadata_props: Vec<EntryProto>,
}

#[derive(Clone, PartialEq, Message)]
struct EntryProto {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct GraphProto {
    #[prost(bytes = "vec", tag = "2")]
    name: Vec<u8>,
    #[prost(bytes = "vec", tag = "10")]
    doc_string: Vec<u8>,
    #[prost(message, repeated, tag = "11")]
    input: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = "12")]
    output: Vec<ValueInfoProto>,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn declaration(value: ValueInfoProto) -> Declaration {
    let whole = value.r#type.unwrap_or_default();
    let content = whole.optional_type.as_ref().map_or(&whole, |optional| &optional.elem_type);
    let item = content.sequence_type.as_ref().map_or(content, |sequence| &sequence.elem_type);
    let axis = |dim: &DimensionProto| Axis {
        size: dim.dim_value.and_then(|size| size.try_into().ok()),
        name: Some(text(&dim.dim_param)).filter(|name| !name.is_empty()),
    };
    let shape = item.tensor_type.as_ref().and_then(|tensor| tensor.shape.as_ref());
    Declaration { name: value.name, axes: shape.map(|shape| shape.dim.iter().map(axis).collect()) }
}

impl ModelProto {
    pub(super) fn describe(self) -> Description {
        Description {
            producer: text(&self.producer_name),
            domain: text(&self.domain),
            version: self.model_version,
            documentation: text(&self.doc_string),
            graph_name: text(&self.graph.name),
            graph_documentation: text(&self.graph.doc_string),
            metadata: self.metadata_props.iter().map(|entry| (text(&entry.key), text(&entry.value))).collect(),
            inputs: self.graph.input.into_iter().map(declaration).collect(),
            outputs: self.graph.output.into_iter().map(declaration).collect(),
        }
    }
}
