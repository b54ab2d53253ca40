//! Reduces down the columns of a large array while reading it in the order of memory. The
//! accumulators of a tile of columns wait in scratch memory, and take in a few rows at a time.
//! So do those of each outer block of a cascade.

use itertools::Itertools;
use millstream_kernel::index::{Var, Vars};
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::rows::Rows;
use super::vectors::Vectors;
use super::walk::{Loop, Span, Tiling, cascade, each, walk};
use crate::nest::{Expr, ExprId, Nest, Stage, points};
use crate::schedule::cascade::{Apart, Inside, LONGEST_RUN};
use crate::schedule::{Point, div_ceil};
use crate::target::Cpu;

/// The rows that accumulators take in while they are in registers.
const BLOCK: i64 = 4;
/// With at most so many expressions, a block's rows are written out, and share no loop.
const LIGHT_EXPRS: usize = 4;
/// How many rows ahead memory is asked for.
const AHEAD: i64 = 8;
/// A tile that reads at least this much of each row asks instead for what is further along the row.
const LONG_RUN_BYTES: i64 = 8192;
const ALONG_BYTES: i64 = 512;
/// Hardware follows this many rows side by side, so they need none of this.
const FEW_ROWS: i64 = 16;
/// A narrower tile would read too short a run of each row.
const NARROWEST_TILE: i64 = 64;

pub struct Columns {
    /// The stage with inner loops.
    pass: usize,
    /// Those that give separate tiles, the vector loop, then those whose points share loads.
    loops: Vec<Loop>,
    vector: usize,
    /// The most vectors in a tile.
    widest: i64,
}

impl Columns {
    pub fn choose(nest: &Nest, stages: &[Stage], vectors: &Vectors, cpu: &Cpu) -> Option<Self> {
        let vector = vectors.outer?;
        let passes = stages.iter().positions(|stage| !stage.inner.is_empty());
        let pass = passes.exactly_one().ok().filter(|&pass| !stages[pass].reductions.is_empty())?;
        let stage = &stages[pass];
        let inner = Vars::of(&stage.inner);
        let streams = nest.accesses().map(|(index, _)| index);
        let streams = streams.filter(|index| {
            index.stride(vector.var) == Some(1) && inner.without(index.vars()).is_empty()
        });
        let streams = streams.collect_vec();
        if streams.is_empty() || points(&stage.inner) <= FEW_ROWS {
            return None;
        }
        let others = nest.outer.iter().copied().filter(|&var| var != vector.var);
        let (mut apart, mut sharing): (Vec<_>, Vec<_>) =
            others.partition(|&var| streams.iter().all(|index| index.vars().contains(var)));
        let accumulators: usize =
            stage.reductions.iter().map(|&id| nest.exprs.reduction(id).initial.len()).sum();
        let room = (cpu.l1_bytes / 2 / (4 * accumulators)) as i64 / vector.granule;
        if points(&sharing) > room {
            apart.append(&mut sharing);
        }
        if vector.granules() == 1 && sharing.is_empty() {
            return None;
        }
        let loops = apart.iter().map(|&var| Loop::scalar(var)).chain([vector]);
        let loops = loops.chain(sharing.iter().map(|&var| Loop::scalar(var))).collect();
        let widest = (room / points(&sharing)).clamp(1, vector.granules());
        Some(Self { pass, loops, vector: apart.len(), widest })
    }

    /// How many tasks there are with tiles that are as wide as they can be.
    pub fn natural_tiles(&self) -> i64 {
        self.tiling(1).count()
    }

    pub fn tiling(&self, tasks: i64) -> Tiling {
        let vector = self.loops[self.vector];
        let before: i64 = self.loops[..self.vector].iter().map(Loop::granules).product();
        let narrowest = div_ceil(NARROWEST_TILE, vector.granule).min(self.widest);
        let tile =
            div_ceil(vector.granules(), div_ceil(tasks, before)).clamp(narrowest, self.widest);
        let even = div_ceil(vector.granules(), div_ceil(vector.granules(), tile));
        Tiling::at(self.loops.clone(), self.vector, even)
    }

    /// Asks for later rows of each stream, since hardware follows only consecutive lines.
    fn prefetch(&self, b: &mut Builder, rows: &Rows, point: &mut Point, down: Var, run: i64) {
        let (nest, stage, vector) = (rows.nest, &rows.stages[self.pass], self.loops[self.vector]);
        let loads = nest.stage_exprs(stage).into_iter().filter_map(|id| match &nest.exprs[id] {
            Expr::Load(load) => Some((load.buffer, load.dtype, &load.index)),
            _ => None,
        });
        let stores = stage.stores.iter().map(|&position| &nest.stores[position]);
        let accesses = loads
            .chain(stores.map(|store| (store.buffer, nest.exprs.dtype(store.value), &store.index)));
        let streams = accesses.filter(|(.., index)| {
            index.stride(vector.var) == Some(1)
                && index.stride(down).is_some_and(|stride| stride != 0)
        });
        // Of a window's taps, only the foremost meets new memory.
        let foremost =
            streams.sorted_by_key(|(.., index)| -index.offset()).unique_by(|(buffer, ..)| *buffer);
        for (buffer, dtype, index) in foremost {
            let [long_run, along] =
                [LONG_RUN_BYTES, ALONG_BYTES].map(|it| it / dtype.bytes() as i64);
            let below = index.stride(down).unwrap_or(0) * AHEAD;
            let ahead = index.clone() + if run >= long_run { along } else { below };
            let (memory, first) =
                (rows.evaluator.memory(b, buffer, dtype), rows.evaluator.index(b, point, &ahead));
            for line in (0..vector.granule).step_by(64 / dtype.bytes()) {
                let index = b.add_int(first, line);
                b.prefetch(memory, index);
            }
        }
    }

