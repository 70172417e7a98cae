//! What a user's operation means: its shape rule, its verifier, its effects and its evaluator.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;

use indexmap::IndexMap;

use super::{Custom, TensorMut, TensorRef};
use crate::{Effects, RuleError, Type};

/// Any error from the user's own code. A string converts to one with `into`.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

type ShapeRule = dyn Fn(&Custom, &[Type]) -> Result<Vec<Type>, Failure> + Send + Sync;
type Verifier = dyn Fn(&Custom, &[Type]) -> Result<(), Failure> + Send + Sync;
type Evaluator = dyn Fn(&Custom, &[TensorRef<'_>], &mut [TensorMut<'_>]) -> Result<(), Failure> + Send + Sync;

/// An operation of your own. Clones are cheap, and are the same definition.
///
/// Without effects it is *pure*: passes merge equal calls, drop unused ones, and fold those on constants with its evaluator.
/// A panic in any of its functions becomes an error.
///
/// ```
/// use oarlock_ir::{Builder, DType, Definition, Type};
///
/// let decimate = Definition::new("decimate", |call, operands| {
///     let Some(&[length]) = operands[0].dims() else { return Err("it takes one axis".into()) };
///     let factor = call.size("factor")?;
///     Ok(vec![Type::new(DType::F32, [length.map(|length| length.div_ceil(factor))])])
/// })
/// .operands(1)
/// .verifier(|call, _| if call.size("factor")? > 0 { Ok(()) } else { Err("its factor is 0".into()) });
///
/// let mut builder = Builder::new();
/// let x = builder.input("x", Type::fixed(DType::F32, &[9]));
/// let y = builder.apply(decimate.call().with("factor", 2), &[x])?;
/// assert_eq!(builder.program().ty(y).to_string(), "f32[5]");
/// assert!(builder.apply(decimate.call().with("factor", 2), &[x, x, x]).is_err());
/// assert!(builder.apply(decimate.call().with("factor", 0), &[x]).is_err());
/// # Ok::<(), oarlock_ir::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Definition(Arc<Parts>);

#[derive(Clone)]
struct Parts {
    name: String,
    operands: Option<usize>,
    shape_rule: Arc<ShapeRule>,
    verifier: Option<Arc<Verifier>>,
    evaluator: Option<Arc<Evaluator>>,
    effects: Effects,
    reads: BTreeSet<String>,
    writes: BTreeSet<String>,
    is_opaque: bool,
}

