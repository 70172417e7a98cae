//! Reads the strings in a tensor of [`Char`](crate::DType::Char), and defines the changes of case that
//! [`Text`](crate::Text) makes, so that importers and back ends agree on both.

use crate::{Constant, DType, Error};

/// A string's bytes, without the zeros that fill up its row.
pub fn trimmed(row: &[u8]) -> &[u8] {
    &row[..row.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

/// The bytes of each of `count` strings in rows of one width.
pub fn rows(bytes: &[u8], count: usize) -> impl ExactSizeIterator<Item = &[u8]> {
    let width = bytes.len().checked_div(count).unwrap_or(0);
    (0..count).map(move |position| trimmed(&bytes[position * width..][..width]))
}

/// How many strings a `char` tensor of this shape holds.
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

/// A constant of this shape, whose last axis is long enough for each of the strings.
pub(crate) fn padded(shape: &[usize], strings: &[&str]) -> Result<Constant, Error> {
    Constant::filled_by(DType::Char, shape, |bytes| {
        let rows = bytes.chunks_exact_mut(shape.last().map_or(1, |&width| width.max(1)));
        rows.zip(strings).for_each(|(row, string)| row[..string.len()].copy_from_slice(string.as_bytes()));
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_change_of_case_adds_at_most_half_the_bytes() {
        for character in '\0'..=char::MAX {
            let longest = super::lower(character).len_utf8().max(super::upper(character).len_utf8());
            assert!(2 * longest <= 3 * character.len_utf8(), "{character}");
        }
    }
}
