//! Products of matrices of 16-bit or 32-bit floats by cuBLASLt, with sums in `f32`.
//!
//! Its matrices are column-major, so it sees each of ours transposed, and is asked for `b * a`.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cublasLtEpilogue_t, cublasLtReductionScheme_t, cublasStatus_t};
use oarlock_ir::DType;
use oarlock_kernels::{Call, Error};

use crate::library::{Owned, call, invoke, owned, workspace, workspace_room};
use crate::plan::{Address, Aligned, LIBRARY_ALIGNMENT, Plan, Step, Tensor};
use crate::search::{Library, Platform};
use crate::{Launch, map};

/// What NVIDIA recommends for Hopper. A product gets only what its algorithm asks for.
const MOST_WORKSPACE: u64 = 32 << 20;

/// The most products in one call. A batch is a grid's third axis, which has no more blocks.
pub const MOST_BATCH: usize = 65_535;

/// Sets an attribute to a value, which must have the type that cublasLt.h gives for it.
macro_rules! set {
    ($function:ident($object:expr, $attribute:ident, $value:expr)) => {{
        let value = $value;
        call!($function($object, $attribute, (&raw const value).cast(), size_of_val(&value)))
    }};
}

pub static LIBRARY: Library = Library {
    title: "cuBLASLt",
    file: |major| if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") },
    companions: None,
    functions: "cublasLtCreate cublasLtDestroy cublasLtMatmul cublasLtMatmulAlgoGetHeuristic
        cublasLtMatmulDescCreate cublasLtMatmulDescSetAttribute cublasLtMatmulDescDestroy
        cublasLtMatrixLayoutCreate cublasLtMatrixLayoutSetAttribute cublasLtMatrixLayoutDestroy
        cublasLtMatmulPreferenceCreate cublasLtMatmulPreferenceSetAttribute cublasLtMatmulPreferenceDestroy",
    loaded: OnceLock::new(),
};

pub fn load(platform: Platform) -> Result<(), Error> {
    if LIBRARY.load(platform.versions())? { Ok(()) } else { Err(platform.missing(&LIBRARY)) }
}

pub struct Handle(Owned<sys::cublasLtContext, cublasStatus_t>);

impl Handle {
    /// The library must be loaded, and the context current.
    pub fn new() -> Result<Self, Error> {
        // SAFETY: the two functions belong together.
        unsafe { owned!(cublasLtCreate(), cublasLtDestroy).map(Self) }
    }
}

/// What is added to a product.
#[derive(Default)]
pub struct Addends {
    /// One element for each column. It is rounded to the product's type.
    pub bias: Option<Tensor>,
    /// Of the product's type and layout.
    pub residual: Option<Address>,
}

/// For a batch of matrices that cuBLASLt can read: whether it is column-major, and the leading dimension.
pub fn storage(matrices: &Tensor) -> Option<(bool, usize)> {
    let [rows, columns] = [1, 2].map(|axis| (matrices.shape[axis], matrices.strides[axis]));
    let leading = |(count, distance): (usize, usize), (length, step): (usize, usize)| {
        let distance = if count == 1 { length } else { distance };
        ((step == 1 || length == 1) && distance >= length).then_some(distance)
    };
    leading(rows, columns).map(|distance| (false, distance)).or_else(|| Some((true, leading(columns, rows)?)))
}

type Description = Owned<sys::cublasLtMatmulDescOpaque_t, cublasStatus_t>;
type Matrices = Owned<sys::cublasLtMatrixLayoutOpaque_t, cublasStatus_t>;

