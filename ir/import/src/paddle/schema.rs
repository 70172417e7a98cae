//! A graph's JSON, as blocks of operations.
//!
//! Versions 1 to 4 differ only in the widths of numbers and in attributes that were added. So numbers are read at any
//! width, and lowerings have defaults for those attributes.

use oarlock_ir::{DType, Scalar, Type};
use serde_json::Value;

use crate::error::{Result, invalid};
use crate::storage::Storage;

/// The newest version of the format whose meaning is known.
pub const NEWEST_VERSION: i64 = 4;

/// The name that is given to the operation that stands for a weight.
pub const PARAMETER: &str = "builtin.parameter";

/// The name of the operation that gives a parameter which is not persistable, and so has no saved value.
pub const SCRATCH: &str = "builtin.parameter (not persistable)";

/// A value's number, which is unique in the file.
pub type Id = i64;

pub struct Block {
    pub arguments: Vec<Definition>,
    pub operations: Vec<Operation>,
}

#[derive(Default)]
pub struct Operation {
    /// With its dialect, unless that is Paddle's own operations'.
    pub name: String,
    pub operands: Vec<Option<Id>>,
    pub results: Vec<Definition>,
    pub attributes: Vec<(String, Attribute)>,
    pub regions: Vec<Block>,
    /// The outer variables that its regions change in place. [`resolve`](super::variables::resolve) fills this in.
    pub changes: Vec<Id>,
}

/// A result, or an argument of a block.
pub struct Definition {
    pub id: Id,
    pub declared: Declared,
    /// Whether anything reads it. [`resolve`](super::variables::resolve) fills this in.
    pub is_read: bool,
}

/// The type that is written on a value.
#[derive(Clone)]
pub enum Declared {
    Tensor(Type),
    /// A tensor array, with elements of this type.
    Array(DType),
    /// So many tensors.
    List(usize),
    /// An optional result that is left out.
    Nothing,
    /// A type that is not supported, in words.
    Lacking(String),
}

pub enum Attribute {
    /// A flag too, as 0 or 1.
    Number(Scalar),
    Text(String),
    List(Vec<Attribute>),
    /// Of a kind that no lowering reads.
    Other,
}

impl Operation {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(given, _)| given == name).map(|(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        match self.attribute(name)? {
            Attribute::Text(text) => Some(text),
            _ => None,
        }
    }
}

pub fn parse(storage: &Storage) -> Result<Block> {
    storage.check_kind_of_file()?;
    let bytes = storage.main().to_vec()?;
    let file: Value = serde_json::from_slice(&bytes).map_err(|cause| {
        if cause.is_eof() {
            invalid!("the file is truncated after {} bytes; download or copy it again", bytes.len())
        } else {
            invalid!("it is not a Paddle model, or it is damaged ({cause})")
        }
    })?;
    if file["base_code"]["magic"] != "pir" {
        return Err(invalid!(
            "it is JSON, but not a Paddle model; name the .json file that lies beside the .pdiparams"
        ));
    }
    match file["base_code"]["version"].as_i64() {
        Some(1..=NEWEST_VERSION) => {}
        Some(version) if version > NEWEST_VERSION => {
            return Err(invalid!(
                "its format is of version {version}, and the newest that Oarlock reads is {NEWEST_VERSION}; update \
                Oarlock, or save the model with Paddle 3.3"
            ));
        }
        _ => return Err(invalid!("its format is older than version 1; load it in Paddle 3, and save it again")),
    }
    match array(&file["program"], "regions")? {
        [only] => region(only),
        _ => Err(damaged("one region in the program")),
    }
}

fn damaged(wanted: &str) -> crate::ErrorKind {
    invalid!("the graph is damaged: it needs {wanted}")
}

fn array<'a>(object: &'a Value, key: &str) -> Result<&'a [Value]> {
    object[key].as_array().map(Vec::as_slice).ok_or_else(|| damaged(&format!("a list under {key:?}")))
}

fn id(number: &Value) -> Result<Id> {
    number.as_i64().ok_or_else(|| damaged("a number for each value"))
}

/// The JSON reader limits how deep this recurses.
fn region(region: &Value) -> Result<Block> {
    let [block] = array(region, "blocks")? else { return Err(damaged("one block in each region")) };
    Ok(Block {
        arguments: array(block, "args")?.iter().map(|argument| definition(argument, "#")).collect::<Result<_>>()?,
        operations: array(block, "ops")?.iter().map(operation).collect::<Result<_>>()?,
    })
}

