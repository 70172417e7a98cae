//! The libraries' handles, which are used again and never destroyed.
//!
//! Destroying one waits for the whole GPU, and that spoils any capture that another thread has under way. So the process keeps
//! as many as it has ever used at once, and with them the GPU's context.

use std::sync::{Mutex, MutexGuard, PoisonError};

use oarlock_device::Device;
use oarlock_kernels::Error;

use crate::{blas, dnn, make_current};

/// The handles of one GPU.
struct Set {
    blas: blas::Handle,
    dnn: Option<dnn::Handle>,
    device: Device,
}

fn idle_sets() -> MutexGuard<'static, Vec<Set>> {
    static IDLE: Mutex<Vec<Set>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The libraries' state for one stream at a time. Drop it only once the work that it was used for has ended.
pub struct Handles(Option<Set>);

impl Handles {
    pub(crate) fn new(device: &Device, has_cudnn: bool) -> Result<Self, Error> {
        let mut idle = idle_sets();
        let fits = |set: &Set| set.device.place() == device.place() && set.dnn.is_some() == has_cudnn;
        if let Some(position) = idle.iter().position(fits) {
            return Ok(Self(Some(idle.swap_remove(position))));
        }
        drop(idle);
        make_current(device)?;
        let blas = blas::Handle::new()?;
        let dnn = has_cudnn.then(dnn::Handle::new).transpose()?;
        Ok(Self(Some(Set { blas, dnn, device: device.clone() })))
    }

    fn set(&self) -> &Set {
        self.0.as_ref().expect("only a drop takes the set")
    }

    pub(crate) fn blas(&self) -> &blas::Handle {
        &self.set().blas
    }

    pub(crate) fn dnn(&self) -> Option<&dnn::Handle> {
        self.set().dnn.as_ref()
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        idle_sets().extend(self.0.take());
    }
}
