//! Reads and writes the strings in a tensor, and defines the changes of case that [`Text`](crate::Text) makes, so that
//! importers and back ends agree on both.
//!
//! A tensor of strings has their shape and one more axis, its *width*. So it has `count * width` bytes, in one of two
//! layouts.
//!
//! - [`Char`](DType::Char) has a row for each string, filled up with zeros. The width is that of the longest or more.
//! - [`PackedChar`](DType::PackedChar) starts with a little-endian `u64` for each string, which says where it ends. The
//!   strings follow back to back, and those ends count from the first of them. Zeros fill up the rest. The width is 8 more
//!   than the average length, or more. A string whose ends make no sense is empty.

use std::ops::Range;

use crate::{Constant, DType, Error, Type};

/// The bytes of each string's end in a [`PackedChar`](DType::PackedChar) tensor. Such a tensor is made as wide as a
/// multiple of this, so that batches of similar strings have the same shape and share a plan.
pub const END_BYTES: usize = size_of::<u64>();

/// The strings of a tensor, in row-major order.
#[derive(Clone, Copy, Debug)]
pub struct Strings<'a> {
    bytes: &'a [u8],
    count: usize,
    width: usize,
    is_packed: bool,
}

impl<'a> Strings<'a> {
    /// The strings in the bytes of a tensor that has this [type of text](DType::is_text) and this whole shape.
    pub fn new(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        let count = count(shape);
        Self { bytes, count, width: bytes.len().checked_div(count).unwrap_or(0), is_packed: dtype == DType::PackedChar }
    }

    /// Where one string lies among the tensor's bytes.
    ///
    /// # Panics
    /// It may, if there is no such string.
    #[inline]
    pub fn span(&self, position: usize) -> Range<usize> {
        if !self.is_packed {
            let start = position * self.width;
            return start..start + trimmed(&self.bytes[start..][..self.width]).len();
        }
        if self.width < END_BYTES {
            return 0..0;
        }
        let first = self.count * END_BYTES;
        let ends = self.bytes[..first].as_chunks::<END_BYTES>().0;
        let start = position.checked_sub(1).map_or(0, |earlier| u64::from_le_bytes(ends[earlier]));
        let end = u64::from_le_bytes(ends[position]);
        if start > end || end > (self.bytes.len() - first) as u64 {
            return 0..0;
        }
        first + start as usize..first + end as usize
    }

    /// The bytes of one string.
    ///
    /// # Panics
    /// It may, if there is no such string.
    #[inline]
    pub fn get(&self, position: usize) -> &'a [u8] {
        &self.bytes[self.span(position)]
    }

    /// The bytes of each string.
    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        (0..self.count).map(move |position| self.get(position))
    }
}

/// Fills a tensor with strings, one after another. It must be given as many as its shape has.
#[derive(Debug)]
pub struct Writer<'a> {
    bytes: &'a mut [u8],
    count: usize,
    width: usize,
    is_packed: bool,
    /// The number of the string that is being written, and where its next byte goes.
    position: usize,
    next: usize,
}

impl<'a> Writer<'a> {
    /// Starts on the bytes of a tensor that has this [type of text](DType::is_text) and this whole shape.
    pub fn new(dtype: DType, shape: &[usize], bytes: &'a mut [u8]) -> Self {
        let count = count(shape);
        let width = bytes.len().checked_div(count).unwrap_or(0);
        // With no room for ends, both layouts hold only empty strings.
        let is_packed = dtype == DType::PackedChar && width >= END_BYTES;
        let width = if dtype == DType::PackedChar && !is_packed { 0 } else { width };
        bytes.fill(0);
        Self { bytes, count, width, is_packed, position: 0, next: if is_packed { count * END_BYTES } else { 0 } }
    }

    /// Makes the current string longer, and gives the new bytes to be filled in. It gives none if there is no room.
    #[inline]
    pub fn extend(&mut self, length: usize) -> Option<&mut [u8]> {
        let limit = if self.is_packed { self.bytes.len() } else { (self.position + 1) * self.width };
        let start = self.next;
        self.next = start.checked_add(length).filter(|&end| end <= limit)?;
        self.bytes.get_mut(start..self.next)
    }

    /// Ends the current string.
    #[inline]
    pub fn end(&mut self) {
        if self.is_packed {
            let end = (self.next - self.count * END_BYTES) as u64;
            self.bytes[self.position * END_BYTES..][..END_BYTES].copy_from_slice(&end.to_le_bytes());
        } else {
            self.next = (self.position + 1) * self.width;
        }
        self.position += 1;
    }

