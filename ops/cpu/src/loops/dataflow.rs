//! Rewrites a loop's nodes as the operations that the steps have, each done no more often than its
//! value changes. Pairs of nodes that one instruction serves are joined here.

use std::{collections::HashMap, sync::Arc};

use purine_core::{
    DType, Extent, View,
    expr::{Binary, Fold, Node, NodeId, Number, Unary},
    primitive::Loop,
};
use smallvec::SmallVec;

use super::{Access, schedule::unary_code, size_of_number, space::Space, totals::Total};

/// The position of a value in its dataflow.
pub(super) type ValueId = usize;

/// What a value varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Varies {
    /// Nothing: it is computed once.
    Never,
    /// The column alone: one row of it is computed, before the tiles.
    ByColumn,
    /// The row alone.
    ByRow,
    /// Both.
    ByElement,
}

impl Varies {
    fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::Never, either) | (either, Self::Never) => either,
            _ if self == other => self,
            _ => Self::ByElement,
        }
    }
}

/// How a value comes from its arguments. Those from `Check` on give nothing, and are done for their
/// effect. A bare number is that of an [`Access`].
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Operation {
    /// A node that never varies.
    Uniform(NodeId),
    /// An input that is used where it lies.
    Input(usize),
    /// The numbers of such an input of `bf16`.
    Widen,
    /// The nearest number that `bf16` has.
    Round,
    /// An input, copied into a buffer.
    Load(usize),
    Position(usize),
    /// Its argument, at each index at which this value varies.
    Spread,
    /// A row of columns again and again, so that a strip can start at any place in the period.
    Repeat,
    Unary(Unary),
    Binary(Binary),
    Select,
    Cast(DType),
    /// c + a·b, or c − a·b.
    MultiplyAdd {
        subtracts: bool,
    },
    /// The third argument where the first is below the second, and zero elsewhere.
    Gate {
        or_equal: bool,
    },
    /// The random fractions at these positions, from a key for each row.
    Fractions(usize),
    /// Each row of the product of the arguments, folded.
    FoldRows(Fold),
    /// Fails with the second argument where the first is zero.
    Check(Arc<str>),
    /// Writes a dense output of `f32` or `bf16` from within a strip.
    Write(usize),
    /// Copies a buffer to an output.
    Store(usize),
    /// Adds to the partial sums of this total, from within a strip.
    AddToPartial(usize),
    /// Folds the product of the arguments into this total.
    FoldTotal(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub operation: Operation,
    pub arguments: SmallVec<[ValueId; 3]>,
    pub number: Number,
    pub varies: Varies,
    /// Whether strips compute it.
    pub in_strip: bool,
}

/// Values, each after its arguments and as soon after them as can be.
#[derive(Default)]
pub(super) struct Dataflow {
    pub values: Vec<Value>,
    pub totals: Vec<Total>,
}

impl Dataflow {
    pub fn new(body: &Loop, accesses: &[Access], space: &Space) -> Self {
        let nodes = body.program.nodes();
        let roots = || body.stores.iter().map(|&(id, _)| id);
        let needed = body.program.needed_by(roots());
        let live = nodes.iter().zip(needed).filter(|&(_, needed)| needed);
        let mut uses = vec![0; nodes.len()];
        for id in live.flat_map(|(node, _)| node.arguments()).chain(roots()) {
            uses[id] += 1;
        }
        let mut builder = Builder {
            body,
            accesses,
            space,
            uses,
            varies: Vec::new(),
            rounded: Vec::new(),
            made: vec![None; nodes.len()],
            copies: HashMap::new(),
            flow: Self::default(),
        };
        for node in nodes {
            builder.varies.push(builder.variation(node));
            builder.rounded.push(builder.gives_rounded(node));
        }
        // In the program's order, so that a result is stored while it is still in the registers.
        let mut outputs: Vec<usize> = (0..body.stores.len()).collect();
        outputs.sort_by_key(|&output| match nodes[body.stores[output].0] {
            Node::Reduce(_, _, term) => (term, 1),
            _ => (body.stores[output].0, 0),
        });
        outputs.into_iter().for_each(|output| builder.store(output));
        builder.flow
    }
}

struct Builder<'a> {
    body: &'a Loop,
    accesses: &'a [Access],
    space: &'a Space,
    /// For each node, how many others and how many stores read it.
    uses: Vec<usize>,
    varies: Vec<Varies>,
    rounded: Vec<bool>,
    made: Vec<Option<ValueId>>,
    /// The values that have been spread or repeated.
    copies: HashMap<(ValueId, Varies), ValueId>,
    flow: Dataflow,
}

