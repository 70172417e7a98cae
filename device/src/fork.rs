//! Side streams that start after a main stream, and are joined to it however their user leaves.

use crate::{Error, Stream};

/// Side streams that work beside a main one. Dropping it joins them: the main stream's later work waits for all of
/// theirs. So after an error or a panic too, one event on the main stream covers everything that was queued.
///
/// ```
/// use oarlock_device::{Device, Place};
///
/// let device = Device::open(Place::Sim)?;
/// let main = device.create_stream()?;
/// let sides = [device.create_stream()?, device.create_stream()?];
/// let mut buffer = device.allocate(3)?;
///
/// let fork = main.fork(&sides)?;
/// for lane in 0..3 {
///     fork.lane(lane).fill(buffer.slice_mut(lane..=lane)?, lane as u8)?;
/// }
/// fork.join()?;
///
/// let mut bytes = [9; 3];
/// main.download(&buffer, 0, &mut bytes)?;
/// assert_eq!(bytes, [0, 1, 2]);
/// # Ok::<(), oarlock_device::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a fork joins its streams at once"]
pub struct Fork<'a> {
    main: &'a Stream,
    /// Empty once they have been joined.
    sides: &'a [Stream],
}

impl Stream {
    /// Makes each side stream wait for the work on this one so far, and gives the guard that joins them again. The host
    /// does not block, unless a side stream is another device's.
    pub fn fork<'a>(&'a self, sides: &'a [Stream]) -> Result<Fork<'a>, Error> {
        self.fork_only(sides, 1..=sides.len())
    }

    /// A [fork](Self::fork) in which only these [lanes](Fork::lane) wait for this stream. It saves calls for a plan in
    /// which every other lane begins by waiting for one of them.
    pub fn fork_only<'a>(
        &'a self,
        sides: &'a [Stream],
        lanes: impl IntoIterator<Item = usize>,
    ) -> Result<Fork<'a>, Error> {
        let fork = Fork { main: self, sides };
        let mut lanes = lanes.into_iter().peekable();
        if lanes.peek().is_some() {
            let start = self.record()?;
            lanes.try_for_each(|lane| fork.lane(lane).wait(&start))?;
        }
        Ok(fork)
    }
}

impl<'a> Fork<'a> {
    /// The stream of a lane. Lane 0 is the main stream, and the side streams follow in their order.
    ///
    /// # Panics
    /// If there is no such lane.
    pub fn lane(&self, lane: usize) -> &'a Stream {
        if lane == 0 { self.main } else { &self.sides[lane - 1] }
    }

    /// Joins the side streams, as dropping does, and says whether that could be queued.
    pub fn join(self) -> Result<(), Error> {
        let lanes = 1..=self.sides.len();
        self.join_only(lanes)
    }

    /// [Joins](Self::join) only these lanes. It saves calls for a plan in which every other lane's work has been waited
    /// for by one of them, or by the main stream. If it fails, all lanes are joined.
    pub fn join_only(mut self, lanes: impl IntoIterator<Item = usize>) -> Result<(), Error> {
        for lane in lanes {
            self.main.wait(&self.lane(lane).record()?)?;
        }
        self.sides = &[];
        Ok(())
    }
}

impl Drop for Fork<'_> {
    fn drop(&mut self) {
        for side in self.sides {
            // Recording fails only on a device that runs nothing more.
            let Ok(end) = side.record() else { continue };
            if self.main.wait(&end).is_err() {
                // The host waits instead, which orders all later work too.
                end.wait_quietly();
            }
        }
    }
}
