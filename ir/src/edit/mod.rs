//! Changes a program in place.

mod insert;
mod layout;
mod retype;
mod uses;

use layout::{Layout, Point};
use uses::UseLists;
pub use uses::{Use, Uses};

use crate::program::Values;
use crate::sequence::{END, START};
use crate::{Definitions, Error, InstructionId, Op, Output, Program, RegionId, Source, ValueId};

/// Where to [insert](Editor::insert) instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// Just before an instruction, in its region.
    Before(InstructionId),
    /// Just after an instruction, in its region.
    After(InstructionId),
    /// Before all of a region's instructions.
    Start(RegionId),
    /// After all of a region's instructions.
    End(RegionId),
}

/// Inserts, replaces and erases instructions in place, and knows each value's uses.
///
/// The program is valid after every edit. An edit that would break it is an error, and changes nothing. Where an edit changes
/// what is known of a value, the instructions that depend on it are typed again.
///
/// Making an editor walks the program once. After that, an edit takes logarithmic time for each instruction or use that it
/// touches. Ids stay valid until what they name is erased.
///
/// ```
/// use oarlock_ir::{BinaryOp, Editor, Position, Program};
///
/// let mut program = Program::parse("oarlock 1\ninput %x: f32[4]\n%y = abs %x\noutput %y")?;
/// let x = program.inputs()[0].value;
/// let y = program.outputs()[0].value;
/// let abs = program.producer_id(y).unwrap();
///
/// let mut editor = Editor::new(&mut program);
/// let square = editor.insert(Position::Before(abs), |builder| builder.binary(BinaryOp::Mul, x, x))?;
/// assert!(editor.erase(abs).is_err(), "an output still uses it");
/// editor.replace_uses(y, square)?;
/// editor.erase(abs)?;
/// assert_eq!(editor.uses(x)?.count(), 2);
/// assert!(program.instructions().map(|instruction| instruction.op().name()).eq(["mul"]));
/// # Ok::<(), oarlock_ir::Error>(())
/// ```
#[derive(Debug)]
pub struct Editor<'a> {
    program: &'a mut Program,
    layout: Layout,
    uses: UseLists,
}

fn not_visible(what: &str) -> Error {
    Error::Edit(format!("{what} would be used before its definition, or outside its region"))
}

impl<'a> Editor<'a> {
    /// Starts to edit a program.
    pub fn new(program: &'a mut Program) -> Self {
        program.renew_stamp();
        Self { layout: Layout::new(program), uses: UseLists::new(program), program }
    }

    /// The program as it is now.
    pub fn program(&self) -> &Program {
        self.program
    }

    /// The uses of a value: outputs first, then operands, and then what regions yield.
    pub fn uses(&self, value: ValueId) -> Result<impl Iterator<Item = Use>, Error> {
        self.program.check(value, "the value")?;
        Ok(self.uses.of(value))
    }

    /// Whether a value has exactly one use. This takes no longer for a value that has many.
    pub fn has_one_use(&self, value: ValueId) -> Result<bool, Error> {
        Ok(self.uses(value)?.take(2).count() == 1)
    }

    /// Whether any of an instruction's results has a use, which keeps it from being erased.
    pub fn is_used(&self, instruction: InstructionId) -> Result<bool, Error> {
        self.program.check(instruction, "the instruction")?;
        Ok(self.first_use(instruction).is_some())
    }

    /// The region in which an instruction stands.
    pub fn region_of(&self, instruction: InstructionId) -> Result<RegionId, Error> {
        self.program.check(instruction, "the instruction")?;
        Ok(self.layout.after(instruction).region)
    }

    /// Whether a value may be used at a position: it is defined earlier, in that region or in one around it.
    pub fn is_visible(&self, value: ValueId, position: Position) -> Result<bool, Error> {
        self.program.check(value, "the value")?;
        Ok(self.layout.is_visible(self.program, value, self.point(position)?))
    }

