//! A formula compiled to a *chain* of vector loops, its *links*.
//!
//! One loop for each formula would need a compiler at run time. Instead each link runs over a *slab* of the matrix that is
//! small enough for the results between links to stay in the first-level cache, so memory is still crossed only once.

use std::mem::MaybeUninit;

use oarlock_ir::{BinaryOp, Formula, Term, UnaryOp};
use smallvec::SmallVec;

use super::loops::{is_vectorized, run_link};
use crate::Tier;
use crate::tuned::copy::copy_matrix;
use crate::tuned::matrix::{Matrix, MatrixMut, Position};
use crate::tuned::walk::Axis;

/// The elements of a slab. All temporaries together then take 24 KiB at most, and most formulas need one or two.
const SLAB: usize = 512;
/// It takes as many terms again to combine results that are live at once, so they are at most half.
const TEMPORARIES: usize = Formula::MAX_TERMS / 2;

/// What a link reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Argument {
    Input(u8),
    Number(f32),
    /// The result of the link with this number.
    Link(u8),
}

/// What a link computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Copy,
    Unary(UnaryOp),
    Binary(BinaryOp),
    MulAdd,
    /// The first argument, between two numbers that are not NaN.
    Clamp,
}

/// One loop of a chain.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub action: Action,
    /// Those that the action does not take are numbers.
    pub arguments: [Argument; 3],
    /// Which temporary slab receives the result, unless this is the last link.
    temporary: u8,
}

impl Link {
    fn new(action: Action, given: &[Argument]) -> Self {
        Self {
            action,
            arguments: std::array::from_fn(|index| given.get(index).copied().unwrap_or(Argument::Number(0.0))),
            temporary: 0,
        }
    }
}

/// Links in order. The last one gives the result.
#[derive(Clone, Debug)]
pub struct Chain(pub SmallVec<[Link; 1]>);

impl Chain {
    /// Input 0 as it is.
    pub const COPY: Self = Self(SmallVec::from_const([Link {
        action: Action::Copy,
        arguments: [Argument::Input(0), Argument::Number(0.0), Argument::Number(0.0)],
        temporary: 0,
    }]));

    /// Compiles terms. A product that is only added to, and a pair of bounds, each become one link.
    pub fn new(terms: &[Term]) -> Self {
        let reads = count_reads(terms);
        // A link that has been merged into a later one leaves `None` behind.
        let mut links = SmallVec::<[Option<Link>; 4]>::new();
        let mut values = SmallVec::<[Argument; 8]>::new();
        for (term, &read) in terms.iter().zip(&reads) {
            let link = match *term {
                _ if read == 0 => {
                    values.push(Argument::Number(0.0));
                    continue;
                }
                Term::Input(input) => {
                    values.push(Argument::Input(input as u8));
                    continue;
                }
                Term::Number(number) => {
                    values.push(Argument::Number(number));
                    continue;
                }
                Term::Unary(op, x) => Link::new(Action::Unary(op), &[values[x]]),
                Term::Binary(op, a, b) => {
                    let mut merge = |x: usize, other: usize| {
                        let inner = match values[x] {
                            Argument::Link(link) if reads[x] == 1 => Some(&mut links[usize::from(link)]),
                            _ => None,
                        };
                        Self::merge(op, values[x], inner, values[other])
                    };
                    let merged = merge(a, b).or_else(|| merge(b, a));
                    merged.unwrap_or(Link::new(Action::Binary(op), &[values[a], values[b]]))
                }
                _ => unreachable!("a formula has no other terms"),
            };
            values.push(Argument::Link(links.len() as u8));
            links.push(Some(link));
        }
        if let Some(&plain @ (Argument::Input(_) | Argument::Number(_))) = values.last() {
            links.push(Some(Link::new(Action::Copy, &[plain])));
        }
        let renumber = |argument| match argument {
            Argument::Link(link) => Argument::Link(links[..usize::from(link)].iter().flatten().count() as u8),
            other => other,
        };
        let kept = links.iter().flatten().map(|link| Link { arguments: link.arguments.map(renumber), ..*link });
        Self::of_links(kept.collect())
    }

