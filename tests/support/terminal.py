"""A real terminal to type into."""

import shlex
from pathlib import Path

from support.daemon import unique
from support.processes import run, wait_until


class Terminal:
    """Runs a command in a private tmux server. When it ends, the screen shows `[exit CODE]`."""

    def __init__(self, command: list[object], env: dict[str, str], folder: Path):
        self._env = env
        # A server that was told to end may still hold its socket.
        self._socket = folder / unique("tmux")
        # The trap keeps the shell alive through Ctrl-C, without the command inheriting that.
        script = f'trap : INT; {shlex.join(map(str, command))}; echo "[exit $?]"; sleep 600'
        self._tmux("new-session", "-d", "-x", 120, "-y", 50, "-c", folder, "sh", "-c", script)

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_) -> None:
        print(self.screen())
        self._tmux("kill-server")

    def _tmux(self, *arguments: object) -> str:
        return run(["tmux", "-f", "/dev/null", "-S", self._socket, *arguments], env=self._env).out

    def screen(self) -> str:
        return self._tmux("capture-pane", "-p", "-J")

    def press(self, key: str) -> None:
        self._tmux("send-keys", key)

    def type(self, line: str) -> None:
        self._tmux("send-keys", "-l", line)
        self.press("Enter")

    def shows(self, text: str) -> bool:
        """Waits for the text, and fails the test if it does not come."""
        return wait_until(lambda: text in self.screen(), f"the terminal to show {text!r}")