    /// Gives an instruction another operation and other operands. It keeps its id, its place, its regions and its results,
    /// so the new operation must have as many of those. Their types may change, if all their users accept that.
    pub fn replace(
        &mut self,
        instruction: InstructionId,
        op: impl Into<Op>,
        operands: &[ValueId],
    ) -> Result<(), Error> {
        let op = op.into();
        self.program.check(instruction, "the instruction")?;
        self.program.check_operands(&op, operands)?;
        let point = self.layout.before(instruction);
        if let Some(position) = operands.iter().position(|&value| !self.layout.is_visible(self.program, value, point)) {
            return Err(not_visible(&format!("operand {position} of {}", op.label())));
        }
        let (old_op, old_operands) = self.swap_operation(instruction, op, operands.into());
        if let Err(error) = self.retype(vec![instruction]) {
            self.swap_operation(instruction, old_op, old_operands);
            return Err(error);
        }
        self.layout.update_effects(self.program, instruction);
        Ok(())
    }

    /// Makes every use of `old` a use of `new`, which must be visible at each. Some tensor must have the types of both.
    pub fn replace_uses(&mut self, old: ValueId, new: ValueId) -> Result<(), Error> {
        self.replace_uses_where(old, new, |_| true)
    }

    /// Does as [`replace_uses`](Self::replace_uses) for the uses that `is_chosen` picks. To put an instruction between a
    /// value and its users, leave out that instruction's own use.
    pub fn replace_uses_where(
        &mut self,
        old: ValueId,
        new: ValueId,
        mut is_chosen: impl FnMut(Use) -> bool,
    ) -> Result<(), Error> {
        self.program.check(old, "the value to replace")?;
        self.program.check(new, "the replacement")?;
        let old_type = self.program.ty(old);
        let new_type = self.program.ty(new);
        if old_type.meet(new_type).is_none() {
            return Err(Error::Edit(format!("a value that is {new_type} cannot replace one that is {old_type}")));
        }
        let places: Vec<Use> = self.uses.of(old).filter(|&place| is_chosen(place)).collect();
        self.redirect(&places, old, new)
    }

    /// Puts another value in one place. It may have another type, if all that depends on it accepts that.
    pub fn set_use(&mut self, place: Use, value: ValueId) -> Result<(), Error> {
        self.program.check(value, "the replacement")?;
        match place {
            Use::Operand { instruction, .. } => self.program.check(instruction, "the instruction")?,
            Use::Yield { region, .. } => self.program.check(region, "the region")?,
            Use::Output { .. } => {}
        }
        let old = self.value_at(place).ok_or_else(|| Error::Edit(format!("the program has no such use: {place:?}")))?;
        self.redirect(&[place], old, value)
    }

    /// Removes an instruction whose results have no uses, with all that is in its regions. Its effects go with it.
    pub fn erase(&mut self, instruction: InstructionId) -> Result<(), Error> {
        self.program.check(instruction, "the instruction")?;
        if let Some(place) = self.first_use(instruction) {
            let node = self.program.instruction(instruction).describe();
            return Err(Error::Edit(format!("cannot erase {node}: its result is still {}", self.describe(place))));
        }
        self.layout.remove(self.program, instruction);
        for id in self.program.walk_from(&[instruction]) {
            self.uses.remove_instruction(self.program, id);
            for region in self.program.remove_instruction(id).regions {
                self.program.remove_region(region);
            }
        }
        Ok(())
    }

    /// Adds an output after the others.
    pub fn add_output(&mut self, name: impl Into<String>, value: ValueId) -> Result<(), Error> {
        let name = name.into();
        let root = self.program.root();
        if !self.is_visible(value, Position::End(root))? {
            return Err(not_visible(&format!("output {name:?}")));
        }
        if self.program.outputs.iter().any(|output| output.name == name) {
            return Err(Error::Edit(format!("two outputs would be named {name:?}")));
        }
        self.uses.add(value, Use::Output { position: self.program.outputs.len() });
        self.program.regions[root].results.push(value);
        self.program.outputs.push(Output { name, value });
        Ok(())
    }

    /// Names the nodes that an instruction comes from. Repeats are left out, and the first names it in messages.
    pub fn set_sources(
        &mut self,
        instruction: InstructionId,
        sources: impl IntoIterator<Item = Source>,
    ) -> Result<(), Error> {
        self.program.check(instruction, "the instruction")?;
        self.program.instructions[instruction].sources = crate::program::distinct_sources(sources);
        Ok(())
    }

