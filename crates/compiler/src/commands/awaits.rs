//! Waits for each exchange as late as possible, so that computing goes on beside it.

use std::collections::VecDeque;

use millstream_kernel::Kernel;

use super::Commands;
use crate::nest::BufferId;
use crate::plan::Command;

pub fn await_exchanges(commands: &mut Commands, kernels: &[Kernel]) {
    let mut under_way = VecDeque::new();
    let wait = |(from, to)| Command::Await { from, to };
    for mut command in std::mem::take(commands) {
        let last = under_way.iter().rposition(|&(from, to)| must_wait(&command, from, to, kernels));
        commands.extend(under_way.drain(..last.map_or(0, |last| last + 1)).map(wait));
        match &mut command {
            Command::Exchange(transfer) => under_way.push_back((transfer.from, transfer.to)),
            Command::Repeat { body, .. } => await_exchanges(body, kernels),
            Command::While { condition, body, .. } => {
                [condition, body].into_iter().for_each(|block| await_exchanges(block, kernels));
            }
            Command::Case { branches, .. } => {
                branches.iter_mut().for_each(|branch| await_exchanges(branch, kernels));
            }
            _ => {}
        }
        commands.push(command);
    }
    commands.extend(under_way.into_iter().map(wait));
}

/// Only reading what is being sent is safe during an exchange.
fn must_wait(
    command: &Command<BufferId>,
    from: BufferId,
    to: BufferId,
    kernels: &[Kernel],
) -> bool {
    match command {
        Command::Launch(launch) => (launch.buffers.iter().zip(&kernels[launch.kernel].buffers))
            .any(|(&id, buffer)| id == to || (id == from && buffer.written)),
        Command::Library(_) | Command::Copy { .. } | Command::Exchange(_) => {
            command.buffers().into_iter().any(|&id| id == from || id == to)
        }
        _ => true,
    }
}
