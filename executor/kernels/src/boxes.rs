//! What both kernels of non-maximum suppression share: the overlap of boxes, their ranking, and the lists of results.

use oarlock_ir::{BoxForm, Decay, Suppress};

use crate::{Call, Error, Request};

/// A box by its least and its greatest corner.
#[derive(Clone, Copy)]
pub struct Rectangle {
    pub low: [f32; 2],
    pub high: [f32; 2],
    pub area: f32,
}

/// How boxes are measured, as numbers and flags, so that a loop over boxes needs no branch.
#[derive(Clone, Copy)]
pub struct Measure {
    form: BoxForm,
    /// What a size has beyond the difference of its ends.
    margin: f32,
    /// Whether boxes that only touch are measured too, which gives NaN if neither has an area.
    counts_touching: bool,
}

impl Measure {
    fn new(form: BoxForm) -> Self {
        let margin = if form == BoxForm::Pixels { 1.0 } else { 0.0 };
        Self { form, margin, counts_touching: matches!(form, BoxForm::Bounds | BoxForm::Pixels) }
    }

    #[inline]
    pub fn rectangle(self, [a, b, c, d]: [f32; 4]) -> Rectangle {
        let ordered = |first: f32, second: f32| if first >= second { [second, first] } else { [first, second] };
        let [[left, right], [top, bottom]] = match self.form {
            BoxForm::Corners => [ordered(a, c), ordered(b, d)],
            BoxForm::Center => [[a - c / 2.0, a + c / 2.0], [b - d / 2.0, b + d / 2.0]],
            _ => [[a, c], [b, d]],
        };
        let is_inside_out = right < left || bottom < top;
        let area = if is_inside_out { 0.0 } else { (right - left + self.margin) * (bottom - top + self.margin) };
        Rectangle { low: [left, top], high: [right, bottom], area }
    }

    /// The intersection over the union, rounded at the same steps as in ONNX Runtime and Paddle.
    #[inline(always)]
    pub fn overlap(self, a: &Rectangle, b: &Rectangle) -> f32 {
        let shared_size = |axis: usize| {
            let low = if a.low[axis] < b.low[axis] { b.low[axis] } else { a.low[axis] };
            let high = if b.high[axis] < a.high[axis] { b.high[axis] } else { a.high[axis] };
            high - low + self.margin
        };
        let width = shared_size(0);
        let height = shared_size(1);
        let shared = width * height;
        let share = shared / (a.area + b.area - shared);
        let is_apart = |axis: usize| (b.low[axis] > a.high[axis]) | (b.high[axis] < a.low[axis]);
        let touches = !(is_apart(0) | is_apart(1));
        let overlaps = (width > 0.0) & (height > 0.0) & (share > 0.0);
        if (touches & self.counts_touching) | (overlaps & !self.counts_touching) { share } else { 0.0 }
    }
}

/// A score and a position in an image's scores, as one number. The least is the best: the highest score, and of equal ones
/// the earliest.
pub type Rank = u64;

const SIGN: u32 = 1 << 31;

#[inline(always)]
pub fn rank(score: f32, position: usize) -> Rank {
    // Adding zero makes the two zeros one.
    let bits = (score + 0.0).to_bits();
    let descending = if bits & SIGN == 0 { !bits ^ SIGN } else { bits };
    Rank::from(if score.is_nan() { u32::MAX } else { descending }) << 32 | position as Rank
}

pub fn score_of(rank: Rank) -> f32 {
    let descending = (rank >> 32) as u32;
    f32::from_bits(if descending & SIGN == 0 { !descending ^ SIGN } else { descending })
}

pub fn position_of(rank: Rank) -> usize {
    rank as u32 as usize
}

/// A request for suppression. One class of one image is a *contest*.
#[derive(Clone)]
pub struct Contests {
    pub rules: Suppress,
    pub measure: Measure,
    pub boxes: usize,
    /// The most that one contest keeps.
    pub most: usize,
    images: usize,
    classes: usize,
    has_floor: bool,
}

/// The operands of one contest.
#[derive(Clone, Copy)]
pub struct Contest<'a> {
    pub boxes: &'a [[f32; 4]],
    /// Empty for the background.
    pub scores: &'a [f32],
    /// The position of the first score among the image's.
    pub first: usize,
    pub threshold: f32,
    pub floor: Option<f32>,
}

impl Contest<'_> {
    /// The four numbers of a candidate's box.
    #[inline]
    pub fn numbers(&self, candidate: Rank) -> [f32; 4] {
        self.boxes[position_of(candidate) - self.first]
    }
}

