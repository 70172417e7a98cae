//! Turns drawings in text into the network's small images, and those back into text.

/// The width and the height of an image.
pub const SIDE: usize = 8;
/// A digit in the training data fills the height of its image but not the width. Drawings are fitted to match.
const WIDEST: f32 = 4.5;
const USUAL_INK: f32 = 19.0;
const TAB_STOP: usize = 8;

/// Rows of ink, from 0 to 1.
pub type Image = [[f32; SIDE]; SIDE];

/// One row, two characters to a pixel so that it looks square.
pub fn shade(row: &[f32; SIDE]) -> String {
    row.iter().map(|ink| ["  ", "░░", "▒▒", "▓▓", "██"][(ink * 4.0).round() as usize]).collect()
}

/// Fits a drawing of any size to an image. Anything but spaces and dots is ink. `None` if there is no ink.
pub fn from_drawing(text: &str) -> Option<Image> {
    let mut marks = Vec::new();
    for (row, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let mut column = 0;
        for character in line.chars() {
            if !character.is_whitespace() && character != '.' {
                marks.push([row, column]);
            }
            column += if character == '\t' { TAB_STOP - column % TAB_STOP } else { 1 };
        }
    }
    let bounds = |axis: usize| {
        let places = marks.iter().map(|mark| mark[axis]);
        Some((places.clone().min()?, (places.clone().max()? - places.min()? + 1) as f32))
    };
    let (top, rows) = bounds(0)?;
    let (left, columns) = bounds(1)?;
    let height = SIDE as f32;
    let width = (SIDE as f32 * columns / rows).clamp(2.0, WIDEST);

    // How much of a pixel a mark covers along one axis, on which `count` marks span `extent` pixels in the middle.
    let cover = |pixel: usize, mark: usize, count: f32, extent: f32| {
        let start = (SIDE as f32 - extent) / 2.0 + mark as f32 * extent / count;
        ((start + extent / count).min(pixel as f32 + 1.0) - start.max(pixel as f32)).max(0.0)
    };
    let ink = |y: usize, x: usize| -> f32 {
        marks
            .iter()
            .map(|[row, column]| cover(y, row - top, rows, height) * cover(x, column - left, columns, width))
            .sum()
    };
    // Thin strokes are darkened, as if drawn with the data's broad pen.
    let gain = (USUAL_INK / (marks.len() as f32 * height / rows * width / columns)).max(1.0);
    Some(std::array::from_fn(|y| std::array::from_fn(|x| (ink(y, x) * gain).min(1.0))))
}
