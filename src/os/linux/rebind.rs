//! Rebinds imports of allocation functions: those of the modules that `TINYMEMMGR_ONLY` names, or
//! else every object's calls to the C++ runtime's `operator new` and `operator delete`.

use core::ffi::CStr;

use tinymemmgr_protocol::modules::{file_name, is_cxx_runtime};

use super::elf::{self, Import, Object};
use super::fallback::NEXT;
use super::symbol::{Scope, find_function_address, is_glibc, is_this_library};
use crate::malloc_api::{self, Pointer};
use crate::module_filter::{FUNCTIONS, MatchedModule, OPERATORS, Replacement, replace};

/// The runtime's versions of these only call `malloc` and `free`.
static BYPASSED_OPERATORS: [Replacement; 6] = [
    replace!(c"_Znwm", |size| malloc via NEXT),
    replace!(c"_Znam", |size| malloc via NEXT),
    replace_delete(c"_ZdlPv"),
    replace_delete(c"_ZdaPv"),
    replace_delete(c"_ZdlPvm"),
    replace_delete(c"_ZdaPvm"),
];

const fn replace_delete(name: &'static CStr) -> Replacement {
    Replacement { name, function: operator_delete as _, original: None }
}

unsafe extern "C" fn operator_delete(pointer: Pointer) {
    // SAFETY: `pointer` is null or a live block, which the runtime would pass to the same `free`.
    unsafe { malloc_api::free(pointer, NEXT) }
}

/// Rebinds the PLT slots of all loaded objects, if only the C++ runtime defines the operators. So an
/// operator's address stays the runtime's. Exporting operators instead would override a plug-in's.
pub fn bypass_cxx_runtime() {
    let runtime = elf::find_object(|object| object.find_symbol(c"_Znwm").is_some());
    let Some(runtime) = runtime.filter(|object| is_cxx_runtime(object.path())) else { return };
    // A later definition counts too: a symbol version can bind its object's own calls to it.
    let is_runtime = |object: Object| object.base == runtime.base;
    if BYPASSED_OPERATORS.iter().all(|operator| Definitions::All.satisfy(operator.name, is_runtime))
        && [c"malloc", c"free"].iter().all(|name| Definitions::First.satisfy(name, is_this_library))
    {
        elf::for_all_objects(|object| {
            rebind_imports(object, object.iter_plt_imports(), &BYPASSED_OPERATORS, |_| true);
        });
    }
}

/// Rebinds those allocation imports of `object` that resolve to glibc, this library or a C++ runtime.
pub fn rebind_module(object: Object, module: &MatchedModule, definitions: Definitions) {
    let is_standard = |object| is_this_library(object) || is_glibc(object);
    // Another allocator's `free` must not receive pool blocks.
    if ![c"malloc", c"realloc", c"free"].iter().all(|name| definitions.satisfy(name, is_standard)) {
        return;
    }
    let operators = if definitions.has_standard_operators() { OPERATORS } else { &[] };
    let is_replaceable = |name: &CStr| {
        definitions.satisfy(name, |object| is_standard(object) || is_cxx_runtime(object.path()))
    };
    let replacements = FUNCTIONS.iter().chain(operators);
    if rebind_imports(object, object.iter_imports(), replacements, is_replaceable) {
        module.record_match();
    }
}

/// Patches each of `imports` that has a replacement and is not bound to a definition other than the
/// first. Returns whether it patched any.
fn rebind_imports(
    object: Object,
    imports: impl Iterator<Item = Import>,
    replacements: impl IntoIterator<Item = &'static Replacement> + Clone,
    is_replaceable: impl Fn(&CStr) -> bool,
) -> bool {
    let rebind = |Import { name, slot, is_jump_slot, .. }| {
        let replacement = replacements.clone().into_iter().find(|entry| entry.name == name)?;
        let original =
            find_function_address(name, Scope::Default).filter(|_| is_replaceable(name))?;
        // SAFETY: `slot` is an aligned word of `object` that the loader has relocated.
        let value = unsafe { slot.read_volatile() };
        let is_unbound = is_jump_slot && object.find_segment(value).is_some();
        (value == original || is_unbound || is_canonical_stub(name, value)).then_some(())?;
        // SAFETY: `slot` is aligned, and the replacement has the contract of the function `name`.
        unsafe { object.patch_word(slot, replacement.chain_to(original)) }
    };
    imports.filter_map(rebind).count() > 0
}

/// Whether `address` is the PLT stub that represents the function `name` in a non-PIE executable.
fn is_canonical_stub(name: &CStr, address: usize) -> bool {
    let is_stub = |import: Import| import.symbol_value == address && import.name == name;
    let executable =
        elf::find_object(|_| true).filter(|first| first.find_segment(address).is_some());
    executable.is_some_and(|executable| executable.iter_imports().any(is_stub))
}

/// The definitions of a symbol to which an import can be bound.
#[derive(Clone, Copy, PartialEq)]
pub enum Definitions {
    /// For an object that was loaded at startup, which uses the global lookup order.
    First,
    /// For an object from `dlopen`, which has its own lookup order.
    All,
}

impl Definitions {
    /// Whether `predicate` holds for each object that has one of these definitions of `name`.
    fn satisfy(self, name: &CStr, mut predicate: impl FnMut(Object) -> bool) -> bool {
        let mut is_satisfied = true;
        elf::find_object(|object| {
            object.find_symbol(name).is_some() && {
                is_satisfied = predicate(object);
                !is_satisfied || self == Self::First
            }
        });
        is_satisfied
    }

    /// Whether every `operator new` belongs to a C++ runtime: either GNU's or LLVM's, but not both.
    fn has_standard_operators(self) -> bool {
        let mut first_is_gnu = None;
        OPERATORS.iter().all(|operator| {
            self.satisfy(operator.name, |object| {
                let is_gnu = file_name(object.path()).starts_with(b"libstdc++");
                is_cxx_runtime(object.path()) && *first_is_gnu.get_or_insert(is_gnu) == is_gnu
            })
        })
    }
}
