//! Catches each doorbell write.
//!
//! A trapped doorbell is mapped past the end of the memfd, so a store to it raises `SIGBUS`. The
//! handler decodes the store, performs it on the real word and steps over it. The doorbell's offset
//! in its page tells which one it is.

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, AtomicU32, Ordering::*},
    },
};

use efa_fabric::wire::{Alarm, Rings, control};
use efa_io::cq::DOORBELL_ARM;
use rustix::io::Errno;

const TRAPS: usize = 1024;
/// An offset that the memfd never reaches.
const BEYOND_THE_END: u64 = 1 << 46;

struct Target {
    /// The control page of the doorbell's queue.
    control: AtomicPtr<AtomicU32>,
    /// The real word of a send doorbell; null for a completion queue's.
    send_doorbell: AtomicPtr<AtomicU32>,
    alarm: AtomicPtr<Alarm>,
}

static TARGETS: [Target; TRAPS] = [const {
    Target {
        control: AtomicPtr::new(ptr::null_mut()),
        send_doorbell: AtomicPtr::new(ptr::null_mut()),
        alarm: AtomicPtr::new(ptr::null_mut()),
    }
}; TRAPS];
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// One trapped doorbell.
pub struct Trap(usize);

impl Trap {
    /// The owner drops the trap no later than `rings`. The caller holds the driver's lock.
    pub fn set(
        rings: &Rings,
        send_doorbell: Option<&AtomicU32>,
        alarm: &'static Alarm,
    ) -> Result<Self, Errno> {
        PREVIOUS.get_or_init(install);
        let index =
            TARGETS.iter().position(|target| target.control.load(Relaxed).is_null()).ok_or(Errno::NOMEM)?;
        TARGETS[index]
            .send_doorbell
            .store(send_doorbell.map_or(ptr::null(), ptr::from_ref).cast_mut(), Relaxed);
        TARGETS[index].alarm.store(ptr::from_ref(alarm).cast_mut(), Relaxed);
        TARGETS[index].control.store(rings.word(0).as_ptr().cast(), Release);
        Ok(Self(index))
    }

    /// The offset in the memfd that the library has to write to.
    pub fn offset(&self) -> u64 {
        BEYOND_THE_END + 4 * self.0 as u64
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        TARGETS[self.0].control.store(ptr::null_mut(), Release);
    }
}

fn install() -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the form that `SA_SIGINFO` asks for.
    unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes valid arguments, and a set target points to a live control page and alarm.
    unsafe {
        let target = &TARGETS[(*info).si_addr() as usize / 4 % TRAPS];
        let page = target.control.load(Acquire);
        let ours = (*info).si_code == libc::BUS_ADRERR && !page.is_null();
        let Some(value) =
            ours.then(|| skip_store(&mut (*context.cast::<libc::ucontext_t>()).uc_mcontext)).flatten()
        else {
            // The fault repeats, and then goes where it would have gone.
            libc::sigaction(signal, PREVIOUS.get().unwrap_or(&mem::zeroed()), ptr::null_mut());
            if (*info).si_code <= 0 {
                libc::raise(signal);
            }
            return;
        };
        let word = |offset: usize| &*page.byte_add(offset);
        if let Some(doorbell) = target.send_doorbell.load(Relaxed).as_ref() {
            word(control::SQ_RINGS).fetch_add(1, Relaxed);
            word(control::SQ_LARGEST_STEP)
                .fetch_max(value.wrapping_sub(doorbell.load(Relaxed)) & 0xffff, Relaxed);
            doorbell.store(value, Release);
        } else {
            word(control::CQ_DOORBELL).store(value, SeqCst);
            if value & DOORBELL_ARM == 0 {
                return;
            }
            word(control::LAST_ARM).store(value, SeqCst);
        }
        (*target.alarm.load(Relaxed)).ring();
    }
}

/// Steps over a `mov` of 32 bits to memory, and returns its value.
///
/// # Safety
/// `context` is that of a fault on a data access.
#[cfg(target_arch = "x86_64")]
unsafe fn skip_store(context: &mut libc::mcontext_t) -> Option<u32> {
    use libc::*;
    const REGISTERS: [c_int; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9, REG_R10,
        REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    let code = context.gregs[REG_RIP as usize] as *const u8;
    // SAFETY: only bytes of the instruction that faulted are read.
    let byte = |index: usize| unsafe { *code.add(index) };
    let rex = if byte(0) & 0xf8 == 0x40 { byte(0) } else { 0 };
    let opcode_at = usize::from(rex != 0);
    let (opcode, modrm) = (byte(opcode_at), byte(opcode_at + 1));
    let has_index = modrm & 7 == 4;
    let base = if has_index { byte(opcode_at + 2) } else { modrm } & 7;
    let displacement = match modrm >> 6 {
        0 if base != 5 => 0,
        1 => 1,
        _ => 4,
    };
    let end = opcode_at + 2 + usize::from(has_index) + displacement;
    let (value, length) = match opcode {
        0x89 => (context.gregs[REGISTERS[usize::from(modrm >> 3 & 7 | (rex & 4) << 1)] as usize] as u32, end),
        0xc7 => (u32::from_le_bytes([0, 1, 2, 3].map(|index| byte(end + index))), end + 4),
        _ => return None,
    };
    context.gregs[REG_RIP as usize] += length as i64;
    Some(value)
}

/// Steps over a `str`, `stur` or `stlr` of 32 bits without writeback, and returns its value.
///
/// # Safety
/// `context` is that of a fault on a data access.
#[cfg(target_arch = "aarch64")]
unsafe fn skip_store(context: &mut libc::mcontext_t) -> Option<u32> {
    const FORMS: [(u32, u32); 4] = [
        (0xffc0_0000, 0xb900_0000),
        (0xffe0_0c00, 0xb800_0000),
        (0xffe0_0c00, 0xb820_0800),
        (0xffff_fc00, 0x889f_fc00),
    ];
    // SAFETY: this is the instruction that faulted.
    let instruction = unsafe { *(context.pc as *const u32) };
    FORMS.iter().find(|(mask, bits)| instruction & mask == *bits)?;
    context.pc += 4;
    // Register 31 reads as zero.
    Some(context.regs.get(instruction as usize & 31).map_or(0, |&value| value as u32))
}
