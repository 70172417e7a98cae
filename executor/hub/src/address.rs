//! Names of the form `hf://OWNER/REPO@REVISION/PATH`.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::SCHEME;
use crate::error::{Error, ErrorKind, Result};

/// A file of a repository at a revision. No part of it can lead out of the cache's folder.
#[derive(Clone)]
pub struct Address {
    pub owner: String,
    pub repository: String,
    pub revision: String,
    pub path: String,
}

impl Address {
    /// The addresses that a name may mean, the shortest revision first. There is at least one.
    ///
    /// In `@release/v2/model.onnx` nothing says where the revision ends. Git does not allow a branch `release` beside
    /// a branch `release/v2`, so the reading that exists is the one that was meant.
    pub fn readings(name: &str) -> Result<Vec<Self>> {
        let malformed = || Error::new(ErrorKind::Address, format!("{name:?} is not of the form hf://OWNER/REPO/PATH"));
        let parts: Vec<&str> = name.strip_prefix(SCHEME).ok_or_else(malformed)?.split('/').collect();
        let [owner, repository, rest @ ..] = &parts[..] else {
            return Err(malformed());
        };
        let (repository, written) = repository.split_once('@').unwrap_or((repository, "main"));
        let revision = percent_decode_str(written).decode_utf8().map_err(|_| malformed())?;
        let mut names = [*owner, repository].into_iter().chain(revision.split('/')).chain(rest.iter().copied());
        if !names.all(is_plain_name) {
            return Err(malformed());
        }

        // How many of the parts that follow may still belong to the revision.
        let counts = if written == "refs" {
            2..rest.len()
        } else if written == "main" || is_commit(written) || revision.contains('/') {
            0..rest.len().min(1)
        } else {
            0..rest.len()
        };
        if counts.is_empty() {
            return Err(malformed());
        }
        let reading = |count: usize| Self {
            owner: owner.to_string(),
            repository: repository.into(),
            revision: [&[&*revision], &rest[..count]].concat().join("/"),
            path: rest[count..].join("/"),
        };
        Ok(counts.map(reading).collect())
    }

    /// This file at a commit.
    pub fn at(&self, commit: &str) -> Self {
        Self { revision: commit.into(), ..self.clone() }
    }

    /// The file at `location`, which is relative to this file's folder and may not leave it.
    pub fn beside(&self, location: &str) -> Result<Self> {
        let added: Vec<&str> = location.split('/').filter(|&part| !matches!(part, "" | ".")).collect();
        if location.starts_with('/') || added.is_empty() || !added.iter().copied().all(is_plain_name) {
            let cause = format!("it needs {location:?}, which is not in its folder");
            return Err(Error::new(ErrorKind::Address, cause).about(self));
        }
        let mut parts: Vec<&str> = self.path.split('/').collect();
        parts.pop();
        parts.extend(added);
        Ok(Self { path: parts.join("/"), ..self.clone() })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}/{}", self.path, self.owner.escape_debug(), self.repository.escape_debug())
    }
}

/// Whether this is the full name of a commit, which never moves as a branch or a tag can.
pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether joining this to a folder names something directly in that folder.
pub fn is_plain_name(name: &str) -> bool {
    std::path::Path::new(name).file_name() == Some(name.as_ref())
}
