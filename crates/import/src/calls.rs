//! Measures a program before its calls are inlined, since a few functions that each call the next
//! twice stand for more ops than any memory holds.

use std::hash::Hash;

use millstream_graph::{Error, Result};
use rustc_hash::FxHashMap;

use crate::{MAX_NESTING, MAX_OPS};

/// A function's own ops, and its callees, once for each call.
pub type Body<Name> = (usize, Vec<Name>);

pub fn check_size<Name: Copy + Eq + Hash>(
    entry: Name,
    body: &impl Fn(Name) -> Result<Body<Name>>,
) -> Result<()> {
    ops(entry, body, &mut FxHashMap::default(), 0).map(drop)
}

fn ops<Name: Copy + Eq + Hash>(
    name: Name,
    body: &impl Fn(Name) -> Result<Body<Name>>,
    known: &mut FxHashMap<Name, usize>,
    depth: usize,
) -> Result<usize> {
    if let Some(&count) = known.get(&name) {
        return Ok(count);
    }
    if depth > MAX_NESTING {
        return Err(crate::too_deep());
    }
    let (mut count, callees) = body(name)?;
    for callee in callees {
        count += ops(callee, body, known, depth + 1)?;
    }
    if count > MAX_OPS {
        return Err(Error::Unsupported(format!("programs of over {MAX_OPS} ops")));
    }
    known.insert(name, count);
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::check_size;

    #[test]
    fn doubling_and_recursion_are_refused() {
        let doubling = |level: usize| Ok((2, vec![level.saturating_sub(1); 2 * level.min(1)]));
        assert_eq!(check_size(22, &doubling), Ok(()));
        assert!(check_size(100, &doubling).unwrap_err().to_string().contains("over 16777216 ops"));
        assert!(
            check_size(0, &|own| Ok((1, vec![own]))).unwrap_err().to_string().contains("nested")
        );
    }
}
