//! The three operators for ensembles of decision trees.

use std::collections::{HashMap, HashSet};

use oarlock_ir::{DType, Reduction, ValueId};

use super::forest::{Branch, Forest, Tables, Test, Vote, floats};
use super::scores::{Single, Transform, best, exceeds};
use super::{Labels, samples};
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, many, one};

/// The attributes of an operator that lists its nodes by their ids, after its own.
macro_rules! with_listed_nodes {
    ($own:literal) => {
        concat!(
            $own,
            " base_values base_values_as_tensor nodes_falsenodeids nodes_featureids nodes_hitrates (only a hint) \
            nodes_hitrates_as_tensor (only a hint) nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids \
            nodes_truenodeids nodes_values nodes_values_as_tensor post_transform"
        )
    };
}

const CLASSIFIER: &str = with_listed_nodes!(
    "class_ids class_nodeids class_treeids class_weights class_weights_as_tensor classlabels_int64s classlabels_strings"
);
const REGRESSOR: &str = with_listed_nodes!(
    "aggregate_function n_targets target_ids target_nodeids target_treeids target_weights target_weights_as_tensor"
);
const ENSEMBLE: &str = "aggregate_function leaf_targetids leaf_weights membership_values n_targets nodes_falseleafs \
    nodes_falsenodeids nodes_featureids nodes_hitrates (only a hint) nodes_missing_value_tracks_true nodes_modes \
    nodes_splits nodes_trueleafs nodes_truenodeids post_transform tree_roots";

pub const OPERATORS: &[Operator] = &[
    one("ai.onnx.ml.TreeEnsemble", 5, ENSEMBLE, ensemble),
    many("ai.onnx.ml.TreeEnsembleClassifier", 1, CLASSIFIER, classifier).strings(Understood),
    one("ai.onnx.ml.TreeEnsembleRegressor", 1, REGRESSOR, regressor),
];

/// The ways to combine trees, in the order of their numbers in `TreeEnsemble`.
const AGGREGATES: [Reduction; 4] = [Reduction::Mean, Reduction::Sum, Reduction::Min, Reduction::Max];
/// The comparisons, in the order of their numbers in `TreeEnsemble`. The next number is that of membership of a set.
const MODES: [&str; 6] = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"];

fn aggregate_name(reduction: Reduction) -> &'static str {
    match reduction {
        Reduction::Mean => "AVERAGE",
        Reduction::Min => "MIN",
        Reduction::Max => "MAX",
        _ => "SUM",
    }
}

/// The comparison with this position in [`MODES`].
fn comparison(mode: usize, threshold: f64) -> Option<Test<'static>> {
    let tests = [Test::AtMost, Test::Below, Test::AtLeast, Test::Above, Test::Equal, Test::Unequal];
    tests.get(mode).map(|test| test(threshold))
}

/// The elements of an attribute that is a tensor of numbers.
fn tensor_numbers(node: &Node, name: &str) -> Result<Option<Vec<f64>>> {
    let Some(tensor) = node.tensor(name)? else { return Ok(None) };
    let dtype = tensor.dtype();
    if dtype.is_text() {
        return Err(invalid!("the attribute {name:?} holds strings"));
    }
    let loaded = tensor.load()?;
    let elements = loaded.bytes().unwrap_or_default().chunks_exact(dtype.size());
    Ok(Some(elements.map(|bytes| dtype.read(bytes).to_f64()).collect()))
}

/// The numbers of an attribute that may be a list, or a tensor under a longer name.
fn numbers(node: &Node, name: &str) -> Result<Vec<f64>> {
    let tensor_name = format!("{name}_as_tensor");
    match (node.floats(name)?.unwrap_or_default(), tensor_numbers(node, &tensor_name)?.unwrap_or_default()) {
        ([], numbers) => Ok(numbers),
        (list, numbers) if numbers.is_empty() => Ok(list.iter().copied().map(f64::from).collect()),
        _ => Err(invalid!("it has both {name:?} and {tensor_name:?}")),
    }
}

fn check_length(name: &str, length: usize, count: usize) -> Result<()> {
    if length == count { Ok(()) } else { Err(invalid!("the attribute {name:?} has {length} entries, not {count}")) }
}

/// An attribute with one integer for each of `count` things.
fn column<'a>(node: &Node<'a>, name: &str, count: usize) -> Result<&'a [i64]> {
    let entries = node.ints(name)?.unwrap_or_default();
    check_length(name, entries.len(), count).map(|()| entries)
}

/// An attribute with one integer that is not negative for each of `count` things.
fn size_column(node: &Node, name: &str, count: usize) -> Result<Vec<usize>> {
    let entries = node.sizes(name)?.unwrap_or_default();
    check_length(name, entries.len(), count).map(|()| entries)
}

