//! The two sides of an executor: the host and the device.

use std::ops::{Index, IndexMut};

/// Where a segment runs, or a copy of a value lies. Without an accelerator, everything is on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Host,
    Device,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Host, Self::Device];
}

/// One thing for each side.
#[derive(Default)]
pub(crate) struct PerSide<T> {
    pub host: T,
    pub device: T,
}

impl<T> PerSide<T> {
    /// Makes the host's and then the device's.
    pub fn try_new<E>(mut make: impl FnMut(Side) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self { host: make(Side::Host)?, device: make(Side::Device)? })
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.host, &self.device].into_iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        [&mut self.host, &mut self.device].into_iter()
    }
}

impl<T> Index<Side> for PerSide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Host => &self.host,
            Side::Device => &self.device,
        }
    }
}

impl<T> IndexMut<Side> for PerSide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Host => &mut self.host,
            Side::Device => &mut self.device,
        }
    }
}
