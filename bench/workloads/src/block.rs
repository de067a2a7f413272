//! A block that is written when allocated and read before it is freed.

use crate::heap::{Heap, Malloc};
use crate::input::Size;
use std::hint::black_box;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering::AcqRel};

/// The only handle to a live block of `H`, whose first word holds its size. Dropping it leaks.
///
/// Every access is volatile or followed by `black_box`, so the compiler can remove neither it nor
/// the calls around it.
#[repr(transparent)]
pub struct Block<H>(NonNull<usize>, PhantomData<fn() -> H>);

// SAFETY: the handle is unique, and a `Heap` lets any thread free.
unsafe impl<H> Send for Block<H> {}

impl<H: Heap> Block<H> {
    /// Writes both ends. Filling the rest would time `memset` more than the allocator.
    #[inline(always)]
    pub fn new(size: Size) -> Self {
        let size = size.bytes();
        let start = NonNull::new(H::allocate(size)).expect("out of memory");
        // SAFETY: the block is aligned and has `size` bytes, which is at least a word.
        unsafe {
            start.add(size - 1).write_volatile(1);
            start.cast::<usize>().write_volatile(size);
        }
        Self(start.cast(), PhantomData)
    }

    /// Writes the whole block, so that all of its pages are resident.
    pub fn new_filled(size: Size) -> Self {
        let block = Self::new(size);
        block.fill_from(size_of::<usize>());
        block
    }

    /// Writes the bytes from `offset`, which is past the size word, to the end of the block.
    fn fill_from(&self, offset: usize) {
        if let Some(length) = self.size().checked_sub(offset) {
            // SAFETY: the block is live, and `offset + length` is its size.
            unsafe { self.0.cast::<u8>().add(offset).write_bytes(1, length) };
            black_box(self.0);
        }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        // SAFETY: the block is live, and `new` wrote this word.
        unsafe { self.0.read_volatile() }
    }

    /// Returns the size that was read, for the checksum.
    #[inline(always)]
    pub fn free(self) -> usize {
        let size = self.size();
        // SAFETY: the block came from `H::allocate(size)`, and its only handle is consumed.
        unsafe { H::free(self.0.as_ptr().cast(), size) };
        size
    }

    /// Frees this block, then allocates one of `size` in its handle. Returns the old size.
    #[inline(always)]
    pub fn replace(&mut self, size: Size) -> usize {
        let old_size = Self(self.0, PhantomData).free();
        *self = Self::new(size);
        old_size
    }
}

impl Block<Malloc> {
    /// Calls `realloc`, and writes the added bytes. Returns the old size.
    pub fn resize(&mut self, size: Size) -> usize {
        // SAFETY: the block is live and from `malloc`, and its only handle is overwritten.
        let start = unsafe { libc::realloc(self.0.as_ptr().cast(), size.bytes()) };
        self.0 = NonNull::new(start.cast()).expect("out of memory");
        let old_size = self.size();
        // SAFETY: `size` is at least a word.
        unsafe { self.0.write_volatile(size.bytes()) };
        self.fill_from(old_size);
        old_size
    }
}

/// An atomic slot through which threads exchange blocks. Invariant: it holds the only handle to a live block.
pub struct Slot<H>(AtomicPtr<usize>, PhantomData<fn() -> H>);

impl<H> Slot<H> {
    pub fn new(block: Block<H>) -> Self {
        Self(AtomicPtr::new(block.0.as_ptr()), PhantomData)
    }

    pub fn swap(&self, block: &mut Block<H>) {
        block.0 =
            NonNull::new(self.0.swap(block.0.as_ptr(), AcqRel)).expect("a slot is never empty");
    }

    pub fn into_block(self) -> Block<H> {
        Block(NonNull::new(self.0.into_inner()).expect("a slot is never empty"), PhantomData)
    }
}

/// A singly linked list whose links are the second word of each block.
pub struct List<H> {
    head: Option<Block<H>>,
}

impl<H: Heap> List<H> {
    /// Allocates the nodes from the head to the tail.
    pub fn build(sizes: impl Iterator<Item = Size>) -> Self {
        let mut head = None;
        let mut end = NonNull::from(&mut head);
        for size in sizes {
            let node = Block::new(size.at_least(2 * size_of::<usize>()));
            // SAFETY: `end` is `head` or the last node's link, and the new node has two words.
            unsafe {
                let link = Self::link(&node);
                link.write(None);
                end.write(Some(node));
                end = link;
            }
        }
        Self { head }
    }

    /// Returns the sum of the sizes.
    pub fn walk(&self) -> usize {
        let (mut next, mut sum) = (&self.head, 0);
        while let Some(node) = next {
            sum += node.size();
            // SAFETY: `build` wrote every node's link.
            next = unsafe { Self::link(node).as_ref() };
        }
        sum
    }

    /// Returns the sum of the sizes.
    pub fn free(self) -> usize {
        let (mut next, mut sum) = (self.head, 0);
        while let Some(node) = next {
            // SAFETY: `build` wrote the link, and freeing its node makes this the only copy.
            next = unsafe { Self::link(&node).read() };
            sum += node.free();
        }
        sum
    }

    /// # Safety
    /// `node` has at least two words.
    unsafe fn link(node: &Block<H>) -> NonNull<Option<Block<H>>> {
        // SAFETY: the second word is inside the block.
        unsafe { node.0.add(1).cast() }
    }
}
