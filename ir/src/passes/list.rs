//! Passes by name, in the order in which they run.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::rewrite::Result;
use super::{
    Evaluator, fold_into_convolutions, fuse, layout, move_channels_last, quantize_in_products, recognize,
    remove_dead_code, requantize, rewrite_trusted, siblings, simplify, tabulate, widen_halves,
};
use crate::{DType, Editor, Error, Op, Program, ValueId};

/// A program that is borrowed until a pass changes it.
type Current<'a> = Cow<'a, Program>;

#[derive(Clone)]
enum Body {
    /// One of this crate's passes.
    Standard(for<'a> fn(Current<'a>, &Evaluator<'_>) -> Result<Current<'a>>),
    /// A user's pass, whose outcome is checked.
    User(Arc<dyn Fn(Program) -> Result<Program> + Send + Sync>),
}

/// A named pass, for a list of [`Passes`].
///
/// A pass of your own is given a program without dead code, so every use that it sees is a real one. What it leaves is
/// verified, and must have inputs and outputs of the same names and element types.
#[derive(Clone)]
pub struct Pass {
    name: String,
    body: Body,
}

impl Pass {
    /// A pass that reads one program and makes another, as with [`rewrite`](super::rewrite()).
    pub fn new(name: impl Into<String>, pass: impl Fn(&Program) -> Result<Program> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), body: Body::User(Arc::new(move |program| pass(&program))) }
    }

    /// A pass that changes a program in place.
    pub fn editing(
        name: impl Into<String>,
        pass: impl Fn(&mut Editor<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let body = move |mut program: Program| pass(&mut Editor::new(&mut program)).map(|()| program);
        Self { name: name.into(), body: Body::User(Arc::new(body)) }
    }

    fn standard(name: &str, pass: for<'a> fn(Current<'a>, &Evaluator<'_>) -> Result<Current<'a>>) -> Self {
        Self { name: name.into(), body: Body::Standard(pass) }
    }

    /// Its name in a list, and in messages.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn run<'a>(&self, program: Current<'a>, evaluator: &Evaluator<'_>) -> Result<Current<'a>> {
        match &self.body {
            Body::Standard(pass) => pass(program, evaluator),
            Body::User(pass) => {
                let outcome = pass(remove_dead_code(&program)?).and_then(|after| checked(&program, after));
                outcome.map(Cow::Owned).map_err(|cause| Error::Pass { name: self.name.clone(), cause: cause.into() })
            }
        }
    }
}

/// The program that a user's pass has made of `before`, if it can stand in for it.
fn checked(before: &Program, after: Program) -> Result<Program> {
    fn ports(program: &Program) -> [Vec<(&str, DType)>; 2] {
        let dtype = |value: ValueId| program.ty(value).dtype();
        let inputs = program.inputs().iter().map(|input| (input.name.as_str(), dtype(input.value)));
        let outputs = program.outputs().iter().map(|output| (output.name.as_str(), dtype(output.value)));
        [inputs.collect(), outputs.collect()]
    }
    crate::verify(&after).map_err(|faults| Error::Malformed(faults.to_string()))?;
    if ports(before) != ports(&after) {
        return Err(Error::Malformed("it changed the names or the element types of the inputs or outputs".into()));
    }
    Ok(after)
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").field(&self.name).finish()
    }
}

/// Passes that run one after another. No two have the same name.
#[derive(Clone, Debug)]
#[must_use]
pub struct Passes(Vec<Pass>);

impl Passes {
    /// No passes.
    pub fn empty() -> Self {
        Self(Vec::new())
    }

