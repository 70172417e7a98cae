//! The operators that look categories up in a list.

use std::collections::BTreeMap;

use oarlock_ir::{Constant, DType, Op, UnaryOp, ValueId, strings};

use super::Labels;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::operators::strings::positions_in;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, one};
use crate::onnx::tensor::{self, texts_of};

const CATEGORY_MAPPER: &str =
    "cats_int64s cats_strings default_int64 (only for such a result) default_string (only for such a result)";
const LABEL_ENCODER: &str = "classes_strings@..2 default_float@2.. (only for such a result) \
    default_int64 (only for such a result) default_string (only for such a result) default_tensor@4.. keys_floats@2.. \
    keys_int64s@2.. keys_strings@2.. keys_tensor@4.. values_floats@2.. values_int64s@2.. values_strings@2.. values_tensor@4..";

pub const OPERATORS: &[Operator] = &[
    one("ai.onnx.ml.CategoryMapper", 1, CATEGORY_MAPPER, map_categories).strings(Understood),
    one("ai.onnx.ml.LabelEncoder", 1, LABEL_ENCODER, encode_labels).strings(Understood),
    one("ai.onnx.ml.OneHotEncoder", 1, "cats_int64s cats_strings zeros", one_hot).strings(Understood),
];

/// Which of a key's places counts, if it is listed several times.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeated {
    First,
    Last,
}

/// The distinct keys in ascending order, each with its place in the list.
pub(super) fn places<K: Ord>(keys: impl IntoIterator<Item = K>, repeated: Repeated) -> BTreeMap<K, i64> {
    let mut places = BTreeMap::new();
    for (place, key) in (0..).zip(keys) {
        let kept = places.entry(key).or_insert(place);
        if repeated == Repeated::Last {
            *kept = place;
        }
    }
    places
}

/// For each element of `x`, its place among the keys, or -1.
pub(super) fn find(node: &Node, x: ValueId, keys: &Labels, repeated: Repeated) -> Result<ValueId> {
    let (found, mut order) = match (keys, node.dtype(x).is_text()) {
        (Labels::Strings(texts), true) => {
            let places = places(texts, repeated);
            (positions_in(node, x, &Vec::from_iter(places.keys()))?, Vec::from_iter(places.into_values()))
        }
        (Labels::Integers(numbers), false) => {
            let places = places(numbers.iter().copied(), repeated);
            let table = node.constant(Constant::new(&[places.len(), 1], &Vec::from_iter(places.keys().copied()))?);
            let rows = node.unsqueeze(node.cast(x, DType::I64)?, &[-1])?;
            (node.apply(Op::Lookup, &[rows, table])?, Vec::from_iter(places.into_values()))
        }
        (Labels::Strings(_), false) => return Err(invalid!("its keys are strings, but its input is {}", node.ty(x))),
        (Labels::Integers(_), true) => return Err(invalid!("its keys are numbers, but its input holds strings")),
    };
    if order.iter().copied().eq(0..order.len() as i64) {
        return Ok(found);
    }
    order.push(-1);
    node.gather(node.list(&order), found, 0)
}

fn one_hot(node: &Node) -> Result<ValueId> {
    let categories = Labels::read(node, "cats_int64s", "cats_strings")?;
    let places = find(node, node.input(0)?, &categories, Repeated::Last)?;
    if !node.flag("zeros", true)? {
        let message = "a category is not among those of the OneHotEncoder, whose `zeros` is 0".into();
        node.push(Op::Assert { message }, &[node.less_or_equal(0_i64, places)?], &[])?;
    }
    let dtype = if i32::try_from(categories.count()).is_ok() { DType::I32 } else { DType::I64 };
    let columns = node.cast(node.list(&Vec::from_iter(0..categories.count() as i64)), dtype)?;
    node.cast(node.equal(node.unsqueeze(node.cast(places, dtype)?, &[-1])?, columns)?, DType::F32)
}

fn count_of(constant: &Constant) -> usize {
    if constant.dtype().is_text() { strings::count(constant.shape()) } else { constant.element_count() }
}

fn string_list(node: &Node, texts: &[&str]) -> Result<Constant> {
    tensor::strings(&[texts.len()], texts, node.importer.model.storage)
}

