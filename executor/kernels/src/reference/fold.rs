//! Puts windows back into an image, and adds up where they overlap.

use oarlock_ir::Window;
use oarlock_ir::geometry::Sweep;

use super::number::{Source, Target, Wide};
use super::{Prepared, ints, kernel};
use crate::{Error, Request};

/// How the windows of a fold lie along each axis of its image.
pub fn sweeps(request: &Request<'_>, window: &Window) -> Result<Vec<Sweep>, Error> {
    let axes = request.results[0].shape[2..].iter().zip(ints(request, 2).unwrap_or_default()).enumerate();
    axes.map(|(axis, (&size, taps))| Ok(Sweep::of_fold(window, axis, size, taps as usize)?)).collect()
}

/// The element of the image on which a tap of a window falls, unless that is in the padding. All count in row-major order.
pub fn landing(sweeps: &[Sweep], mut window: usize, mut tap: usize) -> Option<usize> {
    let mut element = 0;
    let mut stride = 1;
    for sweep in sweeps.iter().rev() {
        element += stride * sweep.source(window % sweep.output, tap % sweep.taps)?;
        stride *= sweep.input;
        window /= sweep.output;
        tap /= sweep.taps;
    }
    Some(element)
}

pub fn prepare<W: Wide>(request: &Request<'_>, window: &Window) -> Prepared {
    let sweeps = sweeps(request, window)?;
    let dtype = request.results[0].dtype;
    let area: usize = sweeps.iter().map(|sweep| sweep.input).product();
    let taps: usize = sweeps.iter().map(|sweep| sweep.taps).product();
    let windows = request.operands[0].layout.shape[2];
    let planes = request.results[0].count() / area;
    kernel(area, move |call| {
        let source = Source::new(call, 0, dtype);
        let mut target = Target::new(call, 0, dtype);
        let sums = &mut call.scratch::<W>()[..area];
        for plane in 0..planes {
            sums.fill(W::ZERO);
            for number in 0..taps * windows {
                if let Some(element) = landing(&sweeps, number % windows, number / windows) {
                    sums[element] = sums[element].plus(source.get(plane * taps * windows + number));
                }
            }
            target.store(plane * area, 1, sums);
        }
        Ok(())
    })
}
