#![doc = include_str!("../README.md")]
// The functions in the table have the names that the C header gives them.
#![allow(non_snake_case)]

// The boundary: what C hands over, what it gets back, and the table through which it calls.
mod pointers;
mod status;
mod table;

// The objects of the interface, each with its functions.
mod allocators;
mod bindings;
mod containers;
mod devices;
mod environments;
mod memory;
mod metadata;
mod pairs;
mod run_options;
mod runs;
mod session_options;
mod sessions;
mod strings;
mod tensors;
mod types;
mod values;

// What those are made of.
mod dense;
mod elements;
mod exchange;
mod logger;
