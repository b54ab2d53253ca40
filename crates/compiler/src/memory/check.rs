//! Checks a memory plan by playing its commands, with nothing in common with the planner.

use millstream_graph::{Error, Result};
use millstream_kernel::Kernel;
use rustc_hash::FxHashMap;

use crate::nest::BufferId;
use crate::plan::{Base, Command, Span, Transfer};

/// Which buffer last wrote each span, or was given in it.
#[derive(Clone)]
struct Contents(Vec<(Span, BufferId)>);

struct Checker<'a> {
    kernels: &'a [Kernel],
    spans: &'a FxHashMap<BufferId, Span>,
    donated: &'a [usize],
}

/// Fails if a command reads a buffer that was never written or was written over, writes one that
/// overlaps another of its own, or writes memory that is not the plan's to write.
pub fn check_plan(
    commands: &[Command<BufferId>],
    kernels: &[Kernel],
    spans: &FxHashMap<BufferId, Span>,
    donated: &[usize],
) -> Result<()> {
    let given = spans
        .iter()
        .filter(|(_, span)| matches!(span.base, Base::Parameter(_) | Base::Constant(_)));
    let mut contents = Contents(given.map(|(&id, &span)| (span, id)).collect());
    Checker { kernels, spans, donated }.play(commands, &mut contents)
}

fn overlap(a: Span, b: Span) -> bool {
    a.base == b.base && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes
}

impl Checker<'_> {
    fn play(&self, commands: &[Command<BufferId>], contents: &mut Contents) -> Result<()> {
        let ids = |tensors: &[(BufferId, _)]| tensors.iter().map(|(id, _)| *id).collect::<Vec<_>>();
        for command in commands {
            match command {
                Command::Launch(launch) => {
                    let pairs = || launch.buffers.iter().zip(&self.kernels[launch.kernel].buffers);
                    let of = |written: bool| {
                        pairs()
                            .filter(|pair| pair.1.written == written)
                            .map(|pair| *pair.0)
                            .collect::<Vec<_>>()
                    };
                    self.access(&of(false), &of(true), contents)?;
                }
                Command::Library(call) => {
                    let writes = [ids(&call.outputs), call.scratch.into_iter().collect()].concat();
                    self.access(&ids(&call.inputs), &writes, contents)?;
                }
                Command::Host { inputs, outputs, .. } => {
                    self.access(&ids(inputs), &ids(outputs), contents)?
                }
                Command::Exchange(Transfer { from, to, .. }) => {
                    self.access(&[*from], &[*to], contents)?
                }
                Command::Await { from, to } => self.access(&[*from, *to], &[], contents)?,
                Command::Copy { from, to } => self.access(&[*from], &[*to], contents)?,
                // A second iteration shows whether the first spoiled anything.
                Command::Repeat { body, .. } => {
                    (0..2).try_for_each(|_| self.play(body, contents))?
                }
                Command::While { condition, flag, body } => (0..2).try_for_each(|_| {
                    self.play(condition, contents)?;
                    self.access(&[*flag], &[], contents)?;
                    self.play(body, contents)
                })?,
                Command::Case { index, branches } => {
                    self.access(&[*index], &[], contents)?;
                    let before = contents.clone();
                    for (position, branch) in branches.iter().enumerate() {
                        let mut after = before.clone();
                        self.play(branch, &mut after)?;
                        after.0.retain(|entry| position == 0 || contents.0.contains(entry));
                        *contents = after;
                    }
                }
            }
        }
        Ok(())
    }

    fn access(
        &self,
        reads: &[BufferId],
        writes: &[BufferId],
        contents: &mut Contents,
    ) -> Result<()> {
        let fault = |id: BufferId, what: &str| {
            Err(Error::Invalid(format!("the memory plan is wrong: {id} {what}")))
        };
        for &id in reads {
            if self.spans[&id].bytes > 0 && !contents.0.contains(&(self.spans[&id], id)) {
                return fault(id, "is read, but its memory does not hold it");
            }
        }
        for &id in writes.iter().filter(|id| self.spans[id].bytes > 0) {
            let span = self.spans[&id];
            let is_ours = match span.base {
                Base::Parameter(position) => self.donated.contains(&position),
                base => !matches!(base, Base::Constant(_)),
            };
            if !is_ours {
                return fault(id, "is written, but belongs to the caller");
            }
            if reads.iter().chain(writes).filter(|other| overlap(self.spans[other], span)).count()
                > 1
            {
                return fault(id, "is written, and overlaps another argument");
            }
            contents.0.retain(|(other, _)| !overlap(*other, span));
            contents.0.push((span, id));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Copies each pair in turn, in a loop. Buffer 0 is a parameter, and the others are at `offsets`.
    fn fault(offsets: &[usize], copies: &[(u32, u32)]) -> Option<String> {
        let places = offsets.iter().map(|&offset| (Base::Arena, offset));
        let places = [(Base::Parameter(0), 0)].into_iter().chain(places);
        let spans = places.map(|(base, offset)| Span { base, offset, bytes: 8 });
        let spans = (0..).map(BufferId).zip(spans).collect();
        let copy = |&(from, to)| Command::Copy { from: BufferId(from), to: BufferId(to) };
        let body = copies[1..].iter().map(copy).collect();
        let commands = [copy(&copies[0]), Command::Repeat { count: 5, body }];
        check_plan(&commands, &[], &spans, &[]).err().map(|error| error.to_string())
    }

    #[test]
    fn each_kind_of_fault_is_found() {
        assert_eq!(fault(&[0, 8, 16], &[(0, 1), (1, 2), (2, 3)]), None);
        for (offsets, copies, expected) in [
            (&[0, 8][..], &[(1, 2)][..], "does not hold it"),
            (&[0], &[(0, 1), (1, 0)], "belongs to the caller"),
            (&[0, 7], &[(0, 1), (1, 2)], "overlaps another"),
            // Only the second iteration misses what the first wrote over.
            (&[0, 8, 0], &[(0, 1), (1, 2), (2, 3)], "does not hold it"),
        ] {
            assert!(fault(offsets, copies).unwrap().contains(expected), "{offsets:?} {copies:?}");
        }
    }
}