    /// The passes of [`optimize`](super::optimize).
    ///
    /// | Name | What it runs |
    /// |---|---|
    /// | `simplify` | [`simplify()`] |
    /// | `widen_halves` | If there are 16-bit floats: [`widen_halves`], and `simplify` again |
    /// | `simplify_loops` | If there are loops: `simplify` again, as what folded in a body tells more of what it carries |
    /// | `recognize` | [`recognize`] |
    /// | `join_products` | [`join_products`](super::join_products) |
    /// | `move_channels_last` | If there are convolutions: [`fold_into_convolutions`], [`move_channels_last`] and `simplify` |
    /// | `requantize` | If anything is quantised: [`tabulate`] and [`requantize`] |
    /// | `quantize_in_products` | If anything is quantised dynamically: [`quantize_in_products`] |
    /// | `fuse` | [`fuse()`]. After it, element-wise operations may be hidden in formulas and epilogues |
    /// | `remove_dead_code` | [`remove_dead_code`] |
    pub fn standard() -> Self {
        Self(vec![
            Pass::standard("simplify", |program, evaluator| simplify(&program, evaluator).map(Cow::Owned)),
            Pass::standard("widen_halves", |program, evaluator| {
                if !program.values.values().any(|value| value.fact.dtype().is_half()) {
                    return Ok(program);
                }
                simplify(&widen_halves(&program)?, evaluator).map(Cow::Owned)
            }),
            Pass::standard("simplify_loops", |program, evaluator| {
                if !program.instructions().any(|instruction| *instruction.op() == Op::Loop) {
                    return Ok(program);
                }
                simplify(&program, evaluator).map(Cow::Owned)
            }),
            Pass::standard("recognize", |program, _| recognize(&program).map(Cow::Owned)),
            Pass::standard("join_products", |program, _| match siblings::Siblings::find(&program) {
                Some(mut siblings) => rewrite_trusted(&program, &mut siblings).map(Cow::Owned),
                None => Ok(program),
            }),
            Pass::standard("move_channels_last", |program, evaluator| {
                if !program.instructions().any(layout::wants_channels_last) {
                    return Ok(program);
                }
                simplify(&move_channels_last(&fold_into_convolutions(&program)?)?, evaluator).map(Cow::Owned)
            }),
            Pass::standard("requantize", |program, evaluator| {
                if !program.instructions().any(|instruction| *instruction.op() == Op::Quantize) {
                    return Ok(program);
                }
                requantize(&tabulate(&program, evaluator)?).map(Cow::Owned)
            }),
            Pass::standard("quantize_in_products", |program, _| {
                if !program.instructions().any(|instruction| *instruction.op() == Op::DynamicQuantize) {
                    return Ok(program);
                }
                quantize_in_products(&program).map(Cow::Owned)
            }),
            Pass::standard("fuse", |program, _| fuse::fuse_in_place(program.into_owned()).map(Cow::Owned)),
            Pass::standard("remove_dead_code", |program, _| remove_dead_code(&program).map(Cow::Owned)),
        ])
    }

    /// The passes' names, in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(Pass::name)
    }

    /// This list with a pass at its end.
    pub fn then(self, pass: Pass) -> Result<Self> {
        let end = self.0.len();
        self.insert(end, pass)
    }

    /// This list with a pass just before the one named `other`.
    pub fn insert_before(self, other: &str, pass: Pass) -> Result<Self> {
        let position = self.position(other)?;
        self.insert(position, pass)
    }

    /// This list with a pass just after the one named `other`.
    pub fn insert_after(self, other: &str, pass: Pass) -> Result<Self> {
        let position = self.position(other)?;
        self.insert(position + 1, pass)
    }

    /// This list without the pass of this name.
    pub fn without(mut self, name: &str) -> Result<Self> {
        let position = self.position(name)?;
        self.0.remove(position);
        Ok(self)
    }

    /// Runs the passes in turn. `evaluator` folds the built-in operations; a user's operation is folded by its own.
    pub fn run(&self, program: &Program, evaluator: &Evaluator<'_>) -> Result<Program> {
        let mut current = Cow::Borrowed(program);
        for pass in &self.0 {
            current = pass.run(current, evaluator)?;
        }
        Ok(current.into_owned())
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.names().position(|own| own == name).ok_or_else(|| {
            Error::Malformed(format!("no pass is named {name:?}; the list has {:?}", Vec::from_iter(self.names())))
        })
    }

    fn insert(mut self, position: usize, pass: Pass) -> Result<Self> {
        if self.names().any(|name| name == pass.name) {
            return Err(Error::Malformed(format!("the list has a pass named {:?} already", pass.name)));
        }
        self.0.insert(position, pass);
        Ok(self)
    }
}
