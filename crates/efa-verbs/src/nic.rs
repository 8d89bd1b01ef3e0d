//! An open device, with its regions and address handles.

use std::{ffi::CStr, io, os::fd::RawFd, rc::Rc, slice};

use crate::library::{Error, call, sys::*, verbs};

pub const PORT: u8 = 1;

/// An open device with one protection domain. Closing it frees its regions and address handles.
#[derive(Debug)]
pub struct Nic {
    pub(crate) context: *mut ibv_context,
    pub(crate) domain: *mut ibv_pd,
}

/// Registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    object: *mut ibv_mr,
    /// The key for this side's requests.
    pub lkey: u32,
    /// The key for a peer's.
    pub rkey: u32,
}

/// An address handle.
#[derive(Clone, Copy, Debug)]
pub struct Handle {
    pub(crate) object: *mut ibv_ah,
    /// What stands for it in entries and completions.
    pub number: u16,
}

impl Nic {
    /// Opens a device by its name, such as `efa_0`.
    pub fn open(name: &str) -> Result<Rc<Self>, Error> {
        let (verbs, mut count) = (verbs()?, 0);
        let absent = || Error {
            call: "ibv_open_device",
            cause: io::Error::new(io::ErrorKind::NotFound, format!("there is no device {name}")),
        };
        // SAFETY: the list has `count` devices, each with a name, and is freed after its last use.
        unsafe {
            let list = call!(ibv_get_device_list(&mut count))?;
            let device = slice::from_raw_parts(list, count as usize).iter().find(|&&device| {
                CStr::from_ptr(verbs.ibv_get_device_name(device)).to_bytes() == name.as_bytes()
            });
            let context = device.ok_or_else(absent).and_then(|&device| call!(ibv_open_device(device)));
            verbs.ibv_free_device_list(list);
            let mut nic = Self { context: context?, domain: std::ptr::null_mut() };
            nic.domain = call!(ibv_alloc_pd(nic.context))?;
            Ok(Rc::new(nic))
        }
    }

    /// Its address.
    pub fn gid(&self) -> Result<[u8; 16], Error> {
        let mut gid = ibv_gid::default();
        // SAFETY: the device is open, and any bytes are a raw GID.
        unsafe { call!(ibv_query_gid(self.context, PORT, 0, &mut gid)).map(|_| gid.raw) }
    }

    /// Its link speed in units of 100 Mb/s, where rdma-core and the driver tell it.
    pub fn speed(&self) -> Result<u64, Error> {
        let mut speed = 0;
        // SAFETY: the device is open.
        unsafe { call!(ibv_query_port_speed(self.context, PORT.into(), &mut speed)) }.map(|_| speed)
    }

    /// Creates an address handle for another device, or for this one.
    pub fn create_handle(&self, gid: [u8; 16]) -> Result<Handle, Error> {
        let mut attr = ibv_ah_attr { is_global: 1, port_num: PORT, ..Default::default() };
        attr.grh.dgid.raw = gid;
        let (mut found, size) = (efadv_ah_attr::default(), size_of::<efadv_ah_attr>() as u32);
        // SAFETY: the domain is live, and the output is passed with its size.
        unsafe {
            let object = call!(ibv_create_ah(self.domain, &mut attr))?;
            call!(efadv_query_ah(object, &mut found, size))?;
            Ok(Handle { object, number: found.ahn })
        }
    }

    /// Registers `length` bytes with the `IBV_ACCESS_` flags in `access`. With a dmabuf, which is a
    /// descriptor and an offset in it, `address` is only what requests call the first byte.
    ///
    /// # Safety
    /// The device may read and write the range for as long as it is registered.
    pub unsafe fn register(
        &self,
        address: u64,
        length: usize,
        access: u32,
        dmabuf: Option<(RawFd, u64)>,
    ) -> Result<Region, Error> {
        let (domain, access) = (self.domain, access as i32);
        // SAFETY: the domain is live, and the range is the caller's duty.
        unsafe {
            let object = match dmabuf {
                Some((fd, offset)) => call!(ibv_reg_dmabuf_mr(domain, offset, length, address, fd, access)),
                None => call!(ibv_reg_mr(domain, address as *mut _, length, access)),
            }?;
            Ok(Region { object, lkey: (*object).lkey, rkey: (*object).rkey })
        }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: every queue pair holds the device, so none is left.
        let _ = unsafe { call!(ibv_close_device(self.context)) };
    }
}

impl Region {
    /// Ends the registration.
    ///
    /// # Safety
    /// Its device is open, and no copy of this value has been deregistered.
    pub unsafe fn deregister(self) -> Result<(), Error> {
        // SAFETY: the caller's duty.
        unsafe { call!(ibv_dereg_mr(self.object)) }.map(drop)
    }
}

impl Handle {
    /// Destroys it, which aborts the requests in flight through it.
    ///
    /// # Safety
    /// Its device is open, and no copy of this value has been destroyed.
    pub unsafe fn destroy(self) -> Result<(), Error> {
        // SAFETY: the caller's duty.
        unsafe { call!(ibv_destroy_ah(self.object)) }.map(drop)
    }
}