/// Whether a NaN passes the test of each node. As in ONNX Runtime, it does not where the list has ended.
fn missing_passes<'a>(node: &Node<'a>) -> Result<impl Fn(usize) -> bool + use<'a>> {
    let flags = node.ints("nodes_missing_value_tracks_true")?.unwrap_or_default();
    Ok(move |position: usize| flags.get(position) == Some(&1))
}

/// The type to compare and to sum in: `f64` if the input or one of these attributes has it, and else `f32`.
fn precision(node: &Node, tensors: &[&str]) -> Result<DType> {
    let mut dtypes = vec![node.dtype(node.input(0)?)];
    for name in tensors {
        dtypes.extend(node.tensor(name)?.map(|tensor| tensor.dtype()));
    }
    Ok(if dtypes.contains(&DType::F64) { DType::F64 } else { DType::F32 })
}

/// The trees of a node, with their weights and the samples that they are to score.
struct Ensemble {
    x: ValueId,
    tables: Tables,
    trees: usize,
    votes: Vec<Vote>,
}

impl Ensemble {
    /// Reads nodes that are listed by their tree's id and their own. The weights' attributes start with `prefix`.
    fn listed(node: &Node, prefix: &str) -> Result<Self> {
        let dtype = precision(node, &["nodes_values_as_tensor", &format!("{prefix}_weights_as_tensor")])?;
        let modes = node.required("nodes_modes", Node::texts)?;
        let count = modes.len();
        let tree_ids = column(node, "nodes_treeids", count)?;
        let node_ids = column(node, "nodes_nodeids", count)?;
        let features = column(node, "nodes_featureids", count)?;
        let if_passed = column(node, "nodes_truenodeids", count)?;
        let if_failed = column(node, "nodes_falsenodeids", count)?;
        let thresholds = numbers(node, "nodes_values")?;
        check_length("nodes_values", thresholds.len(), count)?;
        let missing_passes = missing_passes(node)?;

        let mut positions = HashMap::with_capacity(count);
        for (position, (&tree, &id)) in tree_ids.iter().zip(node_ids).enumerate() {
            if positions.insert([tree, id], position).is_some() {
                return Err(invalid!("tree {tree} has two nodes with the id {id}"));
            }
        }
        let find = |tree: i64, id: i64| {
            positions.get(&[tree, id]).copied().ok_or_else(|| invalid!("tree {tree} has no node with the id {id}"))
        };

        let mut forest = Forest::new(dtype, count);
        for (position, &mode) in modes.iter().enumerate().filter(|&(_, &mode)| mode != "LEAF") {
            let number = MODES.iter().position(|&known| known == mode);
            let test = number.and_then(|number| comparison(number, thresholds[position]));
            let feature = features[position];
            let branch = Branch {
                feature: feature.try_into().map_err(|_| invalid!("{feature} is not the number of a feature"))?,
                test: test.ok_or_else(|| invalid!("{mode:?} is no mode of a node"))?,
                missing_passes: missing_passes(position),
                if_passed: find(tree_ids[position], if_passed[position])?,
                if_failed: find(tree_ids[position], if_failed[position])?,
            };
            forest.set_branch(position, &branch);
        }
        // A tree's root is the first of its nodes.
        let mut seen = HashSet::new();
        let roots = Vec::from_iter((0..count).filter(|&position| seen.insert(tree_ids[position])));
        let tables = forest.lay_out(node, &roots)?;

        let weights = numbers(node, &format!("{prefix}_weights"))?;
        let targets = size_column(node, &format!("{prefix}_ids"), weights.len())?;
        let voting_trees = column(node, &format!("{prefix}_treeids"), weights.len())?;
        let voting_nodes = column(node, &format!("{prefix}_nodeids"), weights.len())?;
        let mut votes = Vec::with_capacity(weights.len());
        for (entry, (weight, target)) in weights.into_iter().zip(targets).enumerate() {
            votes.push(Vote { node: find(voting_trees[entry], voting_nodes[entry])?, target, weight });
        }
        Ok(Self { x: samples(node, dtype)?, tables, trees: roots.len(), votes })
    }

    /// Combines the trees' weights for each target. One that gets none scores 0.
    fn aggregate(&self, node: &Node, reduction: Reduction, targets: usize) -> Result<ValueId> {
        let score = |reduction| self.tables.score(node, self.x, &self.votes, reduction, targets);
        match reduction {
            Reduction::Sum => score(reduction),
            Reduction::Mean => node.div(score(Reduction::Sum)?, self.trees as f64),
            _ => {
                let extremes = score(reduction)?;
                let identity = if reduction == Reduction::Min { f64::INFINITY } else { f64::NEG_INFINITY };
                node.select(node.equal(extremes, identity)?, 0.0, extremes)
            }
        }
    }

