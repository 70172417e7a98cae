//! Linear models and support vector machines, as matrix products.

use oarlock_ir::{Constant, DType, Op, Reduction, UnaryOp, ValueId};

use super::forest::floats;
use super::scores::{Single, Transform, best, exceeds};
use super::{Labels, samples, vector};
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, many, one};

const LINEAR_CLASSIFIER: &str = "classlabels_ints classlabels_strings coefficients intercepts multi_class (only says how it was trained) post_transform";
const SVM_CLASSIFIER: &str = "classlabels_ints classlabels_strings coefficients kernel_params (only with support vectors) \
    kernel_type (only with support vectors) post_transform prob_a prob_b rho support_vectors vectors_per_class";
const SVM_REGRESSOR: &str = "coefficients kernel_params (only with support vectors) kernel_type (only with support vectors) \
    n_supports one_class post_transform (ONNX Runtime never applies it) rho support_vectors";

pub const OPERATORS: &[Operator] = &[
    many("ai.onnx.ml.LinearClassifier", 1, LINEAR_CLASSIFIER, linear_classifier).strings(Understood),
    one("ai.onnx.ml.LinearRegressor", 1, "coefficients intercepts post_transform targets", linear_regressor),
    many("ai.onnx.ml.SVMClassifier", 1, SVM_CLASSIFIER, svm_classifier).strings(Understood),
    one("ai.onnx.ml.SVMRegressor", 1, SVM_REGRESSOR, svm_regressor),
];

/// The length of each of `rows` rows that these numbers of an attribute fill.
fn row_length(name: &str, numbers: &[f32], rows: usize) -> Result<usize> {
    let length = numbers.len().checked_div(rows).filter(|&length| length > 0 && length * rows == numbers.len());
    length.ok_or_else(|| invalid!("the {} numbers of the attribute {name:?} do not make {rows} rows", numbers.len()))
}

/// An attribute that is a matrix of so many rows, transposed for a product.
fn columns(node: &Node, name: &str, rows: usize) -> Result<ValueId> {
    let numbers = node.required(name, Node::floats)?;
    node.transpose(node.constant(Constant::new(&[rows, row_length(name, numbers, rows)?], numbers)?), &[1, 0])
}

/// The first `count` numbers of an attribute.
fn leading(node: &Node, name: &str, count: usize) -> Result<ValueId> {
    let numbers = node.required(name, Node::floats)?.get(..count);
    Ok(vector(node, numbers.ok_or_else(|| invalid!("the attribute {name:?} has fewer than {count} numbers"))?))
}

/// So many scores for each sample, from the coefficients and any intercepts.
fn linear_scores(node: &Node, count: usize) -> Result<ValueId> {
    let products = node.matmul(samples(node, DType::F32)?, columns(node, "coefficients", count)?)?;
    match node.floats("intercepts")?.unwrap_or_default() {
        [] => Ok(products),
        intercepts if intercepts.len() == count => node.add(products, vector(node, intercepts)),
        intercepts => Err(invalid!("it has {} intercepts for {count} scores", intercepts.len())),
    }
}

fn linear_regressor(node: &Node) -> Result<ValueId> {
    let targets = node.size("targets")?.unwrap_or(1);
    Transform::read(node)?.apply(node, linear_scores(node, targets)?, targets)
}

fn linear_classifier(node: &Node) -> Result<Vec<ValueId>> {
    let labels = Labels::read(node, "classlabels_ints", "classlabels_strings")?;
    let transform = Transform::read(node)?;
    if labels.count() == 2 && node.floats("intercepts")?.is_some_and(|intercepts| intercepts.len() == 1) {
        let score = linear_scores(node, 1)?;
        let choices = labels.pick(node, exceeds(node, score, 0.0)?)?;
        return Ok(vec![choices, transform.apply_to_single(node, score, Single::Probability)?]);
    }
    let scores = linear_scores(node, labels.count())?;
    Ok(vec![labels.pick(node, best(node, scores)?)?, transform.apply(node, scores, labels.count())?])
}

