//! Compares a part of the command's interface with its file in `docs/interface/`.

use std::path::Path;

/// With `OARLOCK_BLESS=1`, it writes the file instead.
#[track_caller]
pub fn compare(name: &str, text: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/interface").join(name);
    if std::env::var_os("OARLOCK_BLESS").is_some_and(|value| value == "1") {
        std::fs::write(&path, text).unwrap();
    }
    let saved = std::fs::read_to_string(&path).unwrap();
    let only_in = |one: &str, other: &str| {
        Vec::from_iter(one.lines().filter(|line| other.lines().all(|known| known != *line))).join("\n")
    };
    let gone = only_in(&saved, text);
    let new = only_in(text, &saved);
    assert!(
        gone.is_empty() && new.is_empty(),
        "docs/interface/{name} is out of date; if no user's script breaks, run this again with OARLOCK_BLESS=1\n\
         gone:\n{gone}\nnew:\n{new}"
    );
}
