//! Checks the paths by which Apple's libraries reach an allocator. They are loaded with `dlopen`,
//! so that the command does not load them at every start.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::process::Command;
use std::ptr::null_mut;
use std::thread;

use anyhow::{Result, ensure};
use libc::{RTLD_DEFAULT, malloc_default_zone, malloc_zone_t};

use super::heap::{FilledBlock, Heap, Pointer, load_function};
use super::malloc_api::{FOREIGN_SIZE, check_blocks_are_returned, flatten_join};
use super::outcome::Outcome;

type Zone = *mut malloc_zone_t;

unsafe extern "C" {
    safe fn malloc_create_zone(size: usize, flags: c_uint) -> Zone;
}

/// Binds each C function of a library to a variable of its own name, with the type given.
macro_rules! functions {
    ($library:expr; $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        #[allow(non_snake_case)]
        let $name: unsafe extern "C" fn($($argument),*) $(-> $result)? = load_function(
            $library,
            CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes())?,
        )?;
    )*};
}

pub fn check_zones(heap: Heap) -> Result<Outcome> {
    // SAFETY: the zones are live, and each block is freed once.
    unsafe {
        let default = malloc_default_zone();
        let block = libc::malloc_zone_realloc(default, heap.malloc_pooled(40)?, 400);
        ensure!(libc::malloc_size(block) >= 400, "malloc_size does not know a block");
        ensure!(!libc::malloc_zone_from_ptr(block).is_null(), "no zone owns a block");
        libc::malloc_zone_free(default, block);
        libc::malloc_zone_free(default, heap.malloc_pooled(40)?);
        libc::free(libc::malloc_zone_malloc(default, 40));
        let own = malloc_create_zone(0, 0);
        ensure!(!own.is_null(), "no zone could be created");
        check_blocks_are_returned(heap, |size| libc::malloc_zone_malloc(own, size))
    }
}

pub fn check_typed(heap: Heap) -> Result<Outcome> {
    const TYPE: u64 = 7;
    // SAFETY: the types are those in Apple's headers, and each block is new.
    unsafe {
        if load_function::<Pointer>(RTLD_DEFAULT, c"malloc_type_malloc").is_err() {
            return Ok(Outcome::Skipped("it needs macOS 14".into()));
        }
        functions! { RTLD_DEFAULT;
            malloc_type_malloc(usize, u64) -> Pointer;
            malloc_type_calloc(usize, usize, u64) -> Pointer;
            malloc_type_realloc(Pointer, usize, u64) -> Pointer;
            malloc_type_aligned_alloc(usize, usize, u64) -> Pointer;
            malloc_type_zone_malloc(Zone, usize, u64) -> Pointer;
            malloc_type_zone_free(Zone, Pointer, u64);
        }
        let zone = malloc_default_zone();
        malloc_type_zone_free(zone, heap.malloc_pooled(64)?, TYPE);
        libc::free(malloc_type_zone_malloc(zone, 64, TYPE));
        for (name, block) in [
            ("malloc_type_malloc", malloc_type_malloc(64, TYPE)),
            ("malloc_type_calloc", malloc_type_calloc(2, 32, TYPE)),
            ("malloc_type_realloc", malloc_type_realloc(heap.malloc_pooled(1)?, 64, TYPE)),
            ("malloc_type_aligned_alloc", malloc_type_aligned_alloc(64, 64, TYPE)),
        ] {
            let grown =
                malloc_type_realloc(heap.check_owner(true, block, name)?, FOREIGN_SIZE, TYPE);
            FilledBlock::adopt(heap.check_owner(false, grown, "a large realloc")?, 64, 1)?
                .free()?;
        }
    }
    Ok(Outcome::Passed)
}

