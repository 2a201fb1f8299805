//! Orders a dataflow's values as steps, joins as many as it can into strips, and gives each value
//! that must be kept a buffer, which is used again once it is dead.

use std::collections::HashMap;

use purine_core::{
    DType,
    expr::{Binary, Unary},
};

use super::{
    Access,
    dataflow::{Dataflow, Operation, Value, ValueId, Varies},
    size_of_number,
    space::{self, Space},
    strip::{Code, Instruction, MAX_STRIP, Operand, Routine, Walk},
};
use crate::simd::MAX_LANES;

/// The elements in a tile that several steps go through, so that it stays in the first-level cache.
const AREA: usize = 1024;
/// The same for a tile that is gone through once.
const STREAMED_AREA: usize = 8192;
/// A loop that moves fewer bytes finds them in the second-level cache, and fetches nothing ahead.
const FETCHED_FROM: usize = 1 << 19;
/// A loop that moves more pushes its own results out of the last cache, so it writes past it.
const BYPASSING_FROM: usize = 48 << 20;
/// The size of a cache line, on which buffers start.
pub(super) const LINE: usize = 64;

pub(super) enum Step<Arithmetic = Routine> {
    /// Computes one value.
    Single(ValueId),
    Strips {
        varies: Varies,
        /// Whether an operand is a number for each row.
        by_rows: bool,
        instructions: Arithmetic,
    },
}

/// A step whose instructions can still be read and changed.
type Draft = Step<Vec<Instruction>>;

/// Where a value is.
#[derive(Clone, Copy)]
pub(super) enum Home {
    /// Only in registers, or in a blob.
    Elsewhere,
    /// Among the uniform values, as this node.
    Uniform(usize),
    /// At this byte of the scratch memory, which all tasks read.
    Shared(usize),
    /// At this byte of the task's workspace.
    Own(usize),
}

pub(super) struct Schedule {
    /// The steps that run once, on one row.
    pub column_steps: Vec<Step>,
    pub tile_steps: Vec<Step>,
    /// For each value.
    pub homes: Vec<Home>,
    /// The values that lie in a blob, each with its access.
    pub borrowed: Vec<(ValueId, usize)>,
    /// Whether any of them is written past the caches.
    pub bypasses: bool,
    /// The elements in a tile, unless a whole row has more.
    pub area: usize,
    /// An element's work, counted in elements moved.
    pub cost: usize,
    /// The numbers of each kind that a total has room for. Totals come first in the workspace.
    pub total_room: usize,
    /// The bytes of a task's workspace.
    pub own_bytes: usize,
    /// The bytes of the values in the scratch memory.
    pub shared_bytes: usize,
    /// The bytes of one piece's totals, which follow them.
    pub piece_bytes: usize,
    /// The pieces that there is room for.
    pub most_pieces: usize,
}

impl Schedule {
    pub fn new(flow: &Dataflow, accesses: &[Access], space: &Space, batch: usize) -> Self {
        let values = &flow.values;
        let mut steps = steps(values, accesses, &order(values, accesses));
        let lasting = save_what_is_read(values, &mut steps);
        let column_steps =
            steps.iter().take_while(|step| step.varies(values) == Varies::ByColumn).count();
        let area = if steps.len() - column_steps > 1 { AREA } else { STREAMED_AREA };
        let width = space.whole_row.unwrap_or(area.min(space.longest_row));
        let total_room = space::period_room(width).next_multiple_of(MAX_LANES);
        let cost = cost(values);

        let mut buffers = Buffers::new(values, lasting, area.max(width), total_room);
        buffers.own_bytes = flow.totals.len() * Self::total_bytes(total_room);
        steps.iter().for_each(|step| buffers.note_reads(step));
        steps.iter().for_each(|step| buffers.assign(step));
        let Buffers { mut homes, own_bytes, shared_bytes, .. } = buffers;
        let mut borrowed = Vec::new();
        for (id, value) in values.iter().enumerate() {
            match value.operation {
                Operation::Uniform(node) => homes[id] = Home::Uniform(node),
                Operation::Input(access) | Operation::Write(access) => borrowed.push((id, access)),
                Operation::AddToPartial(total) => {
                    homes[id] = Home::Own(total * Self::total_bytes(total_room));
                }
                _ => {}
            }
        }

        let numbers = flow.totals.iter().map(|total| if total.by_column { width } else { 1 });
        let piece_bytes = (numbers.sum::<usize>() * size_of::<f64>()).next_multiple_of(LINE);
        let size = space.axes.iter().map(|size| size.at(batch)).fold(cost, usize::saturating_mul);
        let grains = (size / crate::parallel::GRAIN).min(space.most_pieces);
        let most_pieces = if grains > 1 { grains } else { 0 };
        let elements = space.axes.iter().map(|size| size.at(batch)).fold(1, usize::saturating_mul);
        let traffic = Traffic::new(values, accesses, &borrowed, elements);
        let bypasses = !traffic.bypassing.is_empty();
        let mut steps = finish(steps, &traffic);
        let tile_steps = steps.split_off(column_steps);
        Self {
            column_steps: steps,
            tile_steps,
            homes,
            borrowed,
            bypasses,
            area,
            cost,
            total_room,
            own_bytes,
            shared_bytes,
            piece_bytes,
            most_pieces,
        }
    }

