//! The kernels' tests. They lie outside the library, which takes a minute to compile, so that it is compiled only once.

#![allow(unsafe_code)]

mod reference;
mod support;
mod team;
mod tuned;

use oarlock_kernels::{Caches, Features, Machine, Tier};

#[test]
fn the_setting_hides_features_and_never_adds_one() {
    let machine = |setting| Machine::new(Features::allowed_by(setting).unwrap(), 1, Caches::USUAL);
    assert_eq!(machine(" Portable").tier(), Tier::Portable);
    assert_eq!(machine("avx2").features(), Features::detect() & Features::AVX2);
    assert_eq!(machine("avx512").features(), Features::detect());
    assert!(Features::allowed_by("sse9").unwrap_err().0.contains("use portable, avx2 or avx512"));
}
