//! Keeps other processes of the workers' user out of the workers' memory and descriptors.
//!
//! The kernel does that for a process that has changed its user, until nginx undoes it with
//! `prctl(PR_SET_DUMPABLE, 1)`. Resetting the flag afterwards would leave a window in each new worker,
//! and would miss the cache manager, which runs no Lua. So a seccomp filter makes that call a no-op.

use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_ulong, seccomp_data, sock_filter};

const DISABLE: c_ulong = 0;
const ENABLE: c_ulong = 1;

fn set_dumpable(value: c_ulong) {
    // SAFETY: the option takes one integer.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, value) };
}

pub fn disable_dumping() {
    set_dumpable(DISABLE);
}

/// Without the filter this leaves the process dumpable, as nginx's master is by default.
fn is_filter_installed() -> bool {
    set_dumpable(DISABLE);
    set_dumpable(ENABLE);
    // SAFETY: the option takes no argument.
    unsafe { libc::prctl(libc::PR_GET_DUMPABLE) == 0 }
}

fn build_instruction(code: u32, operand: u32, skip_if_false: u8) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k: operand,
    }
}

/// For the master. The filter outlasts reloads and is inherited by every child.
pub fn keep_children_undumpable() -> io::Result<()> {
    if is_filter_installed() {
        return Ok(());
    }
    let load = |offset: usize| build_instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let require = |value, skip_count| build_instruction(BPF_JMP | BPF_JEQ, value, skip_count);
    let low_word = if cfg!(target_endian = "little") { 0 } else { 4 };
    let load_argument = |index: usize| load(offset_of!(seccomp_data, args) + 8 * index + low_word);
    let mut instructions = [
        load(offset_of!(seccomp_data, nr)),
        require(libc::SYS_prctl as u32, 5),
        load_argument(0),
        require(libc::PR_SET_DUMPABLE as u32, 3),
        load_argument(1),
        require(ENABLE as u32, 1),
        // With errno 0 the call succeeds without running.
        build_instruction(BPF_RET, libc::SECCOMP_RET_ERRNO, 0),
        build_instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: instructions.len() as u16,
        filter: instructions.as_mut_ptr(),
    };
    // Without this flag, older kernels would turn on slow speculation mitigations.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel copies the program.
    let install = || match unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    install().or_else(|_| {
        // Without CAP_SYS_ADMIN, as in a container, the kernel requires this first.
        // SAFETY: the option takes four integers.
        unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, ENABLE, DISABLE, DISABLE, DISABLE) };
        install()
    })
}
