//! Runs an operation through every tuned path, and compares each with the reference kernels.

use std::sync::Arc;

use oarlock_ir::{Constant, DType, Fact, Formula, Op};
use proptest::prelude::{Just, Strategy};
use proptest::test_runner::{Config, RngSeed, TestRng, TestRunner};

use super::fenced::Fenced;
use crate::{
    Accepts, Bytes, Call, Crew, Error, Kernel, Layout, Machine, Operand, Packing, Request, Team, Tier, accepts,
    reference,
};

/// A seeded source of choices.
pub struct Draw(TestRng);

/// Calls `case` with a fresh seed each time. `PROPTEST_CASES` overrides the count.
pub fn for_seeds(cases: u32, case: impl Fn(&mut Draw)) {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |count| count.parse().unwrap());
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&Just(()).prop_perturb(|(), random| random), |random| {
        case(&mut Draw(random));
        Ok(())
    });
    outcome.map_err(|failure| failure.to_string()).unwrap();
}

impl Draw {
    pub fn below(&mut self, bound: usize) -> usize {
        proptest::prelude::Rng::next_u32(&mut self.0) as usize % bound
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// From 1 to `most`, often beside a multiple of a vector or a tile.
    pub fn size(&mut self, most: usize) -> usize {
        let near = self.pick(&[1, 2, 6, 8, 16, 24, 32, 48, 64, 128]) + self.below(3) - 1;
        if self.flag() && (1..=most).contains(&near) { near } else { 1 + self.below(most) }
    }

    /// Floats from -2 to 2, or any bytes.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let layout = Layout::dense(dtype, shape);
        let bytes = match dtype {
            DType::F32 => {
                (0..layout.count()).flat_map(|_| (self.below(4001) as f32 / 1000.0 - 2.0).to_ne_bytes()).collect()
            }
            _ => (0..layout.extent())
                .map(|_| if self.below(4) == 0 { self.pick(&[0, 127, 128, 255]) } else { self.below(256) as u8 })
                .collect(),
        };
        Value { layout, bytes }
    }

    pub fn floats(&mut self, shape: &[usize]) -> Value {
        self.tensor(DType::F32, shape)
    }

    /// A shape that broadcasts to `shape`.
    pub fn within(&mut self, shape: &[usize]) -> Vec<usize> {
        let first = self.below(shape.len() + 1);
        shape[first..].iter().map(|&size| if self.below(3) == 0 { 1 } else { size }).collect()
    }

    /// The same elements under other strides, with NaN in the gaps.
    pub fn scatter(&mut self, value: &Value, accepts: Accepts) -> Value {
        let (mut layout, size) = (value.layout.clone(), value.layout.dtype.size());
        let mut order: Vec<usize> = (0..layout.rank()).rev().collect();
        (0..order.len()).for_each(|position| order.swap(position, self.below(position + 1)));
        order.iter().fold(1, |stride, &axis| {
            layout.strides[axis] = stride;
            stride * layout.shape[axis].max(1) + self.below(2)
        });
        if !accepts.allows(&layout) || layout.is_dense() {
            return value.clone();
        }
        let mut bytes = vec![0xff; layout.extent()];
        for (index, element) in value.bytes.chunks_exact(size).enumerate() {
            let (_, offset) = layout
                .axes()
                .rev()
                .fold((index, 0), |(rest, offset), (length, stride)| (rest / length, offset + rest % length * stride));
            bytes[offset * size..][..size].copy_from_slice(element);
        }
        Value { layout, bytes }
    }
}

#[derive(Clone)]
pub struct Value {
    pub layout: Layout,
    pub bytes: Vec<u8>,
}

impl Value {
    pub fn of<T: oarlock_ir::Element>(shape: &[usize], elements: &[T]) -> Self {
        Self { layout: Layout::dense(T::DTYPE, shape), bytes: bytemuck::cast_slice(elements).to_vec() }
    }

    pub fn numbers(&self) -> Vec<f64> {
        self.bytes.chunks_exact(self.layout.dtype.size()).map(|bytes| self.layout.dtype.read(bytes).to_f64()).collect()
    }

    pub fn fenced(&self) -> Fenced {
        let mut fenced = Fenced::new(self.bytes.len(), self.layout.dtype.size());
        fenced.bytes().copy_from_slice(&self.bytes);
        fenced
    }

