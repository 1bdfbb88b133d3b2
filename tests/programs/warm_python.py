"""A Python that has imported the SDK already: that takes a second, and a fork takes far less.

    warm_python.py                     serves descriptor $LISTENER, until its stdin ends
    warm_python.py SOCKET SCRIPT...    stands for `python SCRIPT...`, or `python -m MODULE...`

The program gets the second process's streams, variables and folder, and is killed if that dies.
"""

import json
import os
import select
import signal
import socket
import sys


def ask(path: str, arguments: list[str]) -> int:
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        return server.recv(1)[0]


def serve() -> list[str]:
    """Returns only in a new process that is ready to run a program, with its arguments."""
    import gc

    import modal.cli.entry_point  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(os.environ["LISTENER"])) as listener:
        while True:
            if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
                sys.exit()
            client, _ = listener.accept()
            if os.fork() == 0:
                break
            client.close()

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if program := os.fork():
        supervise(program, client)
    return take_over(client)


def supervise(program: int, client: socket.socket) -> None:
    events = select.poll()
    events.register(os.pidfd_open(program), select.POLLIN)
    events.register(client, select.POLLHUP)
    events.poll()
    os.kill(program, signal.SIGKILL)  # No effect if it was the program that ended.
    code = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    try:
        client.send(bytes([code if code >= 0 else 128 - code]))
    finally:
        os._exit(0)


def take_over(client: socket.socket) -> list[str]:
    with client, client.makefile() as request:
        for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        arguments, variables, folder = json.loads(request.readline())
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    return arguments


def run(arguments: list[str]) -> None:
    import runpy

    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(ask(sys.argv[1], sys.argv[2:]))
    run(serve())
