//! `--dim NAME=SIZE`: the shapes of made-up inputs, from the names that a model gives its axes.

use anyhow::{Result, bail};
use indexmap::{IndexMap, IndexSet};
use oarlock_executor::{Declaration, Dimension, Interface};

pub fn parse_size_of_name(text: &str) -> Result<(String, usize), &'static str> {
    const HOW: &str = "write it as NAME=SIZE, such as batch_size=1";
    let (name, size) = text.rsplit_once('=').ok_or(HOW)?;
    Ok((name.into(), size.parse().map_err(|_| HOW)?))
}

/// The size of each named axis, as far as it is known.
#[derive(Default)]
pub struct Sizes(IndexMap<String, usize>);

fn axis_names(input: &Declaration) -> impl Iterator<Item = &str> {
    input.shape.iter().flatten().filter_map(|dimension| match dimension {
        Dimension::Named(name) => Some(name.as_str()),
        Dimension::Fixed(_) | Dimension::Unknown => None,
    })
}

/// The parts of a name that is a sum, as exporters write `past_sequence_length + 1`. Any other name is one term.
fn terms(name: &str) -> impl Iterator<Item = &str> {
    name.split('+').map(str::trim)
}

/// The terms of a name that are not numbers.
fn unknowns(name: &str) -> impl Iterator<Item = &str> {
    terms(name).filter(|term| term.parse::<usize>().is_err())
}

impl Sizes {
    pub fn new(flags: &[(String, usize)]) -> Self {
        Self(flags.iter().cloned().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Refuses a name that no input has, which is likely to be misspelt.
    pub fn check_names(&self, interface: &Interface) -> Result<()> {
        let written: IndexSet<&str> = interface.inputs().flat_map(axis_names).collect();
        let known: IndexSet<&str> = written.iter().copied().flat_map(unknowns).collect();
        let is_stray = |name: &&String| !written.contains(name.as_str()) && !known.contains(name.as_str());
        match self.0.keys().find(is_stray) {
            None => Ok(()),
            Some(name) if known.is_empty() => {
                bail!("no input has an axis named {name:?}\n  the model names no axes; use --shape NAME=1x128")
            }
            Some(name) => bail!("no input has an axis named {name:?}\n  the names are {:?}", Vec::from_iter(known)),
        }
    }

    /// Takes the sizes that no flag has set from the shape that an input was given.
    pub fn learn(&mut self, input: &Declaration, shape: &[usize]) {
        for (dimension, &size) in input.shape.iter().flatten().zip(shape) {
            if let Dimension::Named(name) = dimension {
                self.0.entry(name.clone()).or_insert(size);
            }
        }
    }

    fn size_of(&self, name: &str) -> Option<usize> {
        if let Some(&size) = self.0.get(name) {
            return Some(size);
        }
        let size_of_term = |term: &str| self.0.get(term).copied().or_else(|| term.parse().ok());
        terms(name).try_fold(0_usize, |sum, term| Some(sum.saturating_add(size_of_term(term)?)))
    }

    /// An input's shape, if the size of every axis is known.
    pub fn shape_of(&self, input: &Declaration) -> Option<Vec<usize>> {
        let size = |dimension: &Dimension| match dimension {
            Dimension::Fixed(size) => Some(*size),
            Dimension::Named(name) => self.size_of(name),
            Dimension::Unknown => None,
        };
        input.shape.as_ref()?.iter().map(size).collect()
    }

    /// The flags that would give these inputs their shapes.
    pub fn lacking_flags<'a>(&self, inputs: impl Iterator<Item = &'a Declaration>) -> Vec<String> {
        let mut flags = IndexSet::new();
        for input in inputs {
            if input.shape.as_ref().is_none_or(|shape| shape.contains(&Dimension::Unknown)) {
                flags.insert(format!("--shape {}=SHAPE", crate::inputs::first_name(input).escape_debug()));
                continue;
            }
            let lacking = axis_names(input).filter(|name| self.size_of(name).is_none()).flat_map(unknowns);
            for name in lacking.filter(|name| !self.0.contains_key(*name)) {
                flags.insert(format!("--dim {}=SIZE", name.escape_debug()));
            }
        }
        flags.into_iter().collect()
    }
}
