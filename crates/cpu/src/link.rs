//! Cuts an ELF object into one image for each kernel: its function, then the constants that it
//! uses. An image runs at any aligned address, so it is cached and loaded as plain bytes.

use std::collections::{BTreeMap, HashMap};

use millstream_runtime::{Error, Result};
use object::read::elf::{ElfFile64, ElfSection64, ElfSymbol64};
use object::{
    LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget,
    SectionKind, elf,
};

pub(crate) const IMAGE_ALIGNMENT: usize = 64;
/// An x86 displacement counts from the end of its instruction, where an immediate of up to this
/// many bytes may follow it. So a reference tells where its constant starts only to within this.
const SLACK: usize = 4;

type Elf<'a> = ElfFile64<'a, LittleEndian>;

/// A place in a function that names a constant.
struct Reference {
    place: usize,
    kind: u32,
    section: usize,
    /// The symbol's offset in the section, plus the addend.
    value: i64,
}

impl Reference {
    /// The start of the constant, or up to `SLACK` bytes before it.
    fn target(&self) -> usize {
        let field = if self.kind == elf::R_X86_64_PC32 { 4 } else { 0 };
        (self.value + field).max(0) as usize
    }
}

/// The section that the emitter puts a module's kernel in.
pub(crate) fn section_name(kernel: usize) -> String {
    format!(".text.kernel{kernel}")
}

pub(crate) fn split(object: &[u8], kernels: usize) -> Result<Vec<Vec<u8>>> {
    let file = Elf::parse(object).map_err(unexpected)?;
    let functions: Vec<_> = (0..kernels).map(|k| function(&file, k)).collect::<Result<_>>()?;

    let mut targets: HashMap<usize, Vec<usize>> = HashMap::new();
    for reference in functions.iter().flat_map(|(_, references)| references) {
        targets.entry(reference.section).or_default().push(reference.target());
    }
    targets.values_mut().for_each(|targets| targets.sort_unstable());

    let link = |(text, references): &(&[u8], Vec<Reference>)| {
        let mut image = text.to_vec();
        let mut by_section: BTreeMap<usize, Vec<&Reference>> = BTreeMap::new();
        for reference in references {
            by_section.entry(reference.section).or_default().push(reference);
        }
        for (section, references) in by_section {
            let source =
                file.section_by_index(object::SectionIndex(section)).map_err(unexpected)?;
            // A kernel calls only the functions that follow it in its own section.
            if source.kind() == SectionKind::Text {
                references.into_iter().try_for_each(|it| patch(&mut image, it, it.value))?;
                continue;
            }
            let data = source.data().map_err(unexpected)?;
            // A function's constants lie together, and end where the next function's begin.
            let own = || references.iter().map(|reference| reference.target());
            let start = own().min().unwrap_or(0) / IMAGE_ALIGNMENT * IMAGE_ALIGNMENT;
            let last = own().max().unwrap_or(0);
            let next = targets[&section].iter().find(|&&target| target > last + SLACK);
            let end = next.map_or(data.len(), |next| (next + SLACK).min(data.len()));

            image.resize(image.len().next_multiple_of(IMAGE_ALIGNMENT), 0);
            let shift = image.len() as i64 - start as i64;
            image.extend_from_slice(&data[start..end]);
            for reference in references {
                patch(&mut image, reference, reference.value + shift)?;
            }
        }
        Ok(image)
    };
    functions.iter().map(link).collect()
}

/// One image of a user's whole module, which starts with kernel zero. Its functions may call each
/// other and the C library.
pub(crate) fn whole(object: &[u8]) -> Result<Vec<u8>> {
    let file = Elf::parse(object).map_err(unexpected)?;
    let is_loaded = |section: &ElfSection64<LittleEndian>| {
        matches!(
            section.kind(),
            SectionKind::Text | SectionKind::ReadOnlyData | SectionKind::ReadOnlyString
        ) && section.name() != Ok(".eh_frame")
    };
    let mut sections: Vec<_> = file.sections().filter(is_loaded).collect();
    sections.sort_by_key(|section| section.name() != Ok(&section_name(0)));
    let (mut image, mut starts) = (Vec::new(), HashMap::new());
    let append = |image: &mut Vec<u8>, bytes: &[u8]| {
        let start = image.len().next_multiple_of(IMAGE_ALIGNMENT);
        image.resize(start, 0);
        image.extend_from_slice(bytes);
        start
    };
    for section in &sections {
        starts.insert(section.index(), append(&mut image, section.data().map_err(unexpected)?));
    }
    for section in &sections {
        for (place, relocation) in section.relocations() {
            let (symbol, kind) = symbol_of(&file, &relocation)?;
            let name = symbol.name().unwrap_or_default();
            let refused = || {
                Error::Invalid(format!(
                    "the module uses {name:?}, which is neither a function nor a private constant of numbers"
                ))
            };
            let start = match symbol.section_index() {
                Some(own) => starts.get(&own).ok_or_else(refused)? + symbol.address() as usize,
                None => append(&mut image, &jump_to(name).ok_or_else(refused)?),
            };
            let reference = Reference {
                place: starts[&section.index()] + place as usize,
                kind,
                section: 0,
                value: 0,
            };
            patch(&mut image, &reference, start as i64 + relocation.addend())
                .map_err(|_| refused())?;
        }
    }
    Ok(image)
}

