//! Borrows what a caller gives as tensors: arrays, our own tensors, those of other libraries, and lists of numbers.

use numpy::PyUntypedArray;
use oarlock_executor::device::{Device, Stream};
use oarlock_executor::{Declaration, DeviceTensor, Input, Interface, Place, Tensor, TensorView, Value, ValueKind};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::array::Plain;
use crate::dlpack::{self, Borrowed, Imported};
use crate::error::{bad_input, raise};
use crate::{dtypes, strings, tensor};

/// The device on which values may stay, and the stream that will read those of other libraries there.
#[derive(Clone, Copy, Default)]
pub struct Reader<'a> {
    pub device: Option<&'a Device>,
    pub gpu_stream: Option<&'a Stream>,
}

/// A tensor that a run may read, and whatever keeps its memory alive.
pub enum Lent<'py> {
    Array(Plain<'py>),
    Host(Tensor),
    Device(DeviceTensor),
    Foreign(Input<'static>, Borrowed),
}

impl From<Tensor> for Lent<'_> {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor)
    }
}

/// Copies a value into a plain array. Only Python's own numbers and lists take the `declared` type.
fn make_plain<'py>(what: &str, value: &Bound<'py, PyAny>, declared: Option<&str>) -> PyResult<Bound<'py, PyAny>> {
    value.py().import("oarlock._arrays")?.call_method1("plain", (what, value, declared))
}

/// Borrows what [`make_plain`] has made, if that holds numbers.
fn numbers<'py>(what: &str, array: &Bound<'py, PyAny>) -> PyResult<Plain<'py>> {
    let dtype = array.getattr("dtype")?;
    Plain::new(array).ok_or_else(|| bad_input(format!("{what} holds {dtype}, which is no element type of Oarlock's")))
}

impl<'py> Lent<'py> {
    /// `what` names the value in messages.
    pub fn new(what: &str, value: &Bound<'py, PyAny>, declared: Option<&str>, reader: Reader<'_>) -> PyResult<Self> {
        if let Some(array) = Plain::new(value) {
            return Ok(Self::Array(array));
        }
        if let Ok(own) = value.cast::<tensor::Tensor>() {
            let tensor::Tensor { elements, device } = own.get();
            let place = elements.place();
            if place != Place::Cpu && reader.device == Some(device) {
                return Ok(Self::Device(elements.clone()));
            }
            // Each executor opens its GPU for itself, so another's tensor there comes in as any library's does.
            if reader.gpu_stream.is_none_or(|stream| stream.device().place() != place) {
                return value.py().detach(|| elements.download()).map(Self::Host).map_err(raise);
            }
        }
        if value.is_instance_of::<PyUntypedArray>() || !dlpack::is_offered_by(value)? {
            let array = make_plain(what, value, declared)?;
            if strings::may_hold_strings(array.cast()?) {
                return strings::to_tensor(what, array.cast()?).map(Self::Host);
            }
            return numbers(what, &array).map(Self::Array);
        }
        Ok(match dlpack::import(what, value, reader.gpu_stream)? {
            Imported::Host(array, dtype) => {
                let plain = Plain::new(&array).map_or_else(|| numbers(what, &make_plain(what, &array, None)?), Ok)?;
                Self::Array(plain.with_dtype(dtype))
            }
            Imported::Device(input, memory) => Self::Foreign(input, memory),
        })
    }

    fn is_on_host(&self) -> bool {
        matches!(self, Self::Array(_) | Self::Host(_))
    }

    /// It must be on the host, as all are that a reader with no device takes.
    pub fn view(&self) -> PyResult<TensorView<'_>> {
        match self {
            Self::Array(array) => array.view(),
            Self::Host(tensor) => Ok(tensor.view()),
            Self::Device(_) | Self::Foreign(..) => unreachable!("only a reader with a device leaves a value there"),
        }
    }

    fn input(&self) -> PyResult<Input<'_>> {
        match self {
            Self::Device(tensor) => Ok(tensor.into()),
            Self::Foreign(input, _) => Ok(input.clone()),
            _ => self.view().map(Input::from),
        }
    }

    /// A value on the host that no longer borrows from Python.
    pub fn to_tensor(&self) -> PyResult<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            _ => self.view()?.to_tensor().map_err(raise),
        }
    }
}

pub type Named<'a, T> = SmallVec<[(&'a str, T); 4]>;

/// Borrows the tensor that is given for an input.
fn lend<'py>(name: &str, value: &Bound<'py, PyAny>, interface: &Interface, reader: Reader<'_>) -> PyResult<Lent<'py>> {
    // The usual case makes no text and looks nothing up.
    if let Some(array) = Plain::new(value) {
        return Ok(Lent::Array(array));
    }
    let declared = interface.input(name).map(|input| dtypes::name(input.dtype));
    Lent::new(&format!("input {name:?}"), value, declared, reader)
}

