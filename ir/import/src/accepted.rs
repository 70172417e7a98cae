//! How the importers' tables write the attributes that a lowering honours.
//!
//! An attribute that a table does not list is refused before anything is lowered. One that it lists is refused afterwards
//! if the lowering has not read it, unless the table says why that is right. So none is ever dropped in silence.

use crate::error::{ErrorKind, unsupported};

/// One attribute, written `name[@[FIRST]..[END]][=VALUE|VALUE..][ (EXCUSE)]`.
pub struct Accepted {
    pub name: &'static str,
    /// The first version that has it.
    pub first: Option<i64>,
    /// The first version that no longer has it.
    pub end: Option<i64>,
    /// The values that are supported, unless all are.
    pub values: Option<&'static str>,
    /// Why the lowering may leave it unread.
    pub excuse: Option<&'static str>,
}

impl Accepted {
    /// The attributes of a list, in which they stand apart by single spaces.
    pub fn list(mut list: &'static str) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || Self::take_first(&mut list))
    }

    fn take_first(list: &mut &'static str) -> Option<Self> {
        let mut entry = take_until(list, ' ');
        if entry.is_empty() {
            return None;
        }
        let mut excuse = None;
        if let Some(rest) = list.strip_prefix('(') {
            *list = rest;
            excuse = Some(take_until(list, ')'));
            *list = list.trim_start();
        }
        let mut versions = take_until(&mut entry, '=');
        let name = take_until(&mut versions, '@');
        let (first, end) = versions.split_once("..").unwrap_or_default();
        let values = if entry.is_empty() { None } else { Some(entry) };
        Some(Self { name, first: first.parse().ok(), end: end.parse().ok(), values, excuse })
    }

    pub fn exists_in(&self, version: i64) -> bool {
        self.first.is_none_or(|first| first <= version) && self.end.is_none_or(|end| version < end)
    }

    pub fn takes(&self, given: &str) -> bool {
        self.values.is_none_or(|values| values.split('|').any(|value| value == given))
    }

    /// Refuses the attribute, which the lowering of `operator` has not read. It may go unread if it has an excuse, or if
    /// just one value is supported, since the lowering is then written for that one.
    pub fn check_unread(&self, operator: &str) -> Result<(), ErrorKind> {
        let has_one_value = self.values.is_some_and(|values| values != "TYPE" && !values.contains('|'));
        if has_one_value || self.excuse.is_some() {
            return Ok(());
        }
        Err(unsupported!("the attribute {:?} on this form of {operator}, where it would have no effect", self.name))
    }
}

/// Takes the start of a text off it, up to a mark, which is dropped. Without the mark, it takes all.
fn take_until(text: &mut &'static str, mark: char) -> &'static str {
    let (taken, rest) = text.split_once(mark).unwrap_or((text, ""));
    *text = rest;
    taken
}

#[cfg(test)]
mod tests {
    use super::Accepted;

    #[test]
    fn only_an_excuse_or_a_single_value_lets_an_attribute_go_unread() {
        let list = "axis mode@3..=a|b fixed=0 hint@..7 (it only tunes speed) to=TYPE";
        let unread = Accepted::list(list).filter(|attribute| attribute.check_unread("Op").is_ok());
        assert!(unread.map(|attribute| attribute.name).eq(["fixed", "hint"]));
        assert_eq!(Accepted::list(list).nth(3).unwrap().excuse, Some("it only tunes speed"));
        assert_eq!(Accepted::list(list).count(), 5);
    }
}
