//! Lets plain cargo link the extension on macOS, as maturin does, and shows maturin where the C library will be.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    pyo3_build_config::add_extension_module_link_args();
    #[cfg(target_os = "linux")]
    link_to_c_library()?;
    Ok(())
}

/// Since this crate depends on `oarlock-c`, cargo links that library from the same compiled code as the extension. It may
/// do so after this script has run, so what `pyproject.toml` has maturin take from `OUT_DIR` is a link and not a copy.
#[cfg(target_os = "linux")]
fn link_to_c_library() -> std::io::Result<()> {
    let folder = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let link = folder.join("libonnxruntime.so");
    if link.is_symlink() {
        std::fs::remove_file(&link)?;
    }
    // The folder is PROFILE/build/PACKAGE/out.
    std::os::unix::fs::symlink("../../../deps/liboarlock.so", link)
}