    fn point(&self, position: Position) -> Result<Point, Error> {
        match position {
            Position::Before(id) | Position::After(id) => self.program.check(id, "the position's instruction")?,
            Position::Start(id) | Position::End(id) => self.program.check(id, "the position's region")?,
        }
        Ok(match position {
            Position::Before(id) => self.layout.before(id),
            Position::After(id) => self.layout.after(id),
            Position::Start(region) => Point { region, after: START },
            Position::End(region) => Point { region, after: END },
        })
    }

    fn first_use(&self, id: InstructionId) -> Option<Use> {
        self.program.instruction(id).results().iter().find_map(|&result| self.uses.of(result).next())
    }

    fn describe(&self, place: Use) -> String {
        let node = self.dependent(place).map(|id| self.program.instruction(id).describe()).unwrap_or_default();
        match place {
            Use::Output { position } => format!("output {:?}", self.program.outputs[position].name),
            Use::Operand { position, .. } => format!("operand {position} of {node}"),
            Use::Yield { position, .. } => format!("result {position} of a region of {node}"),
        }
    }

    fn value_at(&self, place: Use) -> Option<ValueId> {
        match place {
            Use::Output { position } => self.program.outputs.get(position).map(|output| output.value),
            Use::Operand { instruction, position } => {
                self.program.instruction(instruction).operands.get(position).copied()
            }
            Use::Yield { region, .. } if region == self.program.root() => None,
            Use::Yield { region, position } => self.program.region(region).results.get(position).copied(),
        }
    }

    /// Puts `new` in places that all hold `old`, if the program stays valid.
    fn redirect(&mut self, places: &[Use], old: ValueId, new: ValueId) -> Result<(), Error> {
        for &place in places {
            let point = match place {
                Use::Output { .. } => Point { region: self.program.root(), after: END },
                Use::Operand { instruction, .. } => self.layout.before(instruction),
                Use::Yield { region, .. } => Point { region, after: END },
            };
            if !self.layout.is_visible(self.program, new, point) {
                return Err(not_visible(&format!("as {}, the replacement", self.describe(place))));
            }
        }
        self.move_uses(places, old, new);
        let outcome = self.retype(places.iter().filter_map(|&place| self.dependent(place)).collect());
        if outcome.is_err() {
            self.move_uses(places, new, old);
        }
        outcome
    }

    fn move_uses(&mut self, places: &[Use], from: ValueId, to: ValueId) {
        let Program { instructions, regions, outputs, root, .. } = &mut *self.program;
        for &place in places {
            self.uses.remove(from, place);
            self.uses.add(to, place);
            match place {
                Use::Output { position } => {
                    outputs[position].value = to;
                    regions[*root].results[position] = to;
                }
                Use::Operand { instruction, position } => instructions[instruction].operands[position] = to,
                Use::Yield { region, position } => regions[region].results[position] = to,
            }
        }
    }

    /// Returns the operation and the operands that the instruction had.
    fn swap_operation(&mut self, id: InstructionId, op: Op, operands: Values) -> (Op, Values) {
        self.uses.remove_instruction(self.program, id);
        self.program.operand_count += operands.len();
        let instruction = &mut self.program.instructions[id];
        let old_op = std::mem::replace(&mut instruction.op, op);
        let old_operands = std::mem::replace(&mut instruction.operands, operands);
        self.program.operand_count -= old_operands.len();
        self.uses.add_instruction(self.program, id);
        (old_op, old_operands)
    }
}

impl Program {
    /// Gives each [custom call](crate::Custom) the definition of its name, and fails if one breaks that definition. Calls of
    /// other names stay as they are. Ids stay valid, and types may become more exact.
    pub fn define(mut self, definitions: &Definitions) -> Result<Self, Error> {
        let defined = |op: &Op| {
            let mut call = op.custom()?.clone();
            definitions.get(&call.name).filter(|&new| call.definition() != Some(new))?.bind(&mut call);
            Some(call)
        };
        if self.instructions().all(|instruction| defined(instruction.op()).is_none()) {
            return Ok(self);
        }
        let mut editor = Editor::new(&mut self);
        for id in editor.program().walk() {
            let instruction = editor.program().instruction(id);
            if let Some(call) = defined(instruction.op()) {
                let operands = instruction.operands.clone();
                editor.replace(id, call, &operands)?;
            }
        }
        Ok(self)
    }
}
