//! Fills a buffer of weights from the model's constants, as its layout says.

use oarlock_device::{Buffer, Device, Stream};
use oarlock_ir::{Fact, Program};
use slotmap::SecondaryMap;

use super::Weights;
use super::layout::{Form, WeightLayout};
use crate::Error;

impl Weights {
    /// Reads each constant once, straight into its place on `device`.
    pub fn fill(layout: WeightLayout, program: &Program, device: &Device) -> Result<Self, Error> {
        let mut buffer = device.allocate(layout.byte_count).map_err(|_| layout.refusal(program, None))?;
        let stream = device.create_stream()?;
        let stored = layout.forms.iter().try_for_each(|form| store(form, &mut buffer, &stream));
        // Uploads must end before an error frees the buffer.
        let synchronized = stream.synchronize();
        stored?;
        synchronized?;

        let mut long_sizes = SecondaryMap::new();
        for &value in &layout.long_sizes {
            let constant = program.constant(value).expect("the value is a constant").load()?;
            long_sizes.insert(value, Fact::from_bytes(constant.ty(), constant.bytes().unwrap_or_default()));
        }
        let ranges = layout.forms.iter().map(|form| form.offset..form.offset + form.byte_count()).collect();
        Ok(Self {
            buffer,
            largest: layout.largest(program),
            ranges,
            plain: layout.plain,
            packed: layout.packed,
            long_sizes,
        })
    }
}

/// On its way to a device, one form at a time passes through the host's memory.
fn store(form: &Form, buffer: &mut Buffer, stream: &Stream) -> Result<(), Error> {
    if let Some(bytes) = buffer.host_bytes_mut() {
        return write(form, &mut bytes[form.offset..][..form.byte_count()]);
    }
    let mut staging = Device::host().allocate(form.byte_count())?;
    let bytes = staging.host_bytes_mut().unwrap_or_default();
    write(form, bytes)?;
    Ok(stream.upload(bytes, buffer, form.offset)?)
}

fn write(form: &Form, bytes: &mut [u8]) -> Result<(), Error> {
    match form.packing {
        Some(packing) => packing.pack(&form.constants, bytes)?,
        None => form.constants[0].read(0, bytes)?,
    }
    Ok(())
}
