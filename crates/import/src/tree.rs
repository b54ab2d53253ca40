//! Nested tuples, which both formats have and graphs do not.

use millstream_graph::{Error, Graph, Result, TensorType, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tree<T> {
    Leaf(T),
    Tuple(Vec<Tree<T>>),
}

impl Tree<TensorType> {
    /// Takes a value for each leaf, which must have the type that the leaf declares.
    pub fn fill(
        &self,
        graph: &Graph,
        values: &mut impl Iterator<Item = Value>,
    ) -> Result<Tree<Value>> {
        self.try_map(&mut |declared| match values.next() {
            Some(value) if graph.ty(value) == declared => Ok(value),
            Some(value) => {
                Err(Error::Invalid(format!("it gives {}, not {declared}", graph.ty(value))))
            }
            None => Err(Error::Invalid("it has too many results".into())),
        })
    }
}

impl<T> Tree<T> {
    pub fn leaf(&self) -> Result<&T> {
        match self {
            Tree::Leaf(leaf) => Ok(leaf),
            Tree::Tuple(_) => Err(Error::Invalid("a tuple stands where a tensor must".into())),
        }
    }

    pub fn element(&self, index: usize) -> Result<&Self> {
        match self {
            Tree::Tuple(elements) if index < elements.len() => Ok(&elements[index]),
            _ => Err(Error::Invalid(format!("there is no tuple element {index}"))),
        }
    }

    /// Appends the leaves, from left to right.
    pub fn flatten_into(&self, leaves: &mut impl Extend<T>)
    where
        T: Clone,
    {
        match self {
            Tree::Leaf(leaf) => leaves.extend([leaf.clone()]),
            Tree::Tuple(elements) => elements.iter().for_each(|tree| tree.flatten_into(leaves)),
        }
    }

    /// A tree of the same form, with its leaves made from left to right.
    pub fn try_map<U>(&self, make: &mut impl FnMut(&T) -> Result<U>) -> Result<Tree<U>> {
        Ok(match self {
            Tree::Leaf(leaf) => Tree::Leaf(make(leaf)?),
            Tree::Tuple(elements) => {
                Tree::Tuple(elements.iter().map(|tree| tree.try_map(make)).collect::<Result<_>>()?)
            }
        })
    }
}
