//! The pointers that C passes, as types with which the table's functions are safe code.
//!
//! Each is laid out as one pointer, and has no constructor: the only way to come by one is as an argument from C. So each
//! is as the header asks of that argument, or else null, which is an error status. A [`List`] must be used with the [`Count`]
//! that the header pairs it with.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::slice;

use crate::status::{Result, Status};

#[cold]
pub fn null(what: &str) -> Status {
    Status::invalid(format!("the pointer to {what} is null"))
}

#[cold]
fn null_object(type_name: &str) -> Status {
    null(&format!("the {}", type_name.rsplit("::").next().unwrap_or(type_name)))
}

/// A `const T*`.
#[repr(transparent)]
pub struct In<'a, T>(Option<&'a T>);

impl<'a, T> In<'a, T> {
    pub fn get(&self) -> Result<&'a T> {
        self.0.ok_or_else(|| null_object(std::any::type_name::<T>()))
    }

    /// For an argument that may be null.
    pub fn optional(&self) -> Option<&'a T> {
        self.0
    }
}

/// A `T*` whose object is changed.
#[repr(transparent)]
pub struct Mut<'a, T>(Option<&'a mut T>);

impl<'a, T> Mut<'a, T> {
    pub fn get(self) -> Result<&'a mut T> {
        self.0.ok_or_else(|| null_object(std::any::type_name::<T>()))
    }
}

/// A `T*` to which a result is written.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    /// Fails if it is null. Ask before making a result that dropping would not free.
    pub fn check(&self) -> Result<()> {
        if self.0.is_none() { Err(null("a result")) } else { Ok(()) }
    }

    pub fn write(self, result: T) -> Result<()> {
        self.0.ok_or_else(|| null("a result"))?.write(result);
        Ok(())
    }
}

/// A `T**` to which a new object is written, which the caller will release.
pub type New<'a, T> = Out<'a, Box<T>>;

impl<T> New<'_, T> {
    pub fn give(self, object: T) -> Result<()> {
        self.write(Box::new(object))
    }
}

/// A `const char*` that ends with a NUL.
#[repr(transparent)]
pub struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    pub fn c_str(&self) -> Result<&'a CStr> {
        if self.0.is_null() {
            return Err(null("a string"));
        }
        // SAFETY: it is not null, so the header makes it a string with a NUL that outlives the call.
        Ok(unsafe { CStr::from_ptr(self.0) })
    }

    pub fn get(&self) -> Result<&'a str> {
        let text = self.c_str()?;
        text.to_str().map_err(|_| Status::invalid(format!("{text:?} is not UTF-8")))
    }
}

/// A `const ORTCHAR_T*` that ends with a NUL. Its characters are UTF-16 on Windows, and bytes elsewhere.
#[repr(transparent)]
pub struct PathText<'a>(Text<'a>);

impl PathText<'_> {
    #[cfg(unix)]
    pub fn path(&self) -> Result<PathBuf> {
        use std::os::unix::ffi::OsStrExt;
        Ok(std::ffi::OsStr::from_bytes(self.0.c_str()?.to_bytes()).into())
    }

    #[cfg(windows)]
    pub fn path(&self) -> Result<PathBuf> {
        use std::os::windows::ffi::OsStringExt;
        let start = self.0.0.cast::<u16>();
        if start.is_null() {
            return Err(null("a string"));
        }
        // SAFETY: it is not null, so the header makes it a string of wide characters with a NUL.
        let characters = unsafe { slice::from_raw_parts(start, libc::wcslen(start)) };
        Ok(std::ffi::OsString::from_wide(characters).into())
    }
}

/// A copy of some text for C, which stops at any NUL.
pub fn c_string(text: impl AsRef<[u8]>) -> CString {
    let start = text.as_ref().split(|&byte| byte == 0).next().unwrap_or_default();
    CString::new(start).unwrap_or_default()
}

/// The `size_t` that says how long a [`List`] or a [`Room`] is.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Count(usize);

impl Count {
    pub fn get(self) -> usize {
        self.0
    }

    /// Refuses an array that no program could have.
    fn check<T>(self, start: *const T) -> Result<()> {
        if start.is_null() {
            return Err(null("an array"));
        }
        if !start.is_aligned() || self.0 > isize::MAX as usize / size_of::<T>() {
            return Err(Status::invalid(format!("there can be no array of {} elements at {start:?}", self.0)));
        }
        Ok(())
    }
}

/// A `const T*` to an array, which may be null if that is empty.
#[repr(transparent)]
pub struct List<'a, T>(*const T, PhantomData<&'a [T]>);

impl<'a, T> List<'a, T> {
    pub fn get(&self, count: Count) -> Result<&'a [T]> {
        if count.0 == 0 {
            return Ok(&[]);
        }
        count.check(self.0)?;
        // SAFETY: it is aligned and not null, and the caller has said that it has so many elements.
        Ok(unsafe { slice::from_raw_parts(self.0, count.0) })
    }
}

/// A `T*` to an array that is to be filled, which may be null if that is empty.
#[repr(transparent)]
pub struct Room<'a, T>(*mut MaybeUninit<T>, PhantomData<&'a mut [T]>);

impl<T> Room<'_, T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Writes as many of the items as there is room for.
    pub fn fill(self, count: Count, items: impl IntoIterator<Item = T>) -> Result<()> {
        if count.0 == 0 {
            return Ok(());
        }
        count.check(self.0)?;
        // SAFETY: it is aligned and not null, and the caller has said that it has room for so many elements.
        let places = unsafe { slice::from_raw_parts_mut(self.0, count.0) };
        for (place, item) in places.iter_mut().zip(items) {
            place.write(item);
        }
        Ok(())
    }
}

/// A `size_t*` that holds the length of a [`Room`], and is then given the length that is needed.
#[repr(transparent)]
pub struct Capacity<'a>(Option<&'a mut usize>);

impl Capacity<'_> {
    /// Gives what it held.
    pub fn replace(self, needed: usize) -> Result<Count> {
        Ok(Count(std::mem::replace(self.0.ok_or_else(|| null("a size"))?, needed)))
    }
}

/// A `void*` that belongs to a callback, and is only ever passed back to that.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct UserData(*mut std::ffi::c_void);

// SAFETY: the header says that callbacks are called on any thread, and nothing here reads through the pointer.
unsafe impl Send for UserData {}
// SAFETY: sharing it only lets its address be copied.
unsafe impl Sync for UserData {}
