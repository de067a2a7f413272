//! Keeps the files of a running process's modules, so that names survive their deletion.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{io, iter};

use tinymemmgr_protocol::modules::is_system_library;

use super::debug_files::{ModuleId, open_regular_file};
use crate::store::records::ProcessRecord;

#[derive(Default)]
pub struct ModuleFiles {
    module_count: usize,
    open_files: Vec<(ModuleId, File)>,
}

impl ModuleFiles {
    /// Opens the files of the modules that `process` has loaded since the last call.
    pub fn open_new_modules(&mut self, process: &ProcessRecord) {
        let Some(samples) = process.get_profile() else { return };
        for (_, module) in samples.modules().skip(self.module_count) {
            self.module_count += 1;
            let id = ModuleId::new(samples, module);
            if is_system_library(id.path.as_os_str().as_encoded_bytes()) {
                continue;
            }
            // On Linux the library keeps each file open, in case it is deleted right after `dlopen`.
            let proc_path = PathBuf::from(format!("/proc/{}", process.pid));
            let descriptors = iter::once(proc_path.join("fd")).flat_map(fs::read_dir).flatten();
            let paths = [id.path.clone(), proc_path.join("exe")].into_iter();
            let paths = paths.chain(descriptors.flatten().map(|entry| entry.path()));
            let file = paths.filter_map(|path| open_regular_file(&path)).find(|it| id.is_in(it));
            self.open_files.extend(file.map(|file| (id, file)));
        }
    }

    /// Copies the files that are gone into `record_directory`, and returns whether there were any.
    /// An AppImage's count as gone, since even an open one is unreadable once its mount ends.
    pub fn copy_vanished_files(&mut self, record_directory: &Path) -> bool {
        let has_vanished = |(id, file): &mut (ModuleId, File)| {
            let get_inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| it.ino());
            get_inode(fs::metadata(&id.path)) != get_inode(file.metadata()) || id.is_in_app_image()
        };
        let mut has_copied = false;
        for (id, mut file) in self.open_files.extract_if(.., has_vanished) {
            let mut copy = || {
                let mut temp_file = tempfile::NamedTempFile::new_in(record_directory)?;
                io::copy(&mut file, &mut temp_file)?;
                io::Result::Ok(temp_file.persist(id.get_copy_path(record_directory))?)
            };
            has_copied |= copy().is_ok();
        }
        has_copied
    }
}
