//! Turns decision trees as a file describes them into the tables of [`Op::Trees`].
//!
//! That operation has one kind of test: whether a feature lies within two bounds, which a NaN never does. So each comparison
//! becomes the interval of the side that missing values do not take, and a set becomes a binary search among its members.

use std::collections::VecDeque;

use oarlock_ir::{Constant, DType, Op, Reduction, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;

/// What a branch asks of its feature.
pub enum Test<'a> {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    Above(f64),
    Equal(f64),
    Unequal(f64),
    Among(&'a [f64]),
}

/// A node with two children, which are given by their numbers.
pub struct Branch<'a> {
    pub feature: usize,
    pub test: Test<'a>,
    /// Whether a NaN passes the test. It passes [`Test::Unequal`] in any case.
    pub missing_passes: bool,
    pub if_passed: usize,
    pub if_failed: usize,
}

/// One weight that a leaf gives to one target.
#[derive(Clone, Copy)]
pub struct Vote {
    /// The number of the leaf's node.
    pub node: usize,
    pub target: usize,
    pub weight: f64,
}

/// A node that sends the numbers from `low` to `high` one way, and all else the other.
#[derive(Clone, Copy)]
struct Split {
    feature: usize,
    low: f64,
    high: f64,
    inside: usize,
    outside: usize,
}

/// Numbered nodes, which may share children.
pub struct Forest {
    /// The type in which features are compared and weights are combined: `f32` or `f64`.
    dtype: DType,
    /// `None` is a leaf. Nodes that a test needs besides its own come after those that were numbered.
    splits: Vec<Option<Split>>,
}

impl Forest {
    /// So many nodes, each of which is a leaf until it is given a branch.
    pub fn new(dtype: DType, nodes: usize) -> Self {
        Self { dtype, splits: vec![None; nodes] }
    }

    /// The least number that is above this one, or NaN if there is none.
    fn next_up(&self, number: f64) -> f64 {
        match self.dtype {
            _ if number == f64::INFINITY => f64::NAN,
            DType::F32 => (number as f32).next_up().into(),
            _ => number.next_up(),
        }
    }

    fn add(&mut self, split: Split) -> usize {
        self.splits.push(Some(split));
        self.splits.len() - 1
    }

    pub fn set_branch(&mut self, node: usize, branch: &Branch) {
        let &Branch { feature, missing_passes, if_passed, if_failed, .. } = branch;
        let all = Split { feature, low: f64::NEG_INFINITY, high: f64::INFINITY, inside: if_passed, outside: if_failed };
        let swapped = |split: Split| Split { inside: split.outside, outside: split.inside, ..split };
        let up_to = |high| Split { high, ..all };
        let from = |low| Split { low, ..all };
        let above = |threshold| from(self.next_up(threshold));
        let below = |threshold: f64| up_to(-self.next_up(-threshold));
        let split = match branch.test {
            Test::AtMost(bound) | Test::Below(bound) | Test::AtLeast(bound) | Test::Above(bound) if bound.is_nan() => {
                self.among(all, &[], missing_passes)
            }
            Test::AtMost(bound) if missing_passes => swapped(above(bound)),
            Test::Below(bound) if missing_passes => swapped(from(bound)),
            Test::AtLeast(bound) if missing_passes => swapped(below(bound)),
            Test::Above(bound) if missing_passes => swapped(up_to(bound)),
            Test::AtMost(bound) => up_to(bound),
            Test::Below(bound) => below(bound),
            Test::AtLeast(bound) => from(bound),
            Test::Above(bound) => above(bound),
            Test::Equal(member) => self.among(all, &[member], missing_passes),
            Test::Unequal(member) => self.among(swapped(all), &[member], false),
            Test::Among(members) => self.among(all, members, missing_passes),
        };
        self.splits[node] = Some(split);
    }

    /// Narrows a split whose bounds hold every number, so that only these members go inside, and perhaps NaN.
    fn among(&mut self, all: Split, members: &[f64], with_missing: bool) -> Split {
        let mut sorted = Vec::from_iter(members.iter().copied().filter(|member| !member.is_nan()));
        sorted.sort_unstable_by(f64::total_cmp);
        let search = self.search(all, &sorted);
        if with_missing { Split { inside: self.add(search), outside: all.inside, ..all } } else { search }
    }

    fn search(&mut self, all: Split, sorted: &[f64]) -> Split {
        match *sorted {
            [] => Split { low: f64::NAN, ..all },
            [only] => Split { low: only, high: only, ..all },
            _ => {
                let (lower, upper) = sorted.split_at(sorted.len() / 2);
                let [inside, outside] = [lower, upper].map(|half| {
                    let split = self.search(all, half);
                    self.add(split)
                });
                Split { high: lower[lower.len() - 1], inside, outside, ..all }
            }
        }
    }

    /// How many of the roots and of the splits under them lead to each node.
    fn count_parents(&self, roots: &[usize]) -> Vec<usize> {
        let mut parents = vec![0; self.splits.len()];
        let mut pending = roots.to_vec();
        while let Some(node) = pending.pop() {
            parents[node] += 1;
            if let (1, Some(split)) = (parents[node], self.splits[node]) {
                pending.extend([split.outside, split.inside]);
            }
        }
        parents
    }

