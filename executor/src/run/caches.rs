//! The caches that a run holds of its scope, and how it gets the right to append to them.
//!
//! A run appends to a cache where it lies if no one else can see the rows that it writes. Otherwise it makes a copy, which
//! becomes the variable when the run commits. Rows past the variable's length are not part of it yet, so writing those needs no
//! undoing. A model that keeps a cache of a fixed size writes rows within that length. The run then saves them first, keeps
//! readers of the scope waiting, and puts them back if it fails.
//!
//! A cache that has outgrown its buffer moves to a larger one at once, in the scope too. That changes no element, so it stands
//! even if the run fails, and only one cache at a time takes its memory twice.

#![allow(unsafe_code)]

use std::ops::Range;

use index_vec::IndexVec;
use oarlock_device::{Device, Stream};
use oarlock_ir::Type;
use oarlock_kernels::Bytes;

use super::memory::Shortage;
use super::{FrameValue, Run};
use crate::Error;
use crate::base::error::MemoryUse;
use crate::compile::{Appends, Cache, CacheId};
use crate::front::scope::{Variable, Writer};
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::memory::{CacheLayout, Prefix, Rows, readable, writable};

/// What a run has of one cache.
#[derive(Default)]
struct OpenCache {
    /// The scope's rows, and later those of the append's result.
    prefix: Option<Prefix>,
    /// Whether the run's own scope has the same prefix as its variable.
    is_variable: bool,
}

/// Rows that a run writes over, as they were.
#[derive(Default)]
struct Saved {
    /// Where each run of them belongs. Their bytes follow one another in `contents`.
    places: Vec<Bytes>,
    contents: Vec<u8>,
}

/// The caches of one run. Dropping it puts back whatever the run has overwritten, unless that is [kept](Self::keep_changes).
pub(crate) struct OpenCaches<'a> {
    pub(super) appends: &'a Appends,
    writer: Option<&'a Writer<'a>>,
    /// It is empty if the run appends to none of its scope's memory.
    caches: IndexVec<CacheId, OpenCache>,
    saved: Saved,
    stream: &'a Stream,
}

impl<'a> OpenCaches<'a> {
    /// The run appends in the memory of a scope only if it has that scope's `writer`.
    pub fn new(appends: &'a Appends, writer: Option<&'a Writer<'a>>, stream: &'a Stream) -> Self {
        let mut caches = IndexVec::new();
        if writer.is_some() && appends.caches.iter().any(|cache| cache.variable.is_some()) {
            caches.resize_with(appends.caches.len(), OpenCache::default);
        }
        Self { appends, writer, caches, saved: Saved::default(), stream }
    }

    /// Whether any value of the run may be the first rows of a cache.
    pub(super) fn are_in_scope(&self) -> bool {
        !self.caches.is_empty()
    }

    /// Whether the result of this cache's append lies in memory that the scope will keep.
    pub(super) fn is_in_scope(&self, cache: CacheId) -> bool {
        self.are_in_scope() && self.appends.caches[cache].variable.is_some()
    }

    /// The value of an input that a scope has as a cache. `is_own` says whether that is the run's own scope.
    pub fn admit(&mut self, input: usize, prefix: Prefix, is_own: bool) -> Result<FrameValue, Error> {
        if let Some(cache) = self.appends.cache_of_input(input)
            && self.is_in_scope(cache)
            && self.appends.caches[cache].axis == prefix.layout().axis
            && prefix.device() == self.stream.device()
        {
            let shaped = Shaped { dtype: prefix.layout().dtype, shape: prefix.shape() };
            self.caches[cache] = OpenCache { prefix: Some(prefix), is_variable: is_own };
            return Ok(FrameValue::of_cache(shaped, cache));
        }
        Ok(FrameValue::of_tensor(Variable::Cache(prefix).to_tensor()?))
    }

