//! Looks at a sandbox's processes, to record why a command hangs or which one ran out of memory.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sandlot_runtime::ListedProcess;

use super::Sandbox;
use super::container::{Container, Live};
use crate::model::Outcome;
use crate::process::Process;
use crate::record::{LargeProcess, TreeEntry};

/// A kill that is due waits no longer than this for /proc.
pub(super) const BEFORE_KILL: Duration = Duration::from_millis(300);
/// Where no timeout is held up, a busy host gets longer.
pub(super) const WITHOUT_DEADLINE: Duration = Duration::from_secs(3);
const TREE_ENTRIES: usize = 30;
const LARGEST_LISTED: usize = 5;
const COMMAND_CHARACTERS: usize = 200;

/// A main process or a command, with the processes that it has now.
struct Tree {
    process: Arc<Process>,
    members: Vec<ListedProcess>,
}

/// Records the tree of one command.
pub(super) async fn note_tree(container: &Container, process: &Arc<Process>, within: Duration) {
    for tree in trees_in(container, vec![process.clone()], within).await {
        tree.note();
    }
}

/// Records the tree of each process that runs, or whose child holds its output.
pub(super) async fn note_trees(sandbox: &Sandbox, live: &Live) {
    let trees = trees(sandbox, live, BEFORE_KILL).await;
    trees.iter().for_each(Tree::note);
}

/// Records the largest processes, for a memory kill that leaves none to be seen.
pub(super) async fn note_largest(sandbox: &Sandbox, live: &Live) {
    let trees = trees(sandbox, live, WITHOUT_DEADLINE).await;
    let largest = largest(trees.iter().flat_map(Tree::sizes));
    if live.runtime.memory_kill_now().is_none() {
        sandbox.recorder.set_largest(largest);
    }
}

/// Records the trees and the largest processes, and marks the command that was killed.
pub(super) async fn note_memory_kill(sandbox: &Sandbox, live: &Live, victim: Option<&str>) {
    let trees = trees(sandbox, live, WITHOUT_DEADLINE).await;
    let (mut before, peak) =
        (sandbox.recorder).read(|it| (it.largest.clone(), it.usage.peak_memory_bytes));
    let evidence = trees.iter().map(|tree| tree.evidence(&before, victim));
    let guilty = most_suspect(&evidence.collect::<Vec<_>>()).map(|place| &trees[place]);
    trees.iter().for_each(Tree::note);

    let living: Vec<_> = trees.iter().flat_map(Tree::sizes).collect();
    before.retain(|old| !living.iter().any(|it| it.is_same_as(old)));
    if let Some(guilty) = guilty {
        guilty.process.mark_out_of_memory();
        // The killed process has given its memory back. It had what the others do not.
        let rest = peak.saturating_sub(living.iter().map(|it| it.memory_bytes).sum());
        if !living.is_empty() || before.is_empty() {
            before = vec![LargeProcess {
                pid: 0,
                command: guilty
                    .process
                    .mask()
                    .argument(victim.unwrap_or("the killed process")),
                memory_bytes: rest,
                exec: guilty.process.number,
                is_estimate: true,
            }];
        }
    }
    sandbox
        .recorder
        .set_largest(largest(living.into_iter().chain(before)));
}

async fn trees(sandbox: &Sandbox, live: &Live, within: Duration) -> Vec<Tree> {
    let sidecars = sandbox.recorder.with_sidecars(|all| all.clone());
    let sidecars = sidecars
        .iter()
        .filter_map(|it| Some((it.container().ok()?, it.main.clone())));
    let execs = sandbox.recorder.execs_where(|exec| {
        let is_running = matches!(exec.outcome(), None | Some(Outcome::Interrupted));
        exec.number.is_some() && (is_running || exec.has_held_stream())
    });
    let containers = [(live.main.clone(), sandbox.main.clone())]
        .into_iter()
        .chain(sidecars);
    let listings = containers.map(async |(container, main)| {
        let name = container.sidecar_name();
        let own = execs
            .iter()
            .filter(|exec| exec.container() == name.as_deref());
        let processes = [main].into_iter().chain(own.cloned()).collect();
        trees_in(&container, processes, within).await
    });
    join_all(listings).await.into_iter().flatten().collect()
}

