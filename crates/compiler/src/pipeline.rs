//! The whole compiler, from top to bottom.
//!
//! `optimize` rewrites the graph, and says beside each pass why it stands where it does. `assemble`
//! then takes the graph through these stages. A loop's body or a branch goes through the first five
//! when its turn comes, since only then is it known which buffers it may write over.
//!
//! | Stage | From, to | Why here |
//! |---|---|---|
//! | `fuse` | Nodes, to steps of loop nests | It needs the graph's final form |
//! | `memory::order`, `Homes` | Steps, to an order and updates in place | Kernels differ by which of their buffers are one |
//! | `commands::on_chip` | A loop's steps, to one launch | A body that stays on the chip needs no kernels of its own |
//! | `schedule` | A nest, to a schedule and its kernels | Equal nests are found first, and scheduled once |
//! | `loops::link` | A loop's launches, to one | It inlines their kernels |
//! | `await_exchanges` | Commands, to the same with waits | An exchange overlaps all up to its first reader |
//! | `memory::lay_out` | Buffers, to places in one arena | Schedules add temporaries, and waits lengthen lives |

use millstream_graph::{Graph, Program, Result};

use crate::assemble::assemble;
use crate::commands::with_routines;
use crate::{Options, Plan, Target, composites, passes};

type Pass<'a> = &'a dyn Fn(Graph) -> Result<Graph>;

pub fn compile(program: &Program, target: &Target, options: &Options) -> Result<Plan> {
    program.verify()?;
    let graph = optimize(program.graph.clone(), target, options)?;
    assemble(program, &graph, target, options)
}

/// Rewrites a graph into the simplest one that means the same and that the fuser accepts.
pub fn optimize(mut graph: Graph, target: &Target, options: &Options) -> Result<Graph> {
    let target = &with_routines(target);
    let passes: &[(&str, Pass)] = &[
        // A body is plain ops, which every later pass should see.
        ("blas", &|graph| passes::inline_blas(graph, target)),
        ("simplify", &passes::simplify),
        // These two come before their ops are written out, and after unused results have lost their readers.
        ("eigenvalues", &passes::drop_unused_vectors),
        ("selections", &|graph| passes::select_ranks(graph, target)),
        ("composites", &|graph| composites::expand(graph, target)),
        // These three write out more ops, and `complex` must see all that the others make.
        ("convolutions", &|graph| passes::optimize_convolutions(graph, target)),
        ("select_and_scatter", &passes::expand_select_and_scatter),
        ("complex", &passes::expand_complex),
        ("simplify", &passes::simplify),
        // The rest match the canonical form. Loops come first, since what leaves one gets the other passes.
        ("loops", &|graph| passes::optimize_loops(graph, target)),
        ("totals", &passes::update_totals),
        ("norms", &passes::factor_deviations),
        ("short_rows", &passes::join_short_rows),
        // After `loops`, which joins the small products of many trips into large ones.
        ("dots", &passes::optimize_dots),
        ("simplify", &passes::simplify),
        // These two come after the last `simplify`, which would take the padding out again.
        ("byte_dots", &|graph| passes::place_byte_dots(graph, target)),
        ("aligned_dots", &|graph| passes::align_dots(graph, target)),
        ("loop_layouts", &passes::lay_out_loops),
        // Last of the arithmetic: a value must round alike wherever fusion computes it again.
        ("fma", &passes::form_fma),
        // Until here they kept equal work apart, and products rounded.
        ("barriers", &passes::remove_barriers),
    ];
    for (name, pass) in passes {
        graph = options.timed(name, || pass(graph))?;
        if options.verify {
            millstream_graph::verify(&graph)?;
        }
        if let Some(observer) = options.observer {
            observer(name, &graph);
        }
    }
    Ok(graph)
}
