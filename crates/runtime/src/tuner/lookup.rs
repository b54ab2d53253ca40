//! The tuner's part in a compile: it gives the winners that the cache has, or else notes what to tune.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use millstream_compiler::{Options, Plan, Tunable};
use millstream_graph::Program;

use super::record::Record;
use super::search::Search;
use super::{Tuner, Tuning};
use crate::Device;
use crate::cache::Key;
use crate::code::Code;
use crate::settings::TuningMode;

pub(crate) struct Lookup<'a> {
    tuner: &'a Arc<Tuner>,
    program: &'a Program,
    options: Options<'a>,
    /// Most programs have nothing to tune, and so never read one.
    record: OnceCell<(Key, Record)>,
    tunables: RefCell<Vec<Tunable>>,
}

impl<'a> Lookup<'a> {
    /// `None` if tuning is off, or the caller chooses schedules.
    pub fn new(device: &'a Device, program: &'a Program, options: Options<'a>) -> Option<Self> {
        let (tuner, (record, tunables)) = (&device.0.tuner, Default::default());
        let is_on =
            tuner.mode != TuningMode::Off && options.choose.is_none() && options.tune.is_none();
        is_on.then_some(Self { tuner, program, options, record, tunables })
    }

    /// For [`Options::tune`].
    pub fn choose(&self, tunable: Tunable) -> usize {
        let (_, record) = self.record.get_or_init(|| {
            let key = Record::key(self.program, &self.options);
            (key, Record::read(self.tuner.disk.as_ref(), key))
        });
        if record.is_confirmed == Some(true) {
            return record.winner(tunable.id()).unwrap_or(0);
        }
        self.tunables.borrow_mut().push(tunable);
        0
    }

    /// What is left to do for the plan that the compile made.
    pub fn finish(&self, plan: &Plan, code: &Code, compile_time: Duration) -> Option<Arc<Tuning>> {
        let (key, record) = self.record.get()?.clone();
        if let Some(is_tuned) = record.is_confirmed {
            self.tuner.tuned.fetch_add(is_tuned.into(), SeqCst);
            return None;
        }
        let source = (self.program, &self.options);
        let mut search = Search::new(source, (plan, code), (key, record), self.tunables.take())?;
        search.compile_time = compile_time;
        Some(Tuning::new(self.tuner, search))
    }
}

impl Device {
    /// For [`Options::tune`]: the schedules that the cache says this program gets here.
    pub fn tuned_schedules<'a>(
        &'a self,
        program: &'a Program,
        options: Options<'a>,
    ) -> impl Fn(Tunable) -> usize + 'a {
        let lookup = Lookup::new(self, program, options);
        move |tunable| lookup.as_ref().map_or(0, |it| it.choose(tunable))
    }
}
