//! Where the files that a model names may lie. A model from a stranger must not be able to read any other.

use std::io;
use std::path::{Component, Path, PathBuf};

use crate::error::{Result, invalid};

/// The most links in a row that are followed, which is Linux's own limit.
const MOST_LINKS: usize = 40;

/// The real path of a model's folder and, if the model is a link, of the folder of each file that it leads through.
#[derive(Clone, Debug)]
pub struct Folders(Vec<PathBuf>);

impl Folders {
    pub fn of(model: &Path) -> io::Result<Self> {
        let mut folders = Vec::new();
        let mut path = std::path::absolute(model)?;
        for _ in 0..=MOST_LINKS {
            let folder = path.with_file_name("").canonicalize()?;
            folders.push(folder.clone());
            let Ok(target) = path.read_link() else { break };
            path = folder.join(target);
        }
        Ok(Self(folders))
    }

    /// One folder alone, for a model that is not in a file.
    pub fn only(folder: &Path) -> io::Result<Self> {
        Ok(Self(vec![folder.canonicalize()?]))
    }

    /// The real path of the file at `location` in the first folder that has it. An error continues a sentence that
    /// has just named the file.
    pub fn find(&self, location: &Path) -> Result<PathBuf, String> {
        let has_it = |folder: &&PathBuf| folder.join(location).symlink_metadata().is_ok();
        let folder = self.0.iter().find(has_it).unwrap_or(&self.0[0]);
        let path = folder.join(location).canonicalize().map_err(|cause| {
            format!("which cannot be opened: {cause}\n  copy or download that file into the model's folder too")
        })?;
        if !self.allow(location, &path) {
            return Err("a link that leads out of the model's folder".into());
        }
        if !path.is_file() {
            return Err("which is not a file".into());
        }
        Ok(path)
    }

    /// Whether `location` may lead to this real path.
    fn allow(&self, location: &Path, path: &Path) -> bool {
        let is_beside = |folder: &PathBuf| path.parent() == Some(folder) || path == folder.join(location);
        path.starts_with(&self.0[0]) || self.0.iter().any(|folder| is_beside(folder) || is_hub_blob(folder, path))
    }
}

/// The hub's cache keeps each file of `CACHE/REPO/snapshots/..` as a link into `CACHE/REPO/blobs`. A large file there
/// is a link again, into the store `CACHE/blobs/XX` that all repositories share, where `XX` starts the file's name.
fn is_hub_blob(folder: &Path, path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    folder.ancestors().filter(|ancestor| ancestor.ends_with("snapshots")).filter_map(Path::parent).any(|repository| {
        let shared = |prefix| repository.with_file_name("blobs").join(prefix).join(name);
        path == repository.join("blobs").join(name) || name.get(..2).is_some_and(|prefix| path == shared(prefix))
    })
}

/// Refuses a path that, by its spelling alone, could leave the folder that it is relative to.
pub fn check_location(location: &Path) -> Result<()> {
    if location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        Ok(())
    } else {
        Err(invalid!("external data must be inside the model's folder, and {location:?} is not"))
    }
}
