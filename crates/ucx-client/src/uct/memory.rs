//! Registered memory and remote keys.

use super::{Completion, Md};
use crate::library::api;
use crate::{Buffer, Result, Status, sys};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{marker::PhantomData, ops::Range, ptr};

/// A registered [`Buffer`].
pub struct Region {
    md: Md,
    memh: sys::uct_mem_h,
    buffer: Buffer,
}

/// A range of a [`Region`]: a `uct_iov_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Iov<'a>(pub(super) sys::uct_iov_t, PhantomData<&'a [u8]>);

impl<'a> Iov<'a> {
    /// Memory that is not registered, for `am_short_iov`.
    #[inline]
    pub fn unregistered(bytes: &'a [u8]) -> Self {
        Self::new(bytes.as_ptr().cast_mut(), bytes.len(), ptr::null_mut())
    }

    #[inline]
    fn new(start: *mut u8, length: usize, memh: sys::uct_mem_h) -> Self {
        Self(sys::uct_iov_t { buffer: start.cast(), length, memh, stride: 0, count: 1 }, PhantomData)
    }
}

/// An unpacked remote key.
pub struct Rkey {
    component: sys::uct_component_h,
    bundle: sys::uct_rkey_bundle,
}

impl Md {
    /// Registers a buffer for local and remote reads and writes.
    pub fn register(&self, buffer: &Buffer) -> Result<Region> {
        self.register_with(buffer, sys::UCT_MD_MEM_ACCESS_RMA, None)
    }

    /// Registers a buffer with `UCT_MD_MEM_*` flags, by its address or by a dmabuf and an offset in it.
    pub fn register_with(
        &self,
        buffer: &Buffer,
        flags: u32,
        dmabuf: Option<(BorrowedFd<'_>, usize)>,
    ) -> Result<Region> {
        let (dmabuf_fd, dmabuf_offset) = dmabuf.map_or((-1, 0), |(fd, offset)| (fd.as_raw_fd(), offset));
        let params =
            sys::uct_md_mem_reg_params_t { field_mask: 0b111, flags: flags.into(), dmabuf_fd, dmabuf_offset };
        let mut memh = ptr::null_mut();
        // SAFETY: the region keeps the buffer mapped while it is registered.
        unsafe {
            api().uct_md_mem_reg_v2(self.raw(), buffer.as_ptr().cast(), buffer.size(), &params, &mut memh)
        }
        .check("uct_md_mem_reg")?;
        Ok(Region { md: self.clone(), memh, buffer: buffer.clone() })
    }

    /// Unpacks what a peer's [`Region::pack`] gave.
    pub fn unpack(&self, packed: &[u8]) -> Result<Rkey> {
        if packed.len() < self.attr().rkey_packed_size {
            Status::INVALID_PARAM.check("uct_rkey_unpack")?;
        }
        let (component, mut bundle) = (self.component().raw, sys::uct_rkey_bundle::default());
        // SAFETY: the packed key is long enough.
        unsafe { api().uct_rkey_unpack(component, packed.as_ptr().cast(), &mut bundle) }
            .check("uct_rkey_unpack")?;
        Ok(Rkey { component, bundle })
    }
}

impl Region {
    /// UCX's handle.
    pub fn raw(&self) -> sys::uct_mem_h {
        self.memh
    }

    /// The memory.
    #[inline]
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// A range, for a zero-copy operation.
    #[inline]
    pub fn iov(&self, range: Range<usize>) -> Iov<'_> {
        let span = self.buffer.span(range);
        Iov::new(span.start, span.len, self.memh)
    }

    /// The remote key, packed for a peer.
    pub fn pack(&self) -> Result<Vec<u8>> {
        self.pack_with(0)
    }

    /// The remote key, packed so that [`Region::invalidate`] may revoke it.
    pub fn pack_revocable(&self) -> Result<Vec<u8>> {
        self.pack_with(1)
    }

    fn pack_with(&self, flags: u32) -> Result<Vec<u8>> {
        let params = sys::uct_md_mkey_pack_params_t { field_mask: 1, flags };
        let mut packed = vec![0u8; self.md.attr().rkey_packed_size];
        let (start, size) = (self.buffer.as_ptr().cast(), self.buffer.size());
        // SAFETY: the output has the size that the domain asks for.
        unsafe {
            api().uct_md_mkey_pack_v2(
                self.md.raw(),
                self.memh,
                start,
                size,
                &params,
                packed.as_mut_ptr().cast(),
            )
        }
        .check("uct_md_mkey_pack")?;
        Ok(packed)
    }

    /// Deregisters the region and revokes its remote key. On an error the handle stays.
    pub fn invalidate(&mut self, done: &Completion) -> Status {
        done.expect_one(|comp| self.deregister(comp))
    }

    fn deregister(&mut self, comp: *mut sys::uct_completion_t) -> Status {
        let (field_mask, flags) = if comp.is_null() { (1, 0) } else { (0b111, 1) };
        let params = sys::uct_md_mem_dereg_params_t { field_mask, flags, memh: self.memh, comp };
        // SAFETY: the handle is forgotten once it is released.
        let status = unsafe { api().uct_md_mem_dereg_v2(self.md.raw(), &params) };
        if !status.is_error() {
            self.memh = ptr::null_mut();
        }
        status
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.memh.is_null() {
            self.deregister(ptr::null_mut());
        }
    }
}

impl Rkey {
    /// The value that operations take.
    #[inline]
    pub fn raw(&self) -> sys::uct_rkey_t {
        self.bundle.rkey
    }
}

impl Drop for Rkey {
    fn drop(&mut self) {
        // SAFETY: released once, to the component that unpacked it.
        unsafe { api().uct_rkey_release(self.component, &self.bundle) };
    }
}
