//! Visits each image, at start-up and after each `dlopen`: it is added to the profile, and its
//! allocation imports are rebound if `TINYMEMMGR_ONLY` matches it.
//!
//! A bound import is identified by its value, so chained fixups are not parsed. Only the lazy imports
//! of a classic binary are identified by name.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use mach2::kern_return::KERN_SUCCESS;
use mach2::traps::mach_task_self;
use mach2::vm::{mach_vm_protect, mach_vm_region};
use mach2::vm_prot::{VM_PROT_COPY, VM_PROT_WRITE};
use mach2::vm_region::{VM_REGION_BASIC_INFO_64, vm_region_basic_info_64};
use tinymemmgr_runtime::errno;

use super::image::{Header, Image};
use super::replacements;
use crate::module_filter::{FUNCTIONS, MatchedModule, OPERATORS, Replacement};
use crate::profile;

/// Either may define the operators, or both.
const CXX_RUNTIME: [&[u8]; 2] = [b"/usr/lib/libc++.1.dylib", b"/usr/lib/libc++abi.dylib"];
const OPERATOR_DEFINITION_COUNT: usize = CXX_RUNTIME.len() * OPERATORS.len();

type ImageCallback = unsafe extern "C" fn(*const Header, isize);

unsafe extern "C" {
    fn _dyld_register_func_for_add_image(callback: ImageCallback);
}

/// For each of [`CXX_RUNTIME`] in turn, its definition of each of [`OPERATORS`], or 0.
static OPERATOR_ADDRESSES: [AtomicUsize; OPERATOR_DEFINITION_COUNT] =
    [const { AtomicUsize::new(0) }; OPERATOR_DEFINITION_COUNT];
static HAS_OWN_OPERATORS: AtomicBool = AtomicBool::new(false);
/// Some other library interposes on `free`, and might not pass our blocks on.
static HAS_OTHER_ALLOCATOR: AtomicBool = AtomicBool::new(false);

/// dyld calls a callback for each image that is loaded, and later for each new one, before its
/// initializers run.
///
/// # Safety
/// Only start-up calls this.
pub unsafe fn start_monitoring() {
    // SAFETY: the callbacks are never unloaded. The first sees every image before the second does.
    unsafe {
        _dyld_register_func_for_add_image(on_image_added);
        _dyld_register_func_for_add_image(rebind_imports);
    }
}

/// Adds an image to the profile, and records whether it defines operators or interposes on `free`.
unsafe extern "C" fn on_image_added(header: *const Header, slide: isize) {
    // SAFETY: dyld passes the header and slide of an image that stays loaded during this call.
    let Some(image) = (unsafe { Image::new(header, slide) }) else { return };
    if profile::is_on()
        && let Some(profile_image) =
            image.to_profile_image(!image.is_system() && !is_this_library(image))
    {
        profile::add_module(image.path, profile_image);
    }
    if let Some(index) = CXX_RUNTIME.iter().position(|&path| path == image.path) {
        for (name, address) in OPERATORS
            .iter()
            .map(|operator| operator.name)
            .zip(&OPERATOR_ADDRESSES[index * OPERATORS.len()..])
        {
            address.store(image.find_export(name).unwrap_or(0), Relaxed);
        }
    } else if !image.is_system() && !is_this_library(image) {
        let frees = [libc::free as *const (), replacements::free as *const ()];
        let is_free = |replacee| frees.iter().any(|free| free.addr() == replacee);
        HAS_OTHER_ALLOCATOR.fetch_or(image.iter_replacees().any(is_free), Relaxed);
        let has_operator = OPERATORS
            .iter()
            .map(|operator| operator.name)
            .any(|name| image.find_export(name).is_some());
        HAS_OWN_OPERATORS.fetch_or(has_operator, Relaxed);
    }
}