    fn constant(&self) -> Constant {
        Constant::from_bytes(self.layout.dtype, &self.layout.shape, &self.bytes).unwrap()
    }
}

pub fn ints(elements: &[i64]) -> Value {
    Value::of(&[elements.len()], elements)
}

pub fn execute(
    kernel: &dyn Kernel,
    team: &mut Team,
    inputs: &[Fenced],
    results: &[Layout],
    in_place: Option<usize>,
) -> Vec<Value> {
    let outputs: Vec<_> = results.iter().map(|layout| Fenced::new(layout.extent(), layout.dtype.size())).collect();
    let outputs: Vec<_> =
        in_place.map(|input| &inputs[input]).into_iter().chain(&outputs[in_place.is_some().into()..]).collect();
    let (scratch, ranges) = (Fenced::new(kernel.scratch(), 64), Vec::from_iter(inputs.iter().map(Fenced::range)));
    let targets = Vec::from_iter(outputs.iter().map(|output| output.range()));
    // SAFETY: every range was allocated for its layout.
    team.lead(|crew| kernel.run(&unsafe { Call::new(&ranges, &targets, scratch.range(), crew, 0) })).unwrap();
    scratch.contents();
    results
        .iter()
        .zip(outputs)
        .map(|(layout, output)| Value { layout: layout.clone(), bytes: output.contents() })
        .collect()
}

