//! Loads and stores.
//!
//! Where the processor has no instruction for a masked access, LLVM would branch for each lane.
//! Instead, what is masked off is sent to the scratch area's zeros or to its sink.

use millstream_kernel::{Access, Memory, Reg};

use super::value::{Element, Name, Ty, Value};
use super::{DUMMY_BYTES, Form, Function, SCRATCH, in_scratch};
use crate::Isa;

/// A load of a type, or a store of a value.
#[derive(Clone, Copy)]
enum Transfer {
    Load(Ty),
    Store(Value),
}

impl Transfer {
    fn ty(self) -> Ty {
        match self {
            Self::Load(ty) => ty,
            Self::Store(value) => value.ty,
        }
    }
}

impl Function<'_> {
    pub(super) fn load(&mut self, access: &Access, ty: Ty) -> Value {
        self.access(access, Transfer::Load(ty)).expect("a load has a value")
    }

    pub(super) fn store(&mut self, access: &Access, stored: Reg) {
        let (value, index) = (self.get(stored), self.get(access.index));
        let is_whole = access.mask.is_none() && index.ty.lanes == 1 && value.ty.lanes > 1;
        if is_whole && self.isa == Isa::Avx2 && self.forms[stored.0 as usize] == Form::Selected {
            // Where one choice is what the memory holds, LLVM would make it a masked store.
            let (start, element) = self.array(access.memory);
            let address = self.out.offset(element, start, index);
            return self.out.store_as_written(value, address);
        }
        self.access(access, Transfer::Store(value));
    }

    pub(super) fn prefetch(&mut self, memory: Memory, index: Reg) {
        let (start, element) = self.array(memory);
        let address = self.out.offset(element, start, self.get(index));
        let [read, into_every_level, data] = [0, 3, 1].map(|flag| Ty::I32.constant(flag));
        self.out.call_void("prefetch.p0", &[address, read, into_every_level, data]);
    }

    fn access(&mut self, access: &Access, transfer: Transfer) -> Option<Value> {
        let ty = transfer.ty();
        let (start, element) = self.array(access.memory);
        let address = self.out.offset(element, start, self.get(access.index));
        let Some(mask) = access.mask.map(|mask| self.get(mask)) else {
            return self.unmasked(transfer, address);
        };
        let consecutive = address.ty.lanes == 1;
        let fits_dummy = usize::from(ty.lanes) * ty.element_bits() as usize <= DUMMY_BYTES * 8;
        if consecutive && mask.ty.lanes == 1 && fits_dummy {
            return self.redirected(transfer, address, mask);
        }
        if let Some(Form::FirstLanes(count)) = access.mask.map(|mask| self.forms[mask.0 as usize])
            && consecutive
            && mask.ty.lanes == ty.lanes
            // A load under a mask cannot take its value from a store that is still under way.
            && (count.is_power_of_two() || !self.is_mask_cheap(transfer))
        {
            return self.shortened(transfer, address, count);
        }
        let mask = self.out.splat(mask, ty.lanes);
        if self.has_masked(transfer, consecutive) {
            self.masked(transfer, address, mask)
        } else if consecutive {
            self.whole_or_by_lane(transfer, address, mask)
        } else {
            self.redirected(transfer, address, mask)
        }
    }

    fn has_masked(&self, transfer: Transfer, consecutive: bool) -> bool {
        let ty = transfer.ty();
        let wide = ty.element_bits() >= 32;
        let gathers = wide && ty.lanes >= 4 && ty.lanes.is_power_of_two();
        match self.isa {
            Isa::Avx512 => consecutive || gathers,
            Isa::Avx2 if consecutive => wide,
            Isa::Avx2 => gathers && matches!(transfer, Transfer::Load(_)),
            Isa::Neon => false,
        }
    }

    /// AMD's cores before Zen 4 take a dozen cycles for AVX2's masked store.
    fn is_mask_cheap(&self, transfer: Transfer) -> bool {
        self.has_masked(transfer, true)
            && (self.isa == Isa::Avx512 || matches!(transfer, Transfer::Load(_)))
    }

    /// An access to a shorter vector, which LLVM cuts into pieces that touch nothing beyond it.
    fn shortened(&mut self, transfer: Transfer, address: Value, count: u16) -> Option<Value> {
        match transfer {
            Transfer::Load(ty) => {
                let loaded = self.out.load(ty.times(count), address);
                let picks = (0..ty.lanes).map(|lane| lane.min(count)).collect::<Vec<_>>();
                Some(self.out.shuffle(loaded, loaded.ty.constant(0), &picks))
            }
            Transfer::Store(value) => {
                let first = self.out.shuffle(value, value, &(0..count).collect::<Vec<_>>());
                self.unmasked(Transfer::Store(first), address)
            }
        }
    }

    fn unmasked(&mut self, transfer: Transfer, address: Value) -> Option<Value> {
        match (transfer, address.ty.lanes) {
            (Transfer::Load(ty), 1) => Some(self.out.load(ty, address)),
            (Transfer::Store(value), 1) => {
                self.out.store(value, address);
                None
            }
            (_, lanes) => self.masked(transfer, address, Ty::BOOL.times(lanes).constant(1)),
        }
    }

    fn masked(&mut self, transfer: Transfer, address: Value, mask: Value) -> Option<Value> {
        let ty = transfer.ty();
        let alignment = Ty::I32.constant(u64::from(ty.element_bits() / 8));
        let name = |consecutive, by_lane| {
            let kind = if address.ty.lanes == 1 { consecutive } else { by_lane };
            format!("masked.{kind}{}{}", ty.suffix(), address.ty.suffix())
        };
        match transfer {
            Transfer::Load(_) => {
                let arguments = [address, alignment, mask, ty.constant(0)];
                Some(self.out.call(ty, &name("load", "gather"), &arguments))
            }
            Transfer::Store(value) => {
                let may_be_truncated = matches!(ty.element, Element::Int(bits) if bits < 64);
                let hides = self.isa == Isa::Avx512 && may_be_truncated && address.ty.lanes == 1;
                let mask = if hides { self.hidden(mask) } else { mask };
                self.out.call_void(&name("store", "scatter"), &[value, address, alignment, mask]);
                None
            }
        }
    }

    /// The same mask, which LLVM cannot know. Given a constant one with a single lane, LLVM 22 stores
    /// a truncated integer at its old width, over its neighbours.
    fn hidden(&mut self, mask: Value) -> Value {
        let address = self.out.cast("ptrtoint", SCRATCH, Ty::I64);
        let always = self.out.compare("icmp ne", address, Ty::I64.constant(0));
        let always = self.out.splat(always, mask.ty.lanes);
        self.out.binary("and", mask, always)
    }

    /// The mask has as many lanes as the address.
    fn redirected(&mut self, transfer: Transfer, address: Value, mask: Value) -> Option<Value> {
        let dummy = match transfer {
            Transfer::Load(_) => SCRATCH,
            Transfer::Store(_) => in_scratch(self.out, DUMMY_BYTES),
        };
        let dummy = self.out.splat(dummy, address.ty.lanes);
        let address = self.out.select(mask, address, dummy);
        self.unmasked(transfer, address)
    }

    /// A consecutive access, whose mask is usually all on.
    fn whole_or_by_lane(&mut self, transfer: Transfer, start: Value, mask: Value) -> Option<Value> {
        let ty = transfer.ty();
        let [whole, by_lane, after] = [(); 3].map(|()| self.out.label());
        let all =
            self.out.call(Ty::BOOL, &format!("vector.reduce.and{}", mask.ty.suffix()), &[mask]);
        self.out.branch(all, whole, by_lane);

        self.out.start(whole);
        let at_once = self.unmasked(transfer, start);
        self.out.jump(after);

        self.out.start(by_lane);
        let lanes = Value { ty: Ty::I64.times(ty.lanes), name: Name::LaneIndex };
        let addresses = self.out.offset(ty.element, start, lanes);
        let in_pieces = self.redirected(transfer, addresses, mask);
        self.out.jump(after);

        self.out.start(after);
        let arms = [(at_once?, whole), (in_pieces?, by_lane)];
        let result = self.out.reserve(ty);
        self.out.phi(result, arms);
        Some(result)
    }
}
