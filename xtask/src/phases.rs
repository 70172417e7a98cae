//! Checks that the executor's phases point one way: each folder uses only those that `lib.rs` declares before it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::tools::Result;

/// A file of the executor.
struct Source {
    /// From the crate's `src`.
    path: PathBuf,
    text: String,
}

pub fn check() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../executor/src");
    let mut sources = Vec::new();
    read_sources(&root, Path::new(""), &mut sources)?;
    let faults = faults(&fs::read_to_string(root.join("lib.rs"))?, &sources);
    if faults.is_empty() {
        return Ok(());
    }
    Err(format!("the executor's phases point both ways\n  {}", faults.join("\n  ")).into())
}

fn read_sources(root: &Path, folder: &Path, sources: &mut Vec<Source>) -> Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let path = folder.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            read_sources(root, &path, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") && path != Path::new("lib.rs") {
            sources.push(Source { path, text: fs::read_to_string(entry.path())? });
        }
    }
    Ok(())
}

fn faults(library: &str, sources: &[Source]) -> Vec<String> {
    let library = without_comments(library);
    let folders: Vec<&str> = library.lines().filter_map(declared_module).collect();
    let rank_of = |folder: &str| folders.iter().position(|&other| other == folder);

    // A name at the crate's root belongs to the folder that it is exported from.
    let mut homes: HashMap<&str, &str> = folders.iter().map(|&folder| (folder, folder)).collect();
    for export in library.split("pub use ").skip(1) {
        let path = export.split(';').next().unwrap_or_default();
        let mut names = path.split(|character| !is_in_name(character)).filter(|name| !name.is_empty());
        if let Some(folder) = names.next().filter(|folder| folders.contains(folder)) {
            for name in names {
                homes.entry(name).or_insert(folder);
            }
        }
    }

    let mut faults = Vec::new();
    for Source { path, text } in sources {
        let Some(own_rank) = path.iter().next().and_then(|folder| rank_of(folder.to_str()?)) else {
            faults.push(format!("{} is in none of the folders that lib.rs declares", path.display()));
            continue;
        };
        let code = without_comments(text);
        for name in root_names(&code, module_depth(path)) {
            if let Some(&home) = homes.get(name)
                && rank_of(home) > Some(own_rank)
            {
                faults.push(format!("{} uses `{name}`, which is from the later folder {home}/", path.display()));
            }
        }
    }
    faults
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Documentation may link to anything.
fn without_comments(text: &str) -> String {
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn declared_module(line: &str) -> Option<&str> {
    line.strip_prefix("pub ").unwrap_or(line).strip_prefix("mod ")?.strip_suffix(';')
}

/// How many `super`s lead from a file to the crate's root.
fn module_depth(path: &Path) -> usize {
    path.iter().count() - usize::from(path.ends_with("mod.rs"))
}

/// The names that some code takes from the crate's root: the first of each path after `crate::`, or enough `super::`s.
fn root_names(code: &str, depth: usize) -> Vec<&str> {
    let mut names = Vec::new();
    for prefix in ["crate::".into(), "super::".repeat(depth)] {
        for (start, _) in code.match_indices(&prefix) {
            let rest = &code[start + prefix.len()..];
            match rest.strip_prefix('{') {
                Some(list) => names.extend(list_items(list).into_iter().map(first_name)),
                None => names.push(first_name(rest)),
            }
        }
    }
    names
}

fn first_name(path: &str) -> &str {
    path.trim_start().split(|character| !is_in_name(character)).next().unwrap_or_default()
}

/// The items of a list in braces, from the text after its opening brace.
fn list_items(text: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let mut item_start = 0;
    let mut nesting = 0;
    for (position, character) in text.char_indices() {
        match character {
            '{' => nesting += 1,
            '}' if nesting > 0 => nesting -= 1,
            ',' | '}' if nesting == 0 => {
                items.push(&text[item_start..position]);
                item_start = position + 1;
                if character == '}' {
                    break;
                }
            }
            _ => {}
        }
    }
    items
}

#[cfg(test)]
mod tests {
    use super::{Source, check, faults};

    #[test]
    fn the_executors_phases_point_one_way() {
        check().unwrap();
    }

    #[test]
    fn every_way_to_reach_a_later_folder_is_reported() {
        let library =
            "mod base;\nmod compile;\npub mod run;\npub use base::Error;\npub use run::call::{Call, Outputs};";
        let source = |path: &str, text: &str| Source { path: path.into(), text: text.into() };
        let sources = [
            source("run/call.rs", "use crate::compile::Segment;\nuse crate::{Call, Error};"),
            source(
                "compile/cut.rs",
                "/// See [`crate::Call`].\nuse super::run;\nuse crate::{base::{run, Call}, Error};",
            ),
            source("compile/segment.rs", "use crate::run::Frame;"),
            source("compile/twins.rs", "use crate::{\n    Error,\n    Outputs,\n};"),
            source("base/mod.rs", "fn cut() -> super::compile::Segment {}"),
            source("loose.rs", ""),
        ];
        assert_eq!(
            faults(library, &sources),
            [
                "compile/segment.rs uses `run`, which is from the later folder run/",
                "compile/twins.rs uses `Outputs`, which is from the later folder run/",
                "base/mod.rs uses `compile`, which is from the later folder compile/",
                "loose.rs is in none of the folders that lib.rs declares",
            ]
        );
    }
}
