//! Which keys each query of attention sees, and which heads share them.

use oarlock_ir::ValueId;

use crate::error::Result;
use crate::onnx::node::Node;

/// More keys than a tensor can have, and still far from overflowing.
const ALL_KEYS: i64 = 1 << 60;

/// What limits the keys that a query sees. Its values are `i64`, and broadcast against scores with one key.
pub struct Sight {
    /// Each query's own position among the keys.
    pub positions: ValueId,
    /// How many keys before its own position it sees, if not all.
    pub before: Option<i64>,
    /// How many keys after its own position it sees, if not all.
    pub after: Option<i64>,
    /// How many keys are in use, if not all.
    pub lengths: Option<ValueId>,
}

impl Sight {
    /// Whether any key may be hidden.
    pub fn is_limited(&self) -> bool {
        self.before.is_some() || self.after.is_some() || self.lengths.is_some()
    }

    /// The first key that each query sees and one past the last, along a last axis.
    pub fn spans(&self, node: &Node) -> Result<ValueId> {
        let reach = |limit: Option<i64>| limit.map_or(ALL_KEYS, |limit| limit.min(ALL_KEYS));
        let spans = node.add(self.positions, node.list(&[-reach(self.before), reach(self.after) + 1]))?;
        self.lengths.map_or(Ok(spans), |lengths| node.min(spans, lengths))
    }
}

/// Whether each query sees each of so many keys. This is as large as the scores, so it is for nodes that store those anyway.
pub fn is_seen(node: &Node, spans: ValueId, key_count: ValueId) -> Result<ValueId> {
    let [firsts, ends] = node.split(spans, -1)?;
    let keys = node.iota(key_count)?;
    node.and(node.less_or_equal(firsts, keys)?, node.less(keys, ends)?)
}

/// `x [batch, heads, ..]` with its axis of heads split in two, so that the heads which share keys broadcast against those.
/// `shared` is the number of the keys' heads.
pub fn in_groups(node: &Node, x: ValueId, shared: ValueId) -> Result<ValueId> {
    let heads = node.dim(x, 1)?;
    let groups = node.min(heads, shared)?;
    node.reshape_to(x, &[node.dim(x, 0)?, groups, node.div(heads, groups)?, node.dims(x, 2, i64::MAX)?])
}