/// Code that jumps to a function of this process, such as the C library's.
#[cfg(unix)]
fn jump_to(name: &str) -> Option<Vec<u8>> {
    // SAFETY: only the symbol's address is taken.
    let address = *unsafe { libloading::os::unix::Library::this().get::<*const u8>(name) }.ok()?;
    // `jmp [rip]`, or `ldr x16, .+8` and `br x16`.
    let jump: &[u8] = if cfg!(target_arch = "x86_64") {
        &[0xff, 0x25, 0, 0, 0, 0]
    } else {
        &[0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6]
    };
    Some([jump, &(address as u64).to_le_bytes()].concat())
}

/// Kernels follow a calling convention that this system's libraries do not.
#[cfg(not(unix))]
fn jump_to(_name: &str) -> Option<Vec<u8>> {
    None
}

/// What a relocation refers to, and its kind.
fn symbol_of<'a, 'f>(
    file: &'f Elf<'a>,
    relocation: &object::Relocation,
) -> Result<(ElfSymbol64<'a, 'f, LittleEndian>, u32)> {
    let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
        (relocation.target(), relocation.flags())
    else {
        return Err(unexpected("a relocation has no symbol"));
    };
    Ok((file.symbol_by_index(symbol).map_err(unexpected)?, r_type))
}

fn function<'a>(file: &Elf<'a>, kernel: usize) -> Result<(&'a [u8], Vec<Reference>)> {
    let section = file.section_by_name(&section_name(kernel));
    let section = section.ok_or_else(|| unexpected("a kernel is missing"))?;
    let reference = |(place, relocation): (u64, object::Relocation)| {
        let (symbol, kind) = symbol_of(file, &relocation)?;
        let Some(section) = symbol.section_index() else {
            return Err(unexpected(format!("a kernel calls {}", symbol.name().unwrap_or("out"))));
        };
        let value = symbol.address() as i64 + relocation.addend();
        Ok(Reference { place: place as usize, kind, section: section.0, value })
    };
    let references = section.relocations().map(reference).collect::<Result<_>>()?;
    Ok((section.data().map_err(unexpected)?, references))
}

/// Applies a relocation, given its symbol plus addend as an offset in the image.
fn patch(image: &mut [u8], reference: &Reference, value: i64) -> Result<()> {
    let place = reference.place as i64;
    let field = image[reference.place..].first_chunk_mut::<4>().expect("it lies in the function");
    let word = u32::from_le_bytes(*field);
    let low_bits = |scale: u32| word | (value as u32 & 0xfff) >> scale << 10;
    let patched = match reference.kind {
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => (value - place) as u32,
        elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26 => {
            word | ((value - place) >> 2) as u32 & 0x3ff_ffff
        }
        // ADRP would tie the image to a page boundary. An ADR of the same "page" does not.
        elf::R_AARCH64_ADR_PREL_PG_HI21 => {
            let distance = (value & !0xfff) - place;
            if distance.unsigned_abs() >= 1 << 20 {
                return Err(Error::Unsupported("a kernel of more than 1 MiB of code".into()));
            }
            let distance = distance as u32;
            0x1000_0000 | (distance & 3) << 29 | (distance >> 2 & 0x7ffff) << 5 | word & 0x1f
        }
        elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => low_bits(0),
        elf::R_AARCH64_LDST16_ABS_LO12_NC => low_bits(1),
        elf::R_AARCH64_LDST32_ABS_LO12_NC => low_bits(2),
        elf::R_AARCH64_LDST64_ABS_LO12_NC => low_bits(3),
        elf::R_AARCH64_LDST128_ABS_LO12_NC => low_bits(4),
        other => return Err(unexpected(format!("a relocation has type {other}"))),
    };
    *field = patched.to_le_bytes();
    Ok(())
}

fn unexpected(why: impl std::fmt::Display) -> Error {
    Error::Internal(format!("cannot load LLVM's object file: {why}"))
}