    /// A total's partial sums in `f32`, and then its running values of eight bytes.
    pub fn total_bytes(room: usize) -> usize {
        room * (size_of::<f32>() + size_of::<f64>())
    }

    /// With room to find the start of a cache line.
    pub fn scratch_bytes(&self) -> usize {
        let bytes = self.shared_bytes + self.most_pieces * self.piece_bytes;
        if bytes == 0 { 0 } else { bytes + LINE }
    }
}

impl Draft {
    fn varies(&self, values: &[Value]) -> Varies {
        match *self {
            Self::Single(value) => values[value].varies,
            Self::Strips { varies, .. } => varies,
        }
    }
}

/// How the values that lie in blobs travel to and from memory.
#[derive(Default)]
struct Traffic {
    fetched: Vec<Operand>,
    bypassing: Vec<u32>,
}

impl Traffic {
    fn new(
        values: &[Value],
        accesses: &[Access],
        borrowed: &[(ValueId, usize)],
        elements: usize,
    ) -> Self {
        let sizes = borrowed.iter().map(|&(_, access)| accesses[access].dtype.size());
        let bytes = elements.saturating_mul(sizes.sum());
        let mut traffic = Self::default();
        for &(value, access) in borrowed.iter().filter(|_| bytes >= FETCHED_FROM) {
            // An output that overwrites an input is in the cache already.
            let is_read = accesses.iter().any(|input| input.overwritten_by == Some(access));
            let is_written = matches!(values[value].operation, Operation::Write(_));
            // A vector of `bf16` is less than a cache line, and so cannot bypass.
            let is_half = accesses[access].dtype == DType::BF16;
            if !is_written || !is_read && (is_half || bytes < BYPASSING_FROM) {
                let walk = if is_half { Walk::HalfTile } else { Walk::Tile };
                traffic.fetched.push(Operand { value: value as u32, walk });
            } else if !is_read {
                traffic.bypassing.push(value as u32);
            }
        }
        traffic
    }
}

/// The step with the most arithmetic fetches all blobs ahead, since it has the most time for that.
fn finish(drafts: Vec<Draft>, traffic: &Traffic) -> Vec<Step> {
    let length = |index: &usize| match &drafts[*index] {
        Step::Strips { varies: Varies::ByElement, instructions, .. } => {
            instructions.iter().map(|each| if each.code.is_long() { 8 } else { 1 }).sum()
        }
        _ => 0,
    };
    let longest = (0..drafts.len()).filter(|index| length(index) > 0).max_by_key(length);
    let finish = |(index, draft): (usize, Draft)| match draft {
        Step::Single(value) => Step::Single(value),
        Step::Strips { varies, by_rows, instructions } => {
            let streams = if Some(index) == longest { traffic.fetched.clone() } else { Vec::new() };
            let instructions = Routine::new(&instructions, streams, &traffic.bypassing);
            Step::Strips { varies, by_rows, instructions }
        }
    };
    drafts.into_iter().enumerate().map(finish).collect()
}

fn cost(values: &[Value]) -> usize {
    let eighths = |value: &Value| match value.operation {
        Operation::Unary(Unary::Abs | Unary::Flush) => 1,
        Operation::Unary(_) if value.in_strip => 8,
        Operation::Unary(_) | Operation::Binary(Binary::Pow | Binary::Rem | Binary::Atan2) => 64,
        Operation::Fractions(_) => 8,
        _ => 1,
    };
    let of_elements = values.iter().filter(|value| value.varies == Varies::ByElement);
    1 + of_elements.map(eighths).sum::<usize>() / 8
}

