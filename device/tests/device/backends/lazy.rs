//! A device that runs its work as late as it can, and can be given a flaw. It has no threads, so a flaw always shows.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use oarlock_device::{Backend, Error, Job, Launch, Place};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    SynchronizesWithoutWaiting,
    RunsTheNewestFirst,
    IgnoresWaits,
    IsAlwaysComplete,
    DropsAStreamsWork,
    SwallowsFailures,
    IgnoresFills,
    IgnoresCopies,
    MisalignsBuffers,
    PosesAsTheCpu,
}

enum Order {
    Run(Job),
    Await(Point),
}

#[derive(Default)]
pub struct Queue {
    orders: VecDeque<Order>,
    ended: usize,
}

/// The first `count` orders of a queue.
#[derive(Clone)]
pub struct Point {
    queue: Arc<Mutex<Queue>>,
    count: usize,
}

#[derive(Default)]
pub struct Lazy {
    pub flaw: Option<Flaw>,
    /// So many of the next waits fail.
    pub failing_waits: AtomicU32,
}

impl Lazy {
    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    fn reach(&self, point: &Point) {
        loop {
            let mut queue = point.queue.lock().unwrap();
            if queue.ended >= point.count {
                return;
            }
            queue.ended += 1;
            let order =
                if self.has(Flaw::RunsTheNewestFirst) { queue.orders.pop_back() } else { queue.orders.pop_front() };
            drop(queue);
            match order {
                Some(Order::Run(job)) if self.has(Flaw::SwallowsFailures) => _ = job.try_run(),
                Some(Order::Run(job)) => job.run(),
                Some(Order::Await(earlier)) => self.reach(&earlier),
                None => {}
            }
        }
    }
}

// SAFETY: with no flaw, it runs each queue in order, on the heap, as long as no two threads use one queue. With one, it
// is given only to the conformance suite, which stops before it lends anything that a flaw could misuse.
unsafe impl Backend for Lazy {
    type Stream = Arc<Mutex<Queue>>;
    type Event = Point;

    fn place(&self) -> Place {
        if self.has(Flaw::PosesAsTheCpu) { Place::Cpu } else { Place::Custom { name: "lazy", number: 0 } }
    }

    fn create_stream(&self, _: u64) -> Result<Self::Stream, Error> {
        Ok(Arc::default())
    }

    fn launch(&self, stream: &Self::Stream, launch: Launch<'_>) -> Result<(), Error> {
        let is_ignored = match launch.name() {
            "a fill" => self.has(Flaw::IgnoresFills),
            "a copy" => self.has(Flaw::IgnoresCopies),
            _ => false,
        };
        if !is_ignored {
            stream.lock().unwrap().orders.push_back(Order::Run(launch.into_job()?));
        }
        Ok(())
    }

    fn record(&self, stream: &Self::Stream) -> Result<Point, Error> {
        let queue = stream.lock().unwrap();
        Ok(Point { queue: stream.clone(), count: queue.ended + queue.orders.len() })
    }

    fn wait(&self, stream: &Self::Stream, event: &Point) -> Result<(), Error> {
        if self.failing_waits.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok() {
            return Err(Error::failed(self.place(), "a wait was made to fail"));
        }
        if !self.has(Flaw::IgnoresWaits) {
            stream.lock().unwrap().orders.push_back(Order::Await(event.clone()));
        }
        Ok(())
    }

    fn is_complete(&self, event: &Point) -> bool {
        if !self.has(Flaw::IsAlwaysComplete) {
            self.reach(event);
        }
        true
    }

    fn synchronize(&self, event: &Point) -> Result<(), Error> {
        if !self.has(Flaw::SynchronizesWithoutWaiting) {
            self.reach(event);
        }
        Ok(())
    }

    fn destroy_stream(&self, stream: &Self::Stream) {
        if self.has(Flaw::DropsAStreamsWork) {
            stream.lock().unwrap().orders.clear();
        }
    }

    fn allocate(&self, _: usize) -> Result<Option<usize>, Error> {
        Ok(self.has(Flaw::MisalignsBuffers).then_some(8))
    }
}
