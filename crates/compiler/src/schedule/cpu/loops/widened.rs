//! Does a scatter of narrow floats in a wide copy, so that each element is converted, and rounded, once.

use millstream_graph::Monoid;
use millstream_kernel::index::{Index, Var};

use crate::nest::{Combiner, Expr, Nest, Store, points};
use crate::schedule::Context;

/// With more elements than this for each update, the copy would take most of the time.
const ELEMENTS_AN_UPDATE: i64 = 4;

/// Nests that together do the scatter, if it is of that kind.
pub fn rewrite(nest: &Nest, context: &mut Context) -> Option<[Nest; 3]> {
    let scatter = nest.scatter.as_ref()?;
    let (&Combiner::Monoid(monoid @ (Monoid::Add | Monoid::Min | Monoid::Max)), [store]) =
        (&scatter.combiner, &nest.stores[..])
    else {
        return None;
    };
    let (narrow, elements) = (nest.exprs.dtype(store.value), scatter.elements as i64);
    let (wide, updates) = (narrow.accumulator(), points(&scatter.ordered));
    // Floats of under 16 bits have too few digits to sum in any other way.
    let must_widen = narrow.bits() < 16 && monoid == Monoid::Add;
    let is_sparse = elements > ELEMENTS_AN_UPDATE * updates * nest.rows() && !must_widen;
    // Whole rows convert in vectors, at less cost than the copy's.
    let has_rows = nest.outer.iter().any(|&var| !nest.exprs.vars(scatter.valid).contains(var));
    let is_exact_and_quick = monoid != Monoid::Add && has_rows;
    if wide == narrow || updates < 2 || is_sparse || is_exact_and_quick {
        return None;
    }
    let copy = context.temporary(scatter.elements * wide.bytes());
    let convert = |(source, from), (buffer, to)| {
        let outer = Vec::from_iter((elements > 1).then_some(Var { id: 0, extent: elements }));
        let index = Index::row_major(&outer);
        let mut nest = Nest { outer, ..Nest::default() };
        let loaded = nest.exprs.add(Expr::load(source, from, index.clone()));
        nest.stores.push(Store { buffer, index, value: nest.exprs.add(Expr::Convert(to, loaded)) });
        nest
    };
    let mut widened = nest.clone();
    let value = widened.exprs.add(Expr::Convert(wide, store.value));
    widened.stores = vec![Store { buffer: copy, value, ..store.clone() }];
    let (own, copy) = ((store.buffer, narrow), (copy, wide));
    Some([convert(own, copy), widened, convert(copy, own)])
}
