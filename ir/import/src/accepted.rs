//! How the importers' tables write the attributes that a lowering honours.

/// One attribute, written `name[@[FIRST]..[END]][=VALUE|VALUE..]`: the versions that have it, and the values that are
/// supported.
pub struct Accepted {
    pub name: &'static str,
    pub first: Option<i64>,
    pub end: Option<i64>,
    pub values: Option<&'static str>,
}

impl Accepted {
    /// The attributes of a list, in which they stand apart by spaces.
    pub fn list(list: &'static str) -> impl Iterator<Item = Self> {
        list.split_ascii_whitespace().map(|entry| {
            let (entry, values) = entry.split_once('=').map_or((entry, None), |(entry, values)| (entry, Some(values)));
            let (name, versions) = entry.split_once('@').unwrap_or((entry, ".."));
            let (first, end) = versions.split_once("..").unwrap_or((versions, ""));
            Self { name, first: first.parse().ok(), end: end.parse().ok(), values }
        })
    }

    pub fn exists_in(&self, version: i64) -> bool {
        self.first.is_none_or(|first| first <= version) && self.end.is_none_or(|end| version < end)
    }

    pub fn takes(&self, given: &str) -> bool {
        self.values.is_none_or(|values| values.split('|').any(|value| value == given))
    }
}
