//! Writes small ONNX models for tests, straight in protobuf's wire format and so independently of the importer's schema.
#![allow(dead_code, reason = "each test program uses a part")]

pub const FLOAT: i64 = 1;
pub const INT32: i64 = 6;
pub const INT64: i64 = 7;
pub const STRING: i64 = 8;
pub const BOOL: i64 = 9;
pub const FLOAT16: i64 = 10;
pub const COMPLEX64: i64 = 14;

/// An encoded message. Its methods add fields, and are grouped by the message that has them.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub fn number(self, tag: u64, value: i64) -> Self {
        self.varint(tag << 3).varint(value as u64)
    }

    pub fn numbers(self, tag: u64, values: &[i64]) -> Self {
        values.iter().fold(self, |message, &value| message.number(tag, value))
    }

    pub fn field(self, tag: u64, bytes: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(tag << 3 | 2).varint(bytes.as_ref().len() as u64);
        message.0.extend(bytes.as_ref());
        message
    }

    /// A field for each word. `_` is the empty name of an input or output that is left out.
    fn names(self, tag: u64, words: &str) -> Self {
        words.split_whitespace().fold(self, |message, word| message.field(tag, if word == "_" { "" } else { word }))
    }
}

pub fn tensor(name: &str, element_type: i64, shape: &[i64]) -> Message {
    Message::default().numbers(1, shape).number(2, element_type).field(8, name)
}

pub fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn floats(name: &str, shape: &[i64], values: &[f32]) -> Message {
    tensor(name, FLOAT, shape).field(9, float_bytes(values))
}

pub fn ints(name: &str, shape: &[i64], values: &[i64]) -> Message {
    tensor(name, INT64, shape).numbers(7, values)
}

/// Tensors.
impl Message {
    pub fn external(self, key: &str, value: &str) -> Self {
        self.number(14, 1).field(13, Self::default().field(1, key).field(2, value))
    }
}

/// A node of `operator`, which may be `DOMAIN.OpType`.
pub fn node(operator: &str, inputs: &str, outputs: &str) -> Message {
    let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
    Message::default().names(1, inputs).names(2, outputs).field(4, operator).field(7, domain)
}

pub fn attribute(name: &str, kind: i64) -> Message {
    Message::default().field(1, name).number(20, kind)
}

pub fn float_attribute(name: &str, value: f32) -> Message {
    let mut attribute = attribute(name, 1).varint(2 << 3 | 5);
    attribute.0.extend(value.to_le_bytes());
    attribute
}

/// Nodes.
impl Message {
    pub fn named(self, name: &str) -> Self {
        self.field(3, name)
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.field(5, float_attribute(name, value))
    }

    pub fn int(self, name: &str, value: i64) -> Self {
        self.field(5, attribute(name, 2).number(3, value))
    }

    pub fn text(self, name: &str, value: &str) -> Self {
        self.field(5, attribute(name, 3).field(4, value))
    }

    pub fn subgraph(self, name: &str, graph: Self) -> Self {
        self.field(5, attribute(name, 5).field(6, graph))
    }

    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.field(5, attribute(name, 7).numbers(8, values))
    }

    pub fn floats(self, name: &str, values: &[f32]) -> Self {
        self.field(5, attribute(name, 6).field(7, float_bytes(values)))
    }

    pub fn texts(self, name: &str, words: &str) -> Self {
        self.field(5, attribute(name, 8).names(9, words))
    }

    /// A float attribute whose value is that of the enclosing function's attribute `target`.
    pub fn reference(self, name: &str, target: &str) -> Self {
        self.field(5, attribute(name, 1).field(21, target))
    }
}

pub fn graph(nodes: impl IntoIterator<Item = Message>, outputs: &str) -> Message {
    let graph = nodes.into_iter().fold(Message::default(), |graph, node| graph.field(1, node));
    outputs.split_whitespace().fold(graph, |graph, name| graph.field(12, Message::default().field(1, name)))
}

fn opset(domain: &str, version: i64) -> Message {
    Message::default().field(1, domain).number(2, version)
}

/// The type of a tensor whose axes are numbers or names, such as `batch,3`.
pub fn tensor_type(element_type: i64, axes: &str) -> Message {
    let mut shape = Message::default();
    for axis in axes.split_terminator(',') {
        let dimension = match axis.parse() {
            Ok(size) => Message::default().number(1, size),
            Err(_) => Message::default().field(2, axis),
        };
        shape = shape.field(1, dimension);
    }
    Message::default().field(1, Message::default().number(1, element_type).field(2, shape))
}

pub fn sequence_of(item: Message) -> Message {
    Message::default().field(4, Message::default().field(1, item))
}

pub fn optional(content: Message) -> Message {
    Message::default().field(9, Message::default().field(1, content))
}

/// A model that takes `x`, a map from the numbers 3, 5 and 7, and gives `y`, a sequence of one map from their names.
pub fn renaming() -> Message {
    let nodes = [
        node("ai.onnx.ml.DictVectorizer", "x", "row").ints("int64_vocabulary", &[3, 5, 7]),
        node("ai.onnx.ml.ZipMap", "row", "y").texts("classlabels_strings", "three five seven"),
    ];
    let map = Message::default().field(5, Message::default().number(1, INT64).field(2, tensor_type(FLOAT, "")));
    graph(nodes, "y").declared_input("x", map).model(18)
}

/// Graphs.
impl Message {
    fn typed_input(self, name: &str, tensor_type: Self) -> Self {
        self.field(11, Self::default().field(1, name).field(2, Self::default().field(1, tensor_type)))
    }

    pub fn input(self, name: &str, element_type: i64, shape: &[i64]) -> Self {
        let shape = shape.iter().fold(Self::default(), |shape, &size| shape.field(1, Self::default().number(1, size)));
        self.typed_input(name, Self::default().number(1, element_type).field(2, shape))
    }

    pub fn unranked_input(self, name: &str, element_type: i64) -> Self {
        self.typed_input(name, Self::default().number(1, element_type))
    }

    /// An input of a type such as [`tensor_type`] makes.
    pub fn declared_input(self, name: &str, ty: Self) -> Self {
        self.field(11, Self::default().field(1, name).field(2, ty))
    }

    pub fn initializer(self, tensor: Self) -> Self {
        self.field(5, tensor)
    }

    pub fn model(self, version: i64) -> Self {
        Self::default().number(1, 8).field(7, self).field(8, opset("", version))
    }
}

/// The function `local.NAME` from `x` to `y`.
pub fn function(name: &str, version: i64, nodes: impl IntoIterator<Item = Message>) -> Message {
    let function = Message::default().field(1, name).field(10, "local").field(4, "x").field(5, "y");
    nodes.into_iter().fold(function.field(9, opset("", version)), |function, node| function.field(7, node))
}

/// Models.
impl Message {
    pub fn function(self, function: Self) -> Self {
        self.field(25, function)
    }
}
