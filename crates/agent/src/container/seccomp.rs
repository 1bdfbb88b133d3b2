//! The system calls that a container may not make.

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
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_move_pages,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_settimeofday,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_uselib,
    libc::SYS_userfaultfd,
    libc::SYS_vhangup,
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

pub fn load(owners: Owners) -> Result<()> {
    let load = |program: Built<Vec<sock_filter>>| {
        let program = program.map_err(io::Error::other);
        let loaded = program.and_then(|program| sandlot_sys::load_seccomp_filter(&program));
        loaded.step("loading the seccomp filter")
    };
    load(denials().and_then(|rules| compile(rules, libc::EPERM)))?;
    if owners == Owners::Pretended {
        load(compile(unconditional(PRETENDED), 0))?;
    }
    Ok(())
}

fn denials() -> Built<Rules> {
    let argument = |index, test, value: i32| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value as u64)
    };
    let first_is = |value| SeccompRule::new(vec![argument(0, SeccompCmpOp::Eq, value)?]);
    let has_new_user = SeccompCmpOp::MaskedEq(libc::CLONE_NEWUSER as u64);
    let new_user = SeccompRule::new(vec![argument(0, has_new_user, libc::CLONE_NEWUSER)?])?;
    let sets_limit_of_init = SeccompRule::new(vec![
        argument(0, SeccompCmpOp::Eq, 1)?,
        SeccompCondition::new(2, SeccompCmpArgLen::Qword, SeccompCmpOp::Ne, 0)?,
    ])?;

    let mut rules = unconditional(DENIED);
    rules.insert(libc::SYS_clone, vec![new_user.clone()]);
    rules.insert(libc::SYS_unshare, vec![new_user]);
    rules.insert(libc::SYS_prlimit64, vec![sets_limit_of_init]);
    // A virtual machine's sockets ignore network namespaces.
    let families = vec![first_is(libc::AF_VSOCK)?, first_is(libc::AF_ALG)?];
    rules.insert(libc::SYS_socket, families);
    Ok(rules)
}

fn unconditional(calls: &[i64]) -> Rules {
    calls.iter().map(|&call| (call, Vec::new())).collect()
}

/// A program under which the calls that match `rules` return `errno`.
fn compile(rules: Rules, errno: i32) -> Built<Vec<sock_filter>> {
    let instruction = |code: u32, jt, jf, k| sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let missing = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
    let unreviewed = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGT, 0, 1, LAST_REVIEWED),
        instruction(libc::BPF_RET, 0, 0, missing),
    ];
    let action = SeccompAction::Errno(errno as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, architecture)?;
    let listed = BpfProgram::try_from(filter)?.into_iter();
    let listed = listed.map(|step| instruction(step.code.into(), step.jt, step.jf, step.k));
    Ok(unreviewed.into_iter().chain(listed).collect())
}
