//! Makes messages of collectives. Every member talks to a segment's owner directly, and the owner adds
//! the terms in the group's order. So each member sends as few bytes as it can, and a sum has the
//! same bits whoever owns it.

use std::collections::HashMap;

use purine_core::{AnyOp, BlobId, BlobType, Graph, Rank, Result, Rewriter, Site, structural::Add};

use super::{
    AllGather, AllReduce, Group, Partition, ReduceScatter,
    codec::{Code, decode, encode, message_type},
    is_collective,
    ordering::put_off_endings,
    partition::{overlaps, sizes},
    splice::{Stretch, flatten, splice, whole},
};
use crate::message::{Route, receive, send};

/// Up to this size each member sends its whole term to every other, which takes one trip and not two.
const DIRECT_BYTES: usize = 4096;

/// The graph with messages and sums in the place of each collective.
pub fn lower(graph: &Graph) -> Result<Graph> {
    if !graph.ops().any(|op| is_collective(&graph[op].op)) {
        return Ok(graph.clone());
    }
    let mut rewriter = Rewriter::new(graph)?;
    let mut encoded = HashMap::new();
    let mut paced = Vec::new();
    for op in graph.ops() {
        let node = &graph[op];
        let inputs = rewriter.inputs(op);
        let first_node = rewriter.new.node_count();
        let mut wiring = Wiring::new(&mut rewriter.new, &node.site, &mut encoded);
        let outputs = if let Some(end) = node.op.downcast::<AllReduce>() {
            wiring.all_reduce(end, &inputs)?
        } else if let Some(end) = node.op.downcast::<ReduceScatter>() {
            wiring.reduce_scatter(end, &inputs, |segment, peer| end.tag.route(segment, peer))?
        } else if let Some(end) = node.op.downcast::<AllGather>() {
            wiring.all_gather(end, &inputs, |segment, peer| end.tag.route(segment, peer))?
        } else {
            rewriter.keep(op)?;
            continue;
        };
        node.outputs.iter().zip(outputs).for_each(|(&old, new)| rewriter.map(old, new));
        if is_paced(&node.op) {
            paced.push(first_node..rewriter.new.node_count());
        }
    }
    let lowered = rewriter.finish()?;
    if paced.is_empty() { Ok(lowered) } else { put_off_endings(&lowered, &paced) }
}

fn is_paced(op: &AnyOp) -> bool {
    let gather = op.downcast::<AllGather>().map(|end| end.tag);
    let scatter = op.downcast::<ReduceScatter>().map(|end| end.tag);
    gather.or(scatter).is_some_and(|tag| tag.channel.is_paced())
}

/// This member's term of one segment.
enum Term {
    Operand(BlobId),
    Stretches(Vec<Stretch>),
}

struct Wiring<'a> {
    graph: &'a mut Graph,
    /// Where terms are added.
    site: &'a Site,
    /// Where they are cut, coded and joined.
    host: Site,
    /// The message for each segment that has been gathered. Sharded weights are gathered repeatedly.
    encoded: &'a mut HashMap<BlobId, BlobId>,
}

impl<'a> Wiring<'a> {
    fn new(graph: &'a mut Graph, site: &'a Site, encoded: &'a mut HashMap<BlobId, BlobId>) -> Self {
        Self { graph, site, host: site.on(site.place.host()), encoded }
    }

    fn all_reduce(&mut self, end: &AllReduce, terms: &[BlobId]) -> Result<Vec<BlobId>> {
        let AllReduce { group, tag } = end;
        let types = self.graph.types(terms);
        if let [ty] = &types[..]
            && ty.shape.has_batch()
        {
            return Ok(vec![self.swap_and_add(end, terms[0])?]);
        }
        let dtype = types[0].dtype;
        let elements: usize = sizes(&types)?.iter().sum();
        let members = group.ranks.len();
        if members <= 2 || elements < members || elements * dtype.size() <= DIRECT_BYTES {
            let parts = terms.iter().map(|&term| whole(self.graph, term));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let bundle = splice(self.graph, &parts, [elements].into(), &self.host)?;
            let total = self.swap_and_add(end, bundle)?;
            return self.join(&[total], &[elements], &types);
        }

        // Each member owns one segment, so one number serves for all on the way out, and one back.
        let partition = Partition::even(group, elements);
        let scatter = ReduceScatter { group: group.clone(), tag: *tag, partition, code: None };
        let sums = self.reduce_scatter(&scatter, terms, |_, peer| tag.route(0, peer))?;
        let ReduceScatter { group, partition, .. } = scatter;
        let shapes = types.into_iter().map(|ty| ty.shape).collect();
        let gather = AllGather { group, tag: *tag, partition, code: None, dtype, shapes };
        self.all_gather(&gather, &sums, |_, peer| tag.route(1, peer))
    }

    /// Sends a term to every other member, and adds theirs to it.
    fn swap_and_add(&mut self, end: &AllReduce, term: BlobId) -> Result<BlobId> {
        let route = |peer| end.tag.route(0, peer);
        end.group.peers().try_for_each(|peer| send(self.graph, term, None, route(peer)))?;
        self.add_up(&end.group, term, None, route)
    }

