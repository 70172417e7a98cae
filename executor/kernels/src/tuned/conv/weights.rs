//! How a convolution's weights are packed. It depends on the weights and the attributes, never on the input.

use std::ops::Range;

use oarlock_ir::{Conv, Padding};

use super::winograd::Tiling;
use crate::Tier;
use crate::tuned::image::Planar;
use crate::tuned::product::{Panels, Strides};

/// Depthwise weights are padded to a multiple of this many channels.
pub const CHANNEL_BLOCK: usize = crate::tuned::simd::MOST_LANES;

/// A plan lists every tap, so a filter with more is left to the reference kernel.
const MOST_TAPS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    /// For each group, a matrix of `[tap, input]` by outputs.
    Direct,
    /// `[tap, channel]`.
    Depthwise,
    /// As they are given, for the [planar](super::planar) kernel.
    Planar,
    /// For each group, each phase along the slices and each phase down, a matrix of `[forward tap, input]` by `[phase across, output]`.
    Transposed(Phases),
    /// Nothing is stored but the Winograd form.
    OnlyWinograd,
}

/// How the taps of a [transposed](super::transposed) convolution fall into phases along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AxisPhases {
    taps: usize,
    /// The stride, which is the number of phases.
    pub stride: usize,
    dilation: usize,
}

impl AxisPhases {
    /// The taps of the forward convolution that does every phase's work.
    pub fn forward_taps(self) -> usize {
        (self.taps - 1).saturating_mul(self.dilation).saturating_add(1).div_ceil(self.stride)
    }

    /// The phase that a tap adds to.
    fn phase(self, tap: usize) -> usize {
        tap * self.dilation % self.stride
    }

    /// The forward tap that stands for a tap. Later taps reach further back in the input.
    fn forward_tap(self, tap: usize) -> usize {
        self.forward_taps() - 1 - tap * self.dilation / self.stride
    }

    /// The forward taps of a phase that are not fillers.
    pub fn real_taps(self, phase: usize) -> impl Iterator<Item = usize> {
        (0..self.taps).filter(move |&tap| self.phase(tap) == phase).map(move |tap| self.forward_tap(tap))
    }
}

/// The phases of a transposed convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Phases {
    /// Along the first of three spatial axes. With fewer, there is one phase of one tap.
    pub slices: AxisPhases,
    pub down: AxisPhases,
    pub across: AxisPhases,
}

impl Phases {
    /// The matrices of one group.
    pub fn matrices(self) -> usize {
        self.slices.stride.saturating_mul(self.down.stride)
    }

    /// Whether some forward taps of some phases stand for no tap, and have weights of zero.
    pub fn has_fillers(self) -> bool {
        [self.slices, self.down, self.across].iter().any(|axis| axis.forward_taps() * axis.stride != axis.taps)
    }

    /// The forward taps of a phase within one slice that are not fillers.
    pub fn real_taps(self, phase: Planar) -> impl Iterator<Item = Planar> {
        let line = move |down| self.across.real_taps(phase.across).map(move |across| Planar { down, across });
        self.down.real_taps(phase.down).flat_map(line)
    }
}

/// A layout of weights: that of `method`, followed by the Winograd form if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filters {
    pub method: Method,
    pub winograd: Option<Tiling>,
    pub groups: usize,
    /// The input channels of one group.
    pub inputs: usize,
    /// The output channels of one group.
    pub outputs: usize,
    /// The taps of a volume's filter are listed as those of its slices, one under another.
    pub taps: Planar,
    /// The taps along the first of three spatial axes.
    slice_taps: Option<usize>,
    /// The layout of each of the method's matrices.
    pub panels: Panels,
}