/// The values that need computing, in stages: the columns first, and then in turn what needs steps of
/// its own, in even stages, and all the arithmetic on elements that this makes possible.
fn order(values: &[Value], accesses: &[Access]) -> Vec<ValueId> {
    let stage_from = |earliest: usize, value: &Value| {
        let is_odd = value.in_strip && value.varies == Varies::ByElement;
        earliest + usize::from(earliest % 2 != usize::from(is_odd))
    };
    let mut turns: Vec<(usize, ValueId)> = Vec::new();
    for (id, value) in values.iter().enumerate() {
        let ready = value.arguments.iter().map(|&argument| turns[argument].0).max().unwrap_or(0);
        let stage = match value.varies {
            Varies::Never | Varies::ByColumn => 0,
            _ => stage_from(ready.max(2), value),
        };
        turns.push((stage, id));
    }

    // An output waits for the last reader of the input whose memory it takes.
    let inputs = accesses.iter().enumerate();
    for (input, output) in
        inputs.filter_map(|(input, access)| Some((input, access.overwritten_by?)))
    {
        let is_input = |&id: &ValueId| values[id].operation == Operation::Input(input);
        let reads = |&id: &ValueId| {
            values[id].operation == Operation::Load(input)
                || values[id].arguments.iter().any(is_input)
        };
        let Some(last_read) = (0..values.len()).filter(reads).map(|id| turns[id]).max() else {
            continue;
        };
        for (id, value) in values.iter().enumerate() {
            if matches!(value.operation, Operation::Write(access) | Operation::Store(access) if access == output)
            {
                turns[id] = turns[id].max((stage_from(last_read.0, value), last_read.1));
            }
        }
    }

    let is_given =
        |id: ValueId| matches!(values[id].operation, Operation::Uniform(_) | Operation::Input(_));
    let mut order: Vec<ValueId> = (0..values.len()).filter(|&id| !is_given(id)).collect();
    order.sort_by_key(|&id| (turns[id], turns[id].1 != id));
    order
}

/// Every value of a strip is saved as yet, and every operand is as long as a tile.
fn steps(values: &[Value], accesses: &[Access], order: &[ValueId]) -> Vec<Draft> {
    let joins = |&a: &ValueId, &b: &ValueId| {
        values[a].in_strip && values[b].in_strip && values[a].varies == values[b].varies
    };
    let step = |run: &[ValueId]| {
        let Value { varies, in_strip, .. } = values[run[0]];
        if !in_strip {
            return Step::Single(run[0]);
        }
        let mut assembler =
            Assembler { values, accesses, varies, held: None, instructions: Vec::new() };
        run.iter().for_each(|&id| assembler.compute(id));
        let instructions = assembler.instructions;
        let by_rows =
            instructions.iter().any(|each| [each.x.walk, each.y.walk].contains(&Walk::Row));
        Step::Strips { varies, by_rows, instructions }
    };
    order.chunk_by(joins).map(step).collect()
}

/// Writes the instructions of one step.
struct Assembler<'a> {
    values: &'a [Value],
    accesses: &'a [Access],
    varies: Varies,
    /// What the accumulator holds.
    held: Option<ValueId>,
    instructions: Vec<Instruction>,
}

/// The operand of a code that has none.
const UNUSED: Operand = Operand { value: u32::MAX, walk: Walk::Uniform };

