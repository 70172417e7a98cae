//! Checks that each package lies in its folder and depends only on the layers that it may know.

use std::path::Path;

use serde_json::Value;

use crate::tools::{Result, metadata};

/// Each package's folder and name, and the folders of the packages that it may depend on.
const LAYERS: &[(&str, &str, &[&str])] = &[
    ("ir", "oarlock-ir", &[]),
    ("ir/import", "oarlock-import", &["ir"]),
    ("scheduler", "oarlock-scheduler", &[]),
    ("gc", "oarlock-gc", &[]),
    ("device", "oarlock-device", &[]),
    ("executor/kernels", "oarlock-kernels", &["ir"]),
    ("executor/cuda", "oarlock-cuda", &["ir", "device", "executor/kernels"]),
    ("executor/hub", "oarlock-hub", &[]),
    ("executor", "oarlock-executor", EVERY_LIBRARY),
    ("executor/cli", "oarlock-cli", EVERY_LIBRARY),
    ("executor/c", "oarlock-c", &["executor"]),
    ("executor/python", "oarlock-python", &["executor", "executor/cli", "executor/c"]),
    ("executor/examples/own-runtime", "own-runtime", &["ir", "scheduler", "gc", "device"]),
    ("xtask", "xtask", EVERY_LIBRARY),
    ("xtask/fuzz", "oarlock-fuzz", &["ir/import", "executor", "executor/cli"]),
];
const EVERY_LIBRARY: &[&str] =
    &["ir", "ir/import", "scheduler", "gc", "device", "executor/kernels", "executor/cuda", "executor/hub", "executor"];

pub fn check() -> Result<()> {
    let faults = faults(&metadata()?);
    if faults.is_empty() { Ok(()) } else { Err(format!("the layers are broken\n  {}", faults.join("\n  ")).into()) }
}

/// Dependencies of tests and build scripts count too: each lower layer must be usable, and testable, alone.
fn faults(metadata: &Value) -> Vec<String> {
    fn text(value: &Value) -> &str {
        value.as_str().unwrap_or_default()
    }
    let root = Path::new(text(&metadata["workspace_root"]));
    let mut faults = Vec::new();
    for package in metadata["packages"].as_array().into_iter().flatten() {
        let name = text(&package["name"]);
        let Some(&(folder, _, allowed)) = LAYERS.iter().find(|layer| layer.1 == name) else {
            faults.push(format!("{name} has no place in xtask/src/layers.rs"));
            continue;
        };
        if Path::new(text(&package["manifest_path"])) != root.join(folder).join("Cargo.toml") {
            faults.push(format!("{name} belongs in {folder}/"));
        }
        for dependency in package["dependencies"].as_array().into_iter().flatten() {
            let used = text(&dependency["name"]);
            if LAYERS.iter().any(|(folder, name, _)| *name == used && !allowed.contains(folder)) {
                faults.push(format!("{name} may not depend on {used}"));
            }
            if dependency["req"] == "*" {
                faults.push(format!("{name} gives no version of {used}, so it cannot be packaged"));
            }
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{check, faults};

    #[test]
    fn the_workspace_keeps_its_layers() {
        check().unwrap();
    }

    #[test]
    fn every_kind_of_fault_is_reported() {
        let package = |name: &str, folder: &str, uses: &[&str]| {
            let dependencies: Vec<_> = uses.iter().map(|name| json!({ "name": name })).collect();
            json!({ "name": name, "manifest_path": format!("/w/{folder}/Cargo.toml"), "dependencies": dependencies })
        };
        let packages = [
            package("oarlock-import", "ir/import", &["oarlock-ir", "prost"]),
            package("oarlock-gc", "gc", &["oarlock-scheduler"]),
            package("oarlock-kernels", "kernels", &["oarlock-ir"]),
            package("oarlock-util", "util", &[]),
            json!({
                "name": "xtask",
                "manifest_path": "/w/xtask/Cargo.toml",
                "dependencies": [{ "name": "oarlock-gc", "req": "*" }],
            }),
        ];
        assert_eq!(
            faults(&json!({ "workspace_root": "/w", "packages": packages })),
            [
                "oarlock-gc may not depend on oarlock-scheduler",
                "oarlock-kernels belongs in executor/kernels/",
                "oarlock-util has no place in xtask/src/layers.rs",
                "xtask gives no version of oarlock-gc, so it cannot be packaged",
            ]
        );
    }
}