impl Filters {
    /// The compact layout, unless only the reference kernel can use these weights.
    pub fn new(tier: Tier, conv: &Conv, shape: &[usize]) -> Option<Self> {
        let groups = conv.groups;
        let slice_taps = if shape.len() == 5 { Some(shape[2]) } else { None };
        let taps = match *shape {
            [_, _, slices, down, across] => Planar { down: slices.checked_mul(down)?, across },
            _ => Planar::of_axes(shape.get(2..)?)?,
        };
        let fits = shape.len() == conv.window.strides.len() + 2 && shape[0].is_multiple_of(groups);
        if !fits || shape.contains(&0) || taps.area() > MOST_TAPS {
            return None;
        }
        let mut filters = if conv.transposition.is_some() {
            let window = &conv.window;
            let mut axes = [AxisPhases { taps: 1, stride: 1, dilation: 1 }; 3];
            for (phases, axis) in axes.iter_mut().rev().zip((0..window.strides.len()).rev()) {
                *phases = AxisPhases {
                    taps: shape[axis + 2],
                    stride: window.strides[axis],
                    dilation: window.dilations[axis],
                };
            }
            let [slices, down, across] = axes;
            let inputs = shape[0] / groups;
            let outputs = shape[1];
            let depth = axes.iter().map(|axis| axis.forward_taps()).fold(inputs, usize::saturating_mul);
            let panels = Panels::new(tier, depth, outputs.checked_mul(across.stride)?);
            let method = Method::Transposed(Phases { slices, down, across });
            Self { method, winograd: None, groups, inputs, outputs, taps, slice_taps, panels }
        } else {
            let inputs = shape[1];
            let outputs = shape[0] / groups;
            let panels = Panels::new(tier, taps.area() * inputs, outputs);
            let is_depthwise = groups > 1 && inputs == 1 && outputs == 1;
            let method = if is_depthwise { Method::Depthwise } else { Method::Direct };
            Self { method, winograd: None, groups, inputs, outputs, taps, slice_taps, panels }
        };
        if filters.suits_planes(conv) {
            filters.method = Method::Planar;
        }
        filters.is_in_proportion(shape.iter().product()).then_some(filters)
    }

    /// Whether vectors along the image are quicker than vectors of channels. The numbers are estimates.
    fn suits_planes(&self, conv: &Conv) -> bool {
        /// Up to this many channels fill at most half a vector of AVX2.
        const FEW_CHANNELS: usize = 4;
        /// Copying an input to its plane pays once this many taps read it.
        const LEAST_USES: usize = 4;
        /// Beyond these, a task's planes would be mostly halo, or outgrow the cache.
        const MOST_STEP: usize = 4;
        const MOST_TERMS: usize = 4096;
        let window = &conv.window;
        if window.strides.iter().chain(&window.dilations).any(|&step| step > MOST_STEP) {
            return false;
        }
        let phases: usize = window.strides.iter().product();
        let is_worth_copying = self.inputs <= FEW_CHANNELS || self.taps.area() >= LEAST_USES * phases;
        let fills_vectors =
            self.outputs > FEW_CHANNELS || (self.method == Method::Depthwise && self.groups > FEW_CHANNELS);
        !fills_vectors && is_worth_copying && self.taps.area().saturating_mul(self.inputs) <= MOST_TERMS
    }

    /// Strides and dilations far beyond the taps would fill the transposed form with little but zeros.
    fn is_in_proportion(&self, weights: usize) -> bool {
        const MOST_GROWTH: usize = 64;
        /// A few weights are mostly padding in any layout, and take little room all the same.
        const FEW_WEIGHTS: usize = 1024;
        self.size() / MOST_GROWTH <= weights + FEW_WEIGHTS
    }

    /// A larger layout that takes fewer multiplications, if there is one.
    pub fn with_winograd(self, tier: Tier, conv: &Conv) -> Option<Self> {
        /// Up to this many weights are also kept as they are, for inputs too small to fill Winograd's tiles.
        const KEPT_TWICE: usize = 256 << 10;
        /// Beyond these, most of a tile would be padding.
        const MOST_DILATION: usize = 32;
        const MOST_PADDING: usize = 1024;
        /// Beyond this, one tile spans a usual image at the depth of such layers, so the direct form must be at hand.
        const MOST_SURE_DILATION: usize = 6;
        let window = &conv.window;
        let widest_padding = match &window.padding {
            Padding::Explicit(pads) => pads.as_flattened().iter().copied().max().unwrap_or(0),
            _ => 0,
        };
        // A volume's slices are then a batch of plain images.
        let keeps_slices_apart = self.slice_taps == Some(1)
            && matches!(&window.padding, Padding::Explicit(pads) if pads.first() == Some(&[0, 0]));
        let suits = self.method == Method::Direct
            && (self.slice_taps.is_none() || keeps_slices_apart)
            && self.groups == 1
            && window.strides.iter().all(|&stride| stride == 1)
            && window.dilations.iter().all(|&dilation| dilation <= MOST_DILATION)
            && widest_padding <= MOST_PADDING;
        if !suits {
            return None;
        }
        let is_padded_across = matches!(&window.padding, Padding::Explicit(pads) if pads.last() != Some(&[0, 0]));
        let taps = match self.taps {
            Planar { down, across: 1 } if !is_padded_across => Planar { down: 1, across: down },
            taps => taps,
        };
        let tiling = Tiling::new(tier, taps, self.inputs, self.outputs)?;
        if self.size() <= KEPT_TWICE {
            return Some(Self { winograd: Some(tiling), ..self });
        }
        let is_atrous = self.taps.down > 1 && window.dilations.iter().any(|&dilation| dilation > MOST_SURE_DILATION);
        (!is_atrous).then_some(Self { winograd: Some(tiling), method: Method::OnlyWinograd, ..self })
    }