impl Assembler<'_> {
    fn operand(&self, id: ValueId) -> Operand {
        let in_bf16 = matches!(self.values[id].operation, Operation::Input(access) | Operation::Write(access) if self.accesses[access].dtype == DType::BF16);
        let walk = match self.values[id].varies {
            _ if in_bf16 => Walk::HalfTile,
            _ if matches!(self.values[id].operation, Operation::AddToPartial(_)) => Walk::Period,
            own if own == self.varies => Walk::Tile,
            Varies::ByColumn => Walk::Period,
            Varies::ByRow => Walk::Row,
            _ => Walk::Uniform,
        };
        Operand { value: id as u32, walk }
    }

    fn emit(&mut self, code: Code, operands: &[ValueId]) {
        let [x, y] = [0, 1].map(|i| operands.get(i).map_or(UNUSED, |&id| self.operand(id)));
        self.instructions.push(Instruction { code, x, y });
    }

    /// Applies a code to `first`, which is loaded unless it is held.
    fn apply(&mut self, first: ValueId, code: Code, operands: &[ValueId]) {
        if self.held != Some(first) {
            self.emit(Code::Load, &[first]);
        }
        self.held = Some(first);
        self.emit(code, operands);
    }

    fn compute(&mut self, id: ValueId) {
        let held = self.held;
        let holds = |value: ValueId| held == Some(value);
        match (&self.values[id].operation, &self.values[id].arguments[..]) {
            (Operation::Write(_), &[x]) => return self.apply(x, Code::Save, &[id]),
            (Operation::AddToPartial(_), &[x]) => return self.apply(x, Code::AddTo, &[id]),
            (Operation::Widen, &[x]) => self.emit(Code::Load, &[x]),
            (Operation::Round, &[x]) => self.apply(x, Code::Round, &[]),
            (&Operation::Unary(function), &[x]) => {
                self.apply(x, unary_code(function).expect("strips compute it"), &[])
            }
            (Operation::Binary(Binary::Mul), &[a, b]) if a == b => self.apply(a, Code::Square, &[]),
            (&Operation::Binary(function), &[a, b]) => match binary_codes(function) {
                (_, Some(swapped)) if holds(b) => self.apply(b, swapped, &[a]),
                (code, _) => self.apply(a, code, &[b]),
            },
            (&Operation::MultiplyAdd { subtracts }, &[a, b, term]) => {
                let [on_factor, on_term] = if subtracts {
                    [Code::MulSubFrom, Code::SubProduct]
                } else {
                    [Code::MulAdd, Code::AddProduct]
                };
                if holds(term) {
                    self.apply(term, on_term, &[a, b]);
                } else if holds(b) {
                    self.apply(b, on_factor, &[a, term]);
                } else {
                    self.apply(a, on_factor, &[b, term]);
                }
            }
            (Operation::Select, &[truth, yes, no]) if holds(yes) => {
                self.apply(yes, Code::KeepIf, &[truth, no])
            }
            (Operation::Select, &[truth, yes, no]) if holds(no) => {
                self.apply(no, Code::ReplaceIf, &[truth, yes])
            }
            (Operation::Select, &[truth, yes, no]) => self.apply(truth, Code::Choose, &[yes, no]),
            (&Operation::Gate { or_equal }, &[low, high, x]) => {
                let code = if or_equal { Code::GateLessOrEqual } else { Code::GateLess };
                self.apply(x, code, &[low, high]);
            }
            (other, _) => unreachable!("strips do not compute {other:?}"),
        }
        self.held = Some(id);
        self.emit(Code::Save, &[id]);
    }
}

/// The code for a function, if strips compute it.
pub(super) fn unary_code(function: Unary) -> Option<Code> {
    Some(match function {
        Unary::Abs => Code::Abs,
        Unary::Sqrt => Code::Sqrt,
        Unary::Exp => Code::Exp,
        Unary::Log => Code::Log,
        Unary::Tanh => Code::Tanh,
        Unary::Sigmoid => Code::Sigmoid,
        Unary::Softplus => Code::Softplus,
        Unary::Gaussian => Code::Gaussian,
        Unary::Flush => Code::Flush,
        _ => return None,
    })
}

/// The code for when the first argument is held, and any for when the second is.
fn binary_codes(function: Binary) -> (Code, Option<Code>) {
    match function {
        Binary::Add => (Code::Add, Some(Code::Add)),
        Binary::Sub => (Code::Sub, Some(Code::SubFrom)),
        Binary::Mul => (Code::Mul, Some(Code::Mul)),
        Binary::Div => (Code::Div, Some(Code::DivInto)),
        Binary::AtLeast => (Code::AtLeast, None),
        Binary::AtMost => (Code::AtMost, None),
        Binary::Equal => (Code::Equal, Some(Code::Equal)),
        Binary::Unequal => (Code::Unequal, Some(Code::Unequal)),
        Binary::Less => (Code::Less, Some(Code::Greater)),
        Binary::LessOrEqual => (Code::LessOrEqual, Some(Code::GreaterOrEqual)),
        _ => unreachable!("strips do not compute {function:?}"),
    }
}

impl Instruction {
    /// The values that it takes from memory.
    fn reads(&self) -> impl Iterator<Item = ValueId> {
        let operands = [self.x, self.y].into_iter().skip(usize::from(self.code == Code::Save));
        operands
            .filter(|operand| operand.value != UNUSED.value)
            .map(|operand| operand.value as usize)
    }
}

