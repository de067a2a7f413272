//! The functions to which imports are rebound.
//!
//! An unusual or failed call goes on to the original function. That call comes last, with no cleanup
//! pending, so an exception from `operator new` unwinds through these frames as through C frames.

use core::ffi::{CStr, c_char};
use core::ptr::{null_mut, with_exposed_provenance_mut};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::limits::{FILTERED_LIMITS, Limits};
use crate::malloc_api::{self, Fallback, Pointer, Route};
use crate::os::hooks::SYSTEM;

pub struct Replacement {
    /// The symbol name, without Mach-O's leading underscore.
    pub name: &'static CStr,
    pub function: *const (),
    /// Where `function` reads the address of the original function, if it ever calls that.
    pub original: Option<&'static AtomicUsize>,
}

// SAFETY: `function` is a code address, through which nothing is written.
unsafe impl Sync for Replacement {}

impl Replacement {
    /// Stores `original` for the calls that the replacement declines, and returns its own address.
    pub fn chain_to(&self, original: usize) -> usize {
        self.original.inspect(|address| address.store(original, Relaxed));
        self.function.expose_provenance()
    }
}

/// Defines the [`Replacement`] of a function whose arguments are integers or pointers. If `$result` is
/// `None`, it calls the original. `malloc via ROUTE` allocates `$size` bytes with an inlined fast path.
macro_rules! replace {
    ($name:literal, |$size:ident $(, $other:ident)*| malloc via $route:expr) => {
        replace!(
            $name,
            |$size $(, $other)*| Some(malloc_api::malloc_slow($size, $route)).filter(|block| !block.is_null()),
            malloc_api::try_malloc_fast($size, $route)
        )
    };
    ($name:literal, |$($argument:ident),*| $result:expr $(, $fast_result:expr)?) => {{
        use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
        type Function = unsafe extern "C" fn($($argument: usize),*) -> Pointer;
        static ORIGINAL: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn function($($argument: usize),*) -> Pointer {
            $(if let Some(block) = $fast_result {
                return block;
            })?
            function_slow($($argument),*)
        }
        #[inline(never)]
        extern "C" fn function_slow($($argument: usize),*) -> Pointer {
            // SAFETY: only a rebound import reaches this, with arguments that are valid for `$name`,
            // and after `chain_to` has stored that function's address.
            unsafe {
                let load_original = || core::mem::transmute::<usize, Function>(ORIGINAL.load(Relaxed));
                $result.unwrap_or_else(|| load_original()($($argument),*))
            }
        }
        Replacement { name: $name, function: function as _, original: Some(&ORIGINAL) }
    }};
}
#[cfg(target_os = "linux")]
pub(crate) use replace;

pub static FUNCTIONS: &[Replacement] = &[
    replace!(c"malloc", |size| malloc via Filtered),
    replace!(c"calloc", |count, size| check_null(malloc_api::calloc(count, size, Filtered))),
    replace!(c"realloc", |block, size| try_realloc(block, Some(size))),
    #[cfg(target_os = "macos")]
    replace!(c"reallocf", |block, size| try_realloc(block, Some(size))),
    #[cfg(target_os = "linux")]
    replace!(c"reallocarray", |block, count, size| try_realloc(block, count.checked_mul(size))),
    #[cfg(target_os = "linux")]
    replace!(c"memalign", |alignment, size| try_memalign(alignment, size)),
    // libmalloc rejects a size that is not a multiple of the alignment.
    replace!(c"aligned_alloc", |alignment, size| {
        size.is_multiple_of(alignment).then(|| try_memalign(alignment, size)).flatten()
    }),
    replace!(c"posix_memalign", |output, alignment, size| {
        let output = with_exposed_provenance_mut::<Pointer>(output);
        // Null is status 0 in the return register.
        try_memalign(alignment, size).map(|block| output.write(block)).map(|()| null_mut())
    }),
    replace!(c"strdup", |string| try_strndup(string, usize::MAX)),
    replace!(c"strndup", |string, max_length| try_strndup(string, max_length)),
    #[cfg(target_os = "linux")]
    replace!(c"__strdup", |string| try_strndup(string, usize::MAX)),
    #[cfg(target_os = "linux")]
    replace!(c"__strndup", |string, max_length| try_strndup(string, max_length)),
];

/// The forms of `operator new`. A program may replace a single one, which the runtime's other forms
/// then call. So none is rebound if the program defines any.
pub static OPERATORS: &[Replacement] = &[
    replace!(c"_Znwm", |size| malloc via Filtered),
    replace!(c"_Znam", |size| malloc via Filtered),
    replace!(c"_ZnwmRKSt9nothrow_t", |size, tag| malloc via Filtered),
    replace!(c"_ZnamRKSt9nothrow_t", |size, tag| malloc via Filtered),
    replace!(c"_ZnwmSt11align_val_t", |size, align| try_memalign(align, size)),
    replace!(c"_ZnamSt11align_val_t", |size, align| try_memalign(align, size)),
    replace!(c"_ZnwmSt11align_val_tRKSt9nothrow_t", |size, align, tag| try_memalign(align, size)),
    replace!(c"_ZnamSt11align_val_tRKSt9nothrow_t", |size, align, tag| try_memalign(align, size)),
    #[cfg(target_os = "macos")]
    replace!(c"_ZnwmSt19__type_descriptor_t", |size, type_id| malloc via Filtered),
    #[cfg(target_os = "macos")]
    replace!(c"_ZnamSt19__type_descriptor_t", |size, type_id| malloc via Filtered),
];

/// The route of the selected modules, whose limits are enabled while the ordinary ones stay 0.
#[derive(Clone, Copy)]
struct Filtered;

impl Route for Filtered {
    const LIMITS: &Limits = &FILTERED_LIMITS;

    fn fallback(self) -> impl Fallback {
        SYSTEM
    }
}

#[inline(always)]
fn check_null(block: Pointer) -> Option<Pointer> {
    (!block.is_null()).then_some(block)
}

#[inline(never)]
fn try_memalign(alignment: usize, size: usize) -> Option<Pointer> {
    malloc_api::get_aligned_class(alignment, size)?;
    let original = || SYSTEM.memalign(alignment, size);
    check_null(malloc_api::allocate_aligned(alignment, size, Filtered, original))
}

/// # Safety
/// `block` is 0 or the address of a live block.
#[inline(never)]
unsafe fn try_realloc(block: usize, size: Option<usize>) -> Option<Pointer> {
    // For a size of 0, a null result would not indicate whether the block was freed.
    let (block, size) = (with_exposed_provenance_mut(block), size.filter(|&size| size != 0)?);
    // SAFETY: `block` is null or a live block of the pool or of the system allocator.
    check_null(unsafe { malloc_api::realloc(block, size, Filtered) })
}

/// # Safety
/// `string` is NUL-terminated, or readable for `max_length` bytes.
#[inline(never)]
unsafe fn try_strndup(string: usize, max_length: usize) -> Option<Pointer> {
    let string = with_exposed_provenance_mut::<c_char>(string);
    // SAFETY: reading stops at the NUL or at `max_length`, and `copy` has `length + 1` bytes.
    unsafe {
        let length = (0..max_length).take_while(|&index| string.add(index).read() != 0).count();
        let copy = check_null(malloc_api::malloc(length + 1, Filtered))?.cast::<c_char>();
        copy.copy_from_nonoverlapping(string, length);
        copy.add(length).write(0);
        Some(copy.cast())
    }
}
