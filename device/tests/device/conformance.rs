//! The conformance suite passes sound back ends, and names the rule that each broken one breaks.

use oarlock_device::conformance::check;
use oarlock_device::sim::{Call, Simulator};
use oarlock_device::{Device, Place};

use crate::backends::lazy::{Flaw, Lazy};
use crate::backends::remote::Remote;
use crate::backends::workers::Workers;

#[test]
fn the_cpu_and_back_ends_from_outside_conform() {
    let outsiders = [Device::new(Workers), Device::new(Lazy::default()), Device::new(Remote::default())];
    for device in outsiders.into_iter().chain([Device::open(Place::Cpu)]) {
        assert_eq!(check(&device.unwrap()), Ok(()));
    }
}

#[test]
fn the_simulated_device_conforms_and_finds_no_fault_in_the_suite() {
    for seed in 0..5 {
        let simulator = Simulator::new(seed);
        assert_eq!(check(simulator.device()), Ok(()));
        let left = simulator.statistics();
        assert_eq!((simulator.take_faults(), left.bytes, left.streams, left.events, left.graphs), (vec![], 0, 0, 0, 0));
        assert_eq!(simulator.count(Call::LaunchGraph), 2);
    }
}

#[test]
fn each_flaw_breaks_its_own_rule() {
    let cases = [
        (Flaw::MisalignsBuffers, "buffers are aligned and apart"),
        (Flaw::SynchronizesWithoutWaiting, "a synchronisation waits for the work"),
        (Flaw::RunsTheNewestFirst, "a stream's work runs in order"),
        (Flaw::IgnoresFills, "a fill sets its range and no more"),
        (Flaw::IgnoresCopies, "a copy moves its range and no more"),
        (Flaw::SwallowsFailures, "work that fails is reported once"),
        (Flaw::IsAlwaysComplete, "a poll says complete when the work has ended, and no sooner"),
        (Flaw::IgnoresWaits, "a stream waits for an event"),
        (Flaw::DropsAStreamsWork, "work and events outlive their stream"),
    ];
    for (flaw, rule) in cases {
        let device = Device::new(Lazy { flaw: Some(flaw), ..Lazy::default() }).unwrap();
        assert_eq!(check(&device).map_err(|violation| violation.rule), Err(rule), "{flaw:?}");
    }
    let device = Device::new(Remote { loses_offsets: true, ..Remote::default() }).unwrap();
    assert_eq!(
        check(&device).unwrap_err().to_string(),
        "remote:1 breaks the rule that a download gives what was uploaded: \
         an upload whose source was then changed gave [9, 3, 4, 5], and not [2, 8, 9, 5]"
    );
}