/// Also runs on threads that exit, since CoreFoundation's TLS destructors run after the pool's.
pub fn check_core_foundation(heap: Heap) -> Result<Outcome> {
    const PATH: &CStr =
        c"/System/Library/Frameworks/CoreFoundation.framework/Versions/A/CoreFoundation";
    const TEXT: &CStr = c"too long for a tagged pointer";
    // SAFETY: the types are those in Apple's headers. A null deallocator stands for the default
    // one, which takes the block and frees it through the default zone.
    let work = move || unsafe {
        let library = open_library(PATH)?;
        functions! { library;
            CFDataCreateWithBytesNoCopy(Pointer, Pointer, isize, Pointer) -> Pointer;
            CFStringCreateWithCStringNoCopy(Pointer, *const c_char, u32, Pointer) -> Pointer;
            CFRelease(Pointer);
        }
        for _ in 0..1000 {
            let data =
                CFDataCreateWithBytesNoCopy(null_mut(), heap.malloc_pooled(100)?, 100, null_mut());
            let text = libc::strcpy(heap.malloc_pooled(100)?.cast(), TEXT.as_ptr());
            let string = CFStringCreateWithCStringNoCopy(null_mut(), text, 0, null_mut());
            ensure!(!data.is_null() && !string.is_null(), "an object could not be created");
            CFRelease(data);
            CFRelease(string);
        }
        Ok(Outcome::Passed)
    };
    work()?;
    (0..10)
        .try_fold(Outcome::Passed, |_, _| flatten_join(thread::Builder::new().spawn(work)?.join()))
}

pub fn check_objective_c(heap: Heap) -> Result<Outcome> {
    // SAFETY: the types are those in Apple's headers, and the autorelease pool frees each object.
    unsafe {
        let library = open_library(c"/usr/lib/libobjc.A.dylib")?;
        functions! { library;
            objc_getClass(*const c_char) -> Pointer;
            objc_allocateClassPair(Pointer, *const c_char, usize) -> Pointer;
            objc_registerClassPair(Pointer);
            objc_alloc_init(Pointer) -> Pointer;
            objc_autorelease(Pointer) -> Pointer;
            objc_autoreleasePoolPush() -> Pointer;
            objc_autoreleasePoolPop(Pointer);
        }
        let root = objc_getClass(c"NSObject".as_ptr());
        let class = objc_allocateClassPair(root, c"TinyMemMgrCheck".as_ptr(), 0);
        ensure!(!class.is_null(), "no class could be created");
        objc_registerClassPair(class);
        let pool = objc_autoreleasePoolPush();
        for _ in 0..2000 {
            objc_autorelease(heap.check_owner(true, objc_alloc_init(class), "+alloc")?);
        }
        objc_autoreleasePoolPop(pool);
    }
    Ok(Outcome::Passed)
}

/// SQLite calls the default zone's callbacks directly.
pub fn check_sqlite(heap: Heap) -> Result<Outcome> {
    const SCRIPT: &CStr = c"create table t(a); insert into t values (hex(randomblob(500)))";
    // SAFETY: the types are those in SQLite's header.
    unsafe {
        let library = open_library(c"/usr/lib/libsqlite3.dylib")?;
        functions! { library;
            sqlite3_open(*const c_char, *mut Pointer) -> c_int;
            sqlite3_exec(Pointer, *const c_char, Pointer, Pointer, Pointer) -> c_int;
            sqlite3_close(Pointer) -> c_int;
        }
        libc::free(heap.malloc_pooled(1)?);
        let mut database = null_mut();
        let has_worked = sqlite3_open(c":memory:".as_ptr(), &mut database) == 0
            && sqlite3_exec(database, SCRIPT.as_ptr(), null_mut(), null_mut(), null_mut()) == 0
            && sqlite3_close(database) == 0;
        ensure!(has_worked, "a query failed");
    }
    Ok(Outcome::Passed)
}

/// Apple's programs are arm64e, and dyld would kill one that inherited the library.
pub fn check_child(_: Heap) -> Result<Outcome> {
    let status = Command::new("/bin/sh").args(["-c", "exit 7"]).status()?;
    ensure!(status.code() == Some(7), "/bin/sh ended with {status}");
    Ok(Outcome::Passed)
}

fn open_library(path: &CStr) -> Result<Pointer> {
    // SAFETY: `path` is a system library, whose initializers have no preconditions.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) };
    ensure!(!library.is_null(), "dlopen failed for {}", path.to_string_lossy());
    Ok(library)
}