async fn trees_in(
    container: &Container,
    processes: Vec<Arc<Process>>,
    within: Duration,
) -> Vec<Tree> {
    let Ok(Some(listed)) = tokio::time::timeout(within, container.runtime.processes()).await else {
        return Vec::new();
    };
    let tree = |process: Arc<Process>| {
        let (pid, pipes) = process.identity()?;
        // One that has lost its parent is still in the command's session, or has its output.
        let is_own = |root: &ListedProcess| {
            root.session == pid || root.writes_to.iter().any(|it| pipes.contains(it))
        };
        let families = listed.chunk_by(|_, next| next.depth > 0);
        let members = families
            .filter(|family| is_own(&family[0]))
            .flatten()
            .cloned()
            .collect();
        Some(Tree { process, members })
    };
    processes.into_iter().filter_map(tree).collect()
}

/// How much speaks for a command as the one that the kernel killed. The first field weighs most.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Evidence {
    has_lost_its_own: bool,
    /// What its processes that have gone had when they were last seen.
    vanished_bytes: u64,
    names_the_victim: bool,
    /// A shell that has waited for a large child has inherited its count.
    child_faults: u64,
}

/// `None` if the evidence does not tell them apart.
fn most_suspect(evidence: &[Evidence]) -> Option<usize> {
    let most = evidence.iter().max()?;
    let mut places = (0..evidence.len()).filter(|place| evidence[*place] == *most);
    places.next().filter(|_| places.next().is_none())
}

impl Tree {
    fn command(&self, member: &ListedProcess) -> String {
        let (mask, mut line) = (self.process.mask(), member.argv.join(" "));
        if line.len() > COMMAND_CHARACTERS {
            // The listing may have cut it off within a secret.
            line.truncate(
                line.floor_char_boundary(line.len() - mask.unfinished_secret(line.as_bytes())),
            );
        }
        // A shell has put the values of variables into its children's arguments.
        let line = mask.end_of_output(&line, usize::MAX);
        line.chars().take(COMMAND_CHARACTERS).collect()
    }

    fn note(&self) {
        let entries = self
            .members
            .iter()
            .take(TREE_ENTRIES)
            .map(|member| TreeEntry {
                pid: member.pid,
                depth: member.depth,
                command: self.command(member),
                waiting: member.waiting.clone(),
            });
        self.process.set_tree(entries.collect());
    }

    fn sizes(&self) -> impl Iterator<Item = LargeProcess> {
        let living = self.members.iter().filter(|member| !member.is_dying);
        living.map(|member| LargeProcess {
            pid: member.pid,
            command: self.command(member),
            memory_bytes: member.memory_bytes,
            exec: self.process.number,
            is_estimate: false,
        })
    }

    fn evidence(&self, before: &[LargeProcess], victim: Option<&str>) -> Evidence {
        let living: HashSet<_> = self.sizes().map(|it| it.pid).collect();
        let own = before.iter().filter(|it| it.exec == self.process.number);
        let has_exited = self
            .process
            .outcome()
            .is_some_and(|it| it != Outcome::Interrupted);
        let is_gone = !has_exited
            && self
                .process
                .identity()
                .is_some_and(|(pid, _)| !living.contains(&pid));
        Evidence {
            has_lost_its_own: is_gone || living.len() < self.members.len(),
            vanished_bytes: own
                .filter(|it| !living.contains(&it.pid))
                .map(|it| it.memory_bytes)
                .sum(),
            names_the_victim: victim.is_some_and(|name| self.process.mentions(name)),
            child_faults: self.members.iter().map(|it| it.child_faults).sum(),
        }
    }
}

fn largest(all: impl Iterator<Item = LargeProcess>) -> Vec<LargeProcess> {
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|it| std::cmp::Reverse(it.memory_bytes));
    all.truncate(LARGEST_LISTED);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_outweighs_other_evidence_and_a_tie_blames_nobody() {
        let nothing = Evidence::default();
        let busy = Evidence {
            child_faults: 1 << 30,
            ..nothing
        };
        let lost = Evidence {
            has_lost_its_own: true,
            ..nothing
        };
        assert_eq!(most_suspect(&[nothing, busy, lost]), Some(2));
        assert_eq!(most_suspect(&[nothing, busy]), Some(1));
        assert_eq!(most_suspect(&[nothing]), Some(0));
        assert_eq!(most_suspect(&[lost, busy, lost]), None);
    }
}