/// Builds a request, and gives it to `prepare`.
pub fn prepared(
    op: &Op,
    values: &[Value],
    prepare: impl FnOnce(&Request<'_>) -> Box<dyn Kernel>,
) -> Option<(Box<dyn Kernel>, Vec<Layout>)> {
    let fact = |(position, value): (usize, &Value)| match op.reads_as_size(position) {
        true => Fact::from_bytes(value.layout.ty(), &value.bytes),
        false => value.layout.ty().into(),
    };
    let facts: Vec<Fact> = values.iter().enumerate().map(fact).collect();
    let results: Vec<_> = oarlock_ir::infer(op, &facts.iter().collect::<Vec<_>>())
        .ok()?
        .map(|fact| Layout::of(fact.ty()).unwrap())
        .collect();
    let operands: Vec<_> =
        values.iter().zip(&facts).map(|(value, fact)| Operand { layout: &value.layout, fact }).collect();
    (results[0].count() > 0)
        .then(|| (prepare(&Request { op, operands: &operands, results: &results }), results.clone()))
}

/// What the reference kernels give. `None` if the operands do not fit, or the result is empty.
pub fn expected(op: &Op, values: &[Value]) -> Option<Vec<Value>> {
    if let Some(formula) = op.epilogue() {
        let (own, extra) = values.split_at(values.len() - op.epilogue_operands());
        let bare = expected(&Op::Cast(DType::F32), &expected(&op.with_epilogue(None)?, own)?)?;
        return expected(&Op::Formula(formula.clone()), &[&bare[..], extra].concat());
    }
    let (kernel, results) = prepared(op, values, |request| reference::prepare(request).unwrap())?;
    Some(execute(&*kernel, &mut Team::new(None), &Vec::from_iter(values.iter().map(Value::fenced)), &results, None))
}

/// The reference kernel's error, if it gives one.
pub fn failure(op: &Op, values: &[Value]) -> Option<Error> {
    let (kernel, results) = prepared(op, values, |request| reference::prepare(request).unwrap())?;
    let words = |length: usize| vec![0_u64; length.div_ceil(8)];
    let (mut scratch, mut result) = (words(kernel.scratch()), words(results[0].extent()));
    let inputs: Vec<_> = values.iter().map(|value| Bytes::of(&value.bytes)).collect();
    let outputs = [Bytes::of_mut(&mut result).part(0, results[0].extent())];
    // SAFETY: every range was just allocated for its layout.
    kernel.run(&unsafe { Call::new(&inputs, &outputs, Bytes::of_mut(&mut scratch), Crew::ALONE, 0) }).err()
}

/// Gives an operation an epilogue, and operands for it of any shapes that broadcast. Returns the factor on the
/// tolerance: an epilogue may cancel or clamp the largest sums, and leave their rounding error beside smaller results.
pub fn add_epilogue(draw: &mut Draw, op: &mut Op, values: &mut Vec<Value>, bare: &Value, formula: Formula) -> f64 {
    let shape = &bare.layout.shape[..];
    for _ in 1..formula.inputs() {
        let own = match draw.below(12) {
            0 => [&[2], shape].concat(),
            1 | 2 => draw.within(shape),
            3..7 => shape.to_vec(),
            _ => shape[shape.len().saturating_sub(1)..].to_vec(),
        };
        values.push(draw.floats(&own));
    }
    *op = op.with_epilogue(Some(formula)).unwrap();
    let largest = |value: &Value| value.numbers().into_iter().fold(1.0, |largest: f64, x| largest.max(x.abs()));
    4.0 * expected(op, values).map_or(1.0, |finished| (largest(bare) / largest(&finished[0])).max(1.0))
}

/// One machine for each tier that can run here.
pub fn machines(threads: usize, caches: [usize; 2]) -> impl Iterator<Item = Machine> {
    Tier::available().into_iter().chain([Tier::Emulated]).map(move |tier| Machine { tier, threads, caches })
}

pub fn tuned(
    machine: &Machine,
    team: &mut Team,
    op: &Op,
    values: &[Value],
    packing: Option<Packing>,
    in_place: bool,
) -> Vec<Value> {
    let (kernel, results) = prepared(op, values, |request| crate::prepare(machine, request, packing).unwrap()).unwrap();
    let mut inputs = Vec::from_iter(values.iter().map(Value::fenced));
    if let Some(packing) = packing {
        inputs[1] = Fenced::new(packing.bytes(), 64);
        packing.pack(&values[1].constant(), inputs[1].bytes()).unwrap();
        inputs[1].contents();
    }
    let in_place =
        (0..values.len()).find(|&input| in_place && kernel.works_in_place(input) && values[input].layout == results[0]);
    execute(&*kernel, team, &inputs, &results, in_place)
}

/// Holds every tier and packing to `tolerance`, as a share of the largest result, and to the same bits whatever the
/// threads, the caches and the reuse of an input's memory.
pub fn check(draw: &mut Draw, op: &Op, values: &[Value], tolerance: f64) {
    thread_local! {
        static POOL: Arc<rayon::ThreadPool> = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap());
    }
    let Some(wanted) = expected(op, values) else { return };
    let dtypes: Vec<_> = values.iter().map(|value| value.layout.dtype).collect();
    let strided: Vec<_> =
        (0..values.len()).map(|index| draw.scatter(&values[index], accepts(op, index, &dtypes))).collect();
    for (alone, shared) in machines(1, [32 << 10, 1 << 20]).zip(machines(3, [16 << 10, 16 << 10])) {
        let compact = values.get(1).and_then(|weights| Packing::choose(&alone, op, dtypes[0], &weights.constant()));
        let packings = [compact, compact.and_then(|packing| packing.enlarged(&alone, op))];
        for packing in [None].into_iter().chain(packings.into_iter().filter(Option::is_some)) {
            let operands = if packing.is_some() { values } else { &strided };
            let layouts: Vec<_> = operands.iter().map(|value| &value.layout).collect();
            let case = format!("{op:?} on {layouts:?}, at {:?} with {packing:?}", alone.tier);
            let got = tuned(&alone, &mut Team::new(None), op, operands, packing, false);
            let again = tuned(&shared, &mut Team::new(Some(POOL.with(Arc::clone))), op, operands, packing, true);
            for ((got, again), wanted) in got.iter().zip(&again).zip(&wanted) {
                let largest = wanted
                    .numbers()
                    .into_iter()
                    .filter(|value| value.is_finite())
                    .fold(1.0, |largest, value| value.abs().max(largest));
                for (index, ((got, again), wanted)) in
                    got.numbers().into_iter().zip(again.numbers()).zip(wanted.numbers()).enumerate()
                {
                    let same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
                    assert!(
                        same(got, wanted) || (got - wanted).abs() <= tolerance * largest,
                        "element {index} is {got}, not {wanted}: {case}"
                    );
                    assert!(same(got, again), "element {index} is {got} alone, but {again} when shared: {case}");
                }
            }
        }
    }
}