impl Builder<'_> {
    fn node(&self, id: NodeId) -> &Node {
        &self.body.program.nodes()[id]
    }

    fn variation(&self, node: &Node) -> Varies {
        let of_view = |view: &View| {
            let outer = &view.strides[..view.strides.len() - 1];
            let by_row = outer.iter().any(|&stride| stride != Extent::ZERO);
            if view.inner() == Extent::ZERO {
                return if by_row { Varies::ByRow } else { Varies::Never };
            }
            let is_hoisted = !by_row && !outer.is_empty() && self.space.whole_row.is_some();
            if is_hoisted { Varies::ByColumn } else { Varies::ByElement }
        };
        match *node {
            Node::Operand(input, _) => of_view(&self.body.loads[input]),
            Node::Position(view) => of_view(&self.body.positions[view]),
            Node::Reduce(..) => Varies::ByRow,
            _ => node.arguments().iter().fold(Varies::Never, |all, &id| all.with(self.varies[id])),
        }
    }

    fn push(
        &mut self,
        operation: Operation,
        arguments: &[ValueId],
        number: Number,
        varies: Varies,
    ) -> ValueId {
        let arguments = arguments.into();
        self.flow.values.push(Value { operation, arguments, number, varies, in_strip: false });
        self.flow.values.len() - 1
    }

    /// A value of a step of its own, whose arguments are buffers that vary as it does.
    fn step(&mut self, operation: Operation, nodes: &[NodeId], like: NodeId) -> ValueId {
        let varies = self.varies[like];
        let arguments = self.spread_nodes(nodes, varies);
        self.push(operation, &arguments, self.body.program.number(like), varies)
    }

    /// A value that strips compute from nodes.
    fn strip(&mut self, operation: Operation, nodes: &[NodeId], varies: Varies) -> ValueId {
        let arguments: Vec<ValueId> = nodes.iter().map(|&id| self.value(id)).collect();
        self.strip_of_values(operation, &arguments, varies)
    }

    fn strip_of_values(
        &mut self,
        operation: Operation,
        values: &[ValueId],
        varies: Varies,
    ) -> ValueId {
        // A strip that takes a number for each row cannot run on into the next.
        let row = self.space.longest_row;
        let fills_strips = row >= 96 || row.is_multiple_of(32);
        let mut operand = |value: ValueId| match self.flow.values[value].varies {
            own if own == varies => value,
            Varies::ByColumn => self.copy(value, Operation::Repeat, Varies::ByColumn),
            Varies::ByRow if !fills_strips => self.spread(value, varies),
            _ => value,
        };
        let arguments: Vec<ValueId> = values.iter().map(|&value| operand(value)).collect();
        let value = self.push(operation, &arguments, Number::F32, varies);
        self.flow.values[value].in_strip = true;
        value
    }

    fn copy(&mut self, value: ValueId, operation: Operation, varies: Varies) -> ValueId {
        if let Some(&known) = self.copies.get(&(value, varies)) {
            return known;
        }
        let copy = self.push(operation, &[value], self.flow.values[value].number, varies);
        self.copies.insert((value, varies), copy);
        copy
    }

    fn spread(&mut self, value: ValueId, varies: Varies) -> ValueId {
        if self.flow.values[value].varies == varies {
            return value;
        }
        self.copy(value, Operation::Spread, varies)
    }

    fn spread_nodes(&mut self, nodes: &[NodeId], varies: Varies) -> Vec<ValueId> {
        let spread = |&id: &NodeId| {
            let value = self.value(id);
            self.spread(value, varies)
        };
        nodes.iter().map(spread).collect()
    }

    /// The node, if nothing else reads it and it varies like the one that would take it in.
    fn private(&self, id: NodeId, varies: Varies) -> Option<&Node> {
        (self.uses[id] == 1 && self.varies[id] == varies).then(|| self.node(id))
    }

    fn private_product(&self, id: NodeId, varies: Varies) -> Option<[NodeId; 2]> {
        match self.private(id, varies) {
            Some(&Node::Binary(Binary::Mul, a, b)) => Some([a, b]),
            _ => None,
        }
    }

    fn is_f32(&self, id: NodeId) -> bool {
        self.body.program.number(id) == Number::F32
    }

    /// Whether a node's values are all numbers that `bf16` has.
    fn is_rounded(&self, id: NodeId) -> bool {
        self.rounded[id]
    }

    /// The same for a node whose arguments have been looked at.
    fn gives_rounded(&self, node: &Node) -> bool {
        match *node {
            Node::Operand(input, _) => self.accesses[input].dtype == DType::BF16,
            Node::Cast(dtype, _) => dtype == DType::BF16,
            Node::Constant(value) => {
                value.number == Number::F32 && value.cast(DType::BF16) == value
            }
            Node::Binary(Binary::AtLeast | Binary::AtMost, a, b) | Node::Select(_, a, b) => {
                self.is_rounded(a) && self.is_rounded(b)
            }
            _ => false,
        }
    }

    fn position_access(&self, view: usize) -> usize {
        self.body.loads.len() + self.body.stores.len() + view
    }

    fn value(&mut self, id: NodeId) -> ValueId {
        let value = self.made[id].unwrap_or_else(|| self.translate(id));
        self.made[id] = Some(value);
        value
    }

    fn translate(&mut self, id: NodeId) -> ValueId {
        let number = self.body.program.number(id);
        let varies = self.varies[id];
        if varies == Varies::Never {
            return self.push(Operation::Uniform(id), &[], number, varies);
        }
        match *self.node(id) {
            Node::Operand(input, _) if self.can_borrow(input, id) => {
                let stored = self.step(Operation::Input(input), &[], id);
                if self.accesses[input].dtype == DType::BF16 {
                    return self.strip_of_values(Operation::Widen, &[stored], varies);
                }
                stored
            }
            Node::Operand(input, _) => self.step(Operation::Load(input), &[], id),
            Node::Position(view) => {
                self.step(Operation::Position(self.position_access(view)), &[], id)
            }
            Node::Unary(function, x) if self.is_f32(x) && unary_code(function).is_some() => {
                self.strip(Operation::Unary(function), &[x], varies)
            }
            Node::Unary(function, x) => self.step(Operation::Unary(function), &[x], id),
            Node::Binary(function, a, b) if self.is_f32(a) => self.binary_f32(id, function, a, b),
            Node::Binary(function, a, b) => self.binary_wide(id, function, a, b),
            Node::Select(condition, yes, no) if self.is_f32(id) => {
                self.select_f32([condition, yes, no], varies)
            }
            Node::Select(condition, yes, no) => {
                self.step(Operation::Select, &[condition, yes, no], id)
            }
            Node::Cast(DType::BF16, x) if self.is_rounded(x) => self.value(x),
            Node::Cast(DType::BF16, x) if self.is_f32(x) => {
                self.strip(Operation::Round, &[x], varies)
            }
            Node::Cast(dtype, x) => self.step(Operation::Cast(dtype), &[x], id),
            Node::Require(holds, x, ref message) => {
                self.step(Operation::Check(message.clone()), &[holds, x], id);
                let value = self.value(x);
                self.spread(value, varies)
            }
            Node::Reduce(fold, _, term) => {
                let factors = self.factors(fold, term, Varies::ByElement);
                self.push(Operation::FoldRows(fold), &factors, number, varies)
            }
            Node::Constant(_) | Node::Size(_) | Node::FirstSample => {
                unreachable!("they never vary")
            }
        }
    }

    /// Whether an input can be read where it lies. One that is both stored and overwritten cannot,
    /// since the two stores might each have to wait for the other.
    fn can_borrow(&self, input: usize, id: NodeId) -> bool {
        let Access { ref view, dtype, overwritten_by } = self.accesses[input];
        let checked = |mut id: NodeId| {
            while let Node::Require(_, x, _) = *self.node(id) {
                id = x;
            }
            id
        };
        let is_stored = self.body.stores.iter().any(|&(stored, _)| checked(stored) == id);
        self.varies[id] == Varies::ByElement
            && self.space.is_dense(view)
            && (dtype == DType::BF16 || dtype.size() == size_of_number(Number::of(dtype)))
            && !(is_stored && overwritten_by.is_some())
    }

    fn binary_f32(&mut self, id: NodeId, function: Binary, a: NodeId, b: NodeId) -> ValueId {
        let varies = self.varies[id];
        let subtracts = function == Binary::Sub;
        if matches!(function, Binary::Add | Binary::Sub) {
            let on_the_right = self.private_product(b, varies).map(|factors| (factors, a));
            let on_the_left = self.private_product(a, varies).map(|factors| (factors, b));
            if let Some(([x, y], term)) = on_the_right.or(on_the_left.filter(|_| !subtracts)) {
                return self.strip(Operation::MultiplyAdd { subtracts }, &[x, y, term], varies);
            }
        }
        if matches!(function, Binary::Rem | Binary::Atan2) {
            return self.step(Operation::Binary(function), &[a, b], id);
        }
        if function != Binary::Pow {
            return self.strip(Operation::Binary(function), &[a, b], varies);
        }
        // Only a whole exponent gives a meaning to a negative base, which has no logarithm.
        let exponent = self.body.program.constant(b).map(|exponent| exponent.value() as f32);
        if !exponent.is_some_and(|exponent| exponent.fract().abs() > 0.0) {
            return self.step(Operation::Binary(function), &[a, b], id);
        }
        let exponent = self.value(b);
        let logarithm = self.strip(Operation::Unary(Unary::Log), &[a], varies);
        let scaled =
            self.strip_of_values(Operation::Binary(Binary::Mul), &[logarithm, exponent], varies);
        self.strip_of_values(Operation::Unary(Unary::Exp), &[scaled], varies)
    }

    fn binary_wide(&mut self, id: NodeId, function: Binary, a: NodeId, b: NodeId) -> ValueId {
        let varies = self.varies[id];
        let keyed_by_row = matches!(self.varies[a], Varies::Never | Varies::ByRow);
        match (function, self.node(b)) {
            (Binary::Fraction, &Node::Position(view))
                if keyed_by_row && varies == Varies::ByElement =>
            {
                let keys = self.spread_nodes(&[a], Varies::ByRow);
                self.push(
                    Operation::Fractions(self.position_access(view)),
                    &keys,
                    Number::F32,
                    varies,
                )
            }
            _ => self.step(Operation::Binary(function), &[a, b], id),
        }
    }

    fn select_f32(&mut self, [condition, yes, no]: [NodeId; 3], varies: Varies) -> ValueId {
        let else_zero = self.body.program.constant(no).is_some_and(|no| no.bits == 0);
        match *self.node(condition) {
            Node::Binary(order @ (Binary::Less | Binary::LessOrEqual), low, high)
                if else_zero && self.is_f32(low) =>
            {
                let or_equal = order == Binary::LessOrEqual;
                self.strip(Operation::Gate { or_equal }, &[low, high, yes], varies)
            }
            _ => self.strip(Operation::Select, &[condition, yes, no], varies),
        }
    }

    /// One buffer, or two whose product is the term of a fold.
    fn factors(&mut self, fold: Fold, term: NodeId, varies: Varies) -> Vec<ValueId> {
        let fuses = |factors: &[NodeId; 2]| {
            fold == Fold::Sum
                && self.is_f32(term)
                && factors.iter().all(|&id| self.varies[id] == varies)
        };
        match self.private_product(term, varies).filter(fuses) {
            Some(factors) => self.spread_nodes(&factors, varies),
            None => self.spread_nodes(&[term], varies),
        }
    }

    /// The `f32` nodes that were widened to give an `f64` one, or to give its two factors.
    fn narrow_factors(&self, term: NodeId) -> Option<Vec<NodeId>> {
        let narrow = |id: NodeId| match *self.node(id) {
            Node::Cast(DType::F64, x) if self.is_f32(x) => Some(x),
            _ => None,
        };
        match *self.node(term) {
            Node::Binary(Binary::Mul, a, b) => Some(vec![narrow(a)?, narrow(b)?]),
            _ => Some(vec![narrow(term)?]),
        }
    }

    fn store(&mut self, output: usize) {
        let access = self.body.loads.len() + output;
        let (id, ref view) = self.body.stores[output];
        if self.body.is_total(id) {
            return self.total(id, access);
        }
        let mut value = self.value(id);
        let dtype = self.accesses[access].dtype;
        let is_direct = matches!(dtype, DType::F32 | DType::BF16) && self.space.is_dense(view);
        if is_direct && dtype == DType::BF16 && !self.is_rounded(id) {
            value = self.strip_of_values(Operation::Round, &[value], Varies::ByElement);
        }
        let Value { number, varies, in_strip, .. } = self.flow.values[value];
        if is_direct && (in_strip || varies != Varies::ByElement) {
            self.strip_of_values(Operation::Write(access), &[value], Varies::ByElement);
            return;
        }
        let varies = if view.inner() == Extent::ZERO { Varies::ByRow } else { Varies::ByElement };
        let buffer = self.spread(value, varies);
        self.push(Operation::Store(access), &[buffer], number, varies);
    }

    fn total(&mut self, id: NodeId, access: usize) {
        let Node::Reduce(fold, bits, term) = *self.node(id) else {
            unreachable!("a total is a reduction");
        };
        let number = self.body.program.number(id);
        let by_column = self.accesses[access].view.inner() != Extent::ZERO;
        let has_partial = by_column && fold == Fold::Sum && number == Number::F32;
        let total = self.flow.totals.len();
        self.flow.totals.push(Total { fold, number, access, by_column, has_partial });
        if has_partial {
            self.strip(Operation::AddToPartial(total), &[term], Varies::ByElement);
            return;
        }
        let of_elements = by_column || bits & self.body.row_bit() != 0;
        let varies = if of_elements { Varies::ByElement } else { Varies::ByRow };
        let factors = match self.narrow_factors(term).filter(|_| fold == Fold::Sum) {
            Some(factors) => self.spread_nodes(&factors, varies),
            None => self.factors(fold, term, varies),
        };
        self.push(Operation::FoldTotal(total), &factors, number, varies);
    }
}