    /// The sums, in which a class that none of a row's leaves has voted for is below every other.
    ///
    /// Finding those takes a second walk, which is left out where it could change nothing. That covers what converters write.
    fn without_unvoted(&self, node: &Node, sums: ValueId, classes: usize, tree_ids: &[i64]) -> Result<ValueId> {
        if self.votes.iter().all(|vote| vote.weight > 0.0) || self.always_votes_for_all(classes, tree_ids) {
            return Ok(sums);
        }
        let marks = Vec::from_iter(self.votes.iter().map(|&vote| Vote { weight: 0.0, ..vote }));
        node.add(sums, self.tables.score(node, self.x, &marks, Reduction::Max, classes)?)
    }

    /// Whether each class has a tree in which every leaf votes for it.
    fn always_votes_for_all(&self, classes: usize, tree_ids: &[i64]) -> bool {
        let mut leaves = HashMap::<i64, usize>::new();
        for position in (0..tree_ids.len()).filter(|&position| self.tables.is_leaf(position)) {
            *leaves.entry(tree_ids[position]).or_default() += 1;
        }
        let cast = self.votes.iter().filter(|vote| self.tables.is_leaf(vote.node));
        let mut ballots = Vec::from_iter(cast.map(|vote| (tree_ids[vote.node], vote.target, vote.node)));
        ballots.sort_unstable();
        ballots.dedup();
        let mut is_covered = vec![false; classes];
        for alike in ballots.chunk_by(|(tree, class, _), other| (tree, class) == (&other.0, &other.1)) {
            let (tree, class, _) = alike[0];
            is_covered[class] |= alike.len() == leaves[&tree];
        }
        !is_covered.contains(&false)
    }
}

/// Adds one base value to each target's scores, if there are any.
fn with_bases(node: &Node, scores: ValueId, bases: &[f64], targets: usize) -> Result<ValueId> {
    if bases.is_empty() {
        return Ok(scores);
    }
    check_length("base_values", bases.len(), targets)?;
    node.add(scores, floats(node, node.dtype(scores), &[targets], bases)?)
}

fn regressor(node: &Node) -> Result<ValueId> {
    let ensemble = Ensemble::listed(node, "target")?;
    let targets = node.required("n_targets", Node::size)?;
    let reduction = node.choice("aggregate_function", &AGGREGATES, aggregate_name)?.unwrap_or(Reduction::Sum);
    let scores =
        with_bases(node, ensemble.aggregate(node, reduction, targets)?, &numbers(node, "base_values")?, targets)?;
    node.cast(Transform::read(node)?.apply(node, scores, targets)?, DType::F32)
}

/// A classifier's choices, as positions among its labels, and its transformed scores.
struct Verdict {
    choices: ValueId,
    scores: ValueId,
}

fn classifier(node: &Node) -> Result<Vec<ValueId>> {
    let ensemble = Ensemble::listed(node, "class")?;
    let labels = Labels::read(node, "classlabels_int64s", "classlabels_strings")?;
    let classes = labels.count();
    let transform = Transform::read(node)?;
    let mut bases = numbers(node, "base_values")?;
    let only_class = ensemble.votes.first().map(|vote| vote.target);
    let verdict = match only_class.filter(|&class| ensemble.votes.iter().all(|vote| vote.target == class)) {
        Some(class @ (0 | 1)) if classes == 2 => binary_verdict(node, ensemble, class, &bases, transform)?,
        _ => {
            if classes == 2 && bases.len() == 1 {
                bases.push(0.0);
            }
            let sums = with_bases(node, ensemble.aggregate(node, Reduction::Sum, classes)?, &bases, classes)?;
            let tree_ids = node.required("nodes_treeids", Node::ints)?;
            let ranked = if bases.is_empty() { ensemble.without_unvoted(node, sums, classes, tree_ids)? } else { sums };
            Verdict { choices: best(node, ranked)?, scores: transform.apply(node, sums, classes)? }
        }
    };
    Ok(vec![labels.pick(node, verdict.choices)?, node.cast(verdict.scores, DType::F32)?])
}

