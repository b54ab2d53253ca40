//! A plan as people read it: its commands in order, with where each came from and what it feeds.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter, Write};
use std::sync::Arc;

use itertools::Itertools;
use millstream_compiler::Plan;
use millstream_compiler::plan::{Base, Command, Span, Summary, Transfer};
use millstream_graph::{Origin, TensorType};
use millstream_kernel::Kernel;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::table::{share_work, whole_of};
use super::{Profile, printable};
use crate::Result;
use crate::backend::Listing;

/// Displays as the text of `millstream explain`.
#[derive(Clone, Serialize)]
pub struct Report {
    pub name: String,
    pub device: String,
    pub peak_flops: Option<f64>,
    pub arena_bytes: usize,
    pub commands: Vec<Entry>,
    /// Empty until `add_code`.
    pub kernels: Vec<KernelText>,
}

/// A command. A loop or a branch is followed by those inside it, which are one deeper.
#[derive(Clone, Default, Serialize)]
pub struct Entry {
    pub kind: &'static str,
    pub depth: usize,
    pub label: String,
    pub kernel: Option<usize>,
    pub groups: u64,
    pub flops: u64,
    pub bytes: u64,
    pub sources: Vec<Source>,
    pub reasons: Vec<String>,
    pub nests: String,
    pub reads: Vec<String>,
    pub writes: Vec<String>,
    /// The earlier commands whose results it reads.
    pub after: Vec<usize>,
    /// For each run, if it was profiled.
    pub calls: Option<f64>,
    pub seconds: Option<f64>,
    #[serde(skip)]
    summary: Arc<Summary>,
}

/// One of the user's ops.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Source {
    pub name: Option<String>,
    pub place: Option<(String, u32)>,
}

#[derive(Clone, Serialize)]
pub struct KernelText {
    pub ir: String,
    pub listings: Vec<Listing>,
}

impl Source {
    fn of(origin: &Origin) -> Option<Self> {
        let name = origin.name.as_deref().map(String::from);
        let place = origin.source.as_ref().map(|(file, line)| (file.to_string(), *line));
        (name.is_some() || place.is_some()).then_some(Self { name, place })
    }

    /// A short hint at where a command came from.
    pub(super) fn first_of(summary: &Summary) -> String {
        let Some(Self { name, place }) = summary.origins.iter().find_map(Self::of) else {
            return String::new();
        };
        let short = |(file, line): (String, u32)| {
            format!("{}:{line}", file.rsplit(['/', '\\']).next().unwrap_or_default())
        };
        place.map(short).or(name).unwrap_or_default()
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let place = self.place.as_ref().map(|(file, line)| format!("{file}:{line}"));
        f.write_str(&printable(&self.name.iter().chain(&place).join(" at ")))
    }
}

impl Report {
    pub fn new(plan: &Plan, device: &str) -> Self {
        let mut walk = Walk { plan, entries: Vec::new(), writers: FxHashMap::default() };
        walk.commands(&plan.commands, 0);
        Self {
            name: plan.name.clone(),
            device: device.into(),
            peak_flops: None,
            arena_bytes: plan.arena_bytes,
            commands: walk.entries,
            kernels: Vec::new(),
        }
    }

    pub fn add_code(
        &mut self,
        plan: &Plan,
        listings: impl Fn(&Kernel) -> Result<Vec<Listing>>,
    ) -> Result<()> {
        let text = |kernel: &Kernel| {
            Ok(KernelText { ir: kernel.to_string(), listings: listings(kernel)? })
        };
        self.kernels = plan.kernels.iter().map(text).collect::<Result<_>>()?;
        Ok(())
    }

    /// Takes a profile of the plan that this was made from.
    pub fn add_times(&mut self, profile: &Profile) {
        let runs = profile.runs() as f64;
        let timed = self
            .commands
            .iter_mut()
            .filter_map(|entry| profile.total_of(&entry.summary).map(|total| (entry, total.row())));
        let (entries, mut rows): (Vec<_>, Vec<_>) = timed.unzip();
        share_work(&mut rows);
        for (entry, row) in entries.into_iter().zip(rows) {
            (entry.calls, entry.seconds) =
                (Some(row.calls as f64 / runs), Some(row.seconds / runs));
            (entry.flops, entry.bytes) = (row.flops, row.bytes);
        }
    }

    /// Each command with the memory that it reads and writes.
    pub fn memory_plan(&self) -> String {
        self.outline(|entry| {
            let used = [("reads ", &entry.reads), ("writes", &entry.writes)].into_iter();
            let used = used.filter(|(_, spans)| !spans.is_empty());
            used.map(|(verb, spans)| format!("{verb} {}", spans.join(" "))).collect()
        })
    }

    /// Each command with its loop nests.
    pub fn nests(&self) -> String {
        self.outline(|entry| entry.nests.lines().map(String::from).collect())
    }

    fn outline(&self, details: impl Fn(&Entry) -> Vec<String>) -> String {
        let kernels = self.commands.iter().filter_map(|entry| entry.kernel).unique().count();
        let mut text = format!(
            "{} on {}: {} commands, {kernels} kernels, {} bytes of working memory\n",
            printable(&self.name),
            self.device,
            self.commands.len(),
            self.arena_bytes
        );
        for (number, entry) in self.commands.iter().enumerate() {
            let indent = "  ".repeat(entry.depth);
            let how = match entry.kernel {
                Some(kernel) => format!(" (generated: kernel {kernel}, {} groups)", entry.groups),
                None if entry.kind == "library" => " (library call)".into(),
                None => String::new(),
            };
            let _ = writeln!(text, "{number:>4}  {indent}{}{how}", printable(&entry.label));
            let mut lines = details(entry);
            // The launches of one op would each repeat what the first says.
            let whole = whole_of(&entry.label);
            if let Some(before) = self.commands[..number].last()
                && whole.is_some()
                && whole == whole_of(&before.label)
                && !entry.label.contains(" (1/")
            {
                let said = details(before);
                lines.retain(|line| !said.contains(line));
            }
            for line in lines {
                let _ = writeln!(text, "        {indent}{line}");
            }
        }
        text
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.outline(|entry| {
            let ops = entry.sources.iter().map(|source| format!("op: {source}"));
            let reasons = entry.reasons.iter().map(|reason| format!("why: {}", printable(reason)));
            let after = format!("after: {}", entry.after.iter().format(", "));
            ops.chain(reasons).chain((!entry.after.is_empty()).then_some(after)).collect()
        }))
    }
}

