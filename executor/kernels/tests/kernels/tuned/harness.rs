//! Runs an operation through every tuned path, and compares each with the reference kernels.

use std::sync::Arc;

use oarlock_ir::{BinaryOp, Constant, Formula, Op, Term, UnaryOp};
use oarlock_kernels::{Caches, Features, Machine, Packing, Team, Workers, accepts};

use crate::support::{Draw, Fenced, Value, add_epilogue, execute, expected, prepared};

const USUAL_CACHES: Caches = Caches { first: 32 << 10, second: 1 << 20 };
/// Under these, small operands are cut into as many blocks and passes as large ones are.
const TINY_CACHES: Caches = Caches { first: 16 << 10, second: 16 << 10 };

/// A machine with one thread for each way in which the operation can be computed here.
pub fn machines(op: &Op) -> Vec<Machine> {
    machines_with(op, 1, USUAL_CACHES)
}

/// A machine for each set of features that this processor has and that the operation can tell apart. If it lacks the widest,
/// that is emulated.
fn machines_with(op: &Op, threads: usize, caches: Caches) -> Vec<Machine> {
    let mut sets = vec![Features::empty(), Features::AVX2, Features::AVX2 | Features::AVX512];
    let multiplies_bytes = op.sums_integers() || matches!(op, Op::MatMulRounded { .. });
    if multiplies_bytes {
        sets.extend([Features::AVX2 | Features::AVX_VNNI, sets[2] | Features::AVX512_VNNI, Features::ARM_DOT]);
    }
    let present = sets.iter().filter(|&&set| Features::detect().contains(set));
    #[cfg_attr(not(feature = "emulated"), expect(unused_mut))]
    let mut machines: Vec<_> = present.map(|&set| Machine::new(set, threads, caches)).collect();
    #[cfg(feature = "emulated")]
    if !Features::detect().contains(if op.sums_integers() { Features::AVX512_VNNI } else { Features::AVX512 }) {
        machines.push(machines[0].emulated());
    }
    machines
}

/// The first result of an operation on one machine, with weights that are not packed.
pub fn tuned(machine: &Machine, op: &Op, values: &[Value]) -> Vec<f64> {
    run(machine, &mut Team::new(None), op, values, None, false)[0].numbers()
}

/// The operands that a packing may hold.
fn weights(values: &[Value]) -> Vec<Constant> {
    values.iter().skip(1).take(3).map(Value::constant).collect()
}

fn run(
    machine: &Machine,
    team: &mut Team,
    op: &Op,
    values: &[Value],
    packing: Option<Packing>,
    in_place: bool,
) -> Vec<Value> {
    let (kernel, results) =
        prepared(op, values, |request| oarlock_kernels::prepare(machine, request, packing).unwrap()).unwrap();
    let mut inputs = Vec::from_iter(values.iter().map(Value::fenced));
    if let Some(packing) = packing {
        inputs[1] = Fenced::new(packing.bytes(), 64);
        packing.pack(&weights(values), inputs[1].bytes()).unwrap();
        inputs[1].contents();
    }
    let in_place =
        (0..values.len()).find(|&input| in_place && kernel.works_in_place(input) && values[input].layout == results[0]);
    execute(&*kernel, team, &inputs, &results, in_place)
}

