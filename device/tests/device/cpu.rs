//! The CPU behind the device interface.

use oarlock_device::{Buffer, Device, Error, Place};

fn cpu() -> Device {
    Device::open(Place::Cpu).unwrap()
}

#[test]
fn buffers_are_aligned_zeros_of_the_size_asked_for() {
    for size in [0, 1, 63, 65, 5 << 20] {
        let buffer = cpu().allocate(size).unwrap();
        let bytes = buffer.host_bytes().unwrap();
        assert_eq!((bytes.len(), bytes.as_ptr().addr() % Buffer::ALIGNMENT), (size, 0));
        assert!(bytes.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn an_impossible_size_or_range_is_an_error() {
    assert!(matches!(cpu().allocate(usize::MAX / 2), Err(Error::OutOfMemory { .. })));
    let stream = cpu().create_stream().unwrap();
    let mut buffer = cpu().allocate(4).unwrap();
    assert!(matches!(stream.upload(&[1, 2], &mut buffer, 3), Err(Error::OutOfRange { .. })));
    assert!(matches!(stream.download(&buffer, usize::MAX, &mut [0]), Err(Error::OutOfRange { .. })));
}

#[test]
fn places_are_read_as_they_are_printed() {
    for place in [Place::Cpu, Place::Sim, Place::Cuda(3)] {
        assert_eq!(place.to_string().parse(), Ok(place));
    }
    assert_eq!(" CUDA".parse(), Ok(Place::Cuda(0)));
    for text in ["gpu", "cuda:", "cuda:-1", ""] {
        assert!(text.parse::<Place>().unwrap_err().to_string().contains("use cpu, sim or cuda:N"));
    }
}

#[test]
fn a_gpu_that_is_not_there_is_an_error_about_the_driver() {
    let error = Device::open(Place::Cuda(u32::MAX)).unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }) && error.to_string().contains("driver"), "{error}");
}
