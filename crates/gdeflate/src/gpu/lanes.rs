//! What the 32 threads of a group do together: with subgroup instructions where they are one
//! subgroup, and otherwise through shared memory. All must take part in each.

use millstream_kernel::script::{Array, Script, Value};
use millstream_kernel::{Binary, Scalar};

pub const LANES: i64 = 32;

#[derive(Clone, Copy)]
pub struct Lanes<'a> {
    pub script: &'a Script<'a>,
    /// This thread's number.
    pub own: Value<'a>,
    exchange: Option<Array<'a>>,
}

impl<'a> Lanes<'a> {
    pub fn new(script: &'a Script<'a>, is_one_subgroup: bool) -> Self {
        let exchange = (!is_one_subgroup).then(|| script.local(Scalar::U32, LANES));
        Self { script, own: script.thread(), exchange }
    }

    fn exchanging(
        self,
        memory: Array<'a>,
        value: Value<'a>,
        read: impl FnOnce() -> Value<'a>,
    ) -> Value<'a> {
        memory.set(self.own, value);
        self.script.barrier();
        let result = read();
        self.script.barrier();
        result
    }

    /// What `lane`, modulo 32, holds.
    pub fn read(self, value: Value<'a>, lane: Value<'a>) -> Value<'a> {
        let lane = lane & (LANES - 1);
        match self.exchange {
            None => self.script.subgroup_read(value, lane),
            Some(memory) => self.exchanging(memory, value, || memory.get(lane)),
        }
    }

    pub fn first(self, value: Value<'a>) -> Value<'a> {
        self.read(value, self.script.word(0))
    }

    pub fn last(self, value: Value<'a>) -> Value<'a> {
        self.read(value, self.script.word(LANES - 1))
    }

    /// A bit for each lane.
    pub fn ballot(self, vote: Value<'a>) -> Value<'a> {
        let Some(memory) = self.exchange else { return self.script.subgroup_ballot(vote) };
        let bit = vote.convert(Scalar::U32) << self.own;
        self.exchanging(memory, bit, || memory.reduce(Binary::Or, LANES as u16))
    }

    pub fn any(self, vote: Value<'a>) -> Value<'a> {
        self.ballot(vote).ne(0)
    }

    /// The bits of a ballot that belong to the lanes before this one.
    pub fn before(self, ballot: Value<'a>) -> Value<'a> {
        ballot.low_bits(self.own)
    }

    /// The sum over this lane and those before it.
    pub fn running_sum(self, value: Value<'a>) -> Value<'a> {
        [1, 2, 4, 8, 16].into_iter().fold(value, |sum, step| {
            sum.unless(self.own.ge(step), sum + self.read(sum, self.own - step))
        })
    }
}

/// How many of the first `count - 1` entries of an ascending list are at most `key`. `count` is a
/// power of two.
pub fn rank<'a>(key: Value<'a>, count: i64, entry: impl Fn(Value<'a>) -> Value<'a>) -> Value<'a> {
    (0..count.ilog2()).rev().map(|bit| 1i64 << bit).fold(key.number(0), |rank, step| {
        rank.unless(entry(rank + (step - 1)).le(key), rank + step)
    })
}