unsafe extern "C" fn rebind_imports(header: *const Header, slide: isize) {
    // SAFETY: dyld passes the header and slide of an image that stays loaded during this call.
    let Some(image) = (unsafe { Image::new(header, slide) }) else { return };
    if image.is_system() || is_this_library(image) || HAS_OTHER_ALLOCATOR.load(Relaxed) {
        return;
    }
    let Some(matched_module) = MatchedModule::for_path(image.path) else { return };
    let mut rebindable = iter_rebindable_functions();
    let functions: [_; OPERATOR_DEFINITION_COUNT + FUNCTIONS.len()] =
        core::array::from_fn(|_| rebindable.next());
    for slot in image.iter_import_slots() {
        // SAFETY: the word is aligned, and in a loaded section.
        let value = unsafe { slot.pointer.read_volatile() };
        let function =
            functions.iter().flatten().find(|function| function.1 == value).or_else(|| {
                // Until it is bound, a lazy slot points at a helper in its own image.
                let name = image.get_lazy_system_import(&slot).filter(|_| image.contains(value))?;
                functions.iter().flatten().find(|function| function.0.name == name)
            });
        if let Some(&(replacement, original)) = function {
            // SAFETY: the slot is aligned, and the replacement has the import's signature and contract.
            let store = || unsafe { overwrite_word(slot.pointer, replacement.chain_to(original)) };
            errno::preserve(store).inspect(|()| matched_module.record_match());
        }
    }
}

/// The functions that may be rebound, each with what dyld binds it to. A `malloc_type_*` import is
/// bound to the same replacement as its untyped form.
fn iter_rebindable_functions() -> impl Iterator<Item = (&'static Replacement, usize)> {
    let addresses = [
        (c"malloc", replacements::malloc as *const ()),
        (c"calloc", replacements::calloc as _),
        (c"realloc", replacements::realloc as _),
        (c"reallocf", replacements::reallocf as _),
        (c"aligned_alloc", replacements::aligned_alloc as _),
        (c"posix_memalign", replacements::posix_memalign as _),
        (c"strdup", libc::strdup as _),
        (c"strndup", libc::strndup as _),
    ];
    let functions = addresses.into_iter().filter_map(|(name, address)| {
        Some((FUNCTIONS.iter().find(|function| function.name == name)?, address.addr()))
    });
    let operators = OPERATORS
        .iter()
        .cycle()
        .zip(OPERATOR_ADDRESSES.iter().map(|address| address.load(Relaxed)));
    functions
        .chain(operators.filter(|&(_, address)| address != 0 && !HAS_OWN_OPERATORS.load(Relaxed)))
}

fn is_this_library(image: Image) -> bool {
    image.contains((is_this_library as *const ()).addr())
}

/// Stores a word, even in a page that dyld has made read-only.
///
/// # Safety
/// The word is aligned, and its image works with the new value.
unsafe fn overwrite_word(word: *mut usize, value: usize) -> Option<()> {
    let page_size = tinymemmgr_runtime::page_size() as u64;
    let page = word.addr() as u64 & page_size.wrapping_neg();
    let (mut start, mut size, mut info) = (page, 0, vm_region_basic_info_64::default());
    let (flavor, mut info_count) = (VM_REGION_BASIC_INFO_64, vm_region_basic_info_64::count());
    // SAFETY: the kernel writes only to these locals, and the page's protection is restored.
    unsafe {
        let (task, out) = (mach_task_self(), (&raw mut info).cast());
        let status =
            mach_vm_region(task, &mut start, &mut size, flavor, out, &mut info_count, &mut 0);
        let protection = (status == KERN_SUCCESS && start <= page).then_some(info.protection)?;
        if protection & VM_PROT_WRITE != 0 {
            word.write_volatile(value);
            return Some(());
        }
        let protect = |new| mach_vm_protect(task, page, page_size, 0, new) == KERN_SUCCESS;
        let writable = protection | VM_PROT_WRITE;
        (protect(writable) || protect(writable | VM_PROT_COPY)).then(|| {
            word.write_volatile(value);
            protect(protection);
        })
    }
}