/// A layout, and whether it is transposed. `None` if cuBLASLt cannot read it.
fn describe(matrices: &Tensor) -> Result<Option<(Matrices, bool)>, Error> {
    let fits = |size: usize| (1..=i32::MAX as usize).contains(&size);
    let Some((transposed, leading)) = storage(matrices).filter(|&(_, leading)| fits(leading)) else { return Ok(None) };
    let [count, rows, columns] = [0, 1, 2].map(|axis| matrices.shape[axis]);
    if ![count, rows, columns].into_iter().all(fits) {
        return Ok(None);
    }
    let element = match matrices.dtype {
        DType::F32 => CUDA_R_32F,
        DType::F16 => CUDA_R_16F,
        DType::BF16 => CUDA_R_16BF,
        _ => return Ok(None),
    };
    let height = if transposed { rows } else { columns } as u64;
    let width = if transposed { columns } else { rows } as u64;
    // SAFETY: the two functions belong together, and the attributes have their documented types.
    unsafe {
        let layout =
            owned!(cublasLtMatrixLayoutCreate(element, height, width, leading as i64), cublasLtMatrixLayoutDestroy)?;
        if count > 1 {
            let distance = matrices.strides[0] as i64;
            set!(cublasLtMatrixLayoutSetAttribute(layout.0, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count as i32))?;
            set!(cublasLtMatrixLayoutSetAttribute(layout.0, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, distance))?;
        }
        Ok(Some((layout, transposed)))
    }
}

struct Product {
    /// Each run writes its bias's address here.
    description: Mutex<Description>,
    /// Those of cuBLASLt's A, B and D. Its C is laid out as D.
    layouts: [Matrices; 3],
    addresses: [Address; 3],
    bias: Option<Aligned>,
    residual: Option<Address>,
    /// Each with the alignment that it needs, the strictest first.
    algorithms: Vec<(usize, sys::cublasLtMatmulHeuristicResult_t)>,
    room: Address,
}

/// Adds the product of two batches of matrices of one type to a plan, unless cuBLASLt has no algorithm for it.
pub fn multiply(plan: &mut Plan<'_>, a: &Tensor, b: &Tensor, addends: &Addends, y: &Tensor) -> Result<bool, Error> {
    if y.dtype != a.dtype && y.dtype != DType::F32 {
        return Ok(false);
    }
    let Some((first, first_transposed)) = describe(b)? else { return Ok(false) };
    let Some((second, second_transposed)) = describe(a)? else { return Ok(false) };
    let Some((result, _)) = describe(y)? else { return Ok(false) };
    let tf32 = plan.gpu.tf32 && a.dtype == DType::F32;
    let compute =
        if tf32 { cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32 } else { cublasComputeType_t::CUBLAS_COMPUTE_32F };
    // SAFETY: the two functions belong together, and the attributes have their documented types. CUBLAS_OP_T is 1.
    let description = unsafe {
        let made = owned!(cublasLtMatmulDescCreate(compute, CUDA_R_32F), cublasLtMatmulDescDestroy)?;
        set!(cublasLtMatmulDescSetAttribute(made.0, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(first_transposed)))?;
        set!(cublasLtMatmulDescSetAttribute(made.0, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(second_transposed)))?;
        if addends.bias.is_some() {
            let epilogue = cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
            set!(cublasLtMatmulDescSetAttribute(made.0, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue))?;
            // In case the heuristic looks at the address, it is one with no more alignment than a run promises.
            set_bias(&made, 256 + LIBRARY_ALIGNMENT)?;
        }
        made
    };

    // In true `f32`, one algorithm serves at any address. Tensor cores need 16 bytes, which only a view that starts in
    // the middle of its buffer can lack, so such a view gets the same algorithm on every run too.
    let layouts = [first, second, result];
    let mut algorithms = Vec::new();
    let handles = plan.gpu.handles()?;
    let element = a.dtype.size();
    let for_tensor_cores = (tf32 || a.dtype.is_half()).then_some(LIBRARY_ALIGNMENT);
    for alignment in for_tensor_cores.into_iter().chain([element]) {
        let chosen = choose(handles.blas(), &description, &layouts, alignment, y.dtype)?;
        algorithms.extend(chosen.map(|one| (alignment, one)));
    }
    if algorithms.last().is_none_or(|&(alignment, _)| alignment != element) {
        return Ok(false);
    }
    let bytes = algorithms.iter().map(|(_, algorithm)| algorithm.workspaceSize).max().unwrap_or(0);
    let room = plan.temporary(DType::U8, &[workspace_room(bytes)])?.address;
    let mut bias = None;
    if let Some(given) = &addends.bias {
        let typed = if given.dtype == y.dtype { given.clone() } else { map::convert(plan, given, y.dtype)? };
        bias = Some(Aligned::new(plan, &typed)?);
    }
    let description = Mutex::new(description);
    let addresses = [b.address, a.address, y.address];
    plan.push(Product { description, layouts, addresses, bias, residual: addends.residual, algorithms, room });
    Ok(true)
}