    /// How many rows a cache's memory has room for now.
    pub(super) fn capacity(&self, cache: CacheId) -> usize {
        self.caches[cache].prefix.as_ref().map_or(0, |prefix| prefix.layout().capacity())
    }

    /// The rows of a cache that some value is the first of.
    pub(super) fn prefix(&self, cache: CacheId) -> &Prefix {
        self.caches[cache].prefix.as_ref().expect("a cache that a value is in has rows")
    }

    /// Just the rows of a value, if that is in a cache.
    pub fn prefix_of(&self, value: &FrameValue) -> Option<Prefix> {
        let prefix = self.prefix(value.cache()?);
        Some(prefix.truncated(value.shaped.shape[prefix.layout().axis]))
    }

    /// Says that the run will commit, so nothing is to be put back.
    pub fn keep_changes(&mut self) {
        self.saved.places.clear();
    }

    /// Takes the right to write a cache in place from `first_row` on, and to make it `length` rows long, if it can.
    fn claim(&mut self, cache: CacheId, first_row: usize, length: usize) -> bool {
        let OpenCache { prefix: Some(prefix), is_variable } = &mut self.caches[cache] else { return false };
        // To a device, a kernel writes all of its result. So there no one else may read any of it meanwhile.
        let first_row = if prefix.device().is_host() { first_row } else { 0 };
        if first_row >= prefix.length() {
            return prefix.claim(first_row, length, 0);
        }
        /// The run's own prefix, and that of the variable which it will replace.
        const OWN_PREFIXES: usize = 2;
        let writer = self.writer.expect("a run that has caches writes its scope");
        *is_variable && writer.begin_overwriting(|| prefix.claim(first_row, length, OWN_PREFIXES))
    }

    /// Keeps a copy of some rows of a cache, in each of these series.
    pub(super) fn save(&mut self, cache: CacheId, series: Range<usize>, rows: Range<usize>) -> Result<(), Error> {
        let OpenCache { prefix: Some(prefix), is_variable: true } = &self.caches[cache] else { return Ok(()) };
        let Saved { places, contents } = &mut self.saved;
        let all = prefix.rows();
        for place in series.map(|series| all.part(series, rows.clone())) {
            let start = contents.len();
            contents.resize(start + place.length, 0);
            // SAFETY: the run has claimed these rows, and none of its kernels has been given them yet.
            self.stream.transfer(unsafe { readable(all.device, place) }, &mut contents[start..])?;
            places.push(place);
        }
        Ok(())
    }
}

impl Drop for OpenCaches<'_> {
    fn drop(&mut self) {
        // Only a broken device fails here, and nothing is read from that any more.
        let device = self.stream.device();
        let mut contents = &self.saved.contents[..];
        for &place in &self.saved.places {
            let own = contents.split_off(..place.length).expect("each place was saved");
            // SAFETY: the run still holds these rows and its claim on them, and its kernels come before this copy.
            let _ = self.stream.transfer(own, unsafe { writable(device, place) });
        }
        if self.are_in_scope() && !device.is_host() {
            let _ = self.stream.synchronize();
        }
    }
}

impl<'a> Run<'a> {
    /// Gives memory of this layout for the result of an append, which has `length` rows and starts with those of `past`. The
    /// run may write it from `first_row` on.
    pub(super) fn open_for_append(
        &mut self,
        cache: CacheId,
        past: &FrameValue,
        layout: CacheLayout,
        first_row: usize,
        length: usize,
    ) -> Result<Bytes, Error> {
        let open = &self.caches.caches[cache];
        let mut has_layout = open.prefix.as_ref().is_some_and(|prefix| *prefix.layout() == layout);
        let held = past.shaped.shape[layout.axis];
        if !has_layout && open.is_variable && held > 0 {
            let moved = self.copy_to_cache(past, layout.clone(), held)?;
            let variable = self.caches.appends.caches[cache].variable.expect("the cache is a variable");
            self.caches.writer.expect("a run that has caches writes its scope").relocate(variable, moved.clone());
            self.caches.caches[cache].prefix = Some(moved);
            has_layout = true;
        }
        if !(has_layout && self.caches.claim(cache, first_row, length)) {
            let copy = self.copy_to_cache(past, layout, length)?;
            self.caches.caches[cache] = OpenCache { prefix: Some(copy), is_variable: false };
        }
        Ok(self.caches.prefix(cache).bytes())
    }

