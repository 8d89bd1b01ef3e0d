//! Contexts and mapped memory.

use crate::library::{Release, api};
use crate::{Buffer, Result, Span, load, sys};
use std::{ffi::CString, ops::Range, ptr, rc::Rc, slice};

/// A UCP context, shared by its clones.
#[derive(Clone)]
pub struct Context {
    raw: sys::ucp_context_h,
    _release: Rc<Release>,
}

impl Context {
    /// A context with `UCP_FEATURE_*` features. The settings override the environment, and are named
    /// without `UCX_`: `("TLS", "srd")`.
    pub fn new(features: u32, settings: &[(&str, &str)]) -> Result<Self> {
        let api = load()?;
        let field_mask = sys::UCP_PARAM_FIELD_FEATURES.into();
        let params = sys::ucp_params { field_mask, features: features.into(), ..Default::default() };
        let (major, minor, _) = crate::version()?;
        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the configuration lives across the call, and the context is cleaned up once.
        let release = unsafe {
            api.ucp_config_read(ptr::null(), ptr::null(), &mut config).check("ucp_config_read")?;
            let _config = Release::new(move || api.ucp_config_release(config));
            for &(name, value) in settings {
                let (name, value) = (CString::new(name)?, CString::new(value)?);
                api.ucp_config_modify(config, name.as_ptr(), value.as_ptr()).check("ucp_config_modify")?;
            }
            api.ucp_init_version(major, minor, &params, config, &mut raw).check("ucp_init")?;
            Release::new(move || api.ucp_cleanup(raw))
        };
        Ok(Self { raw, _release: Rc::new(release) })
    }

    /// UCX's handle.
    pub fn raw(&self) -> sys::ucp_context_h {
        self.raw
    }

    /// Has UCP allocate memory, which peers on this host can then map.
    pub fn allocate(&self, length: usize) -> Result<Allocation> {
        let field_mask = (sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH | sys::UCP_MEM_MAP_PARAM_FIELD_FLAGS).into();
        let params = sys::ucp_mem_map_params {
            field_mask,
            length,
            flags: sys::UCP_MEM_MAP_ALLOCATE,
            ..Default::default()
        };
        let mut attr =
            sys::ucp_mem_attr { field_mask: sys::UCP_MEM_ATTR_FIELD_ADDRESS.into(), ..Default::default() };
        let mut raw = ptr::null_mut();
        // SAFETY: the parameters name no memory of ours, and the handle is the one just made.
        unsafe {
            api().ucp_mem_map(self.raw, &params, &mut raw).check("ucp_mem_map")?;
            let handle = Handle { raw, context: self.clone() };
            api().ucp_mem_query(raw, &mut attr).check("ucp_mem_query")?;
            Ok(Allocation { address: attr.address as u64, packed_key: handle.pack()?, _handle: handle })
        }
    }

    /// Registers a buffer with every memory domain that takes it.
    pub fn map(&self, buffer: &Buffer) -> Result<Memory> {
        let params = sys::ucp_mem_map_params {
            field_mask: (sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH).into(),
            address: buffer.as_ptr().cast(),
            length: buffer.size(),
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the result keeps the buffer mapped.
        unsafe { api().ucp_mem_map(self.raw, &params, &mut raw) }.check("ucp_mem_map")?;
        Ok(Memory { handle: Handle { raw, context: self.clone() }, buffer: buffer.clone() })
    }
}

/// A mapped [`Buffer`]. Drop it only when no request uses it.
pub struct Memory {
    handle: Handle,
    buffer: Buffer,
}

impl Memory {
    /// UCX's handle.
    pub fn raw(&self) -> sys::ucp_mem_h {
        self.handle.raw
    }

    /// The memory.
    #[inline]
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// A range that carries this registration, so that UCP does not look one up.
    #[inline]
    pub fn span(&self, range: Range<usize>) -> Span<'_> {
        Span { memh: self.handle.raw, ..self.buffer.span(range) }
    }

    /// The remote key, packed for a peer.
    pub fn pack(&self) -> Result<Vec<u8>> {
        self.handle.pack()
    }
}

/// Memory that UCP has allocated, for peers to read and write.
pub struct Allocation {
    /// Its first byte.
    pub address: u64,
    /// Its remote key, packed for a peer.
    pub packed_key: Vec<u8>,
    _handle: Handle,
}

struct Handle {
    raw: sys::ucp_mem_h,
    context: Context,
}

impl Handle {
    fn pack(&self) -> Result<Vec<u8>> {
        let (mut start, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the packed bytes are copied before they are released.
        unsafe {
            api().ucp_rkey_pack(self.context.raw, self.raw, &mut start, &mut len).check("ucp_rkey_pack")?;
            let packed = slice::from_raw_parts(start.cast::<u8>(), len).to_vec();
            api().ucp_rkey_buffer_release(start);
            Ok(packed)
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: unmapped once, while its context lives.
        unsafe { api().ucp_mem_unmap(self.context.raw, self.raw) };
    }
}
