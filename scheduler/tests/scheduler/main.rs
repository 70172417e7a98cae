//! The scheduler's tests, in one program so that they are linked once.

mod cases;
mod random_graphs;
mod threads;