    pub fn emit(&self, b: &mut Builder, rows: &Rows, tiling: &Tiling, spans: &[Span]) {
        let (stage, signature) = (&rows.stages[self.pass], rows.evaluator.signature);
        let (lanes, tile) = (self.loops[self.vector].lanes, &spans[self.vector..]);
        let reaches =
            (self.vector..spans.len()).map(|position| tiling.reach(position)).collect_vec();
        let (mut initial, sums) = (rows.initial(b, stage, lanes), rows.totals(self.pass));
        let accumulators = initial.len();
        let is_long = points(&stage.inner) > sums.longest_run(LONGEST_RUN);
        if is_long {
            initial = sums.with_base(&initial);
        }
        let elements = reaches.iter().product::<i64>() as usize;
        let scratch = |b: &mut Builder| -> Vec<Memory> {
            let memories = initial.iter().map(|&value| match b.scalar_of(value) {
                Scalar::Bool => b.local(Scalar::U8, elements),
                other => b.local(other, elements),
            });
            memories.collect()
        };
        let waiting = &scratch(b)[..];

        // The vector loop is the fastest in scratch memory.
        let slot = |b: &mut Builder, point: &Point| {
            let order = tile.iter().zip(&reaches).rev();
            order.fold(b.zero(Scalar::I64), |slot, (span, &reach)| {
                let (scaled, own) =
                    (b.mul_int(slot, reach), b.sub(point.get(span.over.var), span.start));
                b.add(scaled, own)
            })
        };
        let save = |b: &mut Builder, waiting: &[Memory], point: &Point, totals: &[Reg]| {
            let slot = slot(b, point);
            for (&memory, &total) in waiting.iter().zip(totals) {
                let total = b.convert(total, b.element_of(memory));
                let total = b.splat(total, lanes);
                b.store(memory, slot, total, None);
            }
        };
        let restore = |b: &mut Builder, waiting: &[Memory], point: &Point| -> Vec<Reg> {
            let slot = slot(b, point);
            let totals = waiting.iter().zip(&initial).map(|(&memory, &like)| {
                let total = b.load(memory, slot, lanes, None);
                b.convert(total, b.scalar_of(like))
            });
            totals.collect()
        };

        // Takes in a few rows at one point of the tile.
        let take = |b: &mut Builder, point: &Point, inside: &mut Inside| {
            let totals = restore(b, waiting, point);
            let totals = if is_long { sums.apart(b, &totals, inside) } else { inside(b, &totals) };
            // A scan's base stays as it is.
            save(b, waiting, point, &totals[..accumulators]);
        };

        let (inner, sizes) =
            (rows.inner_spans(b, self.pass), rows.block_sizes(b, self.pass, BLOCK));
        let innermost = inner[inner.len() - 1].over;
        let varies = |&id: &ExprId| rows.nest.exprs.vars(id).contains(innermost.var);
        let is_light = innermost.lanes == 1
            && rows.nest.stage_exprs(stage).into_iter().filter(varies).count() <= LIGHT_EXPRS;
        each(b, signature, Point::default(), &spans[..self.vector], |b, point| {
            each(b, signature, point.clone(), tile, |b, point| save(b, waiting, &point, &initial));
            let apart = &|b: &mut Builder, _: &[Reg], inside: &mut Inside| {
                let outer = scratch(b);
                each(b, signature, point.clone(), tile, |b, point| {
                    let totals = restore(b, waiting, &point);
                    save(b, &outer, &point, &totals);
                    let fresh = sums.open(b, &totals);
                    save(b, waiting, &point, &fresh);
                });
                inside(b, &[]);
                each(b, signature, point.clone(), tile, |b, point| {
                    let [before, own] = [&outer, waiting].map(|from| restore(b, from, &point));
                    let totals = sums.close(b, &before, &own);
                    save(b, waiting, &point, &totals);
                });
                Vec::new()
            };
            let blocks = (&inner[..], &sizes[..], apart as &Apart);
            cascade(b, (signature, point.clone()), blocks, &[], &mut |b, point, fastest, _| {
                let (down, mut rest) = (fastest.over.var, fastest);
                let visit = &mut |b: &mut Builder, mut point: Point, totals: &[Reg]| {
                    self.prefetch(b, rows, &mut point, down, reaches[0]);
                    rows.visit(b, point, self.pass, totals)
                };
                if is_light {
                    rest = fastest.in_whole_blocks(b, BLOCK, |b, values| {
                        each(b, signature, point.clone(), tile, |b, point| {
                            take(b, &point, &mut |b, totals| {
                                values.iter().fold(totals.to_vec(), |totals, &at| {
                                    visit(b, point.with(down, at), &totals)
                                })
                            });
                        });
                    });
                }
                rest.in_blocks(b, BLOCK, |b, block| {
                    each(b, signature, point.clone(), tile, |b, point| {
                        take(b, &point, &mut |b, totals| {
                            walk(b, signature, point.clone(), &[block], totals, visit)
                        });
                    });
                });
                Vec::new()
            });
            each(b, signature, point, tile, |b, mut row| {
                let totals = restore(b, waiting, &row);
                rows.finish(b, &mut row, stage, &totals);
                let rest = rows
                    .stages
                    .iter()
                    .filter(|stage| stage.inner.is_empty() && rows.split.is_none());
                rest.for_each(|stage| rows.store(b, &mut row, stage));
            });
        });
    }
}