    /// `x op other` as a link of its own kind. `inner` is the link that makes `x`, if nothing else reads it.
    fn merge(op: BinaryOp, x: Argument, inner: Option<&mut Option<Link>>, other: Argument) -> Option<Link> {
        use Argument::Number;
        let take = |wanted: fn(&mut Link) -> bool| inner?.take_if(wanted).map(|link| link.arguments);
        match (op, other) {
            (BinaryOp::Add, _) => take(|link| link.action == Action::Binary(BinaryOp::Mul))
                .map(|[a, b, _]| Link::new(Action::MulAdd, &[a, b, other])),
            (BinaryOp::Max, Number(low)) if !low.is_nan() => {
                Some(Link::new(Action::Clamp, &[x, other, Number(f32::INFINITY)]))
            }
            (BinaryOp::Min, Number(high)) if !high.is_nan() => {
                let floored = take(|link| link.action == Action::Clamp && link.arguments[2] == Number(f32::INFINITY));
                let [x, low, _] = floored.unwrap_or([x, Number(f32::NEG_INFINITY), other]);
                Some(Link::new(Action::Clamp, &[x, low, other]))
            }
            _ => None,
        }
    }

    /// Gives each link a temporary that no result still to be read is in.
    fn of_links(mut links: SmallVec<[Link; 1]>) -> Self {
        for position in 0..links.len() {
            let is_live = |earlier: usize| {
                links[position + 1..].iter().any(|later| later.arguments.contains(&Argument::Link(earlier as u8)))
            };
            let is_free = |temporary: &u8| {
                !(0..position).any(|earlier| links[earlier].temporary == *temporary && is_live(earlier))
            };
            links[position].temporary = (0..TEMPORARIES as u8).find(is_free).expect("a formula is short");
        }
        Self(links)
    }

    /// Offers the first links to `absorb`, each with the argument that is the result so far, until it declines one. Returns
    /// the links that are left, if any are, with that result as their input 0.
    pub fn after(self, mut absorb: impl FnMut(&Link, Argument) -> bool) -> Option<Self> {
        let links = self.0;
        let mut taken = 0;
        let mut so_far = Argument::Input(0);
        while let Some(link) = links.get(taken) {
            // The result so far is overwritten, so no later link may need it.
            let is_read_later = links[taken + 1..].iter().any(|later| later.arguments.contains(&so_far));
            if is_read_later || !absorb(link, so_far) {
                break;
            }
            so_far = Argument::Link(taken as u8);
            taken += 1;
        }
        if taken == links.len() {
            return None;
        }
        let mut rest = SmallVec::from_slice(&links[taken..]);
        for argument in rest.iter_mut().flat_map(|link: &mut Link| &mut link.arguments) {
            if let Argument::Link(link) = *argument {
                *argument = link.checked_sub(taken as u8).map_or(Argument::Input(0), Argument::Link);
            }
        }
        Some(Self::of_links(rest))
    }

    /// The two bounds, if all that it does is to keep input 0 between them.
    pub fn as_clamp(&self) -> Option<[f32; 2]> {
        use Argument::{Input, Number};
        match self.0[..] {
            [Link { action: Action::Clamp, arguments: [Input(0), Number(low), Number(high)], .. }] => Some([low, high]),
            _ => None,
        }
    }

