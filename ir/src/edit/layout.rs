//! Where each instruction of a program that is being edited stands, and what follows from that: which values it can see,
//! and which effects the instructions around it have.

use slotmap::{SecondaryMap, SparseSecondaryMap};
use smallvec::SmallVec;

use crate::sequence::{END, Label, START, first_labels};
use crate::{Effects, InstructionId, Program, RegionId, ValueId};

/// A point of a region: just after whatever has this label or a lower one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub region: RegionId,
    pub after: Label,
}

/// It sorts an instruction after all that it can see, and after those in its own regions.
pub(super) type Rank = SmallVec<[Label; 2]>;

const EFFECT_COUNT: usize = Effects::all().bits().count_ones() as usize;

#[derive(Debug, Default)]
struct RegionLayout {
    /// The instruction that it belongs to, unless it is the root.
    owner: Option<InstructionId>,
    /// For each effect, how many of its instructions have it.
    effect_counts: [usize; EFFECT_COUNT],
}

impl RegionLayout {
    fn counts_of(&mut self, effects: Effects) -> impl Iterator<Item = &mut usize> {
        let counts = Effects::all().into_iter().zip(&mut self.effect_counts);
        counts.filter(move |(effect, _)| effects.contains(*effect)).map(|(_, count)| count)
    }

    fn effects(&self) -> Effects {
        let counts = Effects::all().into_iter().zip(self.effect_counts);
        counts.filter(|&(_, count)| count > 0).map(|(effect, _)| effect).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Layout {
    /// The point just after each instruction.
    points: SecondaryMap<InstructionId, Point>,
    regions: SecondaryMap<RegionId, RegionLayout>,
    /// The region of each parameter.
    parameters: SparseSecondaryMap<ValueId, RegionId>,
}

impl Layout {
    pub fn new(program: &mut Program) -> Self {
        // The labels that an earlier editor left are forgotten, so that each region has its first labels.
        program.regions.values_mut().for_each(|region| _ = region.instructions.list());
        let mut layout = Self::default();
        layout.add_region(program, program.root(), None);
        layout
    }

    fn add_region(&mut self, program: &Program, id: RegionId, owner: Option<InstructionId>) {
        let region = program.region(id);
        self.regions.insert(id, RegionLayout { owner, ..RegionLayout::default() });
        self.parameters.extend(region.parameters().iter().map(|&parameter| (parameter, id)));
        for (label, instruction) in first_labels(region.instructions()) {
            self.add_instruction(program, instruction, Point { region: id, after: label });
        }
    }

    fn add_instruction(&mut self, program: &Program, id: InstructionId, point: Point) {
        let instruction = program.instruction(id);
        self.points.insert(id, point);
        self.regions[point.region].counts_of(instruction.effects).for_each(|count| *count += 1);
        for &inner in instruction.regions() {
            self.add_region(program, inner, Some(id));
        }
    }

    /// Puts an instruction that has just been built at a point, with all that is in its regions.
    pub fn insert(&mut self, program: &mut Program, id: InstructionId, Point { region, after }: Point) {
        let relabel = |other, label| self.points[other].after = label;
        let label = program.regions[region].instructions.insert(after, id, relabel);
        self.add_instruction(program, id, Point { region, after: label });
        self.pass_effects_up(program, region);
    }

    /// Takes an instruction out of its region. What is noted of it stays, since its id is not used again.
    pub fn remove(&mut self, program: &mut Program, id: InstructionId) {
        let Point { region, after: label } = self.points[id];
        program.regions[region].instructions.remove(label);
        self.regions[region].counts_of(program.instruction(id).effects).for_each(|count| *count -= 1);
        self.pass_effects_up(program, region);
    }

    /// Works out an instruction's effects again, and then those of the instructions around it.
    pub fn update_effects(&mut self, program: &mut Program, id: InstructionId) {
        let instruction = &mut program.instructions[id];
        let inner = instruction.regions.iter().map(|&region| self.regions[region].effects());
        let effects = inner.fold(instruction.op.effects(), Effects::union);
        let before = std::mem::replace(&mut instruction.effects, effects);
        if before != effects {
            let region = self.points[id].region;
            self.regions[region].counts_of(before).for_each(|count| *count -= 1);
            self.regions[region].counts_of(effects).for_each(|count| *count += 1);
            self.pass_effects_up(program, region);
        }
    }

    fn pass_effects_up(&mut self, program: &mut Program, region: RegionId) {
        if let Some(owner) = self.owner(region) {
            self.update_effects(program, owner);
        }
    }

    pub fn owner(&self, region: RegionId) -> Option<InstructionId> {
        self.regions[region].owner
    }

    pub fn after(&self, id: InstructionId) -> Point {
        self.points[id]
    }

    pub fn before(&self, id: InstructionId) -> Point {
        let Point { region, after } = self.points[id];
        Point { region, after: after - 1 }
    }

    /// The points before the instructions that a region lies in, from the innermost out.
    fn surroundings(&self, region: RegionId) -> impl Iterator<Item = Point> {
        let outside = |region| self.owner(region).map(|owner| self.before(owner));
        std::iter::successors(outside(region), move |point| outside(point.region))
    }

    /// How many regions lie around this one.
    pub fn depth(&self, region: RegionId) -> usize {
        self.surroundings(region).count()
    }

    /// Whether a value is defined before a point, in its region or in one around it. One that has no place yet is not.
    pub fn is_visible(&self, program: &Program, value: ValueId, point: Point) -> bool {
        let definition = match program.producer_id(value) {
            Some(producer) => self.points.get(producer).copied(),
            None => self.parameters.get(value).map(|&region| Point { region, after: START }),
        };
        let Some(definition) = definition else { return false };
        let mut points = std::iter::once(point).chain(self.surroundings(point.region));
        points.any(|point| point.region == definition.region && definition.after <= point.after)
    }

    pub fn rank(&self, id: InstructionId) -> Rank {
        let point = self.before(id);
        let around = self.surroundings(point.region).map(|point| point.after);
        let mut rank: Rank = [END, point.after].into_iter().chain(around).collect();
        rank.reverse();
        rank
    }
}