/// The values as a vector, with the node's default for their type after them, where a place of -1 finds it.
fn with_default(node: &Node, values: &Constant) -> Result<ValueId> {
    let dtype = values.dtype();
    let is_alike = |other: DType| other == dtype || (other.is_text() && dtype.is_text());
    let default = match node.tensor("default_tensor")? {
        Some(given) if is_alike(given.dtype()) && count_of(&given) == 1 => given.load()?,
        Some(given) => {
            return Err(invalid!("its default_tensor is {}, but its values are {}", given.ty(), values.ty()));
        }
        None if dtype.is_text() => string_list(node, &[node.text("default_string")?.unwrap_or("_Unused")])?,
        None if dtype.has_fractions() => Constant::vector(&[node.float_or("default_float", -0.0)?]),
        None => Constant::vector(&[node.int_or("default_int64", -1)?]),
    };
    if dtype.is_text() {
        return super::strings(node, &[texts_of(values), texts_of(&default)].concat());
    }
    let default = node.cast(node.flat(node.constant(default))?, dtype)?;
    node.concat(&[node.flat(node.constant(values.clone()))?, default], 0)
}

/// Replaces each element of the input by the value at its key's place. Both lists are in memory.
fn translate(node: &Node, keys: &Constant, values: &Constant, repeated: Repeated) -> Result<ValueId> {
    if count_of(keys) != count_of(values) {
        return Err(invalid!("it has {} keys and {} values", count_of(keys), count_of(values)));
    }
    let x = node.input(0)?;
    let dtype = keys.dtype();
    if dtype.has_fractions() != node.dtype(x).has_fractions() {
        return Err(invalid!("its keys are {dtype}, but its input is {}", node.ty(x)));
    }
    let numbers = keys.bytes().unwrap_or_default().chunks_exact(dtype.size()).map(|bytes| dtype.read(bytes));
    let places = if dtype.is_text() {
        find(node, x, &Labels::Strings(texts_of(keys)), repeated)?
    } else if dtype.has_fractions() {
        find_floats(node, x, &Vec::from_iter(numbers.map(|key| key.to_f64())), repeated)?
    } else {
        find(node, x, &Labels::Integers(&Vec::from_iter(numbers.map(|key| key.to_i64()))), repeated)?
    };
    node.pick(with_default(node, values)?, places)
}

/// Looks floats up by their bits. The two zeros are one key, and so are all NaNs, which match only from opset 4 on.
fn find_floats(node: &Node, x: ValueId, keys: &[f64], repeated: Repeated) -> Result<ValueId> {
    // Each of these has the bits of a NaN, so no number has them.
    const MISSING: i64 = -1;
    const UNMATCHED: i64 = -2;
    let missing_key = if node.importer.model.ml_opset >= 4 { MISSING } else { UNMATCHED };
    let bits = |&key: &f64| match key {
        _ if key.is_nan() => missing_key,
        0.0 => 0,
        _ => key.to_bits().cast_signed(),
    };
    let given = node.apply(Op::BitCast(DType::I64), &[node.cast(x, DType::F64)?])?;
    let given = node.select(node.equal(x, 0.0)?, 0_i64, given)?;
    let given = node.select(node.unary(UnaryOp::IsNan, x)?, MISSING, given)?;
    find(node, given, &Labels::Integers(&Vec::from_iter(keys.iter().map(bits))), repeated)
}

/// Translates strings to integers, or integers to strings, as the input's type asks.
fn translate_either_way(node: &Node, texts: &[&str], numbers: &[i64]) -> Result<ValueId> {
    let texts = string_list(node, texts)?;
    let numbers = Constant::vector(numbers);
    if node.dtype(node.input(0)?).is_text() {
        translate(node, &texts, &numbers, Repeated::Last)
    } else {
        translate(node, &numbers, &texts, Repeated::Last)
    }
}

fn map_categories(node: &Node) -> Result<ValueId> {
    translate_either_way(node, &node.required("cats_strings", Node::texts)?, node.required("cats_int64s", Node::ints)?)
}

/// The keys or the values of a `LabelEncoder`, from whichever attribute with this prefix it has.
fn entries(node: &Node, prefix: &str) -> Result<Constant> {
    let mut given = Vec::new();
    given.extend(node.floats(&format!("{prefix}_floats"))?.map(Constant::vector));
    given.extend(node.ints(&format!("{prefix}_int64s"))?.map(Constant::vector));
    given.extend(node.texts(&format!("{prefix}_strings"))?.map(|texts| string_list(node, &texts)).transpose()?);
    given.extend(node.tensor(&format!("{prefix}_tensor"))?);
    match &given[..] {
        [only] => Ok(only.load()?),
        _ => Err(invalid!("it needs exactly one attribute that holds its {prefix}")),
    }
}

fn encode_labels(node: &Node) -> Result<ValueId> {
    match node.texts("classes_strings")? {
        Some(classes) => translate_either_way(node, &classes, &Vec::from_iter(0..classes.len() as i64)),
        None => translate(node, &entries(node, "keys")?, &entries(node, "values")?, Repeated::First),
    }
}