/// The verdict of trees that vote for just one of two classes. Whichever that is, their sum speaks for the second.
///
/// It is taken for a probability if no weight is negative, and else for a margin. Converters list it under class 0, with at
/// most one base value. In any other form ONNX Runtime leaves it in its own column, beside zeros.
fn binary_verdict(
    node: &Node,
    mut ensemble: Ensemble,
    class: usize,
    bases: &[f64],
    transform: Transform,
) -> Result<Verdict> {
    if bases.len() > 2 {
        check_length("base_values", bases.len(), 2)?;
    }
    ensemble.votes.iter_mut().for_each(|vote| vote.target = 0);
    let is_margin = ensemble.votes.iter().any(|vote| vote.weight < 0.0);
    let (meaning, threshold) = if is_margin { (Single::Margin, 0.0) } else { (Single::Probability, 0.5) };
    let base = bases.get(class..=class).unwrap_or_default();
    let sum = with_bases(node, ensemble.aggregate(node, Reduction::Sum, 1)?, base, 1)?;
    let scores = if class == 0 && bases.len() < 2 {
        transform.apply_to_single(node, sum, meaning)?
    } else {
        let mut columns = [node.expand(node.scalar(node.dtype(sum), 0.0)?, node.shape(sum)?)?; 2];
        columns[class] = sum;
        transform.apply(node, node.concat(&columns, 1)?, 2)?
    };
    Ok(Verdict { choices: exceeds(node, sum, threshold)?, scores })
}

/// The entry of a list whose position an attribute gives.
fn numbered<T: Copy>(node: &Node, name: &str, entries: &[T], default: usize) -> Result<T> {
    let number = node.size(name)?.unwrap_or(default);
    entries.get(number).copied().ok_or_else(|| invalid!("{number} is no {name}"))
}

/// `TreeEnsemble`, which lists its branches apart from its leaves. Here the leaves are numbered after the branches.
fn ensemble(node: &Node) -> Result<ValueId> {
    let dtype = precision(node, &["nodes_splits", "leaf_weights", "membership_values"])?;
    let modes = node.required("nodes_modes", tensor_numbers)?;
    let branches = modes.len();
    let features = size_column(node, "nodes_featureids", branches)?;
    let thresholds = node.required("nodes_splits", tensor_numbers)?;
    check_length("nodes_splits", thresholds.len(), branches)?;
    let weights = node.required("leaf_weights", tensor_numbers)?;
    let leaves = weights.len();
    let missing_passes = missing_passes(node)?;
    let find = |id: usize, is_leaf: bool| match is_leaf {
        true if id < leaves => Ok(branches + id),
        false if id < branches => Ok(id),
        true => Err(invalid!("it has no leaf with the id {id}")),
        false => Err(invalid!("it has no node with the id {id}")),
    };
    let children = |ids: &str, flags: &str| -> Result<Vec<usize>> {
        let both = size_column(node, ids, branches)?.into_iter().zip(column(node, flags, branches)?);
        both.map(|(id, &flag)| find(id, flag != 0)).collect()
    };
    let if_passed = children("nodes_truenodeids", "nodes_trueleafs")?;
    let if_failed = children("nodes_falsenodeids", "nodes_falseleafs")?;

    // A NaN ends each set.
    let members = tensor_numbers(node, "membership_values")?.unwrap_or_default();
    let mut sets = members.split_inclusive(|member| member.is_nan());
    let mut forest = Forest::new(dtype, branches + leaves);
    for (position, &mode) in modes.iter().enumerate() {
        let test = match comparison(mode as usize, thresholds[position]) {
            Some(test) if mode >= 0.0 => test,
            _ if mode == MODES.len() as f64 => {
                Test::Among(sets.next().ok_or_else(|| invalid!("its membership_values have too few sets"))?)
            }
            _ => return Err(invalid!("{mode} is no mode of a node")),
        };
        let branch = Branch {
            feature: features[position],
            test,
            missing_passes: missing_passes(position),
            if_passed: if_passed[position],
            if_failed: if_failed[position],
        };
        forest.set_branch(position, &branch);
    }

    let roots = node.required("tree_roots", Node::sizes)?;
    let roots = roots.into_iter().map(|root| find(root, false)).collect::<Result<Vec<_>>>()?;
    let mut votes = Vec::with_capacity(leaves);
    for (leaf, target) in size_column(node, "leaf_targetids", leaves)?.into_iter().enumerate() {
        votes.push(Vote { node: branches + leaf, target, weight: weights[leaf] });
    }
    let ensemble =
        Ensemble { x: samples(node, dtype)?, tables: forest.lay_out(node, &roots)?, trees: roots.len(), votes };
    let targets = node.required("n_targets", Node::size)?;
    let scores = ensemble.aggregate(node, numbered(node, "aggregate_function", &AGGREGATES, 1)?, targets)?;
    let scores = numbered(node, "post_transform", &Transform::ALL, 0)?.apply(node, scores, targets)?;
    node.cast(scores, node.dtype(node.input(0)?))
}
