//! Walks the calling thread's stack. Any frame may be corrupt, so every read is checked first.

use core::arch::naked_asm;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use spin::Once;
use spin::mutex::SpinMutex;
use tinymemmgr_protocol::profile::{Frame, MAX_FRAMES};
use tinymemmgr_runtime::hash_index;

use super::dwarf::Context;
use super::images::{self, Image, Images, LoadedImage, MAX_IMAGES};
use super::readable;
use super::unwind_rule::{UnwindRule, WORD_SIZE};

const RULE_CACHE_SIZE: usize = 1 << 14;
/// Above these, an arm64 return address may have a pointer-authentication code, and the frame
/// pointer that a Swift async function saves has bit 60 set.
const ADDRESS_BITS: u32 = if cfg!(target_os = "macos") { 47 } else { 48 };
/// A lower return address is data above the outermost frame.
const MIN_CODE_ADDRESS: usize = 4096;
/// A larger frame means that the rule was wrong.
const MAX_FRAME_SIZE: usize = 8 << 20;
/// Of consecutive frames in no module, this many are kept for a perf map to name.
const MAX_GENERATED_FRAMES: usize = 8;
/// Frames that are walked but not kept: this library's, and further ones in no module.
const MAX_SKIPPED_FRAMES: usize = 32;

/// Scratch memory for one walk, which would not fit on a fiber's stack.
struct Workspace {
    frames: [Frame; MAX_FRAMES],
    context: Context,
}

static WORKSPACES: [Once<SpinMutex<Workspace>>; 16] = [const { Once::new() }; 16];

/// Only start-up calls this.
pub fn prepare() {
    let new = || Workspace { frames: [Frame::default(); MAX_FRAMES], context: Context::new_in() };
    WORKSPACES.iter().for_each(|slot| _ = slot.call_once(|| SpinMutex::new(new())));
}

/// All zeros is new.
pub struct Unwinder {
    images: Images,
    /// Each entry is a value and that value xor its key, so one that a race has torn matches no
    /// key.
    rules: [[AtomicU64; 2]; RULE_CACHE_SIZE],
}

#[derive(Default)]
#[repr(C)]
struct Registers {
    return_address: usize,
    stack_pointer: usize,
    frame_pointer: usize,
}

impl Unwinder {
    /// As [`super::live_samples::LiveSamples::prefault`], for the rule cache.
    pub fn prefault(&self) {
        self.rules.iter().for_each(|[value, _]| value.store(0, Relaxed));
    }

    pub fn add(&self, image: Image, module: usize) {
        self.images.add(image, module);
    }

    /// Calls `callback` with the frames outside this library, innermost first, or with none if
    /// every workspace is in use.
    pub fn with_callers<R>(&self, callback: impl FnOnce(&[Frame]) -> R) -> R {
        let Some(mut workspace) = WORKSPACES.iter().find_map(|slot| slot.get()?.try_lock()) else {
            return callback(&[]);
        };
        let depth = self.walk(&mut workspace);
        callback(&workspace.frames[..depth])
    }

    /// Returns the frame count.
    #[inline(never)]
    fn walk(&self, Workspace { frames, context }: &mut Workspace) -> usize {
        let (images, mut registers, mut depth) = (self.images.all(), Registers::default(), 0);
        capture_registers(&mut registers);
        let (mut stack, mut own_image_index, mut generated_count) = (StackReader(0..0), None, 0);
        for _ in 0..MAX_FRAMES + MAX_SKIPPED_FRAMES {
            // An address within the call instruction.
            let address = registers.return_address - 1;
            let (index, rule) = self.find_rule(images, address, context);
            let frame = images.get(index).map_or(Frame::new(0, address as u64), |loaded| {
                Frame::new(loaded.module, address.wrapping_sub(loaded.image.bias) as u64)
            });
            generated_count = if frame.module() == 0 { generated_count + 1 } else { 0 };
            if *own_image_index.get_or_insert(index) != index
                && generated_count <= MAX_GENERATED_FRAMES
            {
                frames[depth] = frame;
                depth += 1;
            }
            match stack.unwind_frame(&registers, rule).filter(|_| depth < MAX_FRAMES) {
                Some(caller) => registers = caller,
                None => break,
            }
        }
        depth
    }

    /// Also returns the index of the address's image, or [`MAX_IMAGES`] if it has none.
    fn find_rule(
        &self,
        images: &[LoadedImage],
        address: usize,
        context: &mut Context,
    ) -> (usize, UnwindRule) {
        // A new module may have taken an old one's addresses.
        let key = (images.len() << ADDRESS_BITS | address) as u64;
        let [value, check] = &self.rules[hash_index(address, RULE_CACHE_SIZE)];
        let mut packed = value.load(Relaxed);
        if check.load(Relaxed) ^ packed != key {
            let index = images::find(images, address);
            let rule = index.and_then(|index| images[index].image.find_rule(address, context));
            let rule = rule.unwrap_or(UnwindRule::FRAME_POINTER);
            packed = (index.unwrap_or(MAX_IMAGES) as u64) << UnwindRule::BITS | rule.pack();
            value.store(packed, Relaxed);
            check.store(packed ^ key, Relaxed);
        }
        ((packed >> UnwindRule::BITS) as usize, UnwindRule::unpack(packed))
    }
}

/// Caches the range that was last found readable.
struct StackReader(Range<usize>);

impl StackReader {
    fn unwind_frame(&mut self, callee: &Registers, rule: UnwindRule) -> Option<Registers> {
        let base =
            if rule.uses_frame_pointer { callee.frame_pointer } else { callee.stack_pointer };
        let end = base
            .checked_add(rule.cfa_offset as usize * WORD_SIZE)
            .filter(|_| rule.cfa_offset != 0)?;
        let frame =
            end.checked_sub(callee.stack_pointer).filter(|&bytes| bytes <= MAX_FRAME_SIZE)?;
        let mut read = |word_offset: u32| {
            let byte_offset =
                Some(word_offset as usize * WORD_SIZE).filter(|it| (1..=frame).contains(it))?;
            self.read(end - byte_offset)
        };
        let return_address = read(rule.return_address)? % (1 << ADDRESS_BITS);
        let frame_pointer = match rule.frame_pointer {
            0 => callee.frame_pointer,
            extra_offset => {
                read(rule.return_address.checked_add_signed(extra_offset.into())?)?
                    % (1 << ADDRESS_BITS)
            }
        };
        (return_address >= MIN_CODE_ADDRESS).then_some(Registers {
            return_address,
            stack_pointer: end,
            frame_pointer,
        })
    }

    fn read(&mut self, address: usize) -> Option<usize> {
        if !self.0.contains(&address) {
            self.0 = readable::find_range(address)?;
        }
        let word = core::ptr::with_exposed_provenance::<usize>(address);
        // SAFETY: `address` is aligned, and in a range that was probed as readable.
        word.is_aligned().then(|| unsafe { word.read_volatile() })
    }
}

/// Stores the caller's registers, as they will be after the return.
#[unsafe(naked)]
extern "C" fn capture_registers(out: &mut Registers) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "mov rax, [rsp]",
        "mov [rdi], rax",
        "lea rax, [rsp + 8]",
        "mov [rdi + 8], rax",
        "mov [rdi + 16], rbp",
        "ret",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x9, sp", "stp x30, x9, [x0]", "str x29, [x0, #16]", "ret");
}
