//! A map from the bytes of one resource to the task that wrote each of them last.

use std::collections::BTreeMap;

use crate::TaskId;
use crate::extents::Touch;

/// Disjoint runs of bytes, by where each starts.
#[derive(Default)]
pub(crate) struct Writers(BTreeMap<usize, Run>);

#[derive(Clone, Copy)]
struct Run {
    end: usize,
    writer: TaskId,
}

impl Writers {
    /// Shows `found` the writer of each run that a touch meets. A touch that writes then takes its bytes over.
    ///
    /// It takes a logarithmic time for each run. A write leaves at most three runs in place of all that it met.
    pub(crate) fn visit(&mut self, touch: &Touch, mut found: impl FnMut(TaskId)) {
        if !touch.writes {
            let runs = self.0.range(..touch.end).rev().take_while(|(_, run)| run.end > touch.start);
            return runs.for_each(|(_, run)| found(run.writer));
        }
        while let Some((&start, &run)) = self.0.range(..touch.end).next_back()
            && run.end > touch.start
        {
            found(run.writer);
            if start < touch.start {
                self.0.insert(start, Run { end: touch.start, ..run });
            } else {
                self.0.remove(&start);
            }
            if run.end > touch.end {
                self.0.insert(touch.end, run);
            }
        }
        self.0.insert(touch.start, Run { end: touch.end, writer: touch.task });
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }
}