    /// Lays out the trees with these roots.
    ///
    /// A split's children take neighbouring positions, so a node with several parents is written once for each. Its own
    /// children are placed only after the last of those, which makes every link lead forwards. That is Kahn's topological
    /// order. With a queue, it puts each tree together, level by level, and it never places the children of a node on a cycle.
    pub fn lay_out(self, node: &Node, roots: &[usize]) -> Result<Tables> {
        let mut unplaced_parents = self.count_parents(roots);
        let mut links = vec![0; self.splits.len()];
        let mut placed = Vec::new();
        let mut root_positions = Vec::new();
        for &root in roots {
            root_positions.push(placed.len());
            placed.push(root);
            let mut arrivals = VecDeque::from([root]);
            while let Some(arrived) = arrivals.pop_front() {
                unplaced_parents[arrived] -= 1;
                if let (0, Some(split)) = (unplaced_parents[arrived], self.splits[arrived]) {
                    links[arrived] = placed.len();
                    placed.extend([split.outside, split.inside]);
                    arrivals.extend([split.outside, split.inside]);
                }
            }
        }
        if unplaced_parents.iter().any(|&count| count > 0) {
            return Err(invalid!("one of its trees has a cycle: a node is among its own descendants"));
        }
        let features = self.splits.iter().flatten().map(|split| split.feature.saturating_add(1)).max().unwrap_or(0);
        if u32::try_from(placed.len().max(features)).is_err() {
            return Err(invalid!("its trees have more nodes or features than the limit of {}", u32::MAX));
        }

        let bits =
            |bound: f64| if self.dtype == DType::F32 { (bound as f32).to_bits().into() } else { bound.to_bits() };
        let mut leaf_of = vec![None; self.splits.len()];
        let mut leaves = 0;
        let mut words = Vec::with_capacity(4 * placed.len());
        for (position, &own) in placed.iter().enumerate() {
            if let Some(split) = self.splits[own] {
                words.extend([bits(split.low), bits(split.high), split.feature as u64, links[own] as u64]);
                continue;
            }
            let leaf = *leaf_of[own].get_or_insert(leaves);
            leaves = leaves.max(leaf + 1);
            words.extend([bits(f64::NAN), leaf as u64, 0, position as u64]);
        }
        let nodes = match self.dtype {
            DType::F32 => Constant::new(&[placed.len(), 4], &Vec::from_iter(words.iter().map(|&word| word as u32)))?,
            _ => Constant::new(&[placed.len(), 4], &words)?,
        };
        let roots = positions(node, &root_positions);
        Ok(Tables { dtype: self.dtype, nodes: node.constant(nodes), roots, features, leaves, leaf_of })
    }
}

fn positions(node: &Node, positions: &[usize]) -> ValueId {
    node.constant(Constant::vector(&Vec::from_iter(positions.iter().map(|&position| position as u32))))
}

/// Trees that have been laid out, and lack only their weights.
pub struct Tables {
    dtype: DType,
    nodes: ValueId,
    roots: ValueId,
    /// How many features a row needs.
    features: usize,
    leaves: usize,
    /// For each node that is a leaf under some root, its row of the weights.
    leaf_of: Vec<Option<usize>>,
}

impl Tables {
    /// Whether a node is a leaf that a root leads to.
    pub fn is_leaf(&self, node: usize) -> bool {
        self.leaf_of[node].is_some()
    }

    /// Combines the votes of the leaves that each row of `x` reaches. A target without any has the reduction's identity.
    pub fn score(
        &self,
        node: &Node,
        x: ValueId,
        votes: &[Vote],
        reduction: Reduction,
        targets: usize,
    ) -> Result<ValueId> {
        if let Some(given) = node.known_dim(x, 1).filter(|&given| given < self.features) {
            return Err(invalid!("its trees read feature {}, but a row has only {given}", self.features - 1));
        }
        if let Some(vote) = votes.iter().find(|vote| vote.target >= targets) {
            return Err(invalid!("a leaf has a weight for target {}, but there are only {targets}", vote.target));
        }
        if targets == 0 || u32::try_from(targets).is_err() {
            return Err(invalid!("{targets} is not a number of targets"));
        }
        // Old converters wrote weights for branches too, which count for nothing.
        let cast = || votes.iter().filter_map(|vote| Some((self.leaf_of[vote.node]?, vote)));

        // Each leaf keeps one stretch of the targets. Boosted trees, whose leaves vote for one class each, so stay small.
        let mut offsets = vec![targets; self.leaves];
        cast().for_each(|(leaf, vote)| offsets[leaf] = offsets[leaf].min(vote.target));
        let width = cast().map(|(leaf, vote)| vote.target - offsets[leaf] + 1).max().unwrap_or(1);
        offsets.iter_mut().for_each(|offset| *offset = (*offset).min(targets - width));

        let (identity, combine): (f64, fn(f64, f64) -> f64) = match reduction {
            Reduction::Min => (f64::INFINITY, f64::min),
            Reduction::Max => (f64::NEG_INFINITY, f64::max),
            _ => (0.0, |sum, weight| sum + weight),
        };
        node.importer.model.storage.allow(self.leaves.saturating_mul(width).saturating_mul(size_of::<f64>()))?;
        let mut weights = vec![identity; self.leaves * width];
        for (leaf, vote) in cast() {
            let weight = &mut weights[leaf * width + vote.target - offsets[leaf]];
            *weight = combine(*weight, vote.weight);
        }
        let weights = floats(node, self.dtype, &[self.leaves, width], &weights)?;
        node.apply(Op::Trees { reduction, targets }, &[x, self.nodes, self.roots, weights, positions(node, &offsets)])
    }
}

/// A constant of `f32` or `f64`.
pub fn floats(node: &Node, dtype: DType, shape: &[usize], numbers: &[f64]) -> Result<ValueId> {
    Ok(node.constant(match dtype {
        DType::F32 => Constant::new(shape, &Vec::from_iter(numbers.iter().map(|&number| number as f32)))?,
        _ => Constant::new(shape, numbers)?,
    }))
}