impl Contests {
    pub fn new(request: &Request<'_>, rules: &Suppress) -> Result<Self, Error> {
        let [images, classes, boxes] = request.operands[1].layout.shape[..] else { unreachable!("scores have 3 axes") };
        if u32::try_from(classes * boxes).is_err() {
            return Err(Error(format!("{classes} classes of {boxes} boxes are over the limit of {} scores", u32::MAX)));
        }
        let most = request.operands[2].fact.scalar().ok_or_else(|| Error("the most boxes are not known".into()))?;
        Ok(Self {
            rules: rules.clone(),
            measure: Measure::new(rules.form),
            boxes,
            most: rules.kept_per_class(boxes, most.to_i64()),
            images,
            classes,
            has_floor: request.operands.len() > 4,
        })
    }

    pub fn count(&self) -> usize {
        self.images * self.classes
    }

    /// The words of a contest's *record*: how many boxes it keeps, and then room for their ranks.
    pub fn record_words(&self) -> usize {
        1 + self.most
    }

    /// A function from a contest's number to its operands.
    pub fn operands<'a>(&'a self, call: &Call<'a>) -> impl Fn(usize) -> Contest<'a> + Sync + use<'a> {
        let boxes = call.input::<[f32; 4]>(0);
        let scores = call.input::<f32>(1);
        let threshold = call.input::<f32>(3)[0];
        let floor = self.has_floor.then(|| call.input::<f32>(4)[0]);
        move |number| {
            let class = number % self.classes;
            let scored = if self.rules.background == Some(class) { 0 } else { self.boxes };
            Contest {
                boxes: &boxes[number / self.classes * self.boxes..][..self.boxes],
                scores: &scores[number * self.boxes..][..scored],
                first: class * self.boxes,
                threshold,
                floor,
            }
        }
    }

    /// The threshold after one more box has been kept.
    #[inline]
    pub fn tightened(&self, threshold: f32) -> f32 {
        if self.rules.tightening < 1.0 && threshold > 0.5 { threshold * self.rules.tightening } else { threshold }
    }

    /// A number that rises with the factor of [`Decay`], and so has its least for the same box.
    #[inline(always)]
    pub fn mildness(&self, decay: Decay, overlap: f32, own_overlap: f32) -> f32 {
        match decay {
            Decay::Gaussian => (own_overlap * own_overlap - overlap * overlap) * self.rules.sigma,
            _ => (1.0 - overlap) / (1.0 - own_overlap),
        }
    }

    /// A candidate's rank by its lowered score, given the least [`mildness`](Self::mildness), if it is kept.
    pub fn lowered(decay: Decay, candidate: Rank, mildness: f32, threshold: f32) -> Option<Rank> {
        let factor = if decay == Decay::Gaussian { mildness.exp() } else { mildness };
        let score = factor.min(1.0) * score_of(candidate);
        (score > threshold).then(|| rank(score, position_of(candidate)))
    }

    /// Writes all results, from the [record](Self::record_words) of each contest.
    pub fn list(&self, call: &Call<'_>, records: &mut [u64]) {
        let positions = call.output::<i64>(0);
        let counts = call.output::<i64>(1);
        let scores = if self.rules.decay.is_some() { call.output::<f32>(2) } else { &mut [] };
        let image_words = self.classes * self.record_words();
        let mut listed = 0;
        for (image, count) in counts.iter_mut().enumerate() {
            let kept = self.best_of_image(&mut records[image * image_words..][..image_words]);
            for &rank in kept {
                positions[listed] = (image * self.classes * self.boxes + position_of(rank)) as i64;
                if let Some(score) = scores.get_mut(listed) {
                    *score = score_of(rank);
                }
                listed += 1;
            }
            *count = kept.len() as i64;
        }
        positions[listed..].fill(-1);
        scores.get_mut(listed..).unwrap_or_default().fill(0.0);
    }

    /// Joins the records of one image at their start, and gives the ranks that stay in the order of the results.
    fn best_of_image<'r>(&self, records: &'r mut [u64]) -> &'r [Rank] {
        let mut total = 0;
        for start in (0..records.len()).step_by(self.record_words()) {
            let count = records[start] as usize;
            records.copy_within(start + 1..start + 1 + count, total);
            total += count;
        }
        let most = total.min(self.rules.most_per_image.unwrap_or(total));
        if most < total {
            records[..total].select_nth_unstable(most);
        }
        let kept = &mut records[..most];
        if self.rules.decay.is_some() {
            kept.sort_unstable();
        } else if most < total {
            kept.sort_unstable_by_key(|&rank| (position_of(rank) / self.boxes, rank));
        }
        kept
    }
}