struct Walk<'a> {
    plan: &'a Plan,
    entries: Vec<Entry>,
    /// For each allocation, the disjoint ranges written so far: start, then end and last writer.
    writers: FxHashMap<Base, BTreeMap<usize, (usize, usize)>>,
}

impl Walk<'_> {
    fn commands(&mut self, commands: &[Command], depth: usize) {
        let spans = |tensors: &[(Span, TensorType)]| tensors.iter().map(|it| it.0).collect_vec();
        let plain = |kind, label: String| Entry { kind, depth, label, ..Entry::default() };
        let summarised = |kind, summary: &Arc<Summary>| Entry {
            flops: summary.flops,
            bytes: summary.bytes,
            sources: summary.origins.iter().filter_map(Source::of).unique().collect(),
            reasons: summary.reasons.clone(),
            nests: summary.nests.clone(),
            summary: summary.clone(),
            ..plain(kind, summary.label.clone())
        };
        for command in commands {
            match command {
                Command::Launch(launch) => {
                    let buffers =
                        launch.buffers.iter().zip(&self.plan.kernels[launch.kernel].buffers);
                    let (writes, reads): (Vec<_>, Vec<_>) =
                        buffers.partition_map(|(&span, buffer)| {
                            if buffer.written {
                                itertools::Either::Left(span)
                            } else {
                                itertools::Either::Right(span)
                            }
                        });
                    let (kernel, groups) = (Some(launch.kernel), launch.groups);
                    let entry = Entry { kernel, groups, ..summarised("kernel", &launch.summary) };
                    self.add(entry, &reads, &writes);
                }
                Command::Library(call) => {
                    let entry = summarised("library", &call.summary);
                    self.add(entry, &spans(&call.inputs), &spans(&call.outputs));
                }
                Command::Copy { from, to } => {
                    self.add(plain("copy", format!("copy {} bytes", from.bytes)), &[*from], &[*to]);
                }
                Command::Exchange(Transfer { exchange, from, to, .. }) => {
                    let name: &str = (&**exchange).into();
                    let label = format!("start {name} of {} bytes", from.bytes);
                    self.add(plain("host", label), &[*from], &[*to]);
                }
                Command::Await { from, to } => {
                    self.add(plain("host", "wait for other devices".into()), &[*from], &[*to]);
                }
                Command::Host { channel, inputs, outputs } => {
                    let entry = plain("host", format!("call the host on channel {channel}"));
                    self.add(entry, &spans(inputs), &spans(outputs));
                }
                Command::Repeat { count, body } => {
                    self.add(plain("control", format!("repeat {count} times")), &[], &[]);
                    self.commands(body, depth + 1);
                }
                Command::While { condition, flag, body } => {
                    self.add(plain("control", "loop".into()), &[], &[]);
                    self.commands(condition, depth + 1);
                    let test =
                        Entry { depth: depth + 1, ..plain("control", "leave unless true".into()) };
                    self.add(test, &[*flag], &[]);
                    self.commands(body, depth + 1);
                }
                Command::Case { index, branches } => {
                    for (number, branch) in branches.iter().enumerate() {
                        self.add(plain("control", format!("case {number}")), &[*index], &[]);
                        self.commands(branch, depth + 1);
                    }
                }
            }
        }
    }

    fn add(&mut self, entry: Entry, reads: &[Span], writes: &[Span]) {
        let after = reads.iter().flat_map(|span| self.overlapping(span));
        let after = after.map(|(_, (_, writer))| writer).sorted().dedup().collect();
        for span in writes.iter().filter(|span| span.bytes > 0) {
            let (start, end) = (span.offset, span.offset + span.bytes);
            let covered = self.overlapping(span);
            let ranges = self.writers.entry(span.base).or_default();
            for (old_start, (old_end, writer)) in covered {
                ranges.remove(&old_start);
                let rests = [(old_start, (start, writer)), (end, (old_end, writer))];
                ranges.extend(rests.into_iter().filter(|(start, (end, _))| start < end));
            }
            ranges.insert(start, (end, self.entries.len()));
        }
        let [reads, writes] = [reads, writes].map(|spans| spans.iter().map(describe).collect());
        self.entries.push(Entry { after, reads, writes, ..entry });
    }

    fn overlapping(&self, span: &Span) -> Vec<(usize, (usize, usize))> {
        let Some(ranges) = self.writers.get(&span.base) else { return Vec::new() };
        let before_end = ranges.range(..span.offset + span.bytes).rev();
        before_end
            .map(|(&start, &rest)| (start, rest))
            .take_while(|(_, (end, _))| *end > span.offset)
            .collect()
    }
}

fn describe(span: &Span) -> String {
    let base = match span.base {
        Base::Parameter(index) => format!("parameter{index}"),
        Base::Result(index) => format!("result{index}"),
        Base::Constant(index) => format!("constant{index}"),
        Base::Arena => "arena".into(),
    };
    format!("{base}[{}..{}]", span.offset, span.offset + span.bytes)
}
