//! Writes small models in Paddle's format.
#![allow(dead_code)]

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

#[derive(Clone)]
pub struct Operation(Value);

fn tensor_type(element: &str, dims: &[i64]) -> Value {
    json!({"#": "0.t_dtensor", "D": [{"#": format!("0.t_{element}")}, dims, "NCHW", [], 0]})
}

fn attribute(value: Value) -> Value {
    let kind = match &value {
        Value::Array(members) => {
            return json!({"#": "0.a_array", "D": Vec::from_iter(members.iter().cloned().map(attribute))});
        }
        Value::Object(_) => return value,
        Value::Bool(_) => "0.a_bool",
        Value::String(_) => "0.a_str",
        number if number.is_i64() => "0.a_i32",
        _ => "0.a_f32",
    };
    json!({"#": kind, "D": value})
}

/// A name without a dialect's number is one of Paddle's own operations.
pub fn op(name: &str, operands: &[i64]) -> Operation {
    let name = if name.contains('.') { name.into() } else { format!("1.{name}") };
    Operation(json!({"#": name, "I": Vec::from_iter(operands.iter().map(|id| json!({"%": id}))), "O": [], "A": []}))
}

impl Operation {
    fn push(mut self, key: &str, value: Value) -> Self {
        self.0[key].as_array_mut().unwrap().push(value);
        self
    }

    pub fn gives(self, id: i64, element: &str, dims: &[i64]) -> Self {
        self.push("O", json!({"%": id, "TT": tensor_type(element, dims)}))
    }

    /// A result of `f32`, of which only the rank is known.
    pub fn floats(self, id: i64, rank: usize) -> Self {
        self.gives(id, "f32", &vec![-1; rank])
    }

    /// Makes a parameter not persistable.
    pub fn unsaved(mut self) -> Self {
        self.0["OA"] = json!([0, 1, 0]);
        self
    }

    pub fn list(self, id: i64, count: usize) -> Self {
        self.push("O", json!({"%": id, "TT": {"#": "0.t_vec", "D": vec![tensor_type("f32", &[]); count]}}))
    }

    pub fn array(self, id: i64) -> Self {
        self.push("O", json!({"%": id, "TT": {"#": "1.t_dense_tensor_array", "D": [{"#": "0.t_f32"}, [], "NCHW"]}}))
    }

    /// Adds the attributes in an object. One that is an object itself is written as it stands.
    pub fn with(self, attributes: Value) -> Self {
        let Value::Object(attributes) = attributes else { panic!("attributes are an object") };
        attributes.into_iter().fold(self, |op, (name, value)| op.push("A", json!({"N": name, "AT": attribute(value)})))
    }

    /// Adds a region, whose arguments each have an id, an element type and a shape.
    pub fn region(mut self, arguments: &[(i64, &str, &[i64])], operations: &[Operation]) -> Self {
        self.0.as_object_mut().unwrap().entry("regions").or_insert(json!([]));
        self.push("regions", region(arguments, operations))
    }
}

fn region(arguments: &[(i64, &str, &[i64])], operations: &[Operation]) -> Value {
    let arguments = arguments.iter().map(|&(id, element, dims)| json!({"#": id, "TT": tensor_type(element, dims)}));
    let operations = Vec::from_iter(operations.iter().map(|operation| &operation.0));
    json!({"#": "region_0", "blocks": [{"#": "block_0", "args": Vec::from_iter(arguments), "ops": operations}]})
}

pub fn data(id: i64, name: &str, dims: &[i64]) -> Operation {
    op("data", &[]).with(json!({"name": name})).gives(id, "f32", dims)
}

pub fn parameter(id: i64, name: &str, dims: &[i64]) -> Operation {
    Operation(json!({"#": "p", "A": [0, 1, 1, name], "O": {"%": id, "TT": tensor_type("f32", dims)}}))
}

pub fn fetch(id: i64, place: i64) -> Operation {
    op("fetch", &[id]).with(json!({"name": format!("fetch_name_{place}"), "col": place})).floats(1000 + place, 0)
}

pub fn full(id: i64, element: &str, dims: &[i64], value: impl Into<Value>) -> Operation {
    op("full", &[])
        .with(json!({"shape": {"#": "1.a_intarray", "D": dims}, "value": value.into()}))
        .gives(id, element, dims)
}

pub fn int_array(id: i64, values: &[i64]) -> Operation {
    op("full_int_array", &[]).with(json!({"value": values})).gives(id, "i64", &[values.len() as i64])
}

pub fn graph(version: i64, operations: &[Operation]) -> String {
    json!({"base_code": {"magic": "pir", "version": version}, "program": {"regions": [region(&[], operations)]}})
        .to_string()
}

/// One record of a weights file. Each size is below 128.
pub fn record(shape: &[u8], values: &[f32]) -> Vec<u8> {
    let descriptor = Vec::from_iter([8, 5].into_iter().chain(shape.iter().flat_map(|&size| [0x10, size])));
    let header = [&[0; 16][..], &(descriptor.len() as i32).to_le_bytes(), &descriptor].concat();
    header.into_iter().chain(values.iter().flat_map(|value| value.to_le_bytes())).collect()
}

/// Saves `model.json`, and its weights if there are any.
pub fn save(folder: &Path, operations: &[Operation], records: &[Vec<u8>]) -> PathBuf {
    if !records.is_empty() {
        std::fs::write(folder.join("model.pdiparams"), records.concat()).unwrap();
    }
    std::fs::write(folder.join("model.json"), graph(4, operations)).unwrap();
    folder.join("model.json")
}