impl Definition {
    /// A pure operation whose results have the types that `shape_rule` gives for a call and its operands' types.
    ///
    /// The rule is asked again whenever more is known of the operands, so their sizes and ranks may be unknown. Once all are
    /// known, those of the results must be too. Its errors are for sizes that do not fit: in a branch or a loop, which may never
    /// run, it is then asked with unknown ranks, and if it accepts those the fault is left for the run.
    pub fn new(
        name: impl Into<String>,
        shape_rule: impl Fn(&Custom, &[Type]) -> Result<Vec<Type>, Failure> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Parts {
            name: name.into(),
            operands: None,
            shape_rule: Arc::new(shape_rule),
            verifier: None,
            evaluator: None,
            effects: Effects::empty(),
            reads: BTreeSet::new(),
            writes: BTreeSet::new(),
            is_opaque: false,
        }))
    }

    fn changed(mut self, change: impl FnOnce(&mut Parts)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Refuses calls that have another number of operands, before the verifier or the shape rule sees them.
    pub fn operands(self, count: usize) -> Self {
        self.changed(|parts| parts.operands = Some(count))
    }

    /// Checks each call before the shape rule sees it, for what no input could mend: its attributes, and the number and
    /// the element types of its operands.
    pub fn verifier(self, verifier: impl Fn(&Custom, &[Type]) -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        self.changed(|parts| parts.verifier = Some(Arc::new(verifier)))
    }

    /// Computes a call's results, which hold zeros at first. Several threads may be in it at once.
    pub fn evaluator(
        self,
        evaluator: impl Fn(&Custom, &[TensorRef<'_>], &mut [TensorMut<'_>]) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.changed(|parts| parts.evaluator = Some(Arc::new(evaluator)))
    }

    /// Says that it reads a named resource: any state outside the program. Its calls are then never dropped or folded, keep
    /// their order among those that write the resource, and are merged only if none of those comes between them.
    pub fn reads(self, resource: impl Into<String>) -> Self {
        self.changed(|parts| _ = parts.reads.insert(resource.into()))
    }

    /// Says that it writes a named resource. Its calls are then never dropped, merged or folded, and keep their order among
    /// all that read or write the resource.
    pub fn writes(self, resource: impl Into<String>) -> Self {
        self.changed(|parts| _ = parts.writes.insert(resource.into()))
    }

    /// Says that it is [`RANDOM`](Effects::RANDOM) or [`ORDERED`](Effects::ORDERED).
    pub fn effects(self, effects: Effects) -> Self {
        self.changed(|parts| parts.effects |= effects)
    }

    /// Keeps passes from merging or folding its calls, although it declares no effect. Unused calls are still dropped.
    pub fn opaque(self) -> Self {
        self.changed(|parts| parts.is_opaque = true)
    }

    /// The name that its calls have.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether its calls can be computed. If not, a pass must replace them before the program runs.
    pub fn has_evaluator(&self) -> bool {
        self.0.evaluator.is_some()
    }

    /// A call with no attributes yet, for a [`Builder`](crate::Builder) or an [`Editor`](crate::Editor).
    pub fn call(&self) -> Custom {
        let mut call = Custom::new(self.name(), Vec::new());
        self.bind(&mut call);
        call
    }

    /// Makes this the definition of a call. The call keeps any effects that it has already.
    pub(crate) fn bind(&self, call: &mut Custom) {
        call.effects |= self.0.effects;
        call.reads.extend(self.0.reads.iter().cloned());
        call.writes.extend(self.0.writes.iter().cloned());
        call.definition = Some(self.clone());
    }

    pub(super) fn is_opaque(&self) -> bool {
        self.0.is_opaque
    }

    /// Verifies a call, and gives what the shape rule says of its results.
    pub(crate) fn result_types(&self, call: &Custom, operands: &[Type]) -> Result<Vec<Type>, RuleError> {
        let Parts { name, effects, reads, writes, .. } = &*self.0;
        let name = name.escape_debug();
        if call.name != self.0.name {
            return Err(RuleError::Type(format!("a call of {name} has been renamed to {:?}", call.name)));
        }
        if !(call.effects.contains(*effects) && call.reads.is_superset(reads) && call.writes.is_superset(writes)) {
            return Err(RuleError::Type(format!("a call of {name} lacks an effect that its definition has")));
        }
        if let Some(count) = self.0.operands.filter(|&count| count != operands.len()) {
            return Err(RuleError::Type(format!("{name} cannot take {} operands; it takes {count}", operands.len())));
        }
        if let Some(verifier) = &self.0.verifier {
            guarded("verifier", || verifier(call, operands)).map_err(RuleError::Type)?;
        }
        guarded("shape rule", || (self.0.shape_rule)(call, operands)).map_err(RuleError::Size)
    }

    pub(super) fn evaluate(
        &self,
        call: &Custom,
        operands: &[TensorRef<'_>],
        results: &mut [TensorMut<'_>],
    ) -> Result<(), String> {
        let Some(evaluator) = &self.0.evaluator else {
            return Err(format!("{} has no evaluator", self.name().escape_debug()));
        };
        guarded("evaluator", || evaluator(call, operands, results))
    }
}

/// Calls one of the user's functions, and puts its error or its panic in words.
fn guarded<T>(role: &str, function: impl FnOnce() -> Result<T, Failure>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(function)) {
        Ok(outcome) => outcome.map_err(|failure| failure.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
            Err(format!("its {role} panicked: {}", text.unwrap_or("with no message")))
        }
    }
}

// A definition has no state of its own, and no panic leaves one.
impl UnwindSafe for Definition {}
impl RefUnwindSafe for Definition {}

impl PartialEq for Definition {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Definition").field(&self.name()).finish()
    }
}

/// Definitions by name, for [`Program::parse_with`](crate::Program::parse_with) and [`Program::define`](crate::Program::define).
#[derive(Clone, Debug, Default)]
pub struct Definitions(IndexMap<String, Definition>);

impl Definitions {
    /// Adds a definition, in the place of any that has its name.
    pub fn insert(&mut self, definition: Definition) {
        self.0.insert(definition.name().into(), definition);
    }

    /// The definition of this name.
    pub fn get(&self, name: &str) -> Option<&Definition> {
        self.0.get(name)
    }

    /// All the definitions, in the order in which they were added.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Definition> {
        self.0.values()
    }
}

impl FromIterator<Definition> for Definitions {
    fn from_iter<I: IntoIterator<Item = Definition>>(definitions: I) -> Self {
        Self(definitions.into_iter().map(|definition| (definition.name().into(), definition)).collect())
    }
}
