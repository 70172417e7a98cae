//! Runs a kernel on GPU 0, real or stand-in, and compares it with the reference kernel.

use std::sync::{LazyLock, Mutex};

use oarlock_device::{Device, Place};
use oarlock_ir::{DType, Op, Scalar};
use oarlock_kernels::{Bytes, Call, Crew, Error, Kernel, Layout, Queue};

use crate::support::{Draw, Value, expected, failure, prepared};
use crate::{FLAG_BYTES, Gpu, Handles, accepts, read_flag};

/// A GPU, with library handles for whichever tests run at once.
pub struct Rig {
    pub gpu: Gpu,
    idle: Mutex<Vec<Handles>>,
}

impl Rig {
    fn new(tf32: bool, change: fn(Gpu) -> Gpu) -> Self {
        let gpu = change(Gpu::new(&Device::open(Place::Cuda(0)).unwrap(), tf32).unwrap());
        Self { gpu, idle: Mutex::default() }
    }
}

pub static EXACT: LazyLock<Rig> = LazyLock::new(|| Rig::new(false, |gpu| gpu));
pub static WITHOUT_CUDNN: LazyLock<Rig> = LazyLock::new(|| Rig::new(false, Gpu::without_cudnn));
pub static TF32: LazyLock<Rig> = LazyLock::new(|| Rig::new(true, |gpu| gpu));

const TAG: u64 = 0xfeed_0000_beef;

/// How a kernel is run.
#[derive(Clone, Copy, Default)]
pub struct Way {
    pub as_graph: bool,
    pub in_place: Option<usize>,
    /// Whether tensors are aligned only for their elements.
    pub skewed: bool,
}

/// Every range lies between borders of NaN, so a stray read shows, and so does a stray write.
pub fn execute(
    rig: &Rig,
    kernel: &dyn Kernel,
    inputs: &[Value],
    results: &[Layout],
    way: Way,
) -> Result<Vec<Value>, Error> {
    let mut image = vec![0; FLAG_BYTES];
    let mut add = |contents: &[u8], length: usize, skew: usize| {
        image.resize(image.len().next_multiple_of(256) + 256 + skew, 0xff);
        let start = image.len();
        image.extend(contents);
        image.resize(start + length + 256, 0xff);
        start..start + length
    };
    let skew = |layout: &Layout| if way.skewed { layout.dtype.size() } else { 0 };
    let sources: Vec<_> =
        inputs.iter().map(|value| add(&value.bytes, value.bytes.len(), skew(&value.layout))).collect();
    let mut targets: Vec<_> = results.iter().map(|layout| add(&[], layout.extent(), skew(layout))).collect();
    let scratch = add(&[], kernel.scratch(), 64);
    if let Some(input) = way.in_place {
        targets[0] = sources[input].clone();
    }

    let device = &rig.gpu.device;
    let mut memory = device.allocate(image.len()).unwrap();
    let stream = device.create_stream().unwrap();
    let idle = rig.idle.lock().unwrap().pop();
    let base = memory.address();
    let handles = idle.unwrap_or_else(|| rig.gpu.handles().unwrap());
    let bytes = |range: &std::ops::Range<usize>| Bytes {
        start: std::ptr::with_exposed_provenance_mut(base + range.start),
        length: range.len(),
    };
    let [reads, writes] = [&sources, &targets].map(|ranges| ranges.iter().map(bytes).collect::<Vec<_>>());
    let target = Queue { stream: stream.as_raw(), libraries: &handles, flag: base, tag: TAG };
    // SAFETY: every range was just allocated for its layout, and outlives the download.
    let call = unsafe { Call::new(&reads, &writes, bytes(&scratch), Crew::ALONE, 0).on_device(&target) };
    let queue = || kernel.run(&call).map_err(Box::<dyn std::error::Error>::from);
    // As in an executor, a kernel has run once before it is captured.
    stream.upload(&image, &mut memory, 0).unwrap();
    queue().unwrap();
    let graph = way.as_graph.then(|| stream.capture(queue).unwrap());
    if let Some(graph) = &graph {
        stream.upload(&image, &mut memory, 0).unwrap();
        // SAFETY: its buffers are still alive.
        unsafe { stream.launch_graph(graph) }.unwrap();
    }
    let mut after = vec![0; image.len()];
    stream.download(&memory, 0, &mut after).unwrap();
    rig.idle.lock().unwrap().push(handles);

    for range in targets.iter().cloned().chain([0..FLAG_BYTES, scratch]) {
        image[range.clone()].copy_from_slice(&after[range]);
    }
    assert!(image == after, "a write went outside its range");
    if let Some((tag, error)) = read_flag(&after) {
        assert_eq!(tag, TAG);
        return Err(error);
    }
    let value = |(layout, range): (&Layout, _)| Value { layout: layout.clone(), bytes: Vec::from(&after[range]) };
    Ok(results.iter().zip(targets).map(value).collect())
}

