//! Lays out the images of a game's frame in one heap, first for one queue, and then with a compute queue beside it.

use std::error::Error;

use oarlock_gc::{Buffers, Location, Options, Order};

const MIB: usize = 1 << 20;

/// Pass `i` draws image `i`.
struct Pass {
    image: &'static str,
    mebibytes: usize,
    reads: &'static [usize],
}

const PASSES: [Pass; 8] = [
    Pass { image: "depth", mebibytes: 8, reads: &[] },
    Pass { image: "noisy occlusion", mebibytes: 8, reads: &[0] },
    Pass { image: "occlusion", mebibytes: 2, reads: &[1] },
    Pass { image: "shadow map", mebibytes: 32, reads: &[] },
    Pass { image: "lit scene", mebibytes: 16, reads: &[0, 2, 3] },
    Pass { image: "bloom", mebibytes: 4, reads: &[4] },
    Pass { image: "graded scene", mebibytes: 16, reads: &[4, 5] },
    Pass { image: "screen", mebibytes: 8, reads: &[6] },
];

fn main() -> Result<(), Box<dyn Error>> {
    let mut buffers = Buffers::new();
    for (task, pass) in PASSES.iter().enumerate() {
        let image = buffers.add(pass.mebibytes * MIB, 65_536);
        buffers.write(task, image);
        pass.reads.iter().for_each(|&source| buffers.read(task, source));
    }
    buffers.offer_in_place(6, 4, 6);
    buffers.mark_external(7)?;

    // The two occlusion passes may run while the shadow map is drawn.
    let sequence: Vec<usize> = (0..PASSES.len()).collect();
    let overlapped =
        Order::from_relation(&sequence, |first, second| first < second && !matches!((first, second), (1 | 2, 3)))?;

    for (title, order) in [("One queue", Order::sequence(&sequence)?), ("Two queues", overlapped)] {
        let plan = buffers.plan(&order, Options::default())?;
        plan.check(&buffers, &order)?;
        println!("{title}: {} MiB", plan.arena_size() / MIB);
        for (image, pass) in PASSES.iter().enumerate() {
            let lifetime = plan.lifetime(image).unwrap_or_default();
            let bar: String = sequence.iter().map(|time| if lifetime.contains(time) { '#' } else { '.' }).collect();
            match plan.location(image) {
                Location { external: None, offset, .. } => {
                    println!("  {:<16}{bar}  at {} MiB", pass.image, offset / MIB)
                }
                _ => println!("  {:<16}{bar}  outside the heap", pass.image),
            }
        }
    }
    Ok(())
}
