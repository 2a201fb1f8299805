//! Puts the work of each collective that a user has wired on the places of its members.

use std::collections::HashSet;

use purine_core::{
    AnyOp, BlobId, Graph, Rank, Result, Rewriter, Site,
    structural::{Add, Copy},
};
use purine_ops::op::collective as wired;

use super::{AllGather, AllReduce, Group, Partition, ReduceScatter, Tag};
use crate::message::Channel;

/// The graph with each member's result made on that member's place. Members that are all on different
/// ranks get their ends of the collective, and any others exchange their blobs along plain edges.
/// `rank_of` gives the rank of the job that one in the graph's places stands for.
pub fn spread(graph: &Graph, rank_of: impl Fn(Rank) -> Rank) -> Result<Graph> {
    if !graph.ops().any(|op| is_wired(&graph[op].op)) {
        return Ok(graph.clone());
    }
    let exposed = graph.exposed();
    let mut rewriter = Rewriter::new(graph)?;
    let mut number = 0;
    for op in graph.ops() {
        let node = &graph[op];
        if !is_wired(&node.op) {
            rewriter.keep(op)?;
            continue;
        }
        let inputs = rewriter.inputs(op);
        let sites: Vec<_> = inputs.iter().map(|&x| node.site.on(rewriter.new[x].place)).collect();
        let ranks = sites.iter().map(|site| rank_of(site.place.rank)).collect();
        let tag = Tag { channel: Channel::Wired, number };
        number += inputs.len();
        let results = Members { sites, ranks, tag }.wire(&mut rewriter.new, &node.op, &inputs)?;
        for (&old, mut result) in node.outputs.iter().zip(results) {
            if exposed.contains(&old) {
                result = rewriter.new.apply(Copy, &[result], &node.site)?;
            }
            rewriter.map(old, result);
        }
    }
    rewriter.finish()
}

fn is_wired(op: &AnyOp) -> bool {
    op.is::<wired::AllReduce>() || op.is::<wired::ReduceScatter>() || op.is::<wired::AllGather>()
}

struct Members {
    sites: Vec<Site>,
    ranks: Vec<Rank>,
    tag: Tag,
}

impl Members {
    /// The result of each member.
    fn wire(&self, graph: &mut Graph, op: &AnyOp, inputs: &[BlobId]) -> Result<Vec<BlobId>> {
        if let Some(scatter) = op.downcast() {
            self.reduce_scatter(graph, scatter, inputs)
        } else if let Some(gather) = op.downcast() {
            self.all_gather(graph, gather, inputs)
        } else {
            self.all_reduce(graph, inputs)
        }
    }

    /// The group as each member sees it, if no two share a rank.
    fn groups(&self) -> Option<Vec<Group>> {
        let distinct: HashSet<_> = self.ranks.iter().collect();
        let seen_by = |&me: &Rank| Group { ranks: self.ranks.clone(), me };
        let are_apart = self.ranks.len() > 1 && distinct.len() == self.ranks.len();
        are_apart.then(|| self.ranks.iter().map(seen_by).collect())
    }

    fn all_reduce(&self, graph: &mut Graph, terms: &[BlobId]) -> Result<Vec<BlobId>> {
        let Some(groups) = self.groups() else {
            return Ok(vec![graph.apply(Add, terms, &self.sites[0])?; terms.len()]);
        };
        let end = |(member, group): (usize, Group)| {
            graph.apply(AllReduce { group, tag: self.tag }, &[terms[member]], &self.sites[member])
        };
        groups.into_iter().enumerate().map(end).collect()
    }

    fn reduce_scatter(
        &self,
        graph: &mut Graph,
        op: &wired::ReduceScatter,
        terms: &[BlobId],
    ) -> Result<Vec<BlobId>> {
        let pieces = terms.iter().zip(&self.sites).map(|(&term, site)| op.cut(graph, term, site));
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        let groups = self.groups();
        let result = |(member, site): (usize, &Site)| {
            let Some(groups) = &groups else {
                let terms: Vec<_> = pieces.iter().map(|pieces| pieces[member]).collect();
                return graph.apply(Add, &terms, site);
            };
            let end = ReduceScatter {
                group: groups[member].clone(),
                tag: self.tag,
                partition: Partition::by_operand(self.ranks.clone()),
                code: None,
            };
            graph.apply(end, &pieces[member], site)
        };
        self.sites.iter().enumerate().map(result).collect()
    }

    fn all_gather(
        &self,
        graph: &mut Graph,
        op: &wired::AllGather,
        blobs: &[BlobId],
    ) -> Result<Vec<BlobId>> {
        let mut gathered = vec![blobs.to_vec(); blobs.len()];
        for (member, group) in self.groups().into_iter().flatten().enumerate() {
            let end = AllGather {
                group,
                tag: self.tag,
                partition: Partition::by_operand(self.ranks.clone()),
                code: None,
                dtype: graph[blobs[member]].ty.dtype,
                shapes: graph.types(blobs).into_iter().map(|ty| ty.shape).collect(),
            };
            gathered[member] =
                graph.apply_many(end, &[blobs[member]], &self.sites[member])?.into_vec();
        }
        gathered.iter().zip(&self.sites).map(|(all, site)| op.join(graph, all, site)).collect()
    }
}