/// Drops the saves that nothing reads, and keeps just one strip of a value that only its own step
/// reads. Gives for each value whether a later step reads it.
fn save_what_is_read(values: &[Value], steps: &mut [Draft]) -> Vec<bool> {
    let mut lasting = vec![false; values.len()];
    for step in steps.iter_mut().rev() {
        let instructions = match step {
            Step::Single(id) => {
                values[*id].arguments.iter().for_each(|&argument| lasting[argument] = true);
                continue;
            }
            Step::Strips { instructions, .. } => instructions,
        };
        let read: Vec<ValueId> = instructions.iter().flat_map(Instruction::reads).collect();
        let saves = instructions.iter().filter(|each| each.code == Code::Save);
        let mut own: Vec<ValueId> = saves.map(|each| each.x.value as usize).collect();
        own.retain(|&id| !lasting[id] && !matches!(values[id].operation, Operation::Write(_)));
        let is_own = |operand: Operand| own.contains(&(operand.value as usize));
        instructions.retain(|each| {
            each.code != Code::Save || !is_own(each.x) || read.contains(&(each.x.value as usize))
        });
        for operand in instructions.iter_mut().flat_map(|each| [&mut each.x, &mut each.y]) {
            if is_own(*operand) {
                operand.walk = Walk::Temporary;
            }
        }
        read.into_iter().filter(|id| !own.contains(id)).for_each(|id| lasting[id] = true);
    }
    lasting
}

/// What a buffer is for: values that vary like this, unless it is one strip long, and their size.
type Purpose = (Option<Varies>, usize);

/// Hands out buffers in the order of the steps.
struct Buffers<'a> {
    values: &'a [Value],
    lasting: Vec<bool>,
    tile_room: usize,
    column_room: usize,
    reads_left: Vec<usize>,
    free: HashMap<Purpose, Vec<Home>>,
    homes: Vec<Home>,
    own_bytes: usize,
    shared_bytes: usize,
}

impl<'a> Buffers<'a> {
    fn new(values: &'a [Value], lasting: Vec<bool>, tile_room: usize, column_room: usize) -> Self {
        Self {
            values,
            lasting,
            tile_room,
            column_room,
            reads_left: vec![0; values.len()],
            free: HashMap::new(),
            homes: vec![Home::Elsewhere; values.len()],
            own_bytes: 0,
            shared_bytes: 0,
        }
    }

    fn note_reads(&mut self, step: &Draft) {
        let note = |id: ValueId| self.reads_left[id] += 1;
        match step {
            Step::Single(id) => self.values[*id].arguments.iter().copied().for_each(note),
            Step::Strips { instructions, .. } => {
                instructions.iter().flat_map(Instruction::reads).for_each(note)
            }
        }
    }

    /// A step of its own never writes where it reads. Strips may, since they read each element of a
    /// buffer before they write it, and write only buffers that vary as they do.
    fn assign(&mut self, step: &Draft) {
        match step {
            Step::Single(id) => {
                self.take(*id);
                self.values[*id].arguments.iter().for_each(|&argument| self.read(argument));
            }
            Step::Strips { instructions, .. } => {
                for instruction in instructions {
                    instruction.reads().for_each(|id| self.read(id));
                    if instruction.code == Code::Save {
                        self.take(instruction.x.value as usize);
                    }
                }
            }
        }
    }

    fn purpose(&self, id: ValueId) -> Purpose {
        let Value { varies, number, .. } = self.values[id];
        (self.lasting[id].then_some(varies), size_of_number(number))
    }

    fn take(&mut self, id: ValueId) {
        if self.reads_left[id] == 0 {
            return;
        }
        let purpose @ (varies, size) = self.purpose(id);
        let room = match varies {
            None => MAX_STRIP,
            Some(Varies::ByColumn) => self.column_room,
            // Steps may run on to the end of a vector, and the gap keeps buffers in different sets
            // of the cache.
            Some(_) => self.tile_room + 2 * MAX_STRIP,
        };
        let bytes = (room * size).next_multiple_of(LINE);
        let next = |end: &mut usize| std::mem::replace(end, *end + bytes);
        self.homes[id] =
            self.free.entry(purpose).or_default().pop().unwrap_or_else(|| match varies {
                Some(Varies::ByColumn) => Home::Shared(next(&mut self.shared_bytes)),
                _ => Home::Own(next(&mut self.own_bytes)),
            });
    }

    fn read(&mut self, id: ValueId) {
        self.reads_left[id] -= 1;
        if self.reads_left[id] == 0 && !matches!(self.homes[id], Home::Elsewhere) {
            let purpose = self.purpose(id);
            self.free.entry(purpose).or_default().push(self.homes[id]);
        }
    }
}