    fn reduce_scatter(
        &mut self,
        end: &ReduceScatter,
        inputs: &[BlobId],
        route: impl Fn(usize, Rank) -> Route,
    ) -> Result<Vec<BlobId>> {
        let ReduceScatter { group, partition, code, .. } = end;
        let residuals = end.residuals(&self.site.path);
        let mut sums = Vec::new();
        for (segment, term) in self.cut(partition, inputs)?.into_iter().enumerate() {
            if partition.is_own(segment, group) {
                let own = self.in_one_piece(&term, self.site)?;
                sums.push(self.add_up(group, own, *code, |peer| route(segment, peer))?);
            } else {
                let residual = residuals[segment].as_deref().unwrap_or_default();
                self.send_term(&term, *code, residual, route(segment, partition.owners[segment]))?;
            }
        }
        Ok(sums)
    }

    fn all_gather(
        &mut self,
        end: &AllGather,
        inputs: &[BlobId],
        route: impl Fn(usize, Rank) -> Route,
    ) -> Result<Vec<BlobId>> {
        let AllGather { group, partition, code, .. } = end;
        let outputs = end.outputs();
        let mut own = inputs.iter();
        let mut segments = Vec::new();
        for (segment, ty) in partition.types(&outputs)?.iter().enumerate() {
            if !partition.is_own(segment, group) {
                segments.push(self.receive(
                    ty,
                    *code,
                    route(segment, partition.owners[segment]),
                )?);
                continue;
            }
            let values = *own.next().expect("the op has an input for each of its segments");
            let message = match self.encoded.get(&values) {
                Some(&message) => message,
                None => encode(self.graph, *code, values, "", &self.host)?,
            };
            self.encoded.insert(values, message);
            for peer in group.peers() {
                send(self.graph, message, None, route(segment, peer))?;
            }
            // The owner must go on with the same rounded values as all the others.
            segments.push(decode(self.graph, *code, message, ty.shape.elements(0)?, &self.host)?);
        }
        match &partition.lens {
            Some(lens) => self.join(&segments, lens, &outputs),
            None => Ok(segments),
        }
    }

    /// The sum of this member's term and those that the others send.
    fn add_up(
        &mut self,
        group: &Group,
        own: BlobId,
        code: Option<Code>,
        route: impl Fn(Rank) -> Route,
    ) -> Result<BlobId> {
        let ty = self.graph[own].ty.clone();
        let term_of = |&rank: &Rank| {
            if rank == group.me { Ok(own) } else { self.receive(&ty, code, route(rank)) }
        };
        let terms = group.ranks.iter().map(term_of).collect::<Result<Vec<_>>>()?;
        self.graph.apply(Add, &terms, self.site)
    }

    fn send_term(
        &mut self,
        term: &Term,
        code: Option<Code>,
        residual: &str,
        route: Route,
    ) -> Result<()> {
        if let (Term::Stretches(parts), None) = (term, code)
            && let [(blob, range)] = &parts[..]
        {
            return send(self.graph, *blob, Some(range.clone()), route);
        }
        let values = self.in_one_piece(term, &self.host.clone())?;
        let message = encode(self.graph, code, values, residual, &self.host)?;
        send(self.graph, message, None, route)
    }

    fn receive(&mut self, ty: &BlobType, code: Option<Code>, route: Route) -> Result<BlobId> {
        if code.is_none() {
            return receive(self.graph, ty.clone(), route, &self.host);
        }
        let len = ty.shape.elements(0)?;
        let message = receive(self.graph, message_type(code, len), route, &self.host)?;
        decode(self.graph, code, message, len, &self.host)
    }

    /// Where each segment lies in the operands.
    fn cut(&self, partition: &Partition, operands: &[BlobId]) -> Result<Vec<Term>> {
        let Some(lens) = &partition.lens else {
            return Ok(operands.iter().copied().map(Term::Operand).collect());
        };
        let mut parts = vec![Vec::new(); lens.len()];
        for overlap in overlaps(lens, &sizes(&self.graph.types(operands))?) {
            parts[overlap.segment].push((operands[overlap.operand], overlap.in_operand));
        }
        Ok(parts.into_iter().map(Term::Stretches).collect())
    }

    fn in_one_piece(&mut self, term: &Term, site: &Site) -> Result<BlobId> {
        match term {
            Term::Operand(blob) => Ok(*blob),
            Term::Stretches(parts) => flatten(self.graph, parts, site),
        }
    }

    /// The blobs of these types that segments of these lengths make up.
    fn join(
        &mut self,
        segments: &[BlobId],
        lens: &[usize],
        types: &[BlobType],
    ) -> Result<Vec<BlobId>> {
        let mut parts = vec![Vec::new(); types.len()];
        for overlap in overlaps(lens, &sizes(types)?) {
            parts[overlap.operand].push((segments[overlap.segment], overlap.in_segment));
        }
        let joined = |(ty, parts): (&BlobType, Vec<Stretch>)| {
            splice(self.graph, &parts, ty.shape.clone(), &self.host)
        };
        types.iter().zip(parts).map(joined).collect()
    }
}
