//! The system calls that a container may not make.
//!
//! The kernel takes a while to load a long filter. So the launcher loads one that all its jobs
//! inherit, and a container adds only the few calls that its own set-up needed.

use std::collections::BTreeMap;
use std::io;

use libc::sock_filter;
use sandlot_sys::{SeccompListener, load_seccomp_filter};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::ID_COUNT;
use crate::failure::{Result, Step};
use crate::protocol::{Confinement, Owners};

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

/// Denied calls that runc and `mount` do without only if the kernel seems to lack them. Where
/// nesting is allowed they give `ENOSYS`, since the error of the later filter wins.
const HIDDEN: &[i64] = &[
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_keyctl,
];

/// Each with the place of its user id among the arguments. The group id comes next.
const CHOWNS: &[(i64, u32)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, 1),
    (libc::SYS_fchown, 1),
    (libc::SYS_fchownat, 2),
];

/// With one id mapped these could only fail, and package managers would give up.
const CHANGES_OF_USER: &[i64] = &[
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

const SUCCEED: u32 = libc::SECCOMP_RET_ERRNO;
const MISSING: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;

pub fn confine_launcher() -> Result<()> {
    let load = || {
        let denials = deny(launcher_denials())?;
        load_seccomp_filter(&[&hide_unreviewed()[..], &denials].concat())
    };
    load().step("loading the seccomp filter")
}

/// Returns the listener for the `intercepted` calls. A process can have only one, so there is
/// none where sandlot itself runs under a listener.
pub fn confine_container(
    confinement: Confinement,
    intercepted: &[i64],
) -> Result<Option<SeccompListener>> {
    let load = || {
        let rest = match confinement.may_nest {
            true => [answer(HIDDEN.iter().copied(), MISSING), allow_rest()].concat(),
            false => deny(container_denials())?,
        };
        let program = [pretend(confinement.owners), rest].concat();
        let notify = answer(intercepted.iter().copied(), libc::SECCOMP_RET_USER_NOTIF);
        match SeccompListener::load(&[&notify[..], &program].concat()) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                load_seccomp_filter(&program).map(|()| None)
            }
            loaded => loaded.map(Some),
        }
    };
    load().step("loading the seccomp filter")
}

/// runsc sets mounts up, and then loads a far stricter filter of its own.
pub fn confine_runsc(owners: Owners) -> Result<()> {
    let loaded = load_seccomp_filter(&[pretend(owners), allow_rest()].concat());
    loaded.step("loading the seccomp filter")
}

fn allow_rest() -> Vec<sock_filter> {
    vec![instruction(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW)]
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
    [
        instruction(LOAD, 0, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGT, 0, 1, LAST_REVIEWED),
        instruction(libc::BPF_RET, 0, 0, MISSING),
    ]
}

/// The start of a program, which returns `action` for `calls`.
fn answer(calls: impl Iterator<Item = i64>, action: u32) -> Vec<sock_filter> {
    let mut program = vec![instruction(LOAD, 0, 0, 0)];
    for call in calls {
        program.push(instruction(
            libc::BPF_JMP | libc::BPF_JEQ,
            0,
            1,
            call as u32,
        ));
        program.push(instruction(libc::BPF_RET, 0, 0, action));
    }
    program
}

/// The start of a program, under which a change to an id that is not mapped succeeds and does
/// nothing. Archives have such owners, and `tar` would fail on them.
fn pretend(owners: Owners) -> Vec<sock_filter> {
    if owners == Owners::Pretended {
        let chowns = CHOWNS.iter().map(|&(call, _)| call);
        return answer(chowns.chain(CHANGES_OF_USER.iter().copied()), SUCCEED);
    }
    // The low half of an argument. Adding 1 turns -1, which leaves an owner as it is, into 0.
    let load_id = |place: u32| instruction(LOAD, 0, 0, 16 + 8 * place);
    let add_one = instruction(libc::BPF_ALU | libc::BPF_ADD, 0, 0, 1);
    let if_unmapped = |skip| instruction(libc::BPF_JMP | libc::BPF_JGT, skip, 0, ID_COUNT);
    let mut program = vec![instruction(LOAD, 0, 0, 0)];
    for &(call, user) in CHOWNS {
        program.extend([
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 0, 8, call as u32),
            load_id(user),
            add_one,
            if_unmapped(4),
            load_id(user + 1),
            add_one,
            if_unmapped(1),
            instruction(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
            instruction(libc::BPF_RET, 0, 0, SUCCEED),
        ]);
    }
    program
}

/// A program under which the calls that match `rules` give `EPERM`.
fn deny(rules: Built<Rules>) -> io::Result<Vec<sock_filter>> {
    let compile = || {
        let action = SeccompAction::Errno(libc::EPERM as u32);
        let architecture = std::env::consts::ARCH.try_into()?;
        let filter = SeccompFilter::new(rules?, SeccompAction::Allow, action, architecture)?;
        BpfProgram::try_from(filter)
    };
    let steps = compile().map_err(io::Error::other)?.into_iter();
    let steps = steps.map(|step| instruction(step.code.into(), step.jt, step.jf, step.k));
    Ok(steps.collect())
}

fn instruction(code: u32, jt: u8, jf: u8, k: u32) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt, jf, k }
}