/// `None` if the operands do not fit, or the result is empty.
pub fn prepare(rig: &Rig, op: &Op, values: &[Value]) -> Option<(Box<dyn Kernel>, Vec<Layout>)> {
    prepared(op, values, |request| rig.gpu.prepare(request).unwrap())
}

/// The largest difference between two tensors, as a share of the largest magnitude that is wanted, or of 1.
pub fn distance(got: &Value, wanted: &Value) -> f64 {
    if !wanted.layout.dtype.is_float() {
        return if got.bytes == wanted.bytes { 0.0 } else { f64::INFINITY };
    }
    let got = got.numbers();
    let wanted = wanted.numbers();
    let largest = wanted.iter().filter(|value| value.is_finite()).fold(1.0, |largest, value| value.abs().max(largest));
    let apart = |(a, b): (f64, f64)| match (a - b).abs() {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap / largest,
    };
    got.into_iter().zip(wanted).map(apart).fold(0.0, f64::max)
}

/// Holds a kernel, on any strides that it accepts, to the reference's error or to within `tolerance` of its results.
/// It must give the same bits from a graph and in place, and unless in TF32, at other addresses. Says whether it ran.
pub fn check_on(rig: &Rig, draw: &mut Draw, op: &Op, values: &[Value], tolerance: f64) -> bool {
    let dtypes: Vec<_> = values.iter().map(|value| value.layout.dtype).collect();
    let mut vary = |(index, value): (usize, &Value)| {
        if op.reads_as_size(index) || draw.flag() {
            value.clone()
        } else {
            draw.scatter(value, accepts(op, index, &dtypes))
        }
    };
    let operands: Vec<_> = values.iter().enumerate().map(&mut vary).collect();
    let Some((kernel, results)) = prepare(rig, op, &operands) else { return false };
    let case = format!("{op:?} on {:?}", operands.iter().map(|value| &value.layout).collect::<Vec<_>>());
    let skewed = draw.flag();
    let got = match execute(rig, &*kernel, &operands, &results, Way { skewed, ..Way::default() }) {
        Ok(got) => got,
        Err(error) => {
            assert_eq!(Some(error), failure(op, values), "{case}");
            return true;
        }
    };
    let fits = |layout: &Layout| layout.is_dense() && layout.count() == results[0].count();
    let in_place = (0..values.len()).find(|&input| kernel.works_in_place(input) && fits(&operands[input].layout));
    let way = Way { as_graph: true, in_place, skewed: skewed == rig.gpu.tf32 };
    let again = execute(rig, &*kernel, &operands, &results, way).unwrap();
    for ((got, again), wanted) in got.iter().zip(again).zip(expected(op, values).unwrap()) {
        let apart = distance(got, &wanted);
        let start = |value: &Value| value.numbers().into_iter().take(40).collect::<Vec<_>>();
        assert!(apart <= tolerance, "off by {apart:e}: {case}\n got {:?}\n not {:?}", start(got), start(&wanted));
        assert!(got.bytes == again.bytes || distance(got, &again) == 0.0, "a second run differs: {case}");
    }
    true
}

pub fn check(draw: &mut Draw, op: &Op, values: &[Value], tolerance: f64) -> bool {
    check_on(&EXACT, draw, op, values, tolerance)
}

pub fn filled(dtype: DType, shape: &[usize], mut element: impl FnMut() -> Scalar) -> Value {
    let layout = Layout::dense(dtype, shape);
    let mut bytes = vec![0; layout.extent()];
    bytes.chunks_exact_mut(dtype.size()).for_each(|bytes| dtype.write(element(), bytes));
    Value { layout, bytes }
}

/// Floats from -2 to 2, or integers that are either all small or of any size.
pub fn tensor(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Value {
    if dtype.is_float() {
        filled(dtype, shape, || Scalar::Float(draw.below(4001) as f64 / 1000.0 - 2.0))
    } else if draw.flag() {
        filled(dtype, shape, || Scalar::Int(draw.pick(&[-1, 0, 1, 1, 2, 3, -3, 7, 64])))
    } else {
        draw.tensor(dtype, shape)
    }
}
