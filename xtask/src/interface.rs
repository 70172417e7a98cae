//! Lists the public items of each library, and compares them with the lists in `docs/interface/`.

use std::collections::{BTreeSet, HashSet};
use std::fs;

use crate::mpi;
use crate::tools::{Result, cargo, root, run, target};

const LIBRARIES: [&str; 6] = ["device", "executor", "gc", "import", "ir", "scheduler"];
/// Traits that the compiler gives, and that are no part of the promise.
const INCIDENTAL: [&str; 5] = ["Freeze", "Unpin", "UnwindSafe", "StructuralPartialEq", "TrivialClone"];

/// Leaves out the modules of other crates, which may be private, and may change while the item stays.
fn shorten(line: &str, library: &str) -> String {
    let is_outside_paths = |letter: char| !letter.is_alphanumeric() && !"_:".contains(letter);
    let word = |word: &str| match word.split("::").collect::<Vec<_>>()[..] {
        [own, ref rest @ ..] if own == format!("oarlock_{library}") && !rest.is_empty() => rest.join("::"),
        ["std" | "core" | "alloc", .., last] => last.into(),
        [first, .., last] if !first.is_empty() => format!("{first}::{last}"),
        _ => word.into(),
    };
    line.split_inclusive(is_outside_paths).map(word).collect()
}

fn list(library: &str) -> Result<BTreeSet<String>> {
    let json = target()?.join(format!("doc/oarlock_{library}.json"));
    let interface = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let interface = interface.map_err(|cause| format!("{cause}\n  `public-api` must suit this version of rustdoc"))?;
    let items = || interface.items().map(|item| (item, item.to_string()));
    // A trait's line says which methods and constants it brings.
    let traits: HashSet<_> = items()
        .filter(|(_, line)| line.starts_with("impl") && line.contains(" for "))
        .map(|(item, _)| item.id())
        .collect();
    let is_implied = |parent, line: &str| !line.starts_with("pub type") && traits.contains(&parent);
    let is_incidental = |line: &str| INCIDENTAL.iter().any(|name| line.contains(&format!("{name} for ")));
    let kept =
        items().filter(|(item, line)| !is_incidental(line) && !item.parent_id().is_some_and(|id| is_implied(id, line)));
    Ok(kept.map(|(_, line)| shorten(&line, library)).collect())
}

/// Fails on any difference, unless `OARLOCK_BLESS` is set, which rewrites the lists.
pub fn check() -> Result<()> {
    let features = mpi::features();
    run(cargo()
        .args(["doc", "--workspace", "--lib", "--no-deps", "--features", "oarlock-executor/ndarray"])
        .args(features)
        .env("RUSTDOC", root().join("xtask/rustdoc-unstable"))
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json"))?;
    let mut changes = Vec::new();
    for library in LIBRARIES {
        if library == "executor" && features.is_empty() {
            eprintln!("skipped: the interface of oarlock-executor, whose list includes the `mpi` feature");
            continue;
        }
        let (path, now) = (root().join(format!("docs/interface/{library}.txt")), list(library)?);
        if std::env::var_os("OARLOCK_BLESS").is_some() {
            fs::write(&path, now.iter().map(|line| format!("{line}\n")).collect::<String>())?;
        }
        let before: BTreeSet<String> = fs::read_to_string(path)?.lines().map(Into::into).collect();
        changes.extend(before.difference(&now).map(|line| format!("{library}: - {line}")));
        changes.extend(now.difference(&before).map(|line| format!("{library}: + {line}")));
    }
    if changes.is_empty() {
        return Ok(());
    }
    let advice = "nothing that was released may go; record the rest with `OARLOCK_BLESS=1 cargo xtask interface`";
    Err(format!("the public interface has changed: {advice}\n  {}", changes.join("\n  ")).into())
}
