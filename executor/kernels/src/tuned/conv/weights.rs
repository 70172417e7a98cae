//! How a convolution's weights are packed. It depends on the weights and the attributes, never on the input.

use std::ops::Range;

use oarlock_ir::{Conv, Padding};

use super::tiling::Tiling;
use crate::Tier;
use crate::tuned::panels::Panels;

/// Depthwise weights are padded to a multiple of this many channels.
pub const CHANNEL_BLOCK: usize = crate::tuned::simd::MOST_LANES;

/// A plan lists every tap.
const MOST_TAPS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    /// For each group, a matrix of `[tap, input]` by outputs.
    Direct,
    /// `[tap, channel]`.
    Depthwise,
    /// A forward convolution that gives all the outputs between two inputs at once. For each group and each phase
    /// down, a matrix of `[tap, input]` by `[phase across, output]`.
    Transposed { strides: [usize; 2], dilations: [usize; 2] },
    /// Nothing is stored but the Winograd form.
    OnlyWinograd,
}

/// A layout of weights: that of `method`, followed by the Winograd form if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filters {
    pub method: Method,
    pub winograd: Option<Tiling>,
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    pub taps: [usize; 2],
    pub panels: Panels,
}

/// The taps of the forward convolution that does a transposed one's work along an axis.
pub fn phase_taps(taps: usize, stride: usize, dilation: usize) -> usize {
    ((taps - 1).saturating_mul(dilation).saturating_add(1)).div_ceil(stride)
}

fn pair(values: &[usize]) -> Option<[usize; 2]> {
    match *values {
        [across] => Some([1, across]),
        [down, across] => Some([down, across]),
        _ => None,
    }
}

impl Filters {
    /// The compact layout, unless only the reference kernel can use these weights.
    pub fn new(tier: Tier, conv: &Conv, shape: &[usize]) -> Option<Self> {
        let (groups, taps) = (conv.groups, pair(shape.get(2..)?)?);
        let (strides, dilations) = (pair(&conv.window.strides)?, pair(&conv.window.dilations)?);
        if shape.contains(&0)
            || taps[0] * taps[1] > MOST_TAPS
            || shape.len() != conv.window.strides.len() + 2
            || !shape[0].is_multiple_of(groups)
        {
            return None;
        }
        let (whole, grouped) = (shape[0] / groups, shape[1]);
        let (method, inputs, outputs, panels) = if conv.transposition.is_some() {
            let depth = (0..2).fold(whole, |depth, axis| {
                depth.saturating_mul(phase_taps(taps[axis], strides[axis], dilations[axis]))
            });
            (
                Method::Transposed { strides, dilations },
                whole,
                grouped,
                Panels::new(tier, depth, grouped.checked_mul(strides[1])?),
            )
        } else {
            let method = if groups > 1 && (whole, grouped) == (1, 1) { Method::Depthwise } else { Method::Direct };
            (method, grouped, whole, Panels::new(tier, taps[0] * taps[1] * grouped, whole))
        };
        let filters = Self { method, winograd: None, groups, inputs, outputs, taps, panels };
        // Strides and dilations far beyond the taps would fill the transposed form with zeros.
        (filters.size() / 64 <= shape.iter().product::<usize>() + 1024).then_some(filters)
    }

    /// A larger layout that takes fewer multiplications, if there is one.
    pub fn with_winograd(self, tier: Tier, conv: &Conv) -> Option<Self> {
        /// Up to this many weights are also kept as they are, for inputs too small to fill Winograd's tiles.
        const KEPT_TWICE: usize = 256 << 10;
        let window = &conv.window;
        let modest = window.dilations.iter().all(|&dilation| dilation <= 32)
            && !matches!(&window.padding, Padding::Explicit(pads) if pads.as_flattened().iter().any(|&pad| pad > 1024));
        let suits =
            self.method == Method::Direct && self.groups == 1 && window.strides.iter().all(|&stride| stride == 1);
        let tiling = Tiling::new(tier, self.taps, self.inputs, self.outputs).filter(|_| suits && modest)?;
        Some(Self {
            winograd: Some(tiling),
            method: if self.size() <= KEPT_TWICE { self.method } else { Method::OnlyWinograd },
            ..self
        })
    }

