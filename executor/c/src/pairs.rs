//! `OrtKeyValuePairs`.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use crate::pointers::{In, Mut, New, Out, Text, c_string};
use crate::status::guarded;

#[derive(Default)]
pub struct KeyValuePairs {
    entries: BTreeMap<CString, CString>,
    /// The addresses of the entries' keys, in their order, for C to read as an array.
    keys: Vec<usize>,
    /// The addresses of the entries' values, in the same order.
    values: Vec<usize>,
}

impl KeyValuePairs {
    pub const fn new() -> Self {
        Self { entries: BTreeMap::new(), keys: Vec::new(), values: Vec::new() }
    }

    pub fn of<'a>(entries: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let mut pairs = Self::new();
        pairs.entries = entries.map(|(key, value)| (c_string(key), c_string(value))).collect();
        pairs.list_addresses();
        pairs
    }

    pub fn insert(&mut self, key: &CStr, value: &CStr) {
        self.entries.insert(key.into(), value.into());
        self.list_addresses();
    }

    /// Null if there is no such key.
    pub fn value_of(&self, key: &CStr) -> *const c_char {
        self.entries.get(key).map_or(ptr::null(), |value| value.as_ptr())
    }

    fn list_addresses(&mut self) {
        self.keys = self.entries.keys().map(|key| key.as_ptr().expose_provenance()).collect();
        self.values = self.entries.values().map(|value| value.as_ptr().expose_provenance()).collect();
    }
}

pub extern "C" fn CreateKeyValuePairs(out: New<KeyValuePairs>) {
    guarded(|| out.give(KeyValuePairs::new()));
}

/// An empty key is ignored.
pub extern "C" fn AddKeyValuePair(pairs: Mut<KeyValuePairs>, key: Text, value: Text) {
    guarded(|| {
        if !key.c_str()?.is_empty() {
            pairs.get()?.insert(key.c_str()?, value.c_str()?);
        }
        Ok(())
    });
}

pub extern "C" fn GetKeyValue(pairs: In<KeyValuePairs>, key: Text) -> *const c_char {
    match (pairs.optional(), key.c_str()) {
        (Some(pairs), Ok(key)) => pairs.value_of(key),
        _ => ptr::null(),
    }
}

pub extern "C" fn GetKeyValuePairs(
    pairs: In<KeyValuePairs>,
    keys: Out<*const usize>,
    values: Out<*const usize>,
    count: Out<usize>,
) {
    guarded(|| {
        let pairs = pairs.get()?;
        keys.write(pairs.keys.as_ptr())?;
        values.write(pairs.values.as_ptr())?;
        count.write(pairs.entries.len())
    });
}

pub extern "C" fn RemoveKeyValuePair(pairs: Mut<KeyValuePairs>, key: Text) {
    guarded(|| {
        let pairs = pairs.get()?;
        pairs.entries.remove(key.c_str()?);
        pairs.list_addresses();
        Ok(())
    });
}
