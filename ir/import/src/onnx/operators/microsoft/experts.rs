//! Mixtures of experts. A router picks a few of many two-layer networks for each token, and weighs their results.
//!
//! Only the two products have an operation of their own. The rest works on `[tokens, chosen, width]`, which is small
//! beside the weights.

use oarlock_ir::{CodeBits, DType, Op, Reduction, UnaryOp, ValueId};

use super::packed::{ACCURACY_OF_BYTES, unpack};
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const PLAIN: &str = "activation_alpha (only swiglu has it) activation_beta (only swiglu has it) \
    activation_type=gelu|identity|relu|silu|swiglu k normalize_routing_weights swiglu_fusion=0|1|2 (only swiglu has it) \
    swiglu_limit (only swiglu has it) use_sparse_mixer=0";
const QUANTIZED: &str = "accuracy_level activation_alpha (only swiglu has it) activation_beta (only swiglu has it) \
    activation_type=gelu|identity|relu|silu|swiglu block_size expert_weight_bits=4|8 k normalize_routing_weights \
    quant_type=int swiglu_fusion=0|1|2 (only swiglu has it) swiglu_limit (only swiglu has it) use_sparse_mixer=0 \
    weights_prepacked=0";

pub const OPERATORS: &[Operator] =
    &[one("com.microsoft.MoE", 1, PLAIN, plain), one("com.microsoft.QMoE", 1, QUANTIZED, quantized)];

/// Which experts each token goes to, and how much each one's result counts. Both are `[tokens, chosen]`.
struct Routing {
    choices: ValueId,
    shares: ValueId,
}

impl Routing {
    /// Picks the highest scores. The shares are `given` for every expert, or else are the softmax of the scores.
    fn new(node: &Node, given: Option<ValueId>, normalizes: bool) -> Result<Self> {
        let scores = node.with_rank(node.widen(node.input(1)?)?, 2)?;
        let count = node.list(&[node.int_or("k", 1)?]);
        let best = node.push(Op::TopK { axis: 1, largest: true }, &[scores, count], &[])?;
        let choices = best[1];
        let chosen = |all| node.apply(Op::GatherElements { axis: 1 }, &[all, choices]);
        let softmax = |x| node.apply(Op::Softmax { axis: 1, log: false }, &[x]);
        let shares = match (given, normalizes) {
            (None, true) => softmax(best[0])?,
            (None, false) => chosen(softmax(scores)?)?,
            (Some(given), false) => chosen(node.widen(given)?)?,
            (Some(given), true) => {
                let shares = chosen(node.widen(given)?)?;
                let sums = node.reduce(Reduction::Sum, shares, node.list(&[1]), true)?;
                node.select(node.equal(sums, 0.0)?, 0.0, node.div(shares, sums)?)?
            }
        };
        Ok(Self { choices, shares })
    }
}

/// One layer of all the experts.
struct Layer {
    product: Op,
    /// The product's operands between the rows and the choices.
    weights: Vec<ValueId>,
    bias: Option<ValueId>,
}

impl Layer {
    /// The layer whose weights are the input at this position, if that is given. Its bias follows them.
    fn plain(node: &Node, position: usize) -> Result<Option<Self>> {
        let bias = node.optional(position + 1);
        let Some(weights) = node.optional(position) else { return Ok(None) };
        let product = Op::MatMulExperts { bits: None, rounded: false };
        Ok(Some(Self { product, weights: vec![node.transpose(weights, &[0, 2, 1])?], bias }))
    }

    /// The layer whose codes are the input at this position, if that is given. Its scales and its bias follow them.
    fn quantized(node: &Node, position: usize, zeros_position: usize) -> Result<Option<Self>> {
        let bias = node.optional(position + 2);
        let Some(codes) = node.optional(position) else { return Ok(None) };
        let bits = node.size("expert_weight_bits")?.unwrap_or(4);
        let Some(&[experts, columns, bytes]) = node.ty(codes).shape().as_deref() else {
            return Err(unsupported!("experts whose weights do not have 3 axes of sizes that are known at load"));
        };
        let depth = bytes.saturating_mul(8 / bits);
        let block = node.size("block_size")?.filter(|&block| block > 0);
        let run = block.unwrap_or(depth);
        if run == 0 || !depth.is_multiple_of(run) || !run.is_multiple_of(8 / bits) {
            return Err(invalid!("blocks of {run} weights do not fill rows of {depth} with whole bytes"));
        }
        let runs = depth / run;
        let shaped =
            |x, shape: &[usize]| node.reshape(x, node.list(&Vec::from_iter(shape.iter().map(|&size| size as i64))));
        let by_run = |x| node.transpose(shaped(x, &[experts, columns, runs])?, &[0, 2, 1]);
        let zeros = match node.optional(zeros_position) {
            // Without blocks, the zero points of neighbouring columns share a byte.
            Some(zeros) => {
                let count = if block.is_some() { runs } else { columns };
                by_run(node.slice(unpack(node, zeros, bits)?, -1, 0_i64, count as i64)?)?
            }
            None => node.scalar(DType::F32, 1_i64 << (bits - 1))?,
        };
        let codes = shaped(codes, &[experts, columns, runs, bytes / runs])?;
        let scales = by_run(node.widen(node.input(position + 1)?)?)?;
        let product = Op::MatMulExperts {
            bits: Some(if bits == 4 { CodeBits::Four } else { CodeBits::Eight }),
            // The operator defines that blocks of 8 bits meet rounded rows at every level.
            rounded: node.int("accuracy_level")? == Some(ACCURACY_OF_BYTES) || (bits == 8 && block.is_some()),
        };
        Ok(Some(Self { product, weights: vec![codes, scales, zeros], bias }))
    }

