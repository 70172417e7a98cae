//! The hashes that the hub names files by.

use std::fs::File;
use std::io::{self, Read, Seek};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::CHUNK_BYTES;

/// How the tag of a file follows from its contents.
#[derive(Clone, Copy)]
pub enum Algorithm {
    /// SHA-256, for a file that is kept in Git LFS or Xet.
    Sha256,
    /// SHA-1 of a header and the contents, for a small file that is kept in Git itself.
    GitBlob,
}

impl Algorithm {
    /// The algorithm that gives tags like this one. A mirror may use tags that are no hash at all.
    pub fn of(tag: &str) -> Option<Self> {
        if !tag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        match tag.len() {
            64 => Some(Self::Sha256),
            40 => Some(Self::GitBlob),
            _ => None,
        }
    }

    /// Reads the whole file, and says whether its hash is `tag`.
    pub fn confirms(self, mut file: &File, tag: &str) -> io::Result<bool> {
        let mut context = match self {
            Self::Sha256 => Context::new(&SHA256),
            Self::GitBlob => {
                let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
                context
            }
        };
        let mut chunk = vec![0; CHUNK_BYTES];
        file.rewind()?;
        loop {
            match file.read(&mut chunk)? {
                0 => break,
                count => context.update(&chunk[..count]),
            }
        }
        let hash: String = context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(hash.eq_ignore_ascii_case(tag))
    }
}
