//! A thread that runs closures in order.

use std::sync::OnceLock;
use std::sync::mpsc::{Sender, channel};

type Task = Box<dyn FnOnce() + Send>;

/// The thread starts with the first task. It is never joined, so exit does not wait for it, and it
/// ends once the worker is dropped and its tasks are done.
pub(crate) struct Worker {
    name: &'static str,
    tasks: OnceLock<Sender<Task>>,
}

impl Worker {
    pub fn new(name: &'static str) -> Self {
        Self { name, tasks: OnceLock::new() }
    }

    pub fn send(&self, task: impl FnOnce() + Send + 'static) {
        let tasks = self.tasks.get_or_init(|| {
            let (sender, receiver) = channel::<Task>();
            std::thread::Builder::new()
                .name(self.name.into())
                .stack_size(8 << 20) // Host callbacks expect as much as a main thread has.
                .spawn(move || receiver.into_iter().for_each(|task| task()))
                .expect("the system can start a thread");
            sender
        });
        tasks.send(Box::new(task)).expect("the thread outlives its worker");
    }
}