    fn apply(&self, node: &Node, x: ValueId, choices: ValueId) -> Result<ValueId> {
        let y = node.apply(self.product.clone(), &[&[x], &self.weights[..], &[choices]].concat())?;
        self.bias.map_or(Ok(y), |bias| node.add(y, node.widen(node.gather(bias, choices, 0)?)?))
    }
}

fn plain(node: &Node) -> Result<ValueId> {
    let routing = Routing::new(node, None, node.flag("normalize_routing_weights", false)?)?;
    mix(node, &routing, [Layer::plain(node, 2)?, Layer::plain(node, 4)?, Layer::plain(node, 6)?])
}

fn quantized(node: &Node) -> Result<ValueId> {
    let given = node.optional(14);
    // Here ONNX Runtime follows the attribute only for shares that are given.
    let normalizes = node.flag("normalize_routing_weights", false)? || given.is_none();
    let routing = Routing::new(node, given, normalizes)?;
    mix(
        node,
        &routing,
        [Layer::quantized(node, 2, 11)?, Layer::quantized(node, 5, 12)?, Layer::quantized(node, 8, 13)?],
    )
}

/// The third layer, if there is one, reads the tokens too. The activated results of the first are its gates.
fn mix(node: &Node, routing: &Routing, layers: [Option<Layer>; 3]) -> Result<ValueId> {
    let [Some(first), Some(last), beside] = layers else {
        return Err(invalid!("it lacks the weights of its first or its second layer"));
    };
    node.widened(node.input(0)?, |x| {
        let tokens = node.reshape_to(x, &[node.dim(routing.choices, 0)?, node.list(&[1]), node.dim(x, -1)?])?;
        let gates = first.apply(node, tokens, routing.choices)?;
        let linear = beside.map(|layer| layer.apply(node, tokens, routing.choices)).transpose()?;
        let results = last.apply(node, activate(node, gates, linear)?, routing.choices)?;
        let weighted = node.mul(results, node.unsqueeze(routing.shares, &[2])?)?;
        node.reshape_like(node.reduce(Reduction::Sum, weighted, node.list(&[1]), false)?, x)
    })
}

fn activate(node: &Node, x: ValueId, linear: Option<ValueId>) -> Result<ValueId> {
    let activated = match node.text("activation_type")?.unwrap_or("relu") {
        "swiglu" => return swiglu(node, x, linear),
        "relu" => node.max(x, 0.0)?,
        "gelu" => node.unary(UnaryOp::GeluTanh, x)?,
        "silu" => node.unary(UnaryOp::Silu, x)?,
        _ => x,
    };
    linear.map_or(Ok(activated), |linear| node.mul(activated, linear))
}

/// Without a third layer, the first gives both the gates and the linear part: in turns, or as two halves.
fn swiglu(node: &Node, x: ValueId, linear: Option<ValueId>) -> Result<ValueId> {
    let every_other = |first| {
        let bounds = [first, i64::MAX, 2, 2].map(|bound| node.list(&[bound]));
        node.apply(Op::Slice, &[&[x], &bounds[..]].concat())
    };
    let [mut gates, mut linear] = match (linear, node.int_or("swiglu_fusion", 0)?) {
        (Some(linear), 0) => [x, linear],
        (Some(_), _) => {
            return Err(invalid!("it has a third layer, though swiglu_fusion says that the first holds it"));
        }
        (None, 2) => node.split(x, 2)?,
        // Models from before the attribute existed take turns too.
        (None, _) => [every_other(0)?, every_other(1)?],
    };
    if let Some(limit) = node.float("swiglu_limit")? {
        gates = node.min(gates, limit)?;
        linear = node.clamp(linear, -limit, limit)?;
    }
    let gates = node.swish(gates, node.float_or("activation_alpha", 1.0)?)?;
    node.mul(gates, node.add(linear, node.float_or("activation_beta", 0.0)?)?)
}