    /// The elements before the Winograd form.
    pub fn compact_size(&self) -> usize {
        match self.method {
            Method::Direct => self.panels.size().saturating_mul(self.groups),
            Method::Depthwise => self.taps[0] * self.taps[1] * self.groups.next_multiple_of(CHANNEL_BLOCK),
            Method::Transposed { strides, .. } => {
                self.panels.size().saturating_mul(self.groups).saturating_mul(strides[0])
            }
            Method::OnlyWinograd => 0,
        }
    }

    /// The elements of the packed weights.
    pub fn size(&self) -> usize {
        self.compact_size().saturating_add(self.winograd.map_or(0, |tiling| tiling.size()))
    }

    /// Into how many pieces the original weights are cut, so that packing holds only one at a time.
    pub fn pieces(&self) -> usize {
        match self.method {
            Method::Direct | Method::OnlyWinograd => self.groups * self.panels.count(),
            Method::Depthwise => 1,
            Method::Transposed { .. } => self.groups,
        }
    }

    /// The original elements of a piece.
    pub fn piece(&self, piece: usize) -> Range<usize> {
        let filter = self.inputs * self.taps[0] * self.taps[1];
        let outputs = match self.method {
            Method::Direct | Method::OnlyWinograd => {
                let (first, panel) = (piece / self.panels.count() * self.outputs, piece % self.panels.count());
                let span = self.panels.span(panel..panel + 1);
                first + span.start..first + span.end
            }
            Method::Depthwise => 0..self.groups,
            Method::Transposed { .. } => piece * self.outputs..(piece + 1) * self.outputs,
        };
        outputs.start * filter..outputs.end * filter
    }

    /// Packs one piece into the whole `target`.
    pub fn pack(&self, piece: usize, weights: &[f32], target: &mut [f32]) {
        assert!(
            weights.len() == self.piece(piece).len() && target.len() == self.size(),
            "weights do not fit their layout"
        );
        let (taps, panels, (compact, transformed)) =
            (self.taps[0] * self.taps[1], &self.panels, target.split_at_mut(self.compact_size()));
        if let Some(tiling) = self.winograd {
            tiling.pack(piece, weights, transformed);
        }
        match self.method {
            Method::Direct => {
                let (matrix, panel) = (&mut compact[piece / panels.count() * panels.size()..], piece % panels.count());
                for tap in 0..taps {
                    let rows = tap * self.inputs..(tap + 1) * self.inputs;
                    // SAFETY: the piece holds this panel's filters whole, and `matrix` starts with its group's panels.
                    unsafe {
                        panels.pack(
                            weights[tap..].as_ptr(),
                            [taps, taps * self.inputs],
                            rows,
                            panel..panel + 1,
                            matrix.as_mut_ptr(),
                        )
                    }
                }
            }
            Method::Depthwise => {
                for (tap, row) in compact.chunks_exact_mut(self.groups.next_multiple_of(CHANNEL_BLOCK)).enumerate() {
                    row.fill(0.0);
                    row.iter_mut().zip(weights[tap..].iter().step_by(taps)).for_each(|(slot, &weight)| *slot = weight);
                }
            }
            Method::Transposed { strides, dilations } => {
                let size = strides[0] * panels.size();
                self.pack_transposed(strides, dilations, weights, &mut compact[piece * size..][..size]);
            }
            Method::OnlyWinograd => {}
        }
    }

    fn pack_transposed(&self, strides: [usize; 2], dilations: [usize; 2], weights: &[f32], matrices: &mut [f32]) {
        let (panels, taps) = (&self.panels, self.taps[0] * self.taps[1]);
        let forward = [0, 1].map(|axis| phase_taps(self.taps[axis], strides[axis], dilations[axis]));
        // The phase that a tap adds to, and the forward tap that stands for it.
        let place = |axis: usize, tap: usize| {
            (tap * dilations[axis] % strides[axis], forward[axis] - 1 - tap * dilations[axis] / strides[axis])
        };
        matrices.fill(0.0);
        for (tap, output) in (0..taps).flat_map(|tap| (0..self.outputs).map(move |output| (tap, output))) {
            let ((phase_down, down), (phase_across, across)) =
                (place(0, tap / self.taps[1]), place(1, tap % self.taps[1]));
            let column = phase_across * self.outputs + output;
            let (offset, stride) = panels.locate(column / panels.width);
            let first = phase_down * panels.size()
                + offset
                + (down * forward[1] + across) * self.inputs * stride
                + column % panels.width;
            for input in 0..self.inputs {
                matrices[first + input * stride] = weights[(input * self.outputs + output) * taps + tap];
            }
        }
    }
}