    /// About how many picoseconds an element takes. It only decides how far work is split among threads.
    pub fn picoseconds(&self) -> usize {
        const INSTRUCTION: usize = 60;
        const POLYNOMIAL: usize = 400;
        const LIBRARY_CALL: usize = 8000;
        const SLOW_LIBRARY_CALL: usize = 15000;
        let of_link = |link: &Link| match link.action {
            Action::Unary(op) if !is_vectorized(op) => LIBRARY_CALL,
            Action::Binary(BinaryOp::Pow) => LIBRARY_CALL,
            Action::Binary(BinaryOp::Rem | BinaryOp::Mod) => SLOW_LIBRARY_CALL,
            Action::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::HardSwish) => INSTRUCTION,
            Action::Unary(_) => POLYNOMIAL,
            _ => INSTRUCTION,
        };
        self.0.iter().map(of_link).sum()
    }

    /// Computes a matrix of results.
    ///
    /// # Safety
    /// Each input must be readable, and the target writable, at every row and column. An input may be the target
    /// itself, but must not overlap it otherwise.
    #[inline]
    pub unsafe fn run(&self, tier: Tier, inputs: &[Matrix], target: MatrixMut) {
        /// Shorter rows would leave most of a vector empty.
        const LEAST_COLUMNS: usize = 8;
        /// For fewer rows, copying an input out costs more than it saves.
        const LEAST_ROWS: usize = 32;
        if (1..LEAST_COLUMNS).contains(&target.columns)
            && target.rows >= LEAST_ROWS
            && target.row_stride == target.columns
        {
            // SAFETY: this demands what `run` does, and the target has no gaps.
            unsafe { self.run_on_short_rows(tier, inputs, target) }
        } else if let [only] = &self.0[..] {
            let arguments = self.arguments(only, inputs, Position::default(), Matrix::ZEROS);
            // SAFETY: a single link reads only numbers and the caller's inputs.
            unsafe { run_link(tier, only.action, &arguments, &target) }
        } else {
            // SAFETY: this demands what `run` does.
            unsafe { self.run_in_slabs(tier, inputs, target) }
        }
    }

    /// Computes a slab of short rows at a time as one long row. An input that is broadcast or has gaps is copied out first.
    ///
    /// # Safety
    /// As [`run`](Self::run) demands, and the target must have no gaps between its rows.
    #[inline(never)]
    unsafe fn run_on_short_rows(&self, tier: Tier, inputs: &[Matrix], target: MatrixMut) {
        let mut copies = [[MaybeUninit::<f32>::uninit(); SLAB]; Formula::MAX_INPUTS];
        let columns = target.columns;
        for top in (0..target.rows).step_by(SLAB / columns) {
            let rows = (SLAB / columns).min(target.rows - top);
            let mut flat = [Matrix::ZEROS; Formula::MAX_INPUTS];
            for ((flat, input), copy) in flat.iter_mut().zip(inputs).zip(&mut copies) {
                *flat = input.at(top, 0);
                if input.row_stride == if input.repeats { 0 } else { columns } {
                    continue;
                }
                let copy = copy.as_mut_ptr().cast::<f32>();
                // An input whose rows are all the same needs copying only once.
                if top == 0 || input.row_stride > 0 {
                    let down = Axis { length: rows, strides: [input.row_stride as isize, columns as isize] };
                    let across = Axis { length: columns, strides: [isize::from(!input.repeats), 1] };
                    // SAFETY: the input is readable at these rows, and the copy has room for a slab.
                    unsafe { copy_matrix(flat.start, copy, down, across) };
                }
                *flat = Matrix::new(copy, 0);
            }
            // SAFETY: each input now has the slab's elements in one row, as the target has.
            unsafe { self.run(tier, &flat, MatrixMut::dense(target.element(top, 0), 1, rows * columns)) };
        }
    }

    /// Where a link's arguments lie for the slab that starts at `corner`.
    #[inline(always)]
    fn arguments(&self, link: &Link, inputs: &[Matrix], corner: Position, temporaries: Matrix) -> [Matrix; 3] {
        link.arguments.each_ref().map(|argument| match argument {
            Argument::Input(input) => inputs[usize::from(*input)].at(corner.row, corner.column),
            Argument::Number(number) => Matrix { start: number, ..Matrix::ZEROS },
            Argument::Link(link) => temporaries.at(0, usize::from(self.0[usize::from(*link)].temporary) * SLAB),
        })
    }

    /// # Safety
    /// As [`run`](Self::run) demands.
    #[inline(never)]
    unsafe fn run_in_slabs(&self, tier: Tier, inputs: &[Matrix], target: MatrixMut) {
        #[repr(align(64))]
        struct Temporaries([MaybeUninit<f32>; SLAB * TEMPORARIES]);
        let mut storage = Temporaries([MaybeUninit::uninit(); _]);
        let start = storage.0.as_mut_ptr().cast::<f32>();
        let width = target.columns.clamp(1, SLAB);
        let height = SLAB / width;
        for row in (0..target.rows).step_by(height) {
            for column in (0..target.columns).step_by(width) {
                let rows = height.min(target.rows - row);
                let columns = width.min(target.columns - column);
                let temporaries = Matrix::new(start, columns);
                for (position, link) in self.0.iter().enumerate() {
                    let to = if position + 1 == self.0.len() {
                        MatrixMut { start: target.element(row, column), rows, columns, ..target }
                    } else {
                        MatrixMut::dense(start.wrapping_add(usize::from(link.temporary) * SLAB), rows, columns)
                    };
                    let arguments = self.arguments(link, inputs, Position { row, column }, temporaries);
                    // SAFETY: the slab is within the caller's matrices, a temporary is written before it is read,
                    // and only the last link writes the target.
                    unsafe { run_link(tier, link.action, &arguments, &to) }
                }
            }
        }
    }
}

/// How often each term is read on the way to the last one, which counts as read once.
fn count_reads(terms: &[Term]) -> [usize; Formula::MAX_TERMS] {
    let mut reads = [0; Formula::MAX_TERMS];
    reads[terms.len() - 1] = 1;
    for (position, term) in terms.iter().enumerate().rev() {
        match *term {
            _ if reads[position] == 0 => {}
            Term::Unary(_, x) => reads[x] += 1,
            Term::Binary(_, a, b) => {
                reads[a] += 1;
                reads[b] += 1;
            }
            _ => {}
        }
    }
    reads
}