    /// A result as the variable of a cache, if it has elements and that cache's axis. It may be a tensor like any other, where
    /// a branch has given it in place of an append.
    pub fn store_as_cache(&mut self, value: &FrameValue, cache: &Cache) -> Result<Option<Prefix>, Error> {
        let Shaped { dtype, shape } = &value.shaped;
        if shape.contains(&0) || cache.axis >= shape.len() {
            return Ok(None);
        }
        let mut layout =
            CacheLayout { dtype: *dtype, shape: shape.clone(), axis: cache.axis, can_grow: cache.can_grow };
        if cache.can_grow {
            layout.shape[cache.axis] = self.runtime.planner.capacity_for(0, shape, cache.axis, dtype.size());
        }
        self.copy_to_cache(value, layout, shape[cache.axis]).map(Some)
    }

    /// The rows of a value, wherever they lie: in a cache, or in its copy that is nearest to `side`.
    pub(super) fn rows_of<'r>(&'r self, value: &FrameValue, axis: usize, side: Side) -> Rows<'r> {
        match (value.nearest_copy(side), value.cache()) {
            (None, Some(cache)) => self.caches.prefix(cache).rows(),
            (nearest, _) => {
                let side = nearest.unwrap_or(side);
                let device = self.runtime.planner.hardware.device_of(side);
                Rows::new(device, value.bytes(side), value.shaped.dtype, &value.shaped.shape, axis)
            }
        }
    }

    /// A new cache of `length` rows, which starts with those of `value`.
    fn copy_to_cache(&mut self, value: &FrameValue, layout: CacheLayout, length: usize) -> Result<Prefix, Error> {
        let axis = layout.axis;
        let copy = self.allocate_cache(layout, length)?;
        let source = self.rows_of(value, axis, self.runtime.planner.hardware.home());
        // SAFETY: the buffer is new, and the value's rows do not change while the run holds it.
        unsafe { copy.rows().copy_from(&source, value.shaped.shape[axis], self.stream) }?;
        Ok(copy)
    }

    fn allocate_cache(&mut self, layout: CacheLayout, length: usize) -> Result<Prefix, Error> {
        let side = self.runtime.planner.hardware.home();
        let device: &Device = self.stream.device();
        let supply = self.supply(side);
        let bytes = layout.byte_count();
        let mut memory = None;
        let attempt = |_: &mut _| {
            let charge = supply.memory.pool.charge(bytes)?;
            memory = Some((device.allocate_sparse(bytes).map_err(|_| Shortage::System)?, charge));
            Ok(())
        };
        let patience = self.patience(side, bytes);
        if let Err(shortage) = supply.provide(&mut self.workspace.arenas[side], patience, &self.monitor, attempt)? {
            let mut uses = supply.memory.lasting_uses();
            let needed = (supply.memory.lasting_bytes() + self.owned_bytes[side]).saturating_add(bytes);
            let what = format!("a cache with room for {}", Type::fixed(layout.dtype, &layout.shape));
            uses.push(MemoryUse { bytes, what });
            return Err(supply.memory.refusal(shortage, needed, uses));
        }
        let (mut buffer, charge) = memory.expect("the attempt has succeeded");
        if !device.is_host() {
            // Kernels are given the whole buffer, and a device may check that what they are given has been written.
            self.stream.fill(&mut buffer, 0)?;
            self.stream.synchronize()?;
        }
        Ok(Prefix::new(buffer, charge, layout, length))
    }
}
