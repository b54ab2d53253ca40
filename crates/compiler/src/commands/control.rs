//! Commands for loops and branches.

use itertools::Itertools;
use millstream_graph::{Graph, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Commands, Compiled, Compiler, Parameters};
use crate::nest::BufferId;
use crate::plan::Command;

/// A body of more commands than this is not written out twice.
const DOUBLED_BODY: usize = 400;

impl Compiler<'_> {
    pub(super) fn emit_loop(
        &mut self,
        [condition, body]: [&Graph; 2],
        count: Option<u64>,
        state: &[BufferId],
        invariants: &[BufferId],
        commands: &mut Commands,
    ) -> Result<()> {
        let (buffers, first_own) = (&[state, invariants].concat(), self.buffers.next());
        let given_up = &(0..state.len()).map(|position| (position, Some(position))).collect_vec();
        let parameters = &Parameters { buffers, given_up, invariant: Some(invariants) };
        let mut region = self.arrange(body, parameters)?;
        // The carried values that the body leaves somewhere else than it found them.
        let moved = self.separate(&mut region, state, first_own);
        let options = self.options;
        let on_chip = options.timed("loop on chip", || {
            let body = self.trip_of_steps(&region, &moved).filter(|it| !it.nests.is_empty())?;
            match count {
                Some(count @ 2..) if options.always_shard => self.sharded_loop(&body, count, state),
                Some(count @ 2..) => self
                    .resident_loop(&body, count, state)
                    .or_else(|| self.sharded_loop(&body, count, state)),
                Some(_) => None,
                None => {
                    let parameters = &Parameters { given_up: &[], ..*parameters };
                    self.resident_while(body, (condition, parameters), state).map(|it| vec![it])
                }
            }
        });
        if let Some(on_chip) = on_chip {
            commands.extend(on_chip);
            return Ok(());
        }

        let Compiled { before, commands: once, .. } = self.compile(region, body, parameters)?;
        let mut restoring = once.clone();
        moved.iter().for_each(|&(found, left)| self.copy(left, found, &mut restoring));
        let hoisted: FxHashSet<BufferId> =
            before.iter().flat_map(Command::buffers).copied().collect();
        commands.extend(before);
        if let Some(count @ 2..) = count
            && let Some(on_chip) = options.timed("link", || self.linked_repeat(&restoring, count))
        {
            commands.extend(on_chip);
            return Ok(());
        }

        let is_flat =
            once.len() <= DOUBLED_BODY && once.iter().all(|command| command.blocks().is_empty());
        match count {
            None => {
                let tested =
                    self.region(condition, &Parameters { buffers, ..Parameters::default() })?;
                let (condition, flag) = (tested.commands, tested.outputs[0]);
                let linked =
                    options.timed("link", || self.linked_while(&condition, flag, &restoring));
                commands.push(linked.unwrap_or(Command::While {
                    condition,
                    flag,
                    body: restoring,
                }));
            }
            Some(0) => {}
            Some(count) if moved.is_empty() || count < 4 || !is_flat => {
                commands.push(Command::Repeat { count, body: restoring });
            }
            // Every second iteration runs with the two places swapped, so that nothing is copied.
            Some(count) => {
                let swapped =
                    moved.iter().flat_map(|&(found, left)| [(found, left), (left, found)]);
                let is_local = |id: BufferId| id >= first_own && !hoisted.contains(&id);
                let second = self.renamed(&once, swapped.collect(), is_local);
                commands.push(Command::Repeat { count: count / 2, body: [once, second].concat() });
                if count % 2 == 1 {
                    commands.extend(self.renamed(&restoring, FxHashMap::default(), is_local));
                }
            }
        }
        Ok(())
    }

    /// A result that is also an input is updated in place.
    pub(super) fn branch(
        &mut self,
        graph: &Graph,
        inputs: &[BufferId],
        results: &[BufferId],
    ) -> Result<Commands> {
        let first_own = self.buffers.next();
        let positions: FxHashMap<_, _> = inputs.iter().copied().zip(0..).collect();
        let in_place = |(at, result)| Some((*positions.get(result)?, Some(at)));
        let given_up = &results.iter().enumerate().filter_map(in_place).collect_vec();
        let parameters = &Parameters { buffers: inputs, given_up, invariant: None };
        let mut region = self.arrange(graph, parameters)?;
        let moved = self.separate(&mut region, results, first_own);
        let (mut compiled, mut renames) =
            (self.compile(region, graph, parameters)?, FxHashMap::default());
        for (result, output) in moved {
            if positions.contains_key(&result) {
                self.copy(output, result, &mut compiled.commands);
            } else {
                renames.insert(output, result);
            }
        }
        Ok(self.renamed(&compiled.commands, renames, |_| false))
    }

    /// A copy of the commands with these buffers renamed, and with new ones in place of local ones.
    fn renamed(
        &mut self,
        commands: &[Command<BufferId>],
        mut renames: FxHashMap<BufferId, BufferId>,
        is_local: impl Fn(BufferId) -> bool,
    ) -> Commands {
        let mut rename = |&id: &BufferId| {
            *renames.entry(id).or_insert_with(|| {
                match is_local(id) && self.buffers.constant(id).is_none() {
                    true => self.buffers.add(self.buffers.bytes(id)),
                    false => id,
                }
            })
        };
        commands.iter().map(|command| command.map(&mut rename)).collect()
    }
}
