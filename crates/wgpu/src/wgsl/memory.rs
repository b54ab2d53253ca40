//! Loads and stores, which pack lanes into the words that memory is declared as.

use itertools::Itertools;
use millstream_kernel::{Access, Memory, Reg, Scalar};

use super::arithmetic::wrap;
use super::views::{WORD, name, run_length};
use super::{Printer, holder};

/// The word in which an element of this size starts.
fn word_of(element: &str, size: usize) -> String {
    match size {
        8 => format!("{element} * 2u"),
        _ => format!("{element} / {}u", WORD / size),
    }
}

impl Printer<'_> {
    /// The element at which the run that starts at `lane` begins.
    fn element(&mut self, access: &Access, lane: usize) -> String {
        let offset = if self.width(access.index) == 1 { lane } else { 0 };
        let index = self.lane(access.index, lane);
        let index = self.convert(self.scalar(access.index), Scalar::U32, &index);
        self.bind(&format!("{index} + {offset}u"))
    }

    pub(super) fn load(&mut self, access: &Access, result: Reg) -> Vec<String> {
        let (scalar, run) = (self.scalar(result), run_length(self.kernel, access, result));
        let mut lanes = Vec::new();
        for lane in (0..self.width(result)).step_by(run) {
            let element = self.element(access, lane);
            let Some(mask) = access.mask else {
                let words = self.read_words(access.memory, scalar, run, &element);
                lanes.extend(self.unpack(scalar, run, &words));
                continue;
            };
            let count = (run * scalar.bytes()).div_ceil(WORD);
            let variables = (0..count).map(|_| self.declare("var", "0u")).collect_vec();
            self.nested(&format!("if {}", self.lane(mask, lane)), |this| {
                let words = this.read_words(access.memory, scalar, run, &element);
                for (variable, word) in variables.iter().zip(words) {
                    this.line(&format!("{variable} = {word};"));
                }
            });
            lanes.extend(self.unpack(scalar, run, &variables));
        }
        lanes
    }

    /// Words whose low bytes are `run` elements from `element`.
    fn read_words(
        &mut self,
        memory: Memory,
        scalar: Scalar,
        run: usize,
        element: &str,
    ) -> Vec<String> {
        let (name, unit, size) = (name(memory), self.views.of(memory).unit(), scalar.bytes());
        let bytes = run * size;
        if bytes >= unit && unit > WORD {
            let first = format!("{element} / {}u", unit / size);
            let mut words = Vec::new();
            for step in 0..bytes / unit {
                let value = self.bind(&format!("get_{name}({first} + {step}u)"));
                words.extend((0..unit / WORD).map(|word| format!("{value}[{word}]")));
            }
            return words;
        }
        let first = word_of(element, size);
        let mut word = |step| self.bind(&format!("get_word_{name}({first} + {step}u)"));
        if bytes < WORD {
            vec![format!("({} >> ({element} % {}u * {}u))", word(0), WORD / size, 8 * size)]
        } else {
            (0..bytes / WORD).map(word).collect()
        }
    }

    pub(super) fn store(&mut self, access: &Access, value: Reg) {
        let (scalar, run) = (self.scalar(value), run_length(self.kernel, access, value));
        for (position, lanes) in self.all(value).chunks(run).enumerate() {
            let element = self.element(access, position * run);
            let write = |this: &mut Self| this.write_run(access.memory, scalar, lanes, &element);
            match access.mask {
                Some(mask) => {
                    self.nested(&format!("if {}", self.lane(mask, position * run)), write)
                }
                None => write(self),
            }
        }
    }

    pub(super) fn atomic(&mut self, access: &Access, value: Reg) {
        let element = self.element(access, 0);
        let call = format!("combine_{}({element}, {});", name(access.memory), self.lane(value, 0));
        match access.mask {
            Some(mask) => self.line(&format!("if {} {{ {call} }}", self.lane(mask, 0))),
            None => self.line(&call),
        }
    }

    fn write_run(&mut self, memory: Memory, scalar: Scalar, lanes: &[String], element: &str) {
        let (name, view, size) = (name(memory), self.views.of(memory), scalar.bytes());
        let words = self.pack(scalar, lanes);
        let (word, bytes) = (word_of(element, size), lanes.len() * size);
        if bytes < WORD {
            let shift = self.bind(&format!("{element} % {}u * {}u", WORD / size, 8 * size));
            let (bits, ones) = (&words[0], (1u32 << (8 * bytes)) - 1);
            self.line(&format!("set_bits_{name}({word}, {bits} << {shift}, {ones}u << {shift});"));
        } else if bytes < view.unit() || view.unit() == WORD {
            for (step, value) in words.iter().enumerate() {
                self.line(&format!("set_word_{name}({word} + {step}u, {value});"));
            }
        } else {
            let (first, ty) = (format!("{element} / {}u", view.unit() / size), view.value_type());
            for (step, unit) in words.chunks(view.unit() / WORD).enumerate() {
                self.line(&format!("set_{name}({first} + {step}u, {ty}({}));", unit.join(", ")));
            }
        }
    }

    /// The words that hold `lanes` as memory does. Bytes left over in the last one are zero.
    pub(super) fn pack(&mut self, scalar: Scalar, lanes: &[String]) -> Vec<String> {
        let bits = scalar.bits() as usize;
        match bits {
            _ if self.is_pair(scalar) => {
                lanes.iter().flat_map(|lane| [format!("{lane}.x"), format!("{lane}.y")]).collect()
            }
            64 => {
                let halves = |lane| {
                    let bits = self.bind(&format!("bitcast<u64>({lane})"));
                    [format!("u32({bits})"), format!("u32({bits} >> 32u)")]
                };
                lanes.iter().flat_map(halves).collect()
            }
            32 => lanes.iter().map(|lane| format!("bitcast<u32>({lane})")).collect(),
            _ => {
                let ones = (1u32 << bits) - 1;
                let field = |(at, lane): (usize, &String)| {
                    format!("((u32({lane}) & {ones}u) << {}u)", at * bits)
                };
                let word =
                    |lanes: &[String]| self.bind(&lanes.iter().enumerate().map(field).join(" | "));
                lanes.chunks(32 / bits).map(word).collect()
            }
        }
    }

    /// The first `count` lanes that `words` hold.
    pub(super) fn unpack(&mut self, scalar: Scalar, count: usize, words: &[String]) -> Vec<String> {
        let (ty, bits) = (holder(scalar), scalar.bits() as usize);
        let lane = |lane: usize| {
            let (word, shift) = (lane * bits / 32, lane * bits % 32);
            let low = &words[word];
            self.bind(&match scalar {
                _ if self.is_pair(scalar) => format!("vec2u({low}, {})", words[word + 1]),
                _ if bits == 64 => {
                    format!("bitcast<{ty}>(u64({low}) | (u64({}) << 32u))", words[word + 1])
                }
                Scalar::F16 | Scalar::Bf16 => format!("({low} >> {shift}u) & 0xffffu"),
                _ if bits == 32 => format!("bitcast<{ty}>({low})"),
                _ => wrap(scalar, &format!("{ty}({low} >> {shift}u)")),
            })
        };
        (0..count).map(lane).collect()
    }
}
