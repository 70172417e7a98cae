#![doc = include_str!("../README.md")]

mod arena;
mod attributes;
mod builder;
mod compact;
mod constant;
mod custom;
mod edit;
mod element;
mod error;
mod fact;
mod formula;
pub mod geometry;
mod op;
pub mod passes;
mod program;
mod rules;
mod sequence;
pub mod strings;
mod text;
mod types;
mod verifier;
mod weight_file;

pub use attributes::{
    Aspect, Attention, BoxForm, Cell, CodeBits, Conv, Coordinates, Decay, Direction, Distribution, Interpolation,
    Normalize, Outside, Overhang, PadMode, Padding, Pool, PoolKind, Recurrent, Reduce, Reduction, Resize, RoiAlign,
    Rounding, Sampling, SequenceOp, SpanAttention, Suppress, Text, Transposition, Window,
};
pub use builder::{Builder, Checkpoint};
pub use constant::Constant;
pub use custom::{Attribute, Custom, Definition, Definitions, Failure, TensorMut, TensorRef};
pub use edit::{Editor, Position, Use, Uses};
pub use element::{DType, Element, Scalar};
pub use error::{Error, RuleError};
pub use fact::Fact;
pub use formula::{Formula, Term, ZeroPoint};
pub use half::{bf16, f16};
pub use op::{BinaryOp, Effects, Op, UnaryOp, rows};
pub use program::{Id, Input, Instruction, InstructionId, Output, Program, Region, RegionId, Source, ValueId};
pub use rules::infer;
pub use types::{Dim, Type};
pub use verifier::{Faults, verify};
pub use weight_file::WeightFile;
