//! Signals as a queue, with who sent them, which tokio's own signal streams do not tell.

use anyhow::Context;
use nix::libc::SI_KERNEL;
use nix::sys::signal::Signal;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tokio::sync::mpsc;

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: Signal,
    /// Ctrl-C or Ctrl-\, which the terminal sends to every process of the foreground job.
    pub from_keyboard: bool,
}

pub struct Signals(mpsc::UnboundedReceiver<Caught>);

impl Signals {
    /// Catches these signals for good. One that we were started ignoring, as under `nohup`, stays
    /// ignored, for our children too.
    pub fn catch(wanted: &[Signal]) -> anyhow::Result<Signals> {
        let ignored = ignored_mask().context("reading /proc/self/status")?;
        let numbers = wanted.iter().map(|&signal| signal as i32);
        let numbers = numbers.filter(|number| ignored & (1 << (number - 1)) == 0);
        let mut source = SignalsInfo::<WithRawSiginfo>::new(numbers).context("catching signals")?;

        let (sender, receiver) = mpsc::unbounded_channel();
        let relay = move || {
            for info in &mut source {
                let Ok(signal) = Signal::try_from(info.si_signo) else {
                    continue;
                };
                let from_keyboard =
                    info.si_code == SI_KERNEL && matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
                let _ = sender.send(Caught {
                    signal,
                    from_keyboard,
                });
            }
        };
        std::thread::Builder::new()
            .name("signals".into())
            .spawn(relay)?;
        Ok(Signals(receiver))
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Caught {
        match self.0.recv().await {
            Some(caught) => caught,
            None => std::future::pending().await,
        }
    }

    pub fn pending(&mut self) -> Option<Caught> {
        self.0.try_recv().ok()
    }
}

fn ignored_mask() -> anyhow::Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    Ok(u64::from_str_radix(
        mask.context("it has no SigIgn line")?.trim(),
        16,
    )?)
}
