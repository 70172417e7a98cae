//! What the calls of NVIDIA's libraries share.
//!
//! cudarc gives their types. It would load them by their bare names first, so that any toolkit's copy could win over the one
//! that fits the driver. So only the driver is reached through it, and the others through a [`Library`](crate::search::Library).

use oarlock_kernels::Error;

/// The type of one of cudarc's wrappers, and that of the C function behind it.
pub trait Wrapper {
    type Foreign: Copy;
}

macro_rules! wrappers {
    () => {
        impl<Status> Wrapper for unsafe fn() -> Status {
            type Foreign = unsafe extern "C" fn() -> Status;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<Status, $first, $($rest),*> Wrapper for unsafe fn($first, $($rest),*) -> Status {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> Status;
        }
        wrappers!($($rest)*);
    };
}
wrappers!(A B C D E F G H I J K L M N O P);

/// Stands for the type of an argument.
macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}
pub(crate) use inferred;

/// Calls a function of the `LIBRARY` in scope, as the `sys` module in scope declares it. The caller supplies `unsafe`.
macro_rules! invoke {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let wrapper: unsafe fn($(crate::library::inferred!($argument)),*) -> _ = sys::$function;
        LIBRARY.function(wrapper, concat!(stringify!($function), "\0"))($($argument),*)
    }};
}
pub(crate) use invoke;

/// Turns the status of a function into a result that names it.
macro_rules! checked {
    ($function:ident, $status:expr) => {{
        let status = $status;
        status.result().map_err(|_| oarlock_kernels::Error(format!("{} gave {status:?}", stringify!($function))))
    }};
}
pub(crate) use checked;

/// [Invokes](invoke) a function, and names it if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::library::checked!($function, crate::library::invoke!($function($($argument),*)))
    };
}
pub(crate) use call;

/// Calls a function of the driver, and names it if it fails. The caller supplies `unsafe`.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::library::checked!($function, cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use driver;

/// Makes an [`Owned`] by two functions of the `LIBRARY` in scope. The first takes where to put it, and then the arguments.
macro_rules! owned {
    ($create:ident($($argument:expr),*), $destroy:ident) => {
        crate::library::Owned::new(
            |new| crate::library::call!($create(new, $($argument),*)),
            |made| crate::library::invoke!($destroy(made)),
        )
    };
}
pub(crate) use owned;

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
