//! Folds zero padding into a convolution's window, and per-channel arithmetic into its weights and one bias.

use slotmap::SparseSecondaryMap;
use smallvec::smallvec;

use super::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{BinaryOp, Constant, Conv, DType, Instruction, Op, PadMode, Padding, Source, ValueId, geometry};

/// `conv(input, weights) * scales + offsets`, with a scale and an offset for each channel.
#[derive(Clone)]
struct Affine {
    conv: Box<Conv>,
    /// In the new program.
    input: ValueId,
    weights: Constant,
    scales: Vec<f64>,
    offsets: Vec<f64>,
    sources: Vec<Source>,
}

/// The old values that are affine in a convolution's result.
#[derive(Default)]
pub struct Fold(SparseSecondaryMap<ValueId, Affine>);

/// The convolution with the padding of `input` in its window, and what was padded.
fn absorb_padding<'a>(rewriter: &Rewriter<'a>, conv: &Conv, input: ValueId) -> Option<(Box<Conv>, &'a Instruction)> {
    const LARGEST: i64 = 1 << 16;
    let program = rewriter.old;
    let mut conv = Box::new(conv.clone());
    let pad =
        program.producer(input).filter(|pad| pad.op == Op::Pad(PadMode::Constant) && conv.transposition.is_none())?;
    let Padding::Explicit(window) = &mut conv.window.padding else { return None };
    let axes = geometry::optional_ints(pad.operands.get(3).map(|&axes| program.fact(axes)).as_ref())?;
    let pads = geometry::pads(&program.fact(pad.operands[1]).ints()?, axes.as_deref(), window.len() + 2).ok()?;
    let fits = program.fact(pad.operands[2]).scalar()?.to_f64() == 0.0
        && pads[..2] == [[0, 0]; 2]
        && pads.as_flattened().iter().all(|pad| (0..=LARGEST).contains(pad));
    window
        .as_flattened_mut()
        .iter_mut()
        .zip(pads[2..].as_flattened())
        .for_each(|(pad, more)| *pad = pad.wrapping_add(*more as usize));
    fits.then_some((conv, pad))
}

impl Affine {
    /// A constant's value for each channel, if it is the same everywhere else and does not enlarge the result.
    fn per_channel(&self, constant: &Constant) -> Option<Vec<f32>> {
        let shape = constant.shape();
        let spatial = self.conv.window.strides.len();
        let channels = self.scales.len();
        let fits = |(from_back, &size): (usize, &usize)| size == 1 || (from_back == spatial && size == channels);
        if shape.len() > spatial + 2 || !shape.iter().rev().enumerate().all(fits) {
            return None;
        }
        Some(constant.to_vec::<f32>().ok()?.into_iter().cycle().take(channels).collect())
    }

    fn then(&self, op: BinaryOp, constant: &Constant) -> Option<Self> {
        let mut next = self.clone();
        for ((scale, offset), value) in next.scales.iter_mut().zip(&mut next.offsets).zip(self.per_channel(constant)?) {
            let value = f64::from(value);
            (*scale, *offset) = match op {
                BinaryOp::Add => (*scale, *offset + value),
                BinaryOp::Sub => (*scale, *offset - value),
                BinaryOp::Mul => (*scale * value, *offset * value),
                BinaryOp::Div => (*scale / value, *offset / value),
                _ => return None,
            };
        }
        // Extreme factors could overflow the weights where the result would not have.
        let tame = next.scales.iter().all(|scale| scale.abs() < 1e12)
            && next.offsets.iter().all(|&offset| (offset as f32).is_finite());
        tame.then_some(next)
    }

    fn build(&self, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let narrow = |values: &[f64]| values.iter().map(|&value| value as f32).collect::<Vec<_>>();
        let is_scaled = self.scales.iter().any(|&scale| scale != 1.0);
        // Scaling halves would round them again.
        let scales_weights = is_scaled && self.weights.dtype() == DType::F32;
        let weights = if scales_weights {
            self.weights.scaled(usize::from(self.conv.transposition.is_some()), narrow(&self.scales))?
        } else {
            self.weights.clone()
        };
        let builder = &mut rewriter.builder;
        builder.set_sources([]);
        builder.add_sources(&self.sources);
        let weights = builder.constant(weights);
        let mut result = builder.apply(Op::Conv(self.conv.clone()), &[self.input, weights])?;
        let shape: Vec<_> =
            [self.offsets.len()].into_iter().chain(self.conv.window.strides.iter().map(|_| 1)).collect();
        let steps = [
            (is_scaled && !scales_weights, BinaryOp::Mul, &self.scales),
            (self.offsets.iter().any(|&offset| offset != 0.0), BinaryOp::Add, &self.offsets),
        ];
        for (_, op, values) in steps.into_iter().filter(|(is_needed, ..)| *is_needed) {
            let values = builder.constant(Constant::new(&shape, &narrow(values))?);
            result = builder.binary(op, result, values)?;
        }
        Ok(result)
    }
}

impl Fold {
    fn start(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction, conv: &Conv) -> Result<ValueId> {
        let padded = absorb_padding(rewriter, conv, instruction.operands[0]);
        let input = rewriter.map(padded.as_ref().map_or(instruction.operands[0], |(_, pad)| pad.operands[0]))?;
        let sources: Vec<_> =
            instruction.sources.iter().chain(padded.iter().flat_map(|(_, pad)| pad.sources())).cloned().collect();
        let conv = padded.map_or_else(|| Box::new(conv.clone()), |(conv, _)| conv);
        rewriter.builder.set_sources(sources.iter().cloned());
        let result =
            rewriter.builder.apply(Op::Conv(conv.clone()), &[input, rewriter.map(instruction.operands[1])?])?;
        let weights = rewriter.old.constant(instruction.operands[1]).filter(|weights| {
            let is_valid = weights.shape().len() == conv.window.strides.len() + 2 && weights.element_count() > 0;
            is_valid
                && rewriter.old.ty(instruction.results[0]).dtype() == DType::F32
                && (conv.transposition.is_none() || conv.groups == 1)
        });
        if let Some(weights) = weights.cloned() {
            let channels = weights.shape()[usize::from(conv.transposition.is_some())];
            let affine =
                Affine { conv, input, weights, scales: vec![1.0; channels], offsets: vec![0.0; channels], sources };
            self.0.insert(instruction.results[0], affine);
        }
        Ok(result)
    }
}

impl Rule for Fold {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        let (op, orders) = match (&instruction.op, &instruction.operands[..]) {
            (Op::Conv(conv), _) if conv.epilogue.is_none() && !conv.window.channels_last => {
                return Ok(Some(smallvec![self.start(rewriter, instruction, conv)?]));
            }
            (&Op::Binary(op @ (BinaryOp::Add | BinaryOp::Mul)), &[a, b]) => (op, [(a, b), (b, a)]),
            (&Op::Binary(op), &[a, b]) => (op, [(a, b); 2]),
            _ => return Ok(None),
        };
        let next = orders.into_iter().find_map(|(x, constant)| {
            rewriter.absorbable(x)?;
            self.0.get(x)?.then(op, rewriter.old.constant(constant)?)
        });
        let Some(mut affine) = next else { return Ok(None) };
        affine.sources.truncate(Instruction::MOST_SOURCES);
        affine.sources.extend(instruction.sources.iter().cloned());
        let result = affine.build(rewriter)?;
        self.0.insert(instruction.results[0], affine);
        Ok(Some(smallvec![result]))
    }
}
