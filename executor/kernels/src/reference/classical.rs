//! The operations of classical models: decision trees, and the probabilities of support vector machines.

use oarlock_ir::{DType, Reduction};

use super::{Prepared, kernel};
use crate::Request;
use crate::trees::{Extent, Float, Forest, Node, combine, identity, lost};

pub fn trees(request: &Request<'_>, reduction: Reduction) -> Prepared {
    let extent = Extent::of(request);
    match request.results[0].dtype {
        DType::F32 => score_rows::<f32>(extent, reduction),
        _ => score_rows::<f64>(extent, reduction),
    }
}

fn score_rows<T: Float>(extent: Extent, reduction: Reduction) -> Prepared {
    kernel(0, move |call| {
        let forest = Forest::<T>::new(call, extent);
        for (row, scores) in call.halt.cut(call.output::<T>(0).chunks_exact_mut(extent.targets).enumerate()) {
            scores.fill(identity(reduction));
            for &root in forest.roots {
                find_leaf(&forest, root as usize, forest.row(row))
                    .and_then(|leaf| forest.apply(leaf, scores, |score, weight| combine(reduction, score, weight)))
                    .ok_or_else(|| lost(extent))?;
            }
        }
        Ok(())
    })
}

fn find_leaf<T: Float>(forest: &Forest<'_, T>, mut position: usize, features: &[T]) -> Option<usize> {
    loop {
        let node = Node::<T>(forest.nodes.get(position)?);
        let next = node.link().checked_add(node.holds(*features.get(node.feature())?).into())?;
        if next <= position {
            return (next == position).then(|| node.leaf());
        }
        position = next;
    }
}

/// The second method of Wu, Lin and Weng, "Probability Estimates for Multi-class Classification by Pairwise Coupling".
///
/// With `r[i][j]` for the chance that `i` beats `j`, it finds the `p` of sum 1 that makes the sum of
/// `(r[j][i] p[i] - r[i][j] p[j])^2` least. That sum is a quadratic form `p Q p`, and at its least every element of `Q p` equals it.
pub fn couple(classes: usize) -> Prepared {
    let cells = classes.saturating_mul(classes);
    kernel(cells.saturating_add(2 * classes), move |call| {
        let (form, rest) = call.scratch::<f64>().split_at_mut(cells);
        let (chances, rest) = rest.split_at_mut(classes);
        let slopes = &mut rest[..classes];
        let rows = call.input::<f32>(0).chunks_exact((cells - classes) / 2);
        for (wins, result) in call.halt.cut(rows.zip(call.output::<f32>(0).chunks_exact_mut(classes))) {
            form.fill(0.0);
            let pairs = (0..classes).flat_map(|first| (first + 1..classes).map(move |second| (first, second)));
            for ((first, second), &win) in pairs.zip(wins) {
                let win = f64::from(win);
                let loss = 1.0 - win;
                form[first * classes + first] += loss * loss;
                form[second * classes + second] += win * win;
                form[first * classes + second] = -win * loss;
                form[second * classes + first] = -win * loss;
            }
            descend(form, chances, slopes);
            result.iter_mut().zip(&*chances).for_each(|(result, &chance)| *result = chance as f32);
        }
        Ok(())
    })
}

/// Sweeps over the classes, moving each one's chance to where its slope equals the form's value, and then scaling all
/// back to a sum of 1.
fn descend(form: &[f64], chances: &mut [f64], slopes: &mut [f64]) {
    // These two are LIBSVM's, whose results scikit-learn reports. The tolerance is divided among the classes.
    const MOST_SWEEPS: usize = 100;
    const TOLERANCE: f64 = 0.005;
    let classes = chances.len();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    chances.fill(1.0 / classes as f64);
    for _ in 0..MOST_SWEEPS {
        for (slope, row) in slopes.iter_mut().zip(form.chunks_exact(classes)) {
            *slope = dot(row, chances);
        }
        let value = dot(slopes, chances);
        if slopes.iter().all(|slope| (slope - value).abs() < TOLERANCE / classes as f64) {
            return;
        }
        for (class, row) in form.chunks_exact(classes).enumerate() {
            let step = (dot(slopes, chances) - slopes[class]) / row[class];
            let scale = 1.0 / (1.0 + step);
            chances[class] += step;
            for ((chance, slope), weight) in chances.iter_mut().zip(&mut *slopes).zip(row) {
                *chance *= scale;
                *slope = (*slope + step * weight) * scale;
            }
        }
    }
}
