//! Operations that users define. A [`Definition`] says what one means, and a [`Custom`] is one call of it.

mod attribute;
mod definition;
mod tensor;

use std::collections::{BTreeMap, BTreeSet};

pub use attribute::Attribute;
pub use definition::{Definition, Definitions, Failure};
pub use tensor::{TensorMut, TensorRef};

use crate::{Constant, Effects, Error, Fact, Op, Type};

/// A call of an operation that the user provides. [`Definition::call`] makes one.
///
/// One that is made with [`new`](Self::new), or read from text alone, has no definition until
/// [`Program::define`](crate::Program::define) gives it one. Until then its `results` are taken on trust, and it is never
/// merged or folded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Custom {
    /// The operation's name.
    pub name: String,
    /// The results' types. With a definition they may be left out. If they are given, they must agree with its shape rule.
    pub results: Vec<Type>,
    /// What this call fixes besides its operands, such as a radius.
    pub attributes: BTreeMap<String, Attribute>,
    /// Whether it is [`RANDOM`](Effects::RANDOM) or [`ORDERED`](Effects::ORDERED). The other effects follow from `reads`
    /// and `writes`.
    pub effects: Effects,
    /// The named resources that it reads.
    pub reads: BTreeSet<String>,
    /// The named resources that it writes, and may also read.
    pub writes: BTreeSet<String>,
    pub(crate) definition: Option<Definition>,
}

impl Custom {
    /// A call with no definition, no attributes and no effects.
    pub fn new(name: impl Into<String>, results: Vec<Type>) -> Self {
        Self {
            name: name.into(),
            results,
            attributes: BTreeMap::new(),
            effects: Effects::empty(),
            reads: BTreeSet::new(),
            writes: BTreeSet::new(),
            definition: None,
        }
    }

    /// This call with an attribute set.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Attribute>) -> Self {
        self.attributes.insert(name.into(), value.into());
        self
    }

    /// What the call means, if that is known.
    pub fn definition(&self) -> Option<&Definition> {
        self.definition.as_ref()
    }

    /// Computes the results with the definition's evaluator. The caller gives their memory, sized by the shape rule, and
    /// it is zeroed first. This allocates nothing by itself.
    pub fn evaluate(&self, operands: &[TensorRef<'_>], results: &mut [TensorMut<'_>]) -> Result<(), Error> {
        let Some(definition) = &self.definition else {
            return Err(Error::Evaluation(format!("{} has no definition", self.name.escape_debug())));
        };
        // What an evaluator leaves unwritten must not show what the memory held before.
        results.iter_mut().for_each(|result| result.bytes_mut().fill(0));
        definition.evaluate(self, operands, results).map_err(Error::Evaluation)
    }

    /// Computes the results as new constants, with the definition's shape rule and its evaluator.
    pub fn evaluate_constants(&self, operands: &[Constant]) -> Result<Vec<Constant>, Error> {
        let loaded = operands.iter().map(Constant::load).collect::<Result<Vec<_>, _>>()?;
        let facts: Vec<Fact> = loaded.iter().map(|operand| operand.ty().into()).collect();
        let types = crate::infer(&self.clone().into(), &Vec::from_iter(&facts));
        let types = types.map_err(|cause| Error::Evaluation(cause.to_string()))?.map(|fact| fact.ty().clone());
        Constant::all_filled_by(&Vec::from_iter(types), |results| {
            let operands = loaded.iter().map(TensorRef::of_constant).collect::<Result<Vec<_>, _>>()?;
            self.evaluate(&operands, results)
        })
    }

    /// Its effects, with those on named resources.
    pub(crate) fn all_effects(&self) -> Effects {
        let mut effects = self.effects & (Effects::RANDOM | Effects::ORDERED);
        effects.set(Effects::READS, !self.reads.is_empty());
        effects.set(Effects::WRITES, !self.writes.is_empty());
        effects
    }

    /// Whether its results follow from its operands and from the resources that it reads, and it changes nothing.
    pub(crate) fn is_repeatable(&self) -> bool {
        let is_transparent = self.definition.as_ref().is_some_and(|definition| !definition.is_opaque());
        is_transparent && Effects::READS.contains(self.all_effects())
    }

    /// Whether two calls compute the same from the same operands and resources. The signs of zeros count.
    pub(crate) fn computes_the_same(&self, other: &Self) -> bool {
        let mut values = self.attributes.values().zip(other.attributes.values());
        self.definition == other.definition
            && self.reads == other.reads
            && self.attributes.keys().eq(other.attributes.keys())
            && values.all(|(ours, theirs)| ours.is_identical(theirs))
    }
}

impl From<Custom> for Op {
    fn from(call: Custom) -> Self {
        Self::Custom(Box::new(call))
    }
}
