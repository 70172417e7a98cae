#![doc = include_str!("../README.md")]

mod address;
mod cache;
mod client;
mod digest;
mod download;
mod error;
mod retry;
mod settings;

use std::path::{Path, PathBuf};

use address::{Address, is_commit};
use cache::{Cache, State};
use client::{Client, Entry};
use download::Download;
use error::Result;
pub use error::{Error, ErrorKind};
use retry::Retries;
pub use settings::Settings;

/// What the name of a file on the hub starts with.
pub const SCHEME: &str = "hf://";

/// How much is downloaded or hashed at a time: enough that system calls cost little, and within a core's own cache.
const CHUNK_BYTES: usize = 256 << 10;

/// A hub and its cache. Any number of threads and processes may use one cache at once.
pub struct Hub {
    settings: Settings,
    client: Client,
}

/// The reading of a name that the hub knows, and what it says of that file.
struct Found<'a> {
    address: &'a Address,
    entry: Entry,
}

impl Hub {
    /// Makes a client. No request is sent until a file is fetched.
    pub fn new(settings: Settings) -> Self {
        Self { client: Client::new(&settings), settings }
    }

    /// The path in the cache of the file `hf://OWNER/REPO/PATH`, which is downloaded unless it is there already.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        self.fetch_with(name, |_| Ok(Vec::new()))
    }

    /// Fetches a file together with others that it needs, such as a model with its weights, all from one commit.
    ///
    /// `companions` is given the first file's path, and lists the others relative to its folder. They end up there.
    pub fn fetch_with<E: From<Error>>(
        &self,
        name: &str,
        companions: impl Fn(&Path) -> Result<Vec<String>, E>,
    ) -> Result<PathBuf, E> {
        let mut readings = Address::readings(name)?;
        let cache = Cache::new(&self.settings.cache, &readings[0]);
        // The reading that has worked before goes first.
        readings.sort_by_key(|reading| cache.commit(&reading.revision).is_none());
        let likeliest = &readings[0];

        let gather = |file: &Address, obtain: &dyn Fn(&Address) -> Result<()>| -> Result<PathBuf, E> {
            obtain(file).map_err(|error| error.about(file))?;
            let path = cache.snapshot(file);
            for location in companions(&path)? {
                let companion = file.beside(&location)?;
                obtain(&companion).map_err(|error| error.about(&companion))?;
            }
            Ok(path)
        };
        let from_cache = || match cache.commit(&likeliest.revision) {
            Some(commit) => gather(&likeliest.at(&commit), &|file| require_cached(cache.check_snapshot(file)?)),
            None => Err(not_cached().about(likeliest).into()),
        };

        if self.settings.offline {
            return from_cache();
        }
        if is_commit(&likeliest.revision) {
            return gather(likeliest, &|file| self.obtain(&cache, file));
        }
        let found = match self.find(&readings) {
            Ok(found) => found,
            Err(error) => {
                if error.kind() != ErrorKind::NotFound
                    && let Ok(path) = from_cache()
                {
                    tracing::warn!(cause = %error, ?path, "using the cached copy, which may be out of date");
                    return Ok(path);
                }
                let mut retries = Retries::new(self.settings.retry_pause);
                let found = retries.pause_after(error).and_then(|()| retries.run(|| self.find(&readings)));
                found.map_err(|error| error.about(likeliest))?
            }
        };
        let first = found.address.at(&found.entry.commit);
        let path = gather(&first, &|file| {
            if file.path == first.path {
                Download { hub: self, cache: &cache, file, entry: &found.entry }.ensure()
            } else {
                self.obtain(&cache, file)
            }
        })?;
        // Only now, so that the revision never leads to a model without its weights. A read-only cache is still of use.
        if let Err(cause) = cache.set_commit(&found.address.revision, &found.entry.commit) {
            tracing::warn!(%cause, "the cache cannot record the revision's commit");
        }
        Ok(path)
    }

    /// Asks the hub for each reading of a name in turn, until it knows one.
    fn find<'a>(&self, readings: &'a [Address]) -> Result<Found<'a>> {
        let mut first_error = None;
        for address in readings {
            match self.client.describe(address) {
                Ok(entry) => return Ok(Found { address, entry }),
                Err(error) if error.kind() == ErrorKind::NotFound => _ = first_error.get_or_insert(error),
                Err(error) => return Err(error),
            }
        }
        Err(first_error.expect("a name has at least one reading"))
    }

    /// Sees to it that the cache holds a file at a commit. A commit never changes, so a sound copy needs no request.
    fn obtain(&self, cache: &Cache, file: &Address) -> Result<()> {
        let entry = match cache.check_snapshot(file)? {
            State::Sound => return Ok(()),
            State::Unchecked => match self.client.describe(file) {
                Ok(entry) => entry,
                Err(cause) => {
                    tracing::info!(%cause, %file, "using a cached file that the hub cannot confirm");
                    return Ok(());
                }
            },
            State::Missing | State::Damaged => {
                Retries::new(self.settings.retry_pause).run(|| self.client.describe(file))?
            }
        };
        Download { hub: self, cache, file, entry: &entry }.ensure()
    }
}

fn require_cached(state: State) -> Result<()> {
    match state {
        State::Sound | State::Unchecked => Ok(()),
        State::Missing => Err(not_cached()),
        State::Damaged => Err(Error::new(
            ErrorKind::Damaged,
            "the copy in the cache does not have the file's hash; unset HF_HUB_OFFLINE to download it again",
        )),
    }
}

fn not_cached() -> Error {
    Error::new(ErrorKind::NotFound, "it is not in the cache, and HF_HUB_OFFLINE is set")
}
