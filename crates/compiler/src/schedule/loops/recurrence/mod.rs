//! Runs all the trips of a recurrent layer, or of its gradient, in one kernel.
//!
//! A thread is one unit of one row, with its state in registers. A group keeps its units' columns
//! of the weights on the chip. All groups run at once, and meet only to exchange left operands.

mod body;
mod exchange;

use itertools::{Itertools, izip};
use millstream_kernel::{Builder, Reg, Scalar};

use self::body::Body;
use self::exchange::{Exchange, Mailbox, Weights, place_of_thread, stamp};
use super::slots::{Slots, Start};
use crate::nest::{BufferId, Expr, ExprId, Nest};
use crate::schedule::gpu::tile::{advance, divide};
use crate::schedule::{Evaluator, Job, Point, Signature};
use crate::target::Gpu;

/// A tile has this many rows and this many units.
const SIDE: usize = 16;
const THREADS: usize = SIDE * SIDE;
/// The most tiles, one below another, that a group takes.
const MOST_TILES: usize = 4;
/// The most words of weights that a thread keeps in registers.
const MOST_HELD_WEIGHTS: usize = 128;
const MOST_SLOTS: usize = 128;

pub struct Recurrence {
    body: Body,
    /// The groups along the units and along the rows, and the tiles that each takes.
    across: usize,
    down: usize,
    tiles: usize,
}

/// A thread's place in one of its group's tiles.
struct Seat {
    point: Point,
    inside: Option<Reg>,
    /// The tile's position down the rows.
    band: Reg,
    leads: Reg,
}

impl Recurrence {
    /// `body` is nests in the order in which they run.
    pub fn of(body: &[Nest], gpu: &Gpu) -> Option<Self> {
        gpu.tensor_cores?;
        let body = Body::of(body)?;
        let [bands, across] = [body.row, body.unit].map(|var| (var.extent as usize).div_ceil(SIDE));
        let tiles = bands.div_ceil(Some(gpu.multiprocessors / across).filter(|&most| most > 0)?);
        let recurrence = Self { body, across, down: bands.div_ceil(tiles), tiles };
        let fits = tiles <= MOST_TILES
            && tiles * recurrence.body.slots.count() <= MOST_SLOTS
            && 4 * recurrence.shared_words() <= gpu.shared_bytes;
        fits.then_some(recurrence)
    }

    pub fn slots(&self) -> &Slots {
        &self.body.slots
    }

    fn exchanges(&self) -> impl Iterator<Item = Exchange<'_>> {
        let units = self.body.unit.extent as usize;
        self.body.products.iter().map(move |product| Exchange { product, units })
    }

    fn joining_words(&self) -> usize {
        self.exchanges().map(|exchange| exchange.joining_words()).max().unwrap_or(0)
    }

    /// The words of weights for each thread that are in shared memory: all or none.
    fn shared_weights(&self) -> usize {
        let words = self.exchanges().map(|exchange| exchange.weight_words()).sum();
        if words <= MOST_HELD_WEIGHTS && self.tiles == 1 { 0 } else { words }
    }

    fn shared_words(&self) -> usize {
        self.joining_words() + THREADS * self.shared_weights()
    }

    /// The words of one mailbox of every product.
    fn band_words(&self) -> usize {
        self.exchanges().map(|exchange| exchange.words()).sum()
    }

    pub fn mail_bytes(&self) -> usize {
        4 * 2 * self.down * self.tiles * self.band_words()
    }

    /// A job that clears `mail`, a temporary of [`Self::mail_bytes`], and then the loop's.
    pub fn jobs(&self, trips: i64, mail: BufferId, start: Start) -> [Job; 2] {
        let (signature, mut builder) =
            (Signature::new(Scalar::I32, false), Builder::new(THREADS as u32));
        let (b, groups) = (&mut builder, (self.across * self.down) as u64);
        b.use_fast_functions();
        b.keep_resident(1);
        b.local(Scalar::U32, self.shared_words());
        let group = b.group(Scalar::I32, groups);
        let (down, tile) = divide(b, group, self.across);
        let places = (0..self.tiles).map(|lower| self.place(b, down, lower, tile)).collect_vec();
        let Body { nests, slots, .. } = &self.body;
        let evaluator = Evaluator::new(&nests[0], &signature);
        let initial = places.iter().map(|it| slots.load(b, evaluator, nests, &it.point, start));
        let initial = initial.collect_vec();

        let mut first = self.joining_words();
        let weights = self.exchanges().map(|exchange| {
            let own = (self.shared_weights() > 0).then_some(first);
            first += THREADS * exchange.weight_words();
            exchange.load_weights(
                b,
                Evaluator::new(&exchange.product.problem.nest, &signature),
                tile,
                own,
            )
        });
        let weights = weights.collect_vec();
        let trip = Trip { recurrence: self, signature: &signature, places, weights, tile, mail };

        // Each place carries its slots, those that fetching ahead has moved on, and what it fetched.
        let state = izip!(&trip.places, initial).map(|(place, values)| {
            let ahead = trip.fetch(b, place, &values);
            [values, ahead].concat()
        });
        let state = state.concat();
        let last =
            b.repeat(Scalar::I32, trips, &state, |b, number, state| trip.run(b, number, state));
        for (place, values) in izip!(&trip.places, last.chunks(last.len() / self.tiles)) {
            slots.store(b, evaluator, (&place.point, place.leads), values, start);
        }
        [self.clear(mail), signature.finish(builder, groups)]
    }

    fn place(&self, b: &mut Builder, down: Reg, lower: usize, tile: Reg) -> Seat {
        let (Body { row, unit, .. }, within) = (&self.body, place_of_thread(b));
        let first = b.mul_int(down, self.tiles as i64);
        let band = b.add_int(first, lower as i64);
        let at = [advance(b, within[0], band, SIDE), advance(b, within[1], tile, SIDE)];
        let masks = [b.lt_int(at[0], row.extent), b.lt_int(at[1], unit.extent)];
        let (inside, both) = (b.and_masks(Some(masks[0]), Some(masks[1])), b.add(at[0], at[1]));
        let point = Point::default().with_all([(*row, at[0]), (*unit, at[1])]).masked(inside);
        Seat { point, inside, band, leads: b.eq_int(both, 0) }
    }

    fn clear(&self, mail: BufferId) -> Job {
        let (signature, mut b) = (Signature::new(Scalar::I32, false), Builder::new(THREADS as u32));
        let groups = (self.mail_bytes() / 4 / THREADS) as u64;
        let (group, thread) = (b.group(Scalar::I32, groups), b.thread(Scalar::I32));
        let (index, zero) = (advance(&mut b, thread, group, THREADS), b.zero(Scalar::U32));
        let memory = signature.memory(&mut b, mail, Scalar::U32, true);
        b.store(memory, index, zero, None);
        signature.finish(b, groups)
    }

    /// The loads of a nest that a trip can make a trip early, such as of a stacked input's slice.
    fn early_loads(&self, nest: &Nest) -> Vec<ExprId> {
        let (Body { nests, slots, .. }, exprs) = (&self.body, &nest.exprs);
        let load = |id| if let Expr::Load(load) = &exprs[id] { Some(load) } else { None };
        let is_written = |id| nests.iter().flat_map(|it| &it.stores).any(|it| it.buffer == id);
        let is_known = |id| !is_written(id) || slots.common_buffers().contains(&id);
        let is_early = |&id: &ExprId| {
            let mut sources = exprs.needed(&[id], |_| false).into_iter().filter_map(load);
            load(id).is_some_and(|own| !own.index.is_affine() && !is_written(own.buffer))
                && sources.all(|source| is_known(source.buffer))
        };
        exprs.iter().map(|(id, _)| id).filter(is_early).collect()
    }
}

