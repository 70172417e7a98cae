//! Lends a program to a builder, and puts what that builds in the middle of it.

use indexmap::IndexSet;

use super::layout::{Layout, Point};
use super::{Editor, Position};
use crate::{Builder, Checkpoint, Error, InstructionId, Program, RegionId, ValueId};

/// A builder that has the editor's program. However the loan ends, the program goes back.
struct Loan<'a> {
    home: &'a mut Program,
    builder: Builder,
    /// What to go back to, until the new instructions have been accepted.
    start: Option<Checkpoint>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(start) = self.start {
            self.builder.roll_back(start);
        }
        *self.home = self.builder.take_program();
    }
}

impl Editor<'_> {
    /// Inserts whatever `build` adds, which may include branches and loops, and returns what it returns. If it fails, or uses
    /// a value that is not visible at that position, nothing is inserted.
    ///
    /// Beside another instruction, the new ones come from that one's nodes unless `build` [names others](Builder::set_sources).
    pub fn insert<T>(
        &mut self,
        position: Position,
        build: impl FnOnce(&mut Builder) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut point = self.point(position)?;
        let depth = self.layout.depth(point.region);
        let sources = match position {
            Position::Before(id) | Position::After(id) => self.program.instruction(id).sources.clone(),
            Position::Start(_) | Position::End(_) => Default::default(),
        };

        let builder = Builder::inserting(std::mem::replace(self.program, Program::placeholder()), depth, sources);
        let mut loan = Loan { home: self.program, start: Some(builder.checkpoint()), builder };
        let built = build(&mut loan.builder)?;
        let inserted = loan.builder.inserted()?;
        let mut scopes = Scopes {
            program: loan.builder.program(),
            layout: &self.layout,
            point,
            defined: IndexSet::new(),
            unowned: inserted.regions.into_iter().collect(),
        };
        scopes.check_instructions(&inserted.instructions, depth)?;
        if !scopes.unowned.is_empty() {
            return Err(Error::Edit("a new region belongs to no instruction".into()));
        }
        loan.start = None;
        drop(loan);

        for &id in &inserted.instructions {
            self.layout.insert(self.program, id, point);
            point = self.layout.after(id);
        }
        for id in self.program.walk_from(&inserted.instructions) {
            self.uses.add_instruction(self.program, id);
        }
        Ok(built)
    }
}

/// Checks what a builder cannot: that new instructions see their operands, and that each new region has one owner.
struct Scopes<'a> {
    program: &'a Program,
    layout: &'a Layout,
    point: Point,
    /// The new values that are in sight, those of the innermost region last.
    defined: IndexSet<ValueId>,
    /// The new regions that no instruction has claimed yet.
    unowned: IndexSet<RegionId>,
}

impl Scopes<'_> {
    fn first_unseen(&self, values: &[ValueId]) -> Option<usize> {
        let is_seen =
            |&value: &ValueId| self.defined.contains(&value) || self.layout.is_visible(self.program, value, self.point);
        values.iter().position(|value| !is_seen(value))
    }

    fn check_instructions(&mut self, instructions: &[InstructionId], depth: usize) -> Result<(), Error> {
        for instruction in instructions.iter().map(|&id| self.program.instruction(id)) {
            if let Some(position) = self.first_unseen(instruction.operands()) {
                return Err(super::not_visible(&format!("operand {position} of {}", instruction.describe())));
            }
            for &region in instruction.regions() {
                self.check_region(region, depth + 1)?;
            }
            self.defined.extend(instruction.results());
        }
        Ok(())
    }

    fn check_region(&mut self, id: RegionId, depth: usize) -> Result<(), Error> {
        if !self.unowned.swap_remove(&id) {
            return Err(Error::Edit("a region would belong to more than one instruction".into()));
        }
        if depth > Program::MAX_NESTING {
            return Err(Error::Edit(format!("regions would nest more than {} deep", Program::MAX_NESTING)));
        }
        let region = self.program.region(id);
        let outer_values = self.defined.len();
        self.defined.extend(region.parameters());
        self.check_instructions(region.instructions(), depth)?;
        if let Some(position) = self.first_unseen(region.results()) {
            return Err(super::not_visible(&format!("result {position} of a new region")));
        }
        self.defined.truncate(outer_values);
        Ok(())
    }
}
