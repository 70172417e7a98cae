//! Memory on which a kernel's stray access shows.

use std::cell::Cell;
use std::ops::Range;

use oarlock_kernels::Bytes;
use region::{Allocation, Protection};

/// Bytes between two pages that may not be touched. They lie against the one or the other by turns, as closely as their
/// alignment allows. They and the gap start as NaN, so that a stray read or write shows there too.
/// Valgrind is told more: that the gap may not be touched either, and that the bytes are unwritten.
pub struct Fenced {
    pages: Allocation,
    own: Range<usize>,
}

/// The requests of Valgrind's memcheck.h, by their numbers.
enum Mark {
    Forbidden = 0x4d43_0000,
    Unwritten,
    Written,
}

/// Does nothing unless Valgrind is running this, on x86-64.
fn mark(bytes: Bytes, mark: Mark) {
    let _request = [mark as usize, bytes.start.expose_provenance(), bytes.length, 0, 0, 0];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the rotations add up to two whole turns, so a processor changes nothing. Valgrind answers in `rdx`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") _request.as_ptr(),
            inout("rdx") 0_usize => _,
            options(nostack),
        );
    }
}

impl Fenced {
    pub fn new(length: usize, alignment: usize) -> Self {
        thread_local!(static MADE: Cell<u32> = const { Cell::new(0) });
        let page = region::page::size();
        let room = length.next_multiple_of(page);
        let is_last = MADE.replace(MADE.get() + 1).count_ones().is_multiple_of(2);
        let start = if is_last { room - length.next_multiple_of(alignment) } else { 0 };
        let pages = region::alloc(room + 2 * page, Protection::NONE).unwrap();
        let fenced = Self { pages, own: start..start + length };
        if room > 0 {
            // SAFETY: these are the pages between the first and the last.
            unsafe {
                region::protect(fenced.inner().start, room, Protection::READ_WRITE).unwrap();
                fenced.inner().start.write_bytes(0xff, room);
            }
        }
        mark(fenced.inner(), Mark::Forbidden);
        mark(fenced.range(), Mark::Unwritten);
        fenced
    }

    fn inner(&self) -> Bytes {
        let page = region::page::size();
        Bytes { start: self.pages.as_ptr::<u8>().cast_mut().wrapping_add(page), length: self.pages.len() - 2 * page }
    }

    pub fn range(&self) -> Bytes {
        Bytes { start: self.inner().start.wrapping_add(self.own.start), length: self.own.len() }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range is within the inner pages, and no kernel is running.
        unsafe { std::slice::from_raw_parts_mut(self.range().start, self.own.len()) }
    }

    /// Also checks that nothing was written in the gap.
    pub fn contents(&self) -> Vec<u8> {
        // SAFETY: the inner pages are initialised, and no kernel is running.
        let all = unsafe { std::slice::from_raw_parts(self.inner().start, self.inner().length) };
        for gap in [&all[..self.own.start], &all[self.own.end..]] {
            mark(Bytes::of(gap), Mark::Written);
            assert!(gap.iter().all(|&byte| byte == 0xff), "a write went outside its range");
            mark(Bytes::of(gap), Mark::Forbidden);
        }
        all[self.own.clone()].to_vec()
    }
}
