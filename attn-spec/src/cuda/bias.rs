//! The tensor that a tiled kernel reads ahead of the scores.

use crate::DType;
use crate::ir::{Expr, Id, Node, Var};
use crate::limits::MAX_RANK;

/// A score's first load of 16-bit elements with the key as one index.
#[derive(Clone, Copy, Debug)]
pub struct Bias {
    /// The load.
    pub node: Id,
    /// Of the tensor.
    pub slot: usize,
    /// Of its elements.
    pub dtype: DType,
    /// The axis that the key indexes.
    pub key_axis: usize,
    /// If a tile's elements are a box of the tensor, the axes of its tensor map: the key's, the query's and the rest.
    pub box_axes: Option<[usize; MAX_RANK]>,
}

impl Bias {
    /// That of `score`, if it has one.
    pub fn find(score: &Expr) -> Option<Self> {
        let (nodes, variation) = (score.nodes(), score.variation());
        nodes.iter().enumerate().find_map(|(node, load)| {
            let Node::Load(slot, dtype @ (DType::F16 | DType::Bf16), _) = *load else { return None };
            let key_axis = score.key_axis(node)?;
            let by_query: Vec<_> = load.operands().enumerate().filter(|&(_, index)| variation[index].query).collect();
            let box_axes = match by_query[..] {
                [(query_axis, index)] if matches!(nodes[index], Node::Var(Var::QIdx | Var::QPos)) => {
                    let mut axes = std::array::from_fn(|axis| axis);
                    axes.sort_by_key(|&axis| (axis != key_axis, axis != query_axis));
                    Some(axes)
                }
                _ => None,
            };
            Some(Self { node, slot, dtype, key_axis, box_axes })
        })
    }
}
