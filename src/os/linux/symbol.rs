//! Lazily resolved pointers to the C functions of other objects.

use core::ffi::CStr;
use core::marker::PhantomData;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_runtime::output::abort_with_message;

use super::elf::{self, Object};

/// Selects one of a symbol's definitions.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Like `RTLD_NEXT`: the first definition after this library. If there is none, because this
    /// library was loaded by `dlopen`, the first in any other object.
    Next,
    /// Like `RTLD_DEFAULT`: the first definition, which may be this library's.
    Default,
    Glibc,
}

/// A C function of pointer type `F`, resolved by the initializer or by an earlier first use. A
/// later lookup would take the loader's lock, which can stay locked in the child of a `fork`.
pub struct LazyFunction<F> {
    address: AtomicUsize,
    name: &'static CStr,
    scope: Scope,
    signature: PhantomData<F>,
}

impl<F: Copy> LazyFunction<F> {
    /// # Safety
    /// `F` is the type of the C function with that name.
    pub const unsafe fn new(name: &'static CStr, scope: Scope) -> Self {
        Self { address: AtomicUsize::new(0), name, scope, signature: PhantomData }
    }

    /// Returns the function, and aborts if no object defines it.
    #[inline(always)]
    pub fn get(&self) -> F {
        self.get_cached().unwrap_or_else(|| self.resolve_or_abort())
    }

    /// Returns the function if it is already resolved.
    #[inline(always)]
    pub fn get_cached(&self) -> Option<F> {
        Self::from_address(self.address.load(Relaxed))
    }

    /// Returns the function if any object defines it, and caches the address.
    pub fn resolve(&self) -> Option<F> {
        if self.get_cached().is_none() {
            self.address.store(find_function_address(self.name, self.scope)?, Relaxed);
        }
        self.get_cached()
    }

    /// Like [`Self::resolve`], without caching the address.
    pub fn resolve_uncached(&self) -> Option<F> {
        Self::from_address(find_function_address(self.name, self.scope)?)
    }

    #[inline(always)]
    fn from_address(address: usize) -> Option<F> {
        // SAFETY: `address` is that of the function `name`, whose type is `F`, as `new` requires.
        (address != 0).then(|| unsafe { core::mem::transmute_copy(&address) })
    }

    #[cold]
    fn resolve_or_abort(&self) -> F {
        let name = self.name.to_bytes().escape_ascii();
        self.resolve().unwrap_or_else(|| {
            abort_with_message(format_args!(
                "no loaded library defines {name}; run this program without tinymemmgr"
            ))
        })
    }
}

pub fn find_function_address(name: &CStr, scope: Scope) -> Option<usize> {
    let (mut is_after_this_library, mut first_foreign, mut in_scope) = (false, None, None);
    elf::find_object(|object| {
        let address = object.find_function(name);
        first_foreign = first_foreign.or(address.filter(|_| !is_this_library(object)));
        in_scope = address.filter(|_| match scope {
            Scope::Next => is_after_this_library,
            Scope::Default => true,
            Scope::Glibc => is_glibc(object),
        });
        is_after_this_library |= is_this_library(object);
        in_scope.is_some()
    });
    in_scope.or(first_foreign)
}

pub fn is_this_library(object: Object) -> bool {
    object.find_segment((is_this_library as *const ()).addr()).is_some()
}

pub fn is_glibc(object: Object) -> bool {
    object.find_symbol(c"gnu_get_libc_version").is_some()
}

/// Declares [`LazyFunction`]s of one [`Scope`], and `resolve_all` for them.
macro_rules! declare_functions {
    ($scope:ident: $($static:ident = $name:literal: $signature:ty;)*) => {
        pub fn resolve_all() {
            $($static.resolve();)*
        }
    $(
        // SAFETY: the signature is the one in glibc's headers.
        pub static $static: $crate::os::hooks::symbol::LazyFunction<$signature> = unsafe {
            $crate::os::hooks::symbol::LazyFunction::new($name, $crate::os::hooks::symbol::Scope::$scope)
        };
    )*};
}
pub(super) use declare_functions;
