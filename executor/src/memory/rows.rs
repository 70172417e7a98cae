//! A dense tensor's bytes, as rows along one of its axes.

#![allow(unsafe_code)]

use std::ops::Range;

use oarlock_device::{Device, Error, Stream};
use oarlock_ir::DType;
use oarlock_kernels::Bytes;

use super::{readable, writable};

/// A *row* is all that lies at one position of the axis, within one *series*. There is a series for each position of the
/// axes before that one, such as each head of each batch entry.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub device: &'a Device,
    pub series_count: usize,
    bytes: Bytes,
    /// The rows of each series.
    length: usize,
    row_bytes: usize,
}

impl<'a> Rows<'a> {
    pub fn new(device: &'a Device, bytes: Bytes, dtype: DType, shape: &[usize], axis: usize) -> Self {
        let series_count = shape[..axis].iter().product();
        let row_bytes = shape[axis + 1..].iter().product::<usize>() * dtype.size();
        Self { device, series_count, bytes, length: shape[axis], row_bytes }
    }

    /// Where some rows of one series lie.
    pub fn part(&self, series: usize, rows: Range<usize>) -> Bytes {
        assert!(rows.end <= self.length, "the rows lie outside their series");
        self.bytes.part((series * self.length + rows.start) * self.row_bytes, rows.len() * self.row_bytes)
    }

    /// Copies the first `count` rows of each series of `source`. The copy has ended when this returns.
    ///
    /// # Safety
    /// Those rows must be memory of their devices, and apart. Nothing else may write the source's or use these meanwhile.
    pub unsafe fn copy_from(&self, source: &Rows<'_>, count: usize, stream: &Stream) -> Result<(), Error> {
        if count == 0 {
            return Ok(());
        }
        assert!(self.series_count == source.series_count && self.row_bytes == source.row_bytes, "the rows differ");
        let is_on_host = self.device.is_host() && source.device.is_host();
        for series in 0..self.series_count {
            let from = source.part(series, 0..count);
            let to = self.part(series, 0..count);
            if is_on_host {
                // SAFETY: both parts are of one length, and the caller vouches for them.
                unsafe { to.start.copy_from_nonoverlapping(from.start, from.length) };
            } else {
                // SAFETY: the caller vouches for both parts, and the stream is waited for below.
                unsafe { stream.transfer(readable(source.device, from), writable(self.device, to)) }?;
            }
        }
        if is_on_host { Ok(()) } else { stream.synchronize() }
    }
}
