//! What `oarlock run` says of the outputs: each tensor's type, range and first elements.

use std::ops::RangeInclusive;

use oarlock_executor::text::escape_line;
use oarlock_executor::{Outputs, Tensor, Value};
use serde_json::json;

use crate::inputs::item_name;
use crate::values::{self, Number};

/// How many elements of a tensor, and items of a sequence, are shown.
const SHOWN: usize = 10;

pub fn to_text(values: &Outputs<Value>) -> String {
    let mut text = String::new();
    for (name, value) in values.iter() {
        if let Some(tensor) = value.as_tensor() {
            text += &Summary::new(name, tensor).to_text();
        } else if let Some(items) = value.as_sequence() {
            text += &format!("{}: a sequence of {}\n", escape_line(name), items.len());
            for (position, item) in items.iter().enumerate().take(SHOWN) {
                text += &Summary::new(&item_name(name, position), item).to_text();
            }
        } else if let Value::Map { keys, values } = value {
            text += &format!("{}: a map\n  {}\n", escape_line(name), map_text(keys, values, 0));
        } else if let Value::Maps { keys, values } = value {
            let count = values.shape()[0];
            text += &format!("{}: a sequence of {count} maps\n", escape_line(name));
            for row in 0..count.min(SHOWN) {
                text += &format!("  {}\n", map_text(keys, values, row));
            }
        } else {
            text += &format!("{}: absent\n", escape_line(name));
        }
    }
    text
}

/// The first entries of the map that has this row of the values.
fn map_text(keys: &Tensor, values: &Tensor, row: usize) -> String {
    let count = keys.shape()[0];
    let keys = element_texts(keys, 0);
    let values = element_texts(values, row * count);
    let mut entries: Vec<_> = keys.iter().zip(values).map(|(key, value)| format!("{key}: {value}")).collect();
    if count > SHOWN {
        entries.push("...".into());
    }
    format!("{{{}}}", entries.join(", "))
}

/// As many elements as are shown, from number `first` on.
fn element_texts(tensor: &Tensor, first: usize) -> Vec<String> {
    match tensor.strings() {
        Ok(strings) => strings.skip(first).take(SHOWN).map(shortened).collect(),
        Err(_) => values::numbers(tensor).skip(first).take(SHOWN).map(|number| number.to_string()).collect(),
    }
}

/// An entry for each tensor, as a saved file has them. That of a sequence has an entry for each of its `items` too.
pub fn to_json(tensors: &Outputs, values: &Outputs<Value>) -> serde_json::Value {
    let mut entries = Vec::new();
    for (name, tensor) in tensors.iter() {
        let mut entry = Summary::new(name, tensor).to_json();
        if let Some(items) = values.get(name).and_then(Value::as_sequence) {
            let summarise = |(position, item)| Summary::new(&item_name(name, position), item).to_json();
            entry["items"] = items.iter().enumerate().map(summarise).collect();
        }
        entries.push(entry);
    }
    entries.into()
}

/// The start of a string, in quotes.
pub fn shortened(string: &str) -> String {
    let start = format!("{string:.60}");
    format!("{start:?}{}", if start.len() < string.len() { "..." } else { "" })
}

struct Summary<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    /// The least and the greatest element that is a number.
    range: Option<RangeInclusive<Number>>,
    nans: usize,
    /// The first strings, if that is what it holds.
    strings: Option<Vec<&'a str>>,
}

impl<'a> Summary<'a> {
    fn new(name: &'a str, tensor: &'a Tensor) -> Self {
        let strings = tensor.strings().ok().map(|strings| strings.take(SHOWN).collect());
        let mut summary = Self { name, tensor, range: None, nans: 0, strings };
        if summary.strings.is_some() {
            return summary;
        }
        for number in values::numbers(tensor) {
            if number.to_f64().is_nan() {
                summary.nans += 1;
                continue;
            }
            let range = summary.range.get_or_insert(number..=number);
            if number < *range.start() {
                *range = number..=*range.end();
            } else if number > *range.end() {
                *range = *range.start()..=number;
            }
        }
        summary
    }

    fn to_text(&self) -> String {
        let count = values::shape_of(self.tensor).iter().product::<usize>();
        let mut text = format!("{}: {}", escape_line(self.name), values::type_of(self.tensor));
        if count > 1
            && let Some(range) = &self.range
        {
            text += &format!(", from {} to {}", range.start(), range.end());
        }
        if self.nans > 0 {
            text += &format!(", {} NaN", self.nans);
        }
        let mut first = element_texts(self.tensor, 0);
        if count > SHOWN {
            first.push("...".into());
        }
        format!("{text}\n  [{}]\n", first.join(", "))
    }

    fn to_json(&self) -> serde_json::Value {
        let numbers = || values::numbers(self.tensor).take(SHOWN).map(Number::to_json).collect();
        let ty = values::type_of(self.tensor);
        json!({
            "name": self.name,
            "type": ty.dtype().name(),
            "shape": ty.shape(),
            "min": self.range.as_ref().map(|range| range.start().to_json()),
            "max": self.range.as_ref().map(|range| range.end().to_json()),
            "nans": self.nans,
            "first": self.strings.as_ref().map_or_else(numbers, |strings| json!(strings)),
        })
    }
}
