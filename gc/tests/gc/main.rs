//! The collector's tests, in one program so that they are linked once.

mod networks;
mod pack;
mod pool;
mod races;
mod random_programs;
mod sharing;
mod wide_orders;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
fn seeded() -> Config {
    let default = Config::default();
    let rng_seed = if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed };
    Config { rng_seed, failure_persistence: None, ..default }
}
