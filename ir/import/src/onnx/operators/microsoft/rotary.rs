//! Rotary embeddings, whose angles are looked up by each token's position.

use oarlock_ir::{DType, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::operators::attention::{merge_heads, rotate};
use crate::onnx::table::{Operator, one};

const ATTRIBUTES: &str = "interleaved is_packed_batching (it only lifts a check of the length) num_heads \
    rotary_embedding_dim scale (ONNX Runtime ignores it too)";

pub const OPERATORS: &[Operator] = &[one("com.microsoft.RotaryEmbedding", 1, ATTRIBUTES, rotary_embedding)];

/// Tables with a row for each position, and a column for each pair of elements that is turned.
pub struct Rotation {
    pub cosines: ValueId,
    pub sines: ValueId,
    /// Whether a pair is two neighbours.
    pub interleaved: bool,
}

impl Rotation {
    /// Rotates heads, given the positions of their tokens as `[batch, length]`. Elements beyond the tables' pairs stay.
    pub fn apply(&self, node: &Node, x: ValueId, positions: ValueId) -> Result<ValueId> {
        let rows = |table| node.unsqueeze(node.gather(table, positions, 0)?, &[1]);
        rotate(node, x, [rows(self.cosines)?, rows(self.sines)?], self.interleaved)
    }
}

pub fn rotary_embedding(node: &Node) -> Result<ValueId> {
    let input = node.input(0)?;
    let heads = node.int_or("num_heads", 0)?;
    let turned = node.size("rotary_embedding_dim")?.unwrap_or(0) as i64;
    if turned % 2 != 0 {
        return Err(invalid!("its rotary_embedding_dim is {turned}, which is not a number of whole pairs"));
    }
    let mut x = node.widen(input)?;
    if node.known_rank(x)? == 3 {
        let size = match heads {
            0 => node.mul(node.dim(node.input(2)?, 1)?, 2_i64)?,
            _ => node.div(node.dim(x, 2)?, heads)?,
        };
        let shape = [node.dims(x, 0, 2)?, node.div(node.dim(x, 2)?, size)?, size];
        x = node.transpose(node.reshape_to(x, &shape)?, &[0, 2, 1, 3])?;
    }
    let mut positions = node.cast(node.input(1)?, DType::I64)?;
    // One number is the position of the first token.
    if node.known_rank(positions)? < 2 {
        positions = node.unsqueeze(node.add(node.iota(node.dim(x, 2)?)?, node.single(positions)?)?, &[0])?;
    }
    // The tables may have a column for each pair of a whole head, though only its start is turned.
    let table = |position| {
        let table = node.input(position)?;
        if turned == 0 || node.known_dim(table, 1) == Some(turned as usize / 2) {
            return Ok(table);
        }
        let wanted = node.concat(&[node.dim(table, 0)?, node.list(&[turned / 2])], 0)?;
        node.reshape(node.slice(table, 1, 0_i64, turned / 2)?, wanted)
    };
    let rotation = Rotation { cosines: table(2)?, sines: table(3)?, interleaved: node.flag("interleaved", false)? };
    node.cast(merge_heads(node, rotation.apply(node, x, positions)?, input)?, node.dtype(input))
}