    /// The elements before the Winograd form.
    pub fn compact_size(&self) -> usize {
        let matrices = self.panels.size().saturating_mul(self.groups);
        match self.method {
            Method::Direct => matrices,
            Method::Depthwise => self.taps.area() * self.groups.next_multiple_of(CHANNEL_BLOCK),
            Method::Planar => self.groups * self.outputs * self.inputs * self.taps.area(),
            Method::Transposed(phases) => matrices.saturating_mul(phases.matrices()),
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
            Method::Depthwise | Method::Planar => 1,
            Method::Transposed(_) => self.groups,
        }
    }

    /// The original elements of a piece.
    pub fn piece(&self, piece: usize) -> Range<usize> {
        let filter = self.inputs * self.taps.area();
        let outputs = match self.method {
            Method::Direct | Method::OnlyWinograd => {
                let first = piece / self.panels.count() * self.outputs;
                let panel = piece % self.panels.count();
                let span = self.panels.span(panel..panel + 1);
                first + span.start..first + span.end
            }
            Method::Depthwise | Method::Planar => 0..self.groups * self.outputs,
            Method::Transposed(_) => piece * self.outputs..(piece + 1) * self.outputs,
        };
        outputs.start * filter..outputs.end * filter
    }

    /// Packs one piece into the whole `target`.
    pub fn pack(&self, piece: usize, weights: &[f32], target: &mut [f32]) {
        let fits = weights.len() == self.piece(piece).len() && target.len() == self.size();
        assert!(fits, "weights do not fit their layout");
        let (compact, transformed) = target.split_at_mut(self.compact_size());
        if let Some(tiling) = self.winograd {
            tiling.pack(piece, weights, transformed);
        }
        match self.method {
            Method::Direct => self.pack_direct(piece, weights, compact),
            Method::Depthwise => self.pack_depthwise(weights, compact),
            Method::Planar => compact.copy_from_slice(weights),
            Method::Transposed(phases) => {
                let size = phases.matrices() * self.panels.size();
                self.pack_transposed(phases, weights, &mut compact[piece * size..][..size]);
            }
            Method::OnlyWinograd => {}
        }
    }

    fn pack_direct(&self, piece: usize, weights: &[f32], matrices: &mut [f32]) {
        let taps = self.taps.area();
        let matrix = &mut matrices[piece / self.panels.count() * self.panels.size()..];
        let panel = piece % self.panels.count();
        let strides = Strides { row: taps, column: taps * self.inputs };
        for tap in 0..taps {
            let rows = tap * self.inputs..(tap + 1) * self.inputs;
            // SAFETY: the piece holds this panel's filters whole, and `matrix` starts with its group's panels.
            unsafe { self.panels.pack(weights[tap..].as_ptr(), strides, rows, panel..panel + 1, matrix.as_mut_ptr()) }
        }
    }

    fn pack_depthwise(&self, weights: &[f32], target: &mut [f32]) {
        for (tap, row) in target.chunks_exact_mut(self.groups.next_multiple_of(CHANNEL_BLOCK)).enumerate() {
            row.fill(0.0);
            for (slot, &weight) in row.iter_mut().zip(weights[tap..].iter().step_by(self.taps.area())) {
                *slot = weight;
            }
        }
    }

    fn pack_transposed(&self, phases: Phases, weights: &[f32], matrices: &mut [f32]) {
        let panels = &self.panels;
        let taps = self.taps.area();
        matrices.fill(0.0);
        for tap in 0..taps {
            let slice = tap / self.taps.across / phases.down.taps;
            let down = tap / self.taps.across % phases.down.taps;
            let across = tap % self.taps.across;
            let phase = phases.slices.phase(slice) * phases.down.stride + phases.down.phase(down);
            let matrix = &mut matrices[phase * panels.size()..];
            let forward_line =
                phases.slices.forward_tap(slice) * phases.down.forward_taps() + phases.down.forward_tap(down);
            let forward_tap = forward_line * phases.across.forward_taps() + phases.across.forward_tap(across);
            for output in 0..self.outputs {
                let column = phases.across.phase(across) * self.outputs + output;
                let first = panels.offset(forward_tap * self.inputs, column);
                let stride = panels.stride(column / panels.width);
                for input in 0..self.inputs {
                    matrix[first + input * stride] = weights[(input * self.outputs + output) * taps + tap];
                }
            }
        }
    }
}
