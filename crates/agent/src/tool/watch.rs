//! Reporting changes, one JSON line each, until the timeout or the end of standard input.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags as On, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use serde_json::json;

use super::error::{Error, Kind, Result};
use super::print_line;

const CHANGES: [(On, &str); 5] = [
    (On::IN_CREATE, "Create"),
    (On::IN_MODIFY.union(On::IN_ATTRIB), "Modify"),
    (On::IN_DELETE.union(On::IN_DELETE_SELF), "Remove"),
    (On::IN_MOVED_FROM.union(On::IN_MOVE_SELF), "RenameFrom"),
    (On::IN_MOVED_TO, "RenameTo"),
];
const ACCESS: On = On::IN_OPEN.union(On::IN_CLOSE_WRITE);
/// The kernel queues the two halves of a rename one after the other, but not at once.
const SECOND_HALF: Duration = Duration::from_millis(20);

struct Watcher {
    inotify: Inotify,
    root: PathBuf,
    recursive: bool,
    filter: Option<Vec<String>>,
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// The first half of a rename: its cookie and its path.
    moved: Option<(u32, PathBuf)>,
}

pub fn run(
    path: &Path,
    recursive: bool,
    filter: Option<Vec<String>>,
    timeout: Option<f64>,
) -> Result<()> {
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut watcher = Watcher {
        inotify: Inotify::init(InitFlags::IN_CLOEXEC).map_err(explain)?,
        root: path.canonicalize()?,
        recursive,
        filter,
        folders: HashMap::new(),
        moved: None,
    };
    watcher.add(watcher.root.clone(), false)?;

    let stdin = io::stdin();
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return watcher.settle_rename();
        }
        let pause = watcher.moved.as_ref().map(|_| SECOND_HALF).or(left);
        let pause = pause.map(|pause| pause.max(Duration::from_millis(1)).try_into());
        let pause = pause.map_or(PollTimeout::NONE, |fits| fits.unwrap_or(PollTimeout::MAX));
        let sources = [watcher.inotify.as_fd(), stdin.as_fd()];
        let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
        poll(&mut sources, pause)?;
        let [changed, input] = sources.map(|source| source.any().unwrap_or(true));
        if changed {
            let events = watcher.inotify.read_events()?;
            (events.into_iter()).try_for_each(|event| watcher.handle(event))?;
        } else {
            watcher.settle_rename()?;
        }
        if input && stdin.lock().read(&mut [0; 8192])? == 0 {
            return watcher.settle_rename();
        }
    }
}

impl Watcher {
    /// Watches `top`, and all folders beneath it if asked to. What a `new` folder already holds was
    /// made before we could see it, and is reported now.
    fn add(&mut self, top: PathBuf, new: bool) -> Result<()> {
        let changes = CHANGES.iter().fold(On::empty(), |all, (on, _)| all | *on);
        let access = if self.wants("Access") {
            ACCESS
        } else {
            On::empty()
        };
        let mut pending = vec![top];
        while let Some(path) = pending.pop() {
            match (self.inotify).add_watch(&path, changes | access | On::IN_DONT_FOLLOW) {
                Ok(watch) => drop(self.folders.insert(watch, path.clone())),
                // It has gone again, or is out of reach.
                Err(errno) if path != self.root && errno != Errno::ENOSPC => continue,
                Err(errno) => return Err(explain(errno)),
            }
            let entries = self.recursive.then(|| path.read_dir().ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                if new {
                    self.report("Create", &[&entry.path()])?;
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(entry.path());
                }
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: InotifyEvent) -> Result<()> {
        let is = |flags| event.mask.intersects(flags);
        let same_rename = |(cookie, _): &mut _| is(On::IN_MOVED_TO) && *cookie == event.cookie;
        let source = self.moved.take_if(same_rename);
        self.settle_rename()?;
        if is(On::IN_Q_OVERFLOW) {
            return self.report("Unknown", &[&self.root]);
        }
        if is(On::IN_IGNORED) {
            self.folders.remove(&event.wd);
        }
        let path = match (self.folders.get(&event.wd), &event.name) {
            (Some(folder), Some(name)) => folder.join(name),
            (Some(own), None) if *own == self.root => own.clone(),
            // What happens to an inner folder itself, its parent's watch reports.
            _ => return Ok(()),
        };

        if is(On::IN_MOVED_FROM) {
            self.moved = Some((event.cookie, path));
            return Ok(());
        } else if let Some((_, source)) = source {
            self.report("Rename", &[&source, &path])?;
        } else if let Some((_, name)) = CHANGES.iter().find(|(on, _)| is(*on)) {
            self.report(name, &[&path])?;
        } else if is(ACCESS) && !is(On::IN_ISDIR) {
            // Folders are left out, as we open them ourselves.
            self.report("Access", &[&path])?;
        }
        if self.recursive && is(On::IN_ISDIR) && is(On::IN_CREATE | On::IN_MOVED_TO) {
            self.add(path, is(On::IN_CREATE))?;
        } else if is(On::IN_DELETE_SELF) {
            // A watched file that was replaced is followed under its name.
            let _ = self.add(path, false);
        }
        Ok(())
    }

    /// Reports a rename whose second half has not come: it led out of what we watch.
    fn settle_rename(&mut self) -> Result<()> {
        let Some((_, source)) = self.moved.take() else {
            return Ok(());
        };
        for (watch, _) in self.folders.extract_if(|_, path| path.starts_with(&source)) {
            let _ = self.inotify.rm_watch(watch);
        }
        self.report("RenameFrom", &[&source])
    }

    fn wants(&self, kind: &str) -> bool {
        (self.filter.as_ref()).is_none_or(|wanted| wanted.iter().any(|name| name == kind))
    }

    fn report(&self, kind: &str, paths: &[&Path]) -> Result<()> {
        if !self.wants(kind) {
            return Ok(());
        }
        let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
        print_line(io::stdout(), &json!({"event_type": kind, "paths": paths}))
    }
}

fn explain(errno: Errno) -> Error {
    let setting = match errno {
        Errno::ENOSPC => "max_user_watches",
        Errno::EMFILE => "max_user_instances",
        _ => return errno.into(),
    };
    let message = format!("too much is being watched: raise the host's fs.inotify.{setting}");
    Error::new(Kind::Other, message)
}
