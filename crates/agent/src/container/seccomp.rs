//! The system calls that a container may not make.
//!
//! The kernel takes a while to load a long filter. So the launcher loads one that all its jobs
//! inherit, and a container adds only the few calls that its own set-up needed.

use std::collections::BTreeMap;
use std::io;

use libc::sock_filter;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::failure::{Result, Step};
use crate::protocol::Owners;

type Rules = BTreeMap<i64, Vec<SeccompRule>>;
type Built<T> = std::result::Result<T, BackendError>;

/// Calls that change the machine, reach state that no namespace divides, or open a large part of
/// the kernel to attack.
const DENIED: &[i64] = &[
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_clock_settime,
    libc::SYS_delete_module,
    libc::SYS_fanotify_init,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_setup,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_ioperm,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_iopl,
    libc::SYS_kexec_file_load,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_migrate_pages,
    libc::SYS_move_pages,
    libc::SYS_open_by_handle_at,
    libc::SYS_perf_event_open,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_settimeofday,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_uselib,
    libc::SYS_userfaultfd,
    libc::SYS_vhangup,
];

/// Denied too, once a container is set up.
const SET_UP: &[i64] = &[
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_tree,
    libc::SYS_pivot_root,
    libc::SYS_setns,
    libc::SYS_umount2,
];

/// With one id mapped these could only fail, and package managers would give up.
const PRETENDED: &[i64] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setfsgid,
    libc::SYS_setfsuid,
    libc::SYS_setgid,
    libc::SYS_setgroups,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setresuid,
    libc::SYS_setreuid,
    libc::SYS_setuid,
];

/// `removexattrat`, of Linux 6.13. Later calls, and x32's numbering of all calls, would slip past a
/// list of denials, so they do not exist here.
const LAST_REVIEWED: u32 = 466;

pub fn confine_launcher() -> Result<()> {
    let denials = launcher_denials().and_then(|rules| compile(rules, libc::EPERM));
    load(denials.map(|denials| [&hide_unreviewed()[..], &denials].concat()))
}

pub fn confine_container(owners: Owners) -> Result<()> {
    load(container_denials().and_then(|rules| compile(rules, libc::EPERM)))?;
    if owners == Owners::Pretended {
        load(compile(unconditional(PRETENDED), 0))?;
    }
    Ok(())
}

fn load(program: Built<Vec<sock_filter>>) -> Result<()> {
    let program = program.map_err(io::Error::other);
    let loaded = program.and_then(|program| sandlot_sys::load_seccomp_filter(&program));
    loaded.step("loading the seccomp filter")
}

fn launcher_denials() -> Built<Rules> {
    let first_is = |value| SeccompRule::new(vec![first_argument(SeccompCmpOp::Eq, value)?]);
    let sets_limit_of_init = SeccompRule::new(vec![
        first_argument(SeccompCmpOp::Eq, 1)?,
        SeccompCondition::new(2, SeccompCmpArgLen::Qword, SeccompCmpOp::Ne, 0)?,
    ])?;

    let mut rules = unconditional(DENIED);
    rules.insert(libc::SYS_prlimit64, vec![sets_limit_of_init]);
    // A virtual machine's sockets ignore network namespaces.
    let families = vec![first_is(libc::AF_VSOCK)?, first_is(libc::AF_ALG)?];
    rules.insert(libc::SYS_socket, families);
    Ok(rules)
}

fn container_denials() -> Built<Rules> {
    let has_new_user = SeccompCmpOp::MaskedEq(libc::CLONE_NEWUSER as u64);
    let new_user = SeccompRule::new(vec![first_argument(has_new_user, libc::CLONE_NEWUSER)?])?;

    let mut rules = unconditional(SET_UP);
    rules.insert(libc::SYS_clone, vec![new_user.clone()]);
    rules.insert(libc::SYS_unshare, vec![new_user]);
    Ok(rules)
}

fn first_argument(test: SeccompCmpOp, value: i32) -> Built<SeccompCondition> {
    SeccompCondition::new(0, SeccompCmpArgLen::Dword, test, value as u64)
}

fn unconditional(calls: &[i64]) -> Rules {
    calls.iter().map(|&call| (call, Vec::new())).collect()
}

/// The start of a program, which gives `ENOSYS` for calls past [`LAST_REVIEWED`].
fn hide_unreviewed() -> [sock_filter; 3] {
    let missing = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
    [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGT, 0, 1, LAST_REVIEWED),
        instruction(libc::BPF_RET, 0, 0, missing),
    ]
}

/// A program under which the calls that match `rules` return `errno`.
fn compile(rules: Rules, errno: i32) -> Built<Vec<sock_filter>> {
    let action = SeccompAction::Errno(errno as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, architecture)?;
    let steps = BpfProgram::try_from(filter)?.into_iter();
    let steps = steps.map(|step| instruction(step.code.into(), step.jt, step.jf, step.k));
    Ok(steps.collect())
}

fn instruction(code: u32, jt: u8, jf: u8, k: u32) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt, jf, k }
}
