//! A hash table of all thread caches, keyed by thread id.
//!
//! A thread can exit without unregistering: by a raw system call, after its last destructor, or in the
//! child of a `fork`. Collections then flush its cache. The OS reuses thread ids quickly, and a new
//! thread with the same id proves that the old one has exited, so it inherits the entry.

use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::bins::Bins;
use crate::bits::hash_index;
use crate::budget::Budgets;
use crate::cache::Cache;
use crate::heap::HeapContext;
use crate::os::Os;
use crate::time::Time;

pub const BUCKET_COUNT: usize = 256;
const NO_OWNER: usize = 0;

/// A thread's entry in the registry. It is never freed, and later threads reuse it.
pub struct ThreadEntry {
    /// A thread id. `unregister` stores `NO_OWNER` (Release); a thread that loads that value (Acquire)
    /// may reuse or destroy the bins.
    owner: AtomicUsize,
    next: AtomicPtr<ThreadEntry>,
    /// The address of the cache's bins, which the owner uses without the lock.
    bins: AtomicPtr<Bins>,
    cache: SpinMutex<Option<Cache>>,
}

impl ThreadEntry {
    /// Only the owner thread may use the bins, until it unregisters.
    #[inline(always)]
    pub fn bins(&self) -> &'static Bins {
        // SAFETY: `ensure_cache` stored the address, and a cache is not destroyed while it has an
        // owner.
        unsafe { &*self.bins.load(Relaxed) }
    }

    /// Tries to lock the cache. It fails while another thread is collecting it.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Option<SpinMutexGuard<'_, Option<Cache>>> {
        self.cache.try_lock()
    }

    /// # Safety
    /// The caller is the owner thread, and does not access the bins after this call.
    pub(crate) unsafe fn unregister(&self, context: HeapContext<'_, impl Os>, budgets: &Budgets) {
        if let Some(cache) = self.lock().and_then(|mut cache| cache.take()) {
            // SAFETY: only this thread's fast paths use the bins, and they do not run again.
            unsafe { cache.destroy(context, budgets) };
        }
        self.owner.store(NO_OWNER, Release);
    }

    /// Creates the cache of an entry that the caller owns, if missing. Releases the entry on failure.
    fn ensure_cache(&self, context: HeapContext<'_, impl Os>) -> Option<()> {
        let result = self.lock().and_then(|mut cache| {
            *cache = cache.take().or_else(|| Cache::new(context));
            self.bins.store(cache.as_ref()?.bins().as_ptr(), Relaxed);
            Some(())
        });
        if result.is_none() {
            self.owner.store(NO_OWNER, Release);
        }
        result
    }
}

pub struct Registry {
    pub budgets: Budgets,
    /// Push-only linked lists: entries are pushed (Release), traversed (Acquire) and reused in place.
    buckets: [AtomicPtr<ThreadEntry>; BUCKET_COUNT],
}

impl Registry {
    pub const fn new() -> Self {
        Self {
            budgets: Budgets::new(),
            buckets: [const { AtomicPtr::new(null_mut()) }; BUCKET_COUNT],
        }
    }

    /// # Safety
    /// `thread_id` is non-zero, and unique among live threads.
    pub unsafe fn register_thread(
        &self,
        thread_id: usize,
        context: HeapContext<'_, impl Os>,
    ) -> Option<&'static ThreadEntry> {
        let bucket = hash_index(thread_id, BUCKET_COUNT);
        let entries = || self.iter_bucket(bucket);
        let inherited = entries().filter(|entry| entry.owner.load(Relaxed) == thread_id);
        let vacant = entries().filter(|entry| {
            entry.owner.load(Relaxed) == NO_OWNER
                && entry.owner.compare_exchange(NO_OWNER, thread_id, Acquire, Relaxed).is_ok()
        });
        for entry in inherited.chain(vacant) {
            let was_locked = entry.cache.is_locked();
            match entry.ensure_cache(context) {
                Some(()) => return Some(entry),
                None if was_locked => {}
                None => return None,
            }
        }
        let new = context.allocate_metadata(size_of::<ThreadEntry>())?.cast::<ThreadEntry>();
        let (next, bins) = (AtomicPtr::new(null_mut()), AtomicPtr::new(null_mut()));
        // SAFETY: `new` has the size of a `ThreadEntry`, is 64-byte-aligned, and is never freed.
        let entry = unsafe {
            new.write(ThreadEntry {
                owner: AtomicUsize::new(thread_id),
                next,
                bins,
                cache: SpinMutex::new(None),
            });
            new.as_ref()
        };
        let result = entry.ensure_cache(context);
        self.buckets[bucket].update(Release, Acquire, |head| {
            entry.next.store(head, Relaxed);
            new.as_ptr()
        });
        result.map(|()| entry)
    }

    /// Collects the caches in `bucket` as [`Cache::collect`] does, and destroys any that `unregister`
    /// could not lock. Locked caches are skipped. Returns `false` if the meter ran out.
    pub fn collect(
        &self,
        bucket: usize,
        start_time: Time,
        context: HeapContext<'_, impl Os>,
    ) -> bool {
        self.iter_bucket(bucket).all(|entry| {
            let Some(mut cache) = entry.lock() else { return true };
            if let Some(cache) = cache.take_if(|_| entry.owner.load(Acquire) == NO_OWNER) {
                // SAFETY: the owner has unregistered, and `ensure_cache` fails while we hold the lock.
                unsafe { cache.destroy(context, &self.budgets) };
            }
            cache.as_mut().is_none_or(|cache| cache.collect(start_time, context, &self.budgets))
        })
    }

    /// Returns the total size of the blocks in all caches that are not locked.
    pub fn get_cached_bytes(&self, context: HeapContext<'_, impl Os>) -> usize {
        let entries = (0..BUCKET_COUNT).flat_map(|bucket| self.iter_bucket(bucket));
        entries
            .filter_map(|entry| {
                Some(entry.lock()?.as_mut()?.get_cached_bytes(context, &self.budgets))
            })
            .sum()
    }

    fn iter_bucket(&self, bucket: usize) -> impl Iterator<Item = &'static ThreadEntry> {
        // SAFETY: a link is null or points to an initialized entry, and entries are never freed.
        let load_link = |link: &AtomicPtr<ThreadEntry>| unsafe { link.load(Acquire).as_ref() };
        core::iter::successors(load_link(&self.buckets[bucket]), move |entry| {
            load_link(&entry.next)
        })
    }
}
