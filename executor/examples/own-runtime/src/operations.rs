//! The language's operations. An image is `u8[rows, columns]`.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use oarlock_ir::{Custom, DType, Definition, Definitions, Failure, TensorRef, Type};

const ROWS: usize = 16;
const COLUMNS: usize = 96;
/// From dark to bright.
const SHADES: &[u8] = b" .:-=+*#";

/// What lies outside a program. Operations reach it as the named resources `camera` and `screen`.
#[derive(Default)]
pub struct World {
    frames_taken: AtomicUsize,
    screen: Mutex<String>,
}

impl World {
    /// All that has been shown.
    pub fn screen(&self) -> String {
        self.screen.lock().unwrap().clone()
    }
}

/// Every operation, with this world's camera and screen.
pub fn definitions(world: &Arc<World>) -> Definitions {
    let mean = |pixels: &[u8]| (pixels.iter().map(|&pixel| usize::from(pixel)).sum::<usize>() / pixels.len()) as u8;
    let brightest = |pixels: &[u8]| pixels.iter().copied().fold(0, u8::max);
    Definitions::from_iter([
        camera(world.clone()),
        show(world.clone()),
        filter("blur", mean),
        filter("grow", brightest),
        difference(),
        decimate(),
    ])
}

/// The next frame, in which a bright disc has moved to the right. It changes the camera, so two calls are never merged.
fn camera(world: Arc<World>) -> Definition {
    let frame_type = |_: &Custom, _: &[Type]| Ok(vec![Type::fixed(DType::U8, &[ROWS, COLUMNS])]);
    Definition::new("camera", frame_type).operands(0).writes("camera").evaluator(move |_, _, results| {
        let centre = 20 + 12 * world.frames_taken.fetch_add(1, Ordering::Relaxed);
        for (index, pixel) in results[0].bytes_mut().iter_mut().enumerate() {
            // A character is twice as tall as it is wide.
            let down = 2 * (index / COLUMNS).abs_diff(ROWS / 2);
            let across = (index % COLUMNS).abs_diff(centre);
            *pixel = if down * down + across * across < 100 { u8::MAX } else { 0 };
        }
        Ok(())
    })
}

/// Draws an image under those that the screen has already.
fn show(world: Arc<World>) -> Definition {
    Definition::new("show", |_, _| Ok(Vec::new())).operands(1).writes("screen").evaluator(move |_, operands, _| {
        let mut screen = world.screen.lock().unwrap();
        for row in operands[0].bytes().chunks(operands[0].shape()[1]) {
            screen.extend(row.iter().map(|&pixel| char::from(SHADES[usize::from(pixel) * SHADES.len() / 256])));
            screen.push('\n');
        }
        Ok(())
    })
}

/// Makes each pixel from those within `radius` of it, as far as they lie in the image.
fn filter(name: &str, combine: fn(&[u8]) -> u8) -> Definition {
    Definition::new(name, |_, operands| Ok(operands.to_vec()))
        .operands(1)
        .verifier(|call, _| Ok(call.size("radius").map(drop)?))
        .evaluator(move |call, operands, results| {
            let radius = call.size("radius")?;
            let around = |centre: usize| centre.saturating_sub(radius)..centre + radius + 1;
            let columns = operands[0].shape()[1];
            for (index, pixel) in results[0].bytes_mut().iter_mut().enumerate() {
                *pixel = combine(&window(&operands[0], around(index / columns), around(index % columns)));
            }
            Ok(())
        })
}

fn window(image: &TensorRef<'_>, rows: Range<usize>, columns: Range<usize>) -> Vec<u8> {
    let rows = image.bytes().chunks(image.shape()[1]).take(rows.end).skip(rows.start);
    rows.flat_map(|row| &row[columns.start..columns.end.min(row.len())]).copied().collect()
}

/// How far apart two images are at each pixel.
fn difference() -> Definition {
    let shape_rule = |_: &Custom, operands: &[Type]| {
        if operands[0] != operands[1] {
            return Err(format!("{} and {} are not of one size", operands[0], operands[1]).into());
        }
        Ok(vec![operands[0].clone()])
    };
    Definition::new("difference", shape_rule).operands(2).evaluator(|_, operands, results| {
        for (index, pixel) in results[0].bytes_mut().iter_mut().enumerate() {
            *pixel = operands[0].bytes()[index].abs_diff(operands[1].bytes()[index]);
        }
        Ok(())
    })
}

/// Keeps one row and one column in every `factor`.
fn decimate() -> Definition {
    fn shape_rule(call: &Custom, operands: &[Type]) -> Result<Vec<Type>, Failure> {
        let factor = call.size("factor")?;
        let sizes = operands[0].dims().ok_or("its operand has no rank")?;
        Ok(vec![Type::new(DType::U8, sizes.iter().map(|size| size.map(|size| size.div_ceil(factor))))])
    }
    Definition::new("decimate", shape_rule)
        .operands(1)
        .verifier(|call, _| if call.size("factor")? > 0 { Ok(()) } else { Err("its factor is 0".into()) })
        .evaluator(|call, operands, results| {
            let factor = call.size("factor")?;
            let rows = operands[0].bytes().chunks(operands[0].shape()[1]).step_by(factor);
            let kept = rows.flat_map(|row| row.iter().step_by(factor));
            for (pixel, &source) in results[0].bytes_mut().iter_mut().zip(kept) {
                *pixel = source;
            }
            Ok(())
        })
}
