//! What the calls of NVIDIA's libraries share.

use oarlock_kernels::Error;

/// Calls a function of the `sys` module in scope, and names it if it fails. The caller supplies `unsafe`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let status = sys::$function($($argument),*);
        status.result().map_err(|_| oarlock_kernels::Error(format!("{} gave {status:?}", stringify!($function))))
    }};
}
pub(crate) use call;

/// Loads the library of the `sys` module in scope, and says whether it is installed. cudarc answers a missing function
/// with a panic, so this looks for all that will be called.
macro_rules! load {
    ($name:literal: $($function:ident)*) => {{
        // SAFETY: NVIDIA's libraries can be loaded at any time, and no symbol is used.
        let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
        // SAFETY: the symbol is only looked for, and is never called as this type.
        let lacks = |name: &&str| library.is_some_and(|library| unsafe { library.get::<*const ()>(*name) }.is_err());
        match [$(stringify!($function)),*].into_iter().find(lacks) {
            Some(function) => Err(oarlock_kernels::Error(format!("the installed {} is too old: it lacks {function}", $name))),
            None => Ok(library.is_some()),
        }
    }};
}
pub(crate) use load;

pub fn not_installed(name: &str, file: &str) -> Error {
    Error(format!("{name} ({file}) is not installed, or its folder is not on the loader's path (LD_LIBRARY_PATH)"))
}

/// Something that a library made, and its function that destroys it.
pub struct Owned<T, Status>(pub *mut T, unsafe fn(*mut T) -> Status);

// SAFETY: no library ties its objects to a thread.
unsafe impl<T, Status> Send for Owned<T, Status> {}
// SAFETY: this only shares the pointer. Each call says why it may use it.
unsafe impl<T, Status> Sync for Owned<T, Status> {}

impl<T, Status> Owned<T, Status> {
    /// # Safety
    /// If `create` succeeds, it must have written a pointer that `destroy` takes.
    pub unsafe fn new(
        create: impl FnOnce(*mut *mut T) -> Result<(), Error>,
        destroy: unsafe fn(*mut T) -> Status,
    ) -> Result<Self, Error> {
        let mut pointer = std::ptr::null_mut();
        create(&raw mut pointer)?;
        Ok(Self(pointer, destroy))
    }
}

impl<T, Status> Drop for Owned<T, Status> {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller vouches for it, and it happens once.
        unsafe { self.1(self.0) };
    }
}

/// What the libraries want a workspace to be aligned to.
const WORKSPACE_ALIGNMENT: usize = 256;

/// The scratch space that holds an aligned workspace of this size.
pub fn workspace_room(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { bytes + WORKSPACE_ALIGNMENT }
}

/// The workspace within its room.
pub fn workspace(room: usize, bytes: usize) -> *mut std::ffi::c_void {
    std::ptr::with_exposed_provenance_mut(if bytes == 0 { 0 } else { room.next_multiple_of(WORKSPACE_ALIGNMENT) })
}