struct Trip<'a> {
    recurrence: &'a Recurrence,
    signature: &'a Signature,
    places: Vec<Seat>,
    weights: Vec<Weights>,
    /// The group's position along the units.
    tile: Reg,
    mail: BufferId,
}

impl Trip<'_> {
    /// Runs a trip's common nests alone. Returns the slots after it, and then its early loads.
    fn fetch(&self, b: &mut Builder, place: &Seat, values: &[Reg]) -> Vec<Reg> {
        let (Body { nests, slots, .. }, never) = (&self.recurrence.body, b.bool(false));
        let (mut values, mut loaded) = (values.to_vec(), Vec::new());
        for nest in nests {
            let evaluator = Evaluator::new(nest, self.signature);
            let mut point = slots.enter(b, evaluator, &place.point, &values);
            let early = self.recurrence.early_loads(nest).into_iter();
            loaded.extend(early.map(|id| evaluator.stored(b, &mut point, id)));
            if nest.outer.is_empty() {
                slots.step(b, evaluator, nest, (&place.point, never), &mut values);
            }
        }
        [values, loaded].concat()
    }

    fn run(&self, b: &mut Builder, number: Reg, state: &[Reg]) -> Vec<Reg> {
        let (recurrence, Body { nests, slots, .. }) = (self.recurrence, &self.recurrence.body);
        let states = state.chunks(state.len() / self.places.len()).collect_vec();
        let count = slots.count();
        let mut values = states.iter().map(|state| state[..count].to_vec()).collect_vec();
        let mut fetched = states.iter().map(|state| state[2 * count..].iter()).collect_vec();
        let mut ahead = Vec::new();

        let (memory, stamp) =
            (self.signature.memory(b, self.mail, Scalar::U32, true), stamp(b, number));
        let turn = b.and_int(number, 1);
        let mut first = b.mul_int(turn, recurrence.mail_bytes() as i64 / 8);
        let mut exchanges = recurrence.exchanges().zip(&self.weights).peekable();
        for (position, nest) in nests.iter().enumerate() {
            let evaluator = Evaluator::new(nest, self.signature);
            for (place, values, fetched) in izip!(&self.places, &mut values, &mut fetched) {
                let mut point = place.point.clone();
                for (id, &stored) in recurrence.early_loads(nest).into_iter().zip(fetched) {
                    evaluator.assume_stored(b, &mut point, id, stored);
                }
                slots.step(b, evaluator, nest, (&point, place.leads), values);
            }
            let Some((exchange, weights)) =
                exchanges.next_if(|it| it.0.product.position == position)
            else {
                continue;
            };
            let mailboxes = izip!(&self.places, &values).map(|(place, values)| {
                let start = advance(b, first, place.band, recurrence.band_words());
                let mailbox = Mailbox { memory, start, stamp };
                exchange.send(b, mailbox, self.tile, values, place.inside);
                mailbox
            });
            let mailboxes = mailboxes.collect_vec();
            if ahead.is_empty() {
                let next = izip!(&self.places, &states);
                ahead.extend(
                    next.map(|(place, state)| self.fetch(b, place, &state[count..2 * count])),
                );
            }
            for (mailbox, values) in izip!(mailboxes, &mut values) {
                exchange.multiply(b, mailbox, weights, values);
            }
            first = b.add_int(first, exchange.words() as i64);
        }
        values.into_iter().interleave(ahead).concat()
    }
}
