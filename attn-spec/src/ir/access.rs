//! How an expression walks through its tensors.

use super::{Expr, Id, Node, Var};

impl Expr {
    /// For a load whose only index that changes from key to key is the key's position, that index's axis. Such a
    /// load reads neighbouring elements.
    pub fn key_axis(&self, id: Id) -> Option<usize> {
        let node @ Node::Load(..) = self.nodes[id] else { return None };
        let variation = self.variation();
        let mut changing = node.operands().enumerate().filter(|&(_, index)| variation[index].key);
        let (axis, index) = changing.next()?;
        (self.nodes[index] == Node::Var(Var::KvPos) && changing.next().is_none()).then_some(axis)
    }
}