/// The machine's kernel function of each sample and each of `count` support vectors.
fn similarities(node: &Node, x: ValueId, count: usize) -> Result<ValueId> {
    let [gamma, constant, degree] = match node.floats("kernel_params")?.unwrap_or_default() {
        [] => [0.0; 3],
        given => given.try_into().map_err(|_| invalid!("its kernel_params are {} numbers, not 3", given.len()))?,
    };
    let products = || node.matmul(x, columns(node, "support_vectors", count)?);
    let shifted = || node.add(node.mul(products()?, gamma)?, constant);
    match node.text("kernel_type")?.unwrap_or("LINEAR") {
        "LINEAR" => products(),
        "POLY" => node.pow(shifted()?, degree),
        "SIGMOID" => node.unary(UnaryOp::Tanh, shifted()?),
        "RBF" => radial(node, x, count, gamma.into()),
        other => Err(invalid!("{other:?} is no kernel_type")),
    }
}

/// `exp(-gamma |x - v|^2)` for each support vector `v`, as a product: the exponent is `gamma (2 x v - x x - v v)`.
///
/// Those terms cancel where `x` is near `v`, which is where the result counts. They are kept small by measuring from the vectors'
/// mean. If they are still too large for `f32`, as with features that were not scaled, they are computed in `f64`.
fn radial(node: &Node, x: ValueId, count: usize, gamma: f64) -> Result<ValueId> {
    /// Rounding terms of this size in `f32` changes the result by a few millionths.
    const LARGEST_TERM: f64 = 16.0;
    let vectors = node.required("support_vectors", Node::floats)?;
    let features = row_length("support_vectors", vectors, count)?;
    let mean = |feature: usize| {
        let sum: f64 = vectors[feature..].iter().step_by(features).copied().map(f64::from).sum();
        f64::from((sum / count as f64) as f32)
    };
    let center = Vec::from_iter((0..features).map(mean));
    let mut factors = vec![0.0; vectors.len()];
    let mut squares = vec![0.0; count];
    for (position, vector) in vectors.chunks_exact(features).enumerate() {
        for (feature, &element) in vector.iter().enumerate() {
            let offset = f64::from(element) - center[feature];
            factors[feature * count + position] = 2.0 * gamma * offset;
            squares[position] += gamma * offset * offset;
        }
    }
    let dtype = if squares.iter().all(|square| square.abs() <= LARGEST_TERM) { DType::F32 } else { DType::F64 };

    // Broadcasting must not stretch a single feature.
    let x = node.reshape_to(x, &[node.dim(x, 0)?, node.list(&[features as i64])])?;
    let offsets = node.sub(node.cast(x, dtype)?, floats(node, dtype, &[features], &center)?)?;
    let own_squares =
        node.mul(node.reduce(Reduction::Sum, node.mul(offsets, offsets)?, node.list(&[1]), true)?, gamma)?;
    let products = node.matmul(offsets, floats(node, dtype, &[features, count], &factors)?)?;
    let exponents = node.sub(node.sub(products, floats(node, dtype, &[count], &squares)?)?, own_squares)?;
    node.unary(UnaryOp::Exp, node.cast(exponents, DType::F32)?)
}

/// The samples as a machine with `count` support vectors weighs them. Without any, it weighs the features themselves.
fn svm_terms(node: &Node, count: usize) -> Result<ValueId> {
    let x = samples(node, DType::F32)?;
    match node.floats("support_vectors")?.unwrap_or_default() {
        [] if count == 0 => Ok(x),
        _ => similarities(node, x, count),
    }
}

fn svm_regressor(node: &Node) -> Result<ValueId> {
    let terms = svm_terms(node, node.size("n_supports")?.unwrap_or(0))?;
    let score = node.add(node.matmul(terms, columns(node, "coefficients", 1)?)?, leading(node, "rho", 1)?)?;
    if !node.flag("one_class", false)? {
        return Ok(score);
    }
    node.select(node.less(0.0, score)?, node.scalar(DType::F32, 1.0)?, -1.0)
}

/// The pairs of classes, in the order in which a machine lists its one-against-one classifiers.
fn pairs(classes: usize) -> impl Iterator<Item = [usize; 2]> {
    (0..classes).flat_map(move |first| (first + 1..classes).map(move |second| [first, second]))
}

