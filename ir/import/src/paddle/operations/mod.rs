//! The lowerings of Paddle's operations, by family. Each family opens with its rows of the [table](super::table).
//!
//! The file does not name operands. They are an operation's tensors, in the order of Paddle's `ops.yaml`, and then
//! those of its attributes that may be computed.

mod activation;
mod array;
mod boxes;
mod control;
mod convolution;
mod detection;
mod elementwise;
mod generator;
mod indexing;
mod layout;
mod linear;
mod normalization;
mod pool;
mod recurrent;
mod reduction;
mod regions;
mod resize;
mod slice;

use super::table::Row;

pub const FAMILIES: &[&[Row]] = &[
    activation::ROWS,
    array::ROWS,
    boxes::ROWS,
    control::ROWS,
    convolution::ROWS,
    detection::ROWS,
    elementwise::ROWS,
    generator::ROWS,
    indexing::ROWS,
    layout::ROWS,
    linear::ROWS,
    normalization::ROWS,
    pool::ROWS,
    recurrent::ROWS,
    reduction::ROWS,
    regions::ROWS,
    resize::ROWS,
    slice::ROWS,
];
