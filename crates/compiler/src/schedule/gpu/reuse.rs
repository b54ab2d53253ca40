//! Gives each thread several neighbouring rows, where they share loads or arithmetic: the taps of
//! a window, a channel's scale, the other body of a pair.

use millstream_kernel::index::{Index, Var};

use crate::nest::{Nest, Substitution};

/// The most rows that a thread takes along one variable.
const MOST_COPIES: i64 = 7;

/// The nest over `start..start + extent` of an outer variable.
pub fn restrict(nest: &Nest, var: Var, start: i64, extent: i64) -> Nest {
    let part = Index::from(Var { extent, ..var }) + start;
    nest.substituted(&Substitution::from_iter([(var, part)]))
}

/// A nest whose every row stands for `copies` neighbouring rows of another along one variable.
pub struct Jammed {
    pub nest: Nest,
    pub copies: i64,
    /// The rows that were left over.
    pub rest: Option<Nest>,
}

/// The jam that saves the most, if it saves a tenth. `cost` gives the instructions for a row, or
/// `None` for a nest that is too large for a thread or has too few rows.
pub fn jam(
    nest: &Nest,
    candidates: &[Var],
    may_leave_rest: bool,
    cost: impl Fn(&Nest) -> Option<i64>,
) -> Option<Jammed> {
    let before = cost(nest)? as f64;
    let tries = candidates.iter().filter_map(|&var| {
        let dividing = [4, 3, 2, 5, 7].into_iter().filter(|copies| var.extent % copies == 0);
        let whole = (var.extent <= MOST_COPIES).then_some(var.extent);
        let ragged = (may_leave_rest && var.extent >= 128).then_some(4);
        whole.into_iter().chain(ragged).chain(dividing).find_map(|copies| {
            let jammed = jam_along(nest, var, copies)?;
            Some((cost(&jammed.nest)? as f64 / copies as f64, jammed))
        })
    });
    // On a tie, the faster variable wins.
    let (after, best) = tries.rev().min_by(|a, b| a.0.total_cmp(&b.0))?;
    (after < 0.9 * before).then_some(best)
}

fn jam_along(nest: &Nest, var: Var, copies: i64) -> Option<Jammed> {
    let (left_over, position) = (var.extent % copies, nest.outer.iter().position(|&v| v == var)?);
    let whole = Var { extent: var.extent - left_over, ..var };
    let mut jammed = restrict(nest, var, 0, whole.extent);
    if whole.extent == copies {
        jammed.unroll(whole);
    } else if jammed.split(whole, copies) {
        jammed.unroll(jammed.outer[position + 1]);
    } else {
        return None;
    }
    let rest = (left_over > 0).then(|| restrict(nest, var, whole.extent, left_over));
    Some(Jammed { nest: jammed, copies, rest })
}
