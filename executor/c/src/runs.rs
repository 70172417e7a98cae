//! `Run` and `RunAsync`, which take their values in arrays.

#![allow(unsafe_code)]

use std::thread;

use crate::exchange::{self, Input, Output};
use crate::pointers::{Count, In, List, Text, UserData, null};
use crate::run_options::RunOptions;
use crate::sessions::Session;
use crate::status::{Outcome, Result, failure, guarded};
use crate::values::Value;

/// An `OrtValue**` to an array with a place for each output. A place holds null, or a value for the result to go to. That
/// value may be among the inputs too, so no reference to it is kept.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Places(*mut *mut Value);

// SAFETY: the caller of `RunAsync` leaves the array and its values alone until the callback, and values can be sent.
unsafe impl Send for Places {}

/// `RunAsyncCallbackFn`, which must release the status.
type Callback = extern "C" fn(UserData, Places, usize, Outcome);

/// A run with its own share of all that it needs, but for its places.
struct Request {
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    /// As many as there are outputs.
    places: Places,
}

impl Request {
    /// # Safety
    /// There must be a place for each output's name, which stays valid for as long as the request.
    unsafe fn new(names: &[Text], values: &[In<Value>], output_names: &[Text], places: Places) -> Result<Self> {
        if places.0.is_null() {
            return Err(null("the outputs"));
        }
        let mut inputs = Vec::with_capacity(names.len());
        for (name, value) in names.iter().zip(values) {
            inputs.push(Input { name: name.get()?.into(), value: value.get()?.clone() });
        }
        let mut outputs = Vec::with_capacity(output_names.len());
        for (position, name) in output_names.iter().enumerate() {
            // SAFETY: there is a place for this name, and it holds null or a value.
            let target = unsafe { places.0.add(position).read().as_ref() }.cloned();
            outputs.push(Output { name: name.get()?.into(), target });
        }
        Ok(Self { inputs, outputs, places })
    }

    /// If it fails, each place holds what it did before.
    fn run(self, session: &Session, options: Option<&RunOptions>) -> Result<()> {
        let results = exchange::run(session, options, &self.inputs, &self.outputs)?;
        for (position, (output, result)) in self.outputs.iter().zip(results).enumerate() {
            let place = self.places.0.wrapping_add(position);
            match &output.target {
                Some(target) if target.is_tensor() => {}
                // SAFETY: the place was read when the request was made, and held a value, which is the run's to change.
                Some(_) => unsafe { **place = result },
                // SAFETY: the place is one of the request's, and held null.
                None => unsafe { place.write(Box::into_raw(result.into())) },
            }
        }
        Ok(())
    }
}

pub unsafe extern "C" fn Run(
    session: In<Session>,
    options: In<RunOptions>,
    names: List<Text>,
    values: List<In<Value>>,
    count: Count,
    output_names: List<Text>,
    output_count: Count,
    places: Places,
) -> Outcome {
    guarded(|| {
        let output_names = output_names.get(output_count)?;
        // SAFETY: the header asks for a place for each output, and the request ends within this call.
        let request = unsafe { Request::new(names.get(count)?, values.get(count)?, output_names, places) }?;
        request.run(session.get()?, options.optional())
    })
}

/// Runs on a new thread, which then calls back. After a failure, the callback is told of no outputs.
pub unsafe extern "C" fn RunAsync(
    session: In<Session>,
    options: In<RunOptions>,
    names: List<Text>,
    values: List<In<Value>>,
    count: Count,
    output_names: List<Text>,
    output_count: Count,
    places: Places,
    callback: Option<Callback>,
    data: UserData,
) -> Outcome {
    guarded(|| {
        let callback = callback.ok_or_else(|| null("the callback"))?;
        let session = session.get()?.clone();
        let options = options.optional().cloned();
        let output_names = output_names.get(output_count)?;
        // SAFETY: the header asks for a place for each output until the callback, and the request ends before that.
        let request = unsafe { Request::new(names.get(count)?, values.get(count)?, output_names, places) }?;
        let work = move || {
            let outcome = guarded(|| request.run(&session, options.as_ref()));
            // The program may end as soon as it is called back, so its own release of the session must be the last.
            drop(session);
            callback(data, places, if outcome.is_none() { output_count.get() } else { 0 }, outcome);
        };
        thread::Builder::new().name("oarlock-run".into()).spawn(work).map(drop).map_err(failure)
    })
}