fn set_bias(description: &Description, address: usize) -> Result<(), Error> {
    // SAFETY: the attribute is a pointer, which is only stored.
    unsafe { set!(cublasLtMatmulDescSetAttribute(description.0, CUBLASLT_MATMUL_DESC_BIAS_POINTER, address)) }
}

/// The heuristic's first choice. Nothing is timed, so it is the same on every run.
fn choose(
    handle: &Handle,
    description: &Description,
    layouts: &[Matrices; 3],
    alignment: usize,
    result: DType,
) -> Result<Option<sys::cublasLtMatmulHeuristicResult_t>, Error> {
    use cublasLtReductionScheme_t::{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_INPLACE};
    // Both of these add the parts of a split sum in a fixed order. The second adds them in the result's type.
    let mut schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    if result == DType::F32 {
        schemes |= CUBLASLT_REDUCTION_SCHEME_INPLACE as u32;
    }
    let of_result = alignment.max(result.size());
    let [a, b, d] = layouts.each_ref().map(|layout| layout.0);
    // SAFETY: every object is live, the attributes have their documented types, and a result may be all zeros.
    unsafe {
        let wish = owned!(cublasLtMatmulPreferenceCreate(), cublasLtMatmulPreferenceDestroy)?;
        set!(cublasLtMatmulPreferenceSetAttribute(wish.0, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE))?;
        set!(cublasLtMatmulPreferenceSetAttribute(wish.0, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes))?;
        for (matrix, bytes) in [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, of_result),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, of_result),
        ] {
            set!(cublasLtMatmulPreferenceSetAttribute(wish.0, matrix, bytes as u32))?;
        }
        let mut best: sys::cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
        let mut found = 0;
        match invoke!(cublasLtMatmulAlgoGetHeuristic(
            handle.0.0,
            description.0,
            a,
            b,
            d,
            d,
            wish.0,
            1,
            &mut best,
            &mut found,
        )) {
            cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok((found > 0 && best.state.result().is_ok()).then_some(best)),
            // It is reported to call a matrix with one row or column invalid.
            cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED | cublasStatus_t::CUBLAS_STATUS_INVALID_VALUE => Ok(None),
            failure => Err(Error(format!("cublasLtMatmulAlgoGetHeuristic gave {failure:?}"))),
        }
    }
}

impl Step for Product {
    unsafe fn queue(&self, call: &Call<'_>, launch: &Launch<'_>) -> Result<(), Error> {
        let [a, b, d] = self.addresses.map(|address| address.in_call(call));
        // SAFETY: the context is current, and the call is for the plan that holds this step.
        let bias = self.bias.as_ref().map(|bias| unsafe { bias.in_call(call, launch) }).transpose()?;
        let residual = self.residual.map(|residual| residual.in_call(call));
        let c = residual.unwrap_or(d);
        let alpha = 1.0_f32;
        let beta = f32::from(residual.is_some());
        let all = a | b | c | d;
        let Some((_, chosen)) = self.algorithms.iter().find(|&&(alignment, _)| all.is_multiple_of(alignment)) else {
            return Err(Error("a matrix is not aligned for its elements".into()));
        };
        let description = self.description.lock().unwrap_or_else(PoisonError::into_inner);
        bias.map_or(Ok(()), |bias| set_bias(&description, bias))?;
        let [a_layout, b_layout, d_layout] = self.layouts.each_ref().map(|layout| layout.0);
        // SAFETY: our caller vouches for the memory. The description is read before the call returns.
        unsafe {
            call!(cublasLtMatmul(
                launch.handles.blas().0.0,
                description.0,
                (&raw const alpha).cast(),
                pointer::<c_void>(a),
                a_layout,
                pointer::<c_void>(b),
                b_layout,
                (&raw const beta).cast(),
                pointer::<c_void>(c),
                d_layout,
                pointer(d),
                d_layout,
                &chosen.algo,
                workspace(self.room.in_call(call), chosen.workspaceSize),
                chosen.workspaceSize,
                pointer(launch.stream),
            ))
        }
    }
}