    /// Adds a whole string, unless there is no room for it.
    #[inline]
    pub fn push(&mut self, string: &[u8]) -> Option<()> {
        self.extend(string.len())?.copy_from_slice(string);
        self.end();
        Some(())
    }
}

/// The width of a tensor of this [type of text](DType::is_text) that holds strings of these lengths.
pub fn width(dtype: DType, lengths: impl ExactSizeIterator<Item = usize>) -> usize {
    if dtype != DType::PackedChar {
        return lengths.fold(1, usize::max);
    }
    let count = lengths.len().max(1);
    END_BYTES + lengths.sum::<usize>().div_ceil(count).next_multiple_of(END_BYTES)
}

/// The whole shape of a tensor that holds these strings in this shape. It fails if they do not fill it, if one holds a NUL,
/// or if the type is not [one of text](DType::is_text).
pub fn shape_for(dtype: DType, shape: &[usize], strings: &[impl AsRef<str>]) -> Result<Vec<usize>, Error> {
    if !dtype.is_text() {
        return Err(Error::Malformed(format!("{dtype} cannot hold strings")));
    }
    if Type::fixed(dtype, shape).element_count() != Some(strings.len()) {
        return Err(Error::Malformed(format!("{} strings do not fill the shape {shape:?}", strings.len())));
    }
    if let Some(position) = strings.iter().position(|string| string.as_ref().contains('\0')) {
        return Err(Error::Malformed(format!("string {position} holds a NUL character, which a tensor cannot")));
    }
    Ok([shape, &[width(dtype, strings.iter().map(|string| string.as_ref().len()))]].concat())
}

/// A string's bytes, without the zeros that fill up its row.
pub fn trimmed(row: &[u8]) -> &[u8] {
    &row[..row.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

/// The bytes of each of `count` strings of [`Char`](DType::Char), which are in rows of one width.
pub fn rows(bytes: &[u8], count: usize) -> impl ExactSizeIterator<Item = &[u8]> {
    let width = bytes.len().checked_div(count).unwrap_or(0);
    (0..count).map(move |position| trimmed(&bytes[position * width..][..width]))
}

/// How many strings a tensor of this whole shape holds.
pub fn count(shape: &[usize]) -> usize {
    shape.iter().rev().skip(1).product()
}

/// A character in lower case, which is always one character.
pub fn lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

/// A character in upper case. One that would become several stays as it is.
pub fn upper(character: char) -> char {
    let mut all = character.to_uppercase();
    if all.len() == 1 { all.next().unwrap_or(character) } else { character }
}

/// A constant of this whole shape, if that fits the strings.
pub(crate) fn constant(dtype: DType, shape: &[usize], strings: &[impl AsRef<str>]) -> Result<Constant, Error> {
    let misfit = || Error::Malformed(format!("the strings do not fit {}", Type::fixed(dtype, shape)));
    if strings.len() != count(shape) {
        return Err(misfit());
    }
    Constant::filled_by(dtype, shape, |bytes| {
        let mut writer = Writer::new(dtype, shape, bytes);
        strings.iter().try_for_each(|string| writer.push(string.as_ref().as_bytes())).ok_or_else(misfit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_layouts_give_back_their_strings_and_the_packed_one_takes_their_bytes() {
        let long = "x".repeat(1000);
        let mut given = ["", "é", "oar"].repeat(33);
        given.push(&long);
        for (dtype, bytes) in [(DType::Char, 100_000), (DType::PackedChar, 2400)] {
            let constant = Constant::from_strings_as(dtype, &[10, 10], &given).unwrap();
            assert_eq!(constant.byte_count(), bytes);
            let read = Strings::new(dtype, constant.shape(), constant.bytes().unwrap());
            assert!(read.iter().eq(given.iter().map(|string| string.as_bytes())));
        }
    }

    #[test]
    fn packed_strings_whose_ends_make_no_sense_are_empty() {
        let bytes = [3, 1, u64::MAX, 0, 0, 0].map(u64::to_le_bytes).concat();
        assert!(Strings::new(DType::PackedChar, &[3, 16], &bytes).iter().map(<[u8]>::len).eq([3, 0, 0]));
        assert!(Strings::new(DType::PackedChar, &[12, 4], &bytes).iter().all(<[u8]>::is_empty));
    }

    #[test]
    fn a_change_of_case_adds_at_most_half_the_bytes() {
        for character in '\0'..=char::MAX {
            let longest = super::lower(character).len_utf8().max(super::upper(character).len_utf8());
            assert!(2 * longest <= 3 * character.len_utf8(), "{character}");
        }
    }
}
