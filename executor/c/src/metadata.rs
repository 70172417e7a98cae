//! `OrtModelMetadata`, which is a copy of the executor's.

use std::collections::BTreeSet;
use std::ffi::c_char;
use std::ptr;

use oarlock_executor::Metadata;
use oarlock_executor::onnxruntime::NO_MODEL_VERSION;

use crate::allocators::Allocator;
use crate::pointers::{In, New, Out, Text};
use crate::sessions::Session;
use crate::status::{Outcome, guarded};

type OutText<'a> = Out<'a, *mut c_char>;

pub extern "C" fn SessionGetModelMetadata(session: In<Session>, out: New<Metadata>) -> Outcome {
    guarded(|| out.give(session.get()?.interface.metadata().clone()))
}

pub extern "C" fn ModelMetadataGetProducerName(metadata: In<Metadata>, allocator: Allocator, out: OutText) -> Outcome {
    guarded(|| allocator.give_text(&metadata.get()?.producer, out))
}

pub extern "C" fn ModelMetadataGetGraphName(metadata: In<Metadata>, allocator: Allocator, out: OutText) -> Outcome {
    guarded(|| allocator.give_text(&metadata.get()?.graph_name, out))
}

pub extern "C" fn ModelMetadataGetDomain(metadata: In<Metadata>, allocator: Allocator, out: OutText) -> Outcome {
    guarded(|| allocator.give_text(&metadata.get()?.domain, out))
}

pub extern "C" fn ModelMetadataGetDescription(metadata: In<Metadata>, allocator: Allocator, out: OutText) -> Outcome {
    guarded(|| allocator.give_text(&metadata.get()?.documentation, out))
}

pub extern "C" fn ModelMetadataGetGraphDescription(
    metadata: In<Metadata>,
    allocator: Allocator,
    out: OutText,
) -> Outcome {
    guarded(|| allocator.give_text(&metadata.get()?.graph_documentation, out))
}

pub extern "C" fn ModelMetadataGetVersion(metadata: In<Metadata>, out: Out<i64>) -> Outcome {
    guarded(|| out.write(metadata.get()?.version.unwrap_or(NO_MODEL_VERSION)))
}

/// A key that is not there gives null, and is no failure.
pub extern "C" fn ModelMetadataLookupCustomMetadataMap(
    metadata: In<Metadata>,
    allocator: Allocator,
    key: Text,
    out: OutText,
) -> Outcome {
    guarded(|| match metadata.get()?.property(key.get()?) {
        Some(value) => allocator.give_text(value, out),
        None => out.write(ptr::null_mut()),
    })
}

pub extern "C" fn ModelMetadataGetCustomMetadataMapKeys(
    metadata: In<Metadata>,
    allocator: Allocator,
    out: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> Outcome {
    guarded(|| {
        out.check()?;
        let keys: BTreeSet<&str> = metadata.get()?.properties.iter().map(|(key, _)| key.as_str()).collect();
        count.write(keys.len() as i64)?;
        out.write(allocator.hand_over_texts(keys)?)
    })
}