/// Copies the items that are given for a sequence.
fn copy_items(input: &Declaration, value: &Bound<'_, PyAny>) -> PyResult<Vec<Tensor>> {
    if !value.is_instance_of::<PyList>() && !value.is_instance_of::<PyTuple>() {
        return Err(bad_input(format!("input {:?} is a sequence, so it must be a list of arrays", input.name)));
    }
    let what = format!("an item of input {:?}", input.name);
    let mut items = Vec::new();
    for item in value.try_iter()? {
        items.push(Lent::new(&what, &item?, Some(dtypes::name(input.dtype)), Reader::default())?.to_tensor()?);
    }
    Ok(items)
}

/// Copies the dictionary that is given for a map. ONNX Runtime also takes a list that holds just one.
fn copy_map<'py>(input: &Declaration, value: &Bound<'py, PyAny>) -> PyResult<Value<Lent<'py>>> {
    let only_item =
        value.cast::<PyList>().ok().filter(|list| list.len() == 1).map(|list| list.get_item(0)).transpose()?;
    let Ok(map) = only_item.as_ref().unwrap_or(value).cast::<PyDict>() else {
        return Err(bad_input(format!("input {:?} is a {input}, so it must be a dictionary", input.name)));
    };
    let copy = |part: &str, list: Bound<'py, PyList>, dtype| {
        let what = format!("the list of {part} of input {:?}", input.name);
        Lent::new(&what, list.as_any(), dtype, Reader::default())?.to_tensor()
    };
    Ok(Value::Map {
        keys: copy("keys", map.keys(), input.key_dtype.map(dtypes::name))?,
        values: copy("values", map.values(), Some(dtypes::name(input.dtype)))?,
    })
}

/// The tensors that a call's inputs are made of. An input that is `None` counts as not given.
pub struct Inputs<'py>(SmallVec<[(Bound<'py, PyString>, Lent<'py>); 4]>);

impl<'py> Inputs<'py> {
    pub fn new(given: &Bound<'py, PyDict>, interface: &Interface, reader: Reader<'_>) -> PyResult<Self> {
        let mut tensors = SmallVec::new();
        let mut values = Vec::new();
        for (key, value) in given.iter().filter(|(_, value)| !value.is_none()) {
            let key = key.cast_into::<PyString>().map_err(|_| bad_input("the names of inputs must be strings"))?;
            let name = key.to_str()?;
            if interface.is_plain() {
                let lent = lend(name, &value, interface, reader)?;
                tensors.push((key, lent));
                continue;
            }
            let value = match interface.input(name) {
                Some(input) if input.kind == ValueKind::Sequence => Value::Sequence(copy_items(input, &value)?),
                Some(input) if input.kind == ValueKind::Map => copy_map(input, &value)?,
                _ => Value::Tensor(lend(name, &value, interface, reader)?),
            };
            values.push((name.to_owned(), value));
        }
        if !interface.is_plain() {
            for (name, lent) in interface.split_inputs(values).map_err(raise)? {
                tensors.push((PyString::new(given.py(), &name), lent));
            }
        }
        Ok(Self(tensors))
    }

    fn named<'a, T>(&'a self, take: impl Fn(&'a Lent<'py>) -> PyResult<T>) -> PyResult<Named<'a, T>> {
        self.0.iter().map(|(name, lent)| Ok((name.to_str()?, take(lent)?))).collect()
    }

    pub fn are_on_host(&self) -> bool {
        self.0.iter().all(|(_, lent)| lent.is_on_host())
    }

    pub fn views(&self) -> PyResult<Named<'_, TensorView<'_>>> {
        self.named(Lent::view)
    }

    pub fn anywhere(&self) -> PyResult<Named<'_, Input<'_>>> {
        self.named(Lent::input)
    }

    pub fn to_tensors(&self) -> PyResult<Vec<(String, Tensor)>> {
        Ok(self.named(Lent::to_tensor)?.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    }

    pub fn has_foreign(&self) -> bool {
        self.0.iter().any(|(_, lent)| matches!(lent, Lent::Foreign(..)))
    }

    /// What keeps other libraries' device memory alive.
    pub fn into_borrowed(self) -> Vec<Borrowed> {
        let memory = |(_, lent)| if let Lent::Foreign(_, memory) = lent { Some(memory) } else { None };
        self.0.into_iter().filter_map(memory).collect()
    }
}
