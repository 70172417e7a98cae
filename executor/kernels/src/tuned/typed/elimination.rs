//! Determinants and inverses: the reference kernel's elimination in wider vectors, with the matrices shared among threads.

use super::Width;
use crate::reference::elimination::Elimination;
use crate::tuned::rooms::Rooms;
use crate::tuned::walk::share;
use crate::{Call, Error, Kernel, Machine, Request};

struct Eliminations {
    width: Width,
    elimination: Elimination,
    matrices: usize,
    rooms: Rooms<1>,
    chunks: usize,
}

/// The operand is not empty.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    const STEPS_A_NANOSECOND: usize = 8;
    const NANOSECONDS_A_ROW: usize = 10;
    let elimination = Elimination::new(request);
    let rows = request.operands[0].layout.count() / elimination.size;
    let matrices = rows / elimination.size;
    let nanoseconds = rows.saturating_mul(NANOSECONDS_A_ROW + elimination.room_length() / STEPS_A_NANOSECOND);
    let chunks = machine.chunks(matrices, nanoseconds);
    let floats = elimination.room_length().saturating_mul(size_of::<f64>() / size_of::<f32>());
    let rooms = Rooms::new(machine, chunks, [floats]);
    Box::new(Eliminations { width: Width::new(machine.tier.lanes()), elimination, matrices, rooms, chunks })
}

impl Kernel for Eliminations {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { outputs, scratch, halt, .. } = *call;
        let x = call.input::<f64>(0);
        let length = x.len() / self.matrices;
        let result_length = self.elimination.result_length();
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [room] = self.rooms.areas(scratch, member);
            for number in share(self.matrices, chunk, self.chunks) {
                // SAFETY: each member has its own room.
                let room = unsafe { room.as_slice_mut() };
                // SAFETY: no other chunk has this matrix.
                let result = unsafe { outputs[0].elements_mut(number * result_length..(number + 1) * result_length) };
                self.width.run(
                    #[inline(always)]
                    || self.elimination.run(&x[number * length..][..length], room, result, halt),
                );
            }
        });
        Ok(())
    }
}
