//! Orders a graph's nodes so that each comes after those whose outputs it reads. Sorted nodes keep their order.

use std::collections::{HashMap, HashSet};

use super::model::node_name;
use super::proto::{GraphProto, NodeProto};
use super::survey::subgraphs;
use crate::error::{Result, invalid};

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    NotYet,
    Open,
    Done,
}

pub fn sort(nodes: &[NodeProto]) -> Result<Vec<&NodeProto>> {
    let mut producers = HashMap::with_capacity(nodes.len());
    for (position, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), position).is_some() {
                return Err(invalid!("the value {name:?} is computed twice"));
            }
        }
    }
    let mut visits = vec![Visit::NotYet; nodes.len()];
    let mut sorted = Vec::with_capacity(nodes.len());
    // The path of a depth-first search: each node, with the names that it reads and that are still to be followed.
    let mut path = Vec::new();
    for start in 0..nodes.len() {
        let mut next = Some(start);
        loop {
            match next.map(|position| (position, visits[position])) {
                Some((position, Visit::NotYet)) => {
                    visits[position] = Visit::Open;
                    path.push((position, reads(&nodes[position]).into_iter()));
                }
                Some((position, Visit::Open)) => {
                    let members = path.iter().map(|&(member, _)| member).skip_while(|&member| member != position);
                    let names: Vec<_> = members.take(8).map(|member| node_name(&nodes[member])).collect();
                    return Err(invalid!("the graph has a cycle, through the nodes {names:?}"));
                }
                _ => {}
            }
            let Some((position, names)) = path.last_mut() else { break };
            next = names.find_map(|name| producers.get(name).copied());
            if next.is_none() {
                visits[*position] = Visit::Done;
                sorted.push(&nodes[*position]);
                path.pop();
            }
        }
    }
    Ok(sorted)
}

/// A node's inputs, and what its subgraphs capture. The decoder bounds how deep those nest.
fn reads(node: &NodeProto) -> Vec<&str> {
    node.input.iter().map(String::as_str).chain(subgraphs(node).flat_map(captures)).collect()
}

fn captures(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let inputs = graph.input.iter().map(|input| &input.name);
    let tensors = graph.initializer.iter().chain(graph.sparse_initializer.iter().map(|sparse| &sparse.values));
    let computed = graph.node.iter().flat_map(|node| &node.output);
    let own: HashSet<&str> =
        inputs.chain(tensors.map(|tensor| &tensor.name)).chain(computed).map(String::as_str).collect();
    let outputs = graph.output.iter().map(|output| output.name.as_str());
    graph.node.iter().flat_map(reads).chain(outputs).filter(move |name| !own.contains(name))
}