/// Each pair's decision, which is positive if its first class wins.
///
/// A class's support vectors have one row of coefficients for each of its rivals. So one product for each class gives its
/// share in all of its pairs, and a pair's decision is the sum of two shares.
fn decisions(node: &Node, terms: ValueId, counts: &[usize], total: usize) -> Result<ValueId> {
    let rivals = counts.len() - 1;
    let coefficients = columns(node, "coefficients", rivals)?;
    if node.known_dim(coefficients, 0) != Some(total) {
        return Err(invalid!("its coefficients are not {rivals} for each of its {total} support vectors"));
    }
    let biases = leading(node, "rho", counts.len() * rivals / 2)?;
    if rivals == 1 {
        return node.add(node.matmul(terms, coefficients)?, biases);
    }
    let mut shares = Vec::new();
    let mut start = 0;
    for &count in counts {
        let end = start + count as i64;
        shares.push(node.matmul(node.slice(terms, 1, start, end)?, node.slice(coefficients, 0, start, end)?)?);
        start = end;
    }
    let shares = node.concat(&shares, 1)?;
    let of_firsts = Vec::from_iter(pairs(counts.len()).map(|[first, second]| (first * rivals + second - 1) as i64));
    let of_seconds = Vec::from_iter(pairs(counts.len()).map(|[first, second]| (second * rivals + first) as i64));
    let picked = |positions: &[i64]| node.gather(shares, node.list(positions), 1);
    node.add(node.add(picked(&of_firsts)?, picked(&of_seconds)?)?, biases)
}

/// The first of the classes that win the most pairs.
fn most_voted(node: &Node, decisions: ValueId, classes: usize) -> Result<ValueId> {
    let wins = node.cast(node.less(0.0, decisions)?, DType::F32)?;
    let outcomes = node.concat(&[wins, node.sub(1.0, wins)?], 1)?;
    let pair_count = classes * (classes - 1) / 2;
    // For each rival and each class, where the class's outcome against that rival stands.
    let mut positions = vec![0; (classes - 1) * classes];
    for (pair, [first, second]) in pairs(classes).enumerate() {
        positions[(second - 1) * classes + first] = pair as i64;
        positions[first * classes + second] = (pair_count + pair) as i64;
    }
    let votes = node.gather(outcomes, node.constant(Constant::new(&[classes - 1, classes], &positions)?), 1)?;
    best(node, node.reduce(Reduction::Sum, votes, node.list(&[1]), false)?)
}

/// Each class's probability, from Platt's sigmoid of each pair's decision.
fn probabilities(node: &Node, decisions: ValueId, classes: usize) -> Result<ValueId> {
    /// LIBSVM keeps a pair's probability this far from 0 and 1.
    const MARGIN: f32 = 1e-7;
    let pair_count = classes * (classes - 1) / 2;
    let logits =
        node.add(node.mul(decisions, leading(node, "prob_a", pair_count)?)?, leading(node, "prob_b", pair_count)?)?;
    let wins = node.unary(UnaryOp::Sigmoid, node.unary(UnaryOp::Neg, logits)?)?;
    node.apply(Op::Couple { classes }, &[node.clamp(wins, MARGIN, 1.0 - MARGIN)?])
}

fn svm_classifier(node: &Node) -> Result<Vec<ValueId>> {
    let labels = Labels::read(node, "classlabels_ints", "classlabels_strings")?;
    let classes = labels.count();
    let transform = Transform::read(node)?;
    let counts = node.sizes("vectors_per_class")?.unwrap_or_default();
    let total = counts.iter().copied().fold(0, usize::saturating_add);
    let terms = svm_terms(node, total)?;
    let is_calibrated = node.floats("prob_a")?.into_iter().chain(node.floats("prob_b")?).any(|list| !list.is_empty());
    if total == 0 {
        let scores =
            node.add(node.matmul(terms, columns(node, "coefficients", classes)?)?, leading(node, "rho", 1)?)?;
        return Ok(vec![labels.pick(node, best(node, scores)?)?, transform.apply(node, scores, classes)?]);
    }
    if classes < 2 || counts.len() != classes {
        return Err(invalid!("it has support vectors for {} classes, and {classes} labels", counts.len()));
    }
    let decisions = decisions(node, terms, &counts, total)?;
    let scores = match classes {
        _ if is_calibrated => transform.apply(node, probabilities(node, decisions, classes)?, classes)?,
        2 if transform == Transform::None => transform.apply_to_single(node, decisions, Single::Margin)?,
        2 => transform.apply_to_single(node, decisions, Single::Probability)?,
        _ => transform.apply(node, decisions, classes * (classes - 1) / 2)?,
    };
    Ok(vec![labels.pick(node, most_voted(node, decisions, classes)?)?, scores])
}
