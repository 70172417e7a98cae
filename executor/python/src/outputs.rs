//! Gives the results of a run to Python: an array for a tensor, a list for a sequence, a dictionary for a map, and `None` for what is absent.

use oarlock_executor::{Interface, Outputs, Tensor, Value};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};
use smallvec::SmallVec;

use crate::array;
use crate::error::raise;

/// The positions among a model's outputs of those that a caller has asked for, in the caller's order.
pub struct Wanted(pub SmallVec<[usize; 4]>);

impl Wanted {
    /// Without `names`, all are wanted.
    pub fn new(interface: &Interface, names: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let Some(names) = names else { return Ok(Self(interface.output_order().into())) };
        // The names are read again for the results, which an iterator would not survive.
        let iterator = names.try_iter()?;
        if names.is_instance_of::<PyString>() || iterator.is(names) {
            return Err(PyTypeError::new_err("give the names of outputs as a list"));
        }
        let mut positions = SmallVec::new();
        for name in iterator {
            positions.push(interface.output_position(name?.str()?.to_str()?).map_err(raise)?);
        }
        Ok(Self(positions))
    }

    /// Their names, unless there are as many as the model has outputs, when a run may as well give them all.
    pub fn names<'a>(&self, interface: &'a Interface) -> Option<SmallVec<[&'a str; 4]>> {
        let is_all = self.0.len() >= interface.outputs().len();
        (!is_all).then(|| self.all_names(interface))
    }

    pub fn all_names<'a>(&self, interface: &'a Interface) -> SmallVec<[&'a str; 4]> {
        self.0.iter().map(|&position| name_of(interface, position)).collect()
    }

    pub fn pick<'py>(&self, py: Python<'py>, interface: &Interface, outputs: Outputs) -> PyResult<Bound<'py, PyList>> {
        let all = interface.join_outputs(outputs).map_err(raise)?;
        let picked: SmallVec<[Value; 4]> =
            self.0.iter().map(|&position| all[name_of(interface, position)].clone()).collect();
        // An array can take over only memory that nothing else shares.
        drop(all);
        let list = PyList::empty(py);
        for value in picked {
            list.append(to_python(py, value)?)?;
        }
        Ok(list)
    }
}

fn name_of(interface: &Interface, position: usize) -> &str {
    &interface.outputs().nth(position).expect("the position is an output's").name
}

fn to_python(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Value::Tensor(tensor) => array::readable(py, tensor),
        Value::Sequence(items) => {
            let arrays: Vec<_> = items.into_iter().map(|item| array::readable(py, item)).collect::<PyResult<_>>()?;
            Ok(PyList::new(py, arrays)?.into_any())
        }
        Value::Map { keys, values } => Ok(dictionary(&to_list(py, keys)?, &to_list(py, values)?)?.into_any()),
        Value::Maps { keys, values } => {
            let keys = to_list(py, keys)?;
            let maps = PyList::empty(py);
            for row in to_list(py, values)? {
                maps.append(dictionary(&keys, row.cast()?)?)?;
            }
            Ok(maps.into_any())
        }
        _ => Ok(py.None().into_bound(py)),
    }
}

/// A tensor's elements as Python's own numbers or strings, in a list for each axis.
fn to_list(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyList>> {
    Ok(array::readable(py, tensor)?.call_method0("tolist")?.cast_into()?)
}

fn dictionary<'py>(keys: &Bound<'py, PyList>, values: &Bound<'py, PyList>) -> PyResult<Bound<'py, PyDict>> {
    let map = PyDict::new(keys.py());
    for (key, value) in keys.iter().zip(values) {
        map.set_item(key, value)?;
    }
    Ok(map)
}