fn operation(json: &Value) -> Result<Operation> {
    let written = json["#"].as_str().ok_or_else(|| damaged("a name for each operation"))?;
    let name = match written.split_once('.') {
        None if written == "p" => PARAMETER.into(),
        Some(("0", name)) => format!("builtin.{name}"),
        Some(("1", name)) => name.into(),
        Some(("2", name)) => format!("cf.{name}"),
        Some(("3", name)) => format!("custom_op.{name}"),
        _ => format!("{written:?}"),
    };
    let mut operation = Operation { name, ..Operation::default() };
    if written == "p" {
        let name = json["A"][3].as_str().ok_or_else(|| damaged("a name for each parameter"))?;
        operation.attributes.push(("parameter_name".into(), Attribute::Text(name.into())));
        operation.results.push(definition(&json["O"], "%")?);
        if json["OA"][0] == 0 {
            operation.name = SCRATCH.into();
        }
        return Ok(operation);
    }
    for operand in array(json, "I")? {
        operation.operands.push(Some(id(&operand["%"])?).filter(|&id| id != 0));
    }
    operation.results = array(json, "O")?.iter().map(|result| definition(result, "%")).collect::<Result<_>>()?;
    for named in array(json, "A")? {
        let name = named["N"].as_str().ok_or_else(|| damaged("a name for each attribute"))?;
        operation.attributes.push((name.into(), attribute(&named["AT"])));
    }
    if json.get("regions").is_some() {
        operation.regions = array(json, "regions")?.iter().map(region).collect::<Result<_>>()?;
    }
    Ok(operation)
}

fn definition(json: &Value, key: &str) -> Result<Definition> {
    Ok(Definition { id: id(&json[key])?, declared: declared(&json["TT"])?, is_read: false })
}

fn declared(json: &Value) -> Result<Declared> {
    let kind = json["#"].as_str().ok_or_else(|| damaged("a type for each value"))?;
    let element = json["D"][0]["#"].as_str().unwrap_or_default();
    let dtype = match element.strip_prefix("0.t_").unwrap_or(element) {
        "ui8" => Ok(DType::U8),
        name => (DType::ALL.iter().copied().find(|dtype| dtype.name() == name))
            .ok_or_else(|| Declared::Lacking(format!("element type {}", name.escape_debug()))),
    };
    Ok(match (kind, dtype) {
        ("NULL", _) => Declared::Nothing,
        ("0.t_vec", _) => Declared::List(array(json, "D")?.len()),
        ("0.t_dtensor" | "1.t_dense_tensor_array", Err(lacking)) => lacking,
        ("1.t_dense_tensor_array", Ok(dtype)) => Declared::Array(dtype),
        ("0.t_dtensor", Ok(dtype)) => {
            let dims = json["D"][1].as_array().filter(|dims| dims.len() <= Type::MAX_RANK);
            let dims = dims.ok_or_else(|| damaged(&format!("a shape of up to {} axes", Type::MAX_RANK)))?;
            Declared::Tensor(Type::new(dtype, dims.iter().map(|size| usize::try_from(size.as_i64()?).ok())))
        }
        _ => Declared::Lacking(format!("values of type {kind:?}")),
    })
}

fn attribute(json: &Value) -> Attribute {
    match (json["#"].as_str().unwrap_or_default(), json["VD"].as_str(), &json["D"]) {
        (_, Some("NAN" | "NaN"), _) => Attribute::Number(Scalar::Float(f64::NAN)),
        (_, Some("INF"), _) => Attribute::Number(Scalar::Float(f64::INFINITY)),
        (_, Some("-INF"), _) => Attribute::Number(Scalar::Float(f64::NEG_INFINITY)),
        ("0.a_array", _, Value::Array(members)) => Attribute::List(members.iter().map(attribute).collect()),
        ("1.a_intarray", _, Value::Array(members)) => Attribute::List(members.iter().map(plain).collect()),
        ("1.a_scalar", _, typed) => plain(&typed[1]),
        (_, _, data) => plain(data),
    }
}

fn plain(json: &Value) -> Attribute {
    match json {
        Value::Bool(flag) => Attribute::Number(Scalar::Int((*flag).into())),
        Value::String(text) => Attribute::Text(text.clone()),
        _ => json
            .as_i64()
            .map(Scalar::Int)
            .or(json.as_f64().map(Scalar::Float))
            .map_or(Attribute::Other, Attribute::Number),
    }
}
