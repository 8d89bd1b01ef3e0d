//! Finds what holds the bytes of a range that is being registered.
//!
//! Mock GPU memory is a `PROT_NONE` mapping, and a mock dmabuf is a memfd.

use std::{
    ffi::c_void,
    fs::{self, File},
    ops::Range,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::MetadataExt,
    },
    sync::{Arc, Weak},
};

use efa_fabric::wire::backing;
use rustix::{
    io::Errno,
    mm::{Advice, madvise},
};

/// Where a range's bytes are.
pub struct Pinned {
    pub backing: i32,
    pub position: u64,
    _file: Option<Arc<File>>,
}

/// The memfds that back regions, each open once however many regions it backs.
#[derive(Default)]
pub struct Dmabufs(Vec<((u64, u64), Weak<File>)>);

/// A line of `/proc/self/maps`.
struct Mapping<'a> {
    range: Range<u64>,
    permissions: &'a str,
    offset: u64,
    inode: u64,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let (permissions, offset, inode) =
            (fields.next()?, hex(fields.next()?)?, fields.nth(1)?.parse().ok()?);
        Some(Self { range: hex(start)?..hex(end)?, permissions, offset, inode })
    }
}

fn advise(range: Range<u64>, advice: Advice) -> Result<(), Errno> {
    let start = range.start - range.start % rustix::param::page_size() as u64;
    // SAFETY: none of the advice given here changes what memory holds.
    unsafe { madvise(start as *mut c_void, (range.end - start) as usize, advice) }
}

/// Tells valgrind, which cannot see other processes write, that a range holds defined values.
/// Outside valgrind the instructions do nothing.
pub fn mark_defined(start: u64, length: u64) {
    const MAKE_DEFINED_IF_ADDRESSABLE: u64 = 0x4d43_000b;
    let request = [MAKE_DEFINED_IF_ADDRESSABLE, start, length, 0, 0, 0];
    // SAFETY: the rotations add up to whole turns, and the last instruction changes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") &request, inout("rdx") 0u64 => _,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51; ror x12, x12, #61; orr x10, x10, x10",
            in("x4") &request, inout("x3") 0u64 => _,
        );
    }
}

/// The descriptor of this process for the memfd `inode`.
fn find_memfd(inode: u64) -> Option<RawFd> {
    fs::read_dir("/proc/self/fd").ok()?.flatten().find_map(|link| {
        let is_memfd = fs::read_link(link.path()).ok()?.to_str()?.starts_with("/memfd:");
        (is_memfd && fs::metadata(link.path()).ok()?.ino() == inode)
            .then(|| link.file_name().to_str()?.parse().ok())?
    })
}

impl Dmabufs {
    pub fn pin_file(&mut self, fd: RawFd, range: Range<u64>) -> Result<Pinned, Errno> {
        let path = format!("/proc/self/fd/{fd}");
        let found = fs::metadata(&path).map_err(|_| Errno::BADF)?;
        if !found.is_file() || range.end > found.len() {
            return Err(Errno::INVAL);
        }
        let identity = (found.dev(), found.ino());
        self.0.retain(|(_, file)| file.strong_count() > 0);
        let file =
            match self.0.iter().find(|(known, _)| *known == identity).and_then(|(_, file)| file.upgrade()) {
                Some(file) => file,
                None => {
                    let file = Arc::new(
                        File::options().read(true).write(true).open(path).map_err(|_| Errno::INVAL)?,
                    );
                    self.0.push((identity, Arc::downgrade(&file)));
                    file
                }
            };
        Ok(Pinned { backing: file.as_raw_fd(), position: range.start, _file: Some(file) })
    }

    /// Faults pages in, as pinning does, but only the two ends of a large range, which keeps that cheap.
    pub fn pin_address(&mut self, range: Range<u64>, writable: bool, gpu: bool) -> Result<Pinned, Errno> {
        let at_address = |backing| Ok(Pinned { backing, position: range.start, _file: None });
        // This fails if the range has a hole.
        advise(range.clone(), Advice::Normal).map_err(|_| Errno::FAULT)?;
        let touch = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        let start = range.start..if range.end - range.start <= 1 << 20 { range.end } else { range.start + 1 };
        if [start, range.end - 1..range.end].into_iter().all(|part| advise(part, touch).is_ok()) {
            return at_address(backing::HOST);
        }
        let maps = fs::read("/proc/self/maps").map_err(|_| Errno::NOMEM)?;
        let maps = String::from_utf8_lossy(&maps);
        let overlaps =
            |mapping: &Mapping<'_>| mapping.range.start < range.end && range.start < mapping.range.end;
        let mappings: Vec<_> = maps.lines().filter_map(Mapping::parse).filter(overlaps).collect();
        let all = |permissions| mappings.iter().all(|mapping| mapping.permissions.starts_with(permissions));
        match mappings.first() {
            // Kernels before 5.14 cannot populate.
            _ if all(if writable { "rw" } else { "r" }) => at_address(backing::HOST),
            _ if gpu && all("---p") => at_address(backing::PROTECTED),
            Some(first) if gpu && all("---s") => {
                let offset = first.offset + (range.start - first.range.start);
                self.pin_file(
                    find_memfd(first.inode).ok_or(Errno::FAULT)?,
                    offset..offset + (range.end - range.start),
                )
            }
            _ => Err(Errno::FAULT),
        }
    }
}
