//! A kernel that refuses what the one that runs the tests would grant.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Has this thread's attempts to join a fan-out group fail, as `fanout_add` does in Linux 6.12 on
/// an interface that is down.
pub fn refuse_fan_out() {
    let level = (1, SeccompCmpOp::Eq, libc::SOL_PACKET as u64);
    let option = (2, SeccompCmpOp::Eq, libc::PACKET_FANOUT as u64);
    refuse(libc::SYS_setsockopt, [level, option], libc::EINVAL);
}

/// Leaves this thread, and the programs that it starts, no huge pages, whatever the host has free.
pub fn refuse_huge_pages() {
    let huge = u64::from(libc::MFD_HUGETLB);
    refuse(libc::SYS_memfd_create, [(1, SeccompCmpOp::MaskedEq(huge), huge)], libc::ENOMEM);
}

/// Fails a system call whose `arguments`, each given by its position, all compare so.
fn refuse<const N: usize>(call: i64, arguments: [(u8, SeccompCmpOp, u64); N], errno: i32) {
    let conditions = arguments.map(|(position, comparison, value)| {
        SeccompCondition::new(position, SeccompCmpArgLen::Dword, comparison, value).unwrap()
    });
    let rules = [(call, vec![SeccompRule::new(conditions.into()).unwrap()])];
    let refusal = SeccompAction::Errno(errno as u32);
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules.into(), SeccompAction::Allow, refusal, machine).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}