/// Calls `judge` with the results of every tier and packing, and a description of that case. Each must also give the same
/// bits whatever the threads, the caches and the reuse of an input's memory.
pub fn for_each_path(draw: &mut Draw, op: &Op, values: &[Value], judge: impl Fn(&[Value], &str)) {
    thread_local! {
        static POOL: Arc<Workers> = Arc::new(Workers::start(2).unwrap());
    }
    let dtypes: Vec<_> = values.iter().map(|value| value.layout.dtype).collect();
    let strided: Vec<_> =
        (0..values.len()).map(|index| draw.scatter(&values[index], accepts(op, index, &dtypes))).collect();
    let weights = weights(values);
    for (alone, shared) in machines(op).into_iter().zip(machines_with(op, 3, TINY_CACHES)) {
        let compact = Packing::choose(&alone, op, dtypes[0], &weights).map(|packing| packing.narrowed(&weights));
        let enlarged = compact.and_then(|packing| packing.enlarged(&alone, op));
        let mut packings = vec![None];
        packings.extend(compact.into_iter().chain(enlarged).map(Some));
        for packing in packings {
            let operands = if packing.is_some() { values } else { &strided };
            let layouts: Vec<_> = operands.iter().map(|value| &value.layout).collect();
            let case = format!("{op:?} on {layouts:?}, at {:?} with {packing:?}", alone.tier());
            let got = run(&alone, &mut Team::new(None), op, operands, packing, false);
            judge(&got, &case);
            let again = run(&shared, &mut Team::new(Some(POOL.with(Arc::clone))), op, operands, packing, true);
            for (got, again) in got.iter().zip(&again).filter(|(got, again)| got.bytes != again.bytes) {
                for (index, (got, again)) in got.numbers().into_iter().zip(again.numbers()).enumerate() {
                    assert!(is_same(got, again), "element {index} is {got} alone, but {again} when shared: {case}");
                }
            }
        }
    }
}

pub fn is_same(a: f64, b: f64) -> bool {
    a == b || (a.is_nan() && b.is_nan())
}

/// Holds every path to the reference kernel's results, within `tolerance` as a share of the largest of them.
pub fn check(draw: &mut Draw, op: &Op, values: &[Value], tolerance: f64) {
    let Some(wanted) = expected(op, values) else { return };
    let wanted: Vec<_> = wanted.iter().map(Value::numbers).collect();
    for_each_path(draw, op, values, |got, case| {
        for (got, wanted) in got.iter().zip(&wanted) {
            let largest =
                wanted.iter().filter(|value| value.is_finite()).fold(1.0, |largest, value| value.abs().max(largest));
            for (index, (got, &wanted)) in got.numbers().into_iter().zip(wanted).enumerate() {
                let is_close = is_same(got, wanted) || (got - wanted).abs() <= tolerance * largest;
                assert!(is_close, "element {index} is {got}, not {wanted}: {case}");
            }
        }
    });
}

/// A few terms after input 0, shaped like real epilogues more often than not.
pub fn formula(draw: &mut Draw) -> Formula {
    use BinaryOp::{Add, Max, Min, Mul, PRelu, Sub};
    let mut terms = vec![Term::Input(0)];
    let mut inputs = 1;
    for _ in 0..draw.below(7) {
        let last = terms.len() - 1;
        if draw.below(5) == 0 {
            terms.push(Term::Unary(
                draw.pick(&[UnaryOp::HardSwish, UnaryOp::Gelu, UnaryOp::Silu, UnaryOp::Neg, UnaryOp::Abs]),
                last,
            ));
            continue;
        }
        let op = draw.pick(&[Add, Add, Add, Mul, Mul, Max, Min, PRelu, Sub]);
        let other = match draw.below(6) {
            0 if op != Mul => draw.below(terms.len()),
            choice => {
                let is_input = (choice > 2 || op == Add) && inputs < Formula::MAX_INPUTS;
                terms.push(if is_input {
                    Term::Input(inputs)
                } else {
                    Term::Number(draw.pick(&[0.0, 0.25, -0.5, 1.5]))
                });
                inputs += usize::from(is_input);
                last + 1
            }
        };
        terms.push(if op != PRelu && draw.below(4) == 0 {
            Term::Binary(op, other, last)
        } else {
            Term::Binary(op, last, other)
        });
    }
    Formula::new(terms).unwrap()
}

/// Checks an operation, usually with an epilogue.
pub fn check_with_epilogue(draw: &mut Draw, mut op: Op, mut values: Vec<Value>, tolerance: f64) {
    let Some(bare) = expected(&op, &values).filter(|_| draw.below(4) > 0) else {
        return check(draw, &op, &values, tolerance);
    };
    let formula = formula(draw);
    let factor = add_epilogue(draw, &mut op, &mut values, &bare[0], formula);
    check(draw, &op, &values, factor * tolerance.max(1e-6));
}
