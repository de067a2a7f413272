//! Paths and other byte strings, without an allocator.

use core::ffi::CStr;
use core::fmt::NumBuffer;

use heapless::Vec;

const CAPACITY: usize = 4096;

/// A C string of fixed capacity. After an overflow, `as_c_str` returns `None`. At 4 KiB it is too
/// large for a small stack, so code that runs on the program's threads keeps it in a static.
pub struct PathBuffer {
    /// Empty, or terminated by its only NUL byte.
    bytes: Vec<u8, CAPACITY>,
    is_truncated: bool,
}

impl PathBuffer {
    pub const EMPTY: Self = Self { bytes: Vec::new(), is_truncated: false };

    pub fn new(bytes: &[u8]) -> Self {
        let mut path_buffer = Self::EMPTY;
        path_buffer.push(bytes);
        path_buffer
    }

    pub fn absolute(path: &[u8]) -> Self {
        let mut path_buffer = Self::EMPTY;
        path_buffer.set_absolute(path);
        path_buffer
    }

    pub fn clear(&mut self) -> &mut Self {
        self.bytes.clear();
        self.is_truncated = false;
        self
    }

    /// Stores `path`, prefixed with the current working directory if it is relative.
    pub fn set_absolute(&mut self, path: &[u8]) -> &mut Self {
        let buffer = self.clear().bytes.as_mut_ptr().cast();
        // SAFETY: `buffer` has `CAPACITY` bytes, and holds a C string if `getcwd` succeeds.
        unsafe {
            if !path.starts_with(b"/") && !libc::getcwd(buffer, CAPACITY).is_null() {
                self.bytes.set_len(CStr::from_ptr(buffer).count_bytes() + 1);
                self.push(b"/");
            }
        }
        self.push(path)
    }

    pub fn push(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.pop();
        let fits = self.bytes.len() + bytes.len() < CAPACITY;
        self.is_truncated |= !fits || self.bytes.extend_from_slice(bytes).is_err();
        let _always_fits = self.bytes.push(0);
        self
    }

    pub fn push_number(&mut self, number: u64) -> &mut Self {
        self.push(number.format_into(&mut NumBuffer::new()).as_bytes())
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.split_last().map_or(&[], |(_, bytes)| bytes)
    }

    pub fn as_c_str(&self) -> Option<&CStr> {
        CStr::from_bytes_with_nul(&self.bytes).ok().filter(|_| !self.is_truncated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn push_concatenates_bytes_and_numbers() {
        let mut path_buffer = PathBuffer::new(b"directory");
        path_buffer.push(b"/").push_number(u64::MAX).push(b"");
        assert_eq!(path_buffer.as_c_str(), Some(c"directory/18446744073709551615"));
    }

    #[test]
    fn a_truncated_path_has_no_c_string() {
        let mut path_buffer = PathBuffer::new(&[b'a'; CAPACITY - 2]);
        assert!(PathBuffer::new(path_buffer.as_bytes()).push(b"b").as_c_str().is_some());
        assert_eq!(path_buffer.push(b"bc").push(b"d").as_c_str(), None);
    }

    #[test]
    fn only_a_relative_path_gets_the_working_directory() {
        assert_eq!(PathBuffer::absolute(b"/tmp/a").as_bytes(), b"/tmp/a");
        let expected = std::env::current_dir().unwrap().join("a");
        assert_eq!(PathBuffer::absolute(b"a").as_bytes(), expected.as_os_str().as_encoded_bytes());
    }
}
