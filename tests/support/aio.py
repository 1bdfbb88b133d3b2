"""Lets a test that is written for the blocking SDK run on its `.aio` interface."""

import asyncio
import dataclasses
import enum
import inspect


class ThroughAio:
    """Stands for an SDK object. Each call goes to the method's `.aio` twin, on an event loop."""

    def __init__(self, target, runner: asyncio.Runner):
        self._target = target
        self._runner = runner

    def __getattr__(self, name: str):
        return self._wrap(getattr(self._target, name))

    def __call__(self, *arguments, **options):
        method = getattr(self._target, "aio", self._target)
        result = method(*_unwrap(arguments), **_unwrap(options))
        return self._wrap(self._await(result) if inspect.isawaitable(result) else result)

    def __iter__(self):
        items = aiter(self._target)
        while (item := self._await(anext(items, None))) is not None:
            yield self._wrap(item)

    def _await(self, awaitable):
        async def wait():
            return await awaitable

        return self._runner.run(wait())

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        if dataclasses.is_dataclass(value) or isinstance(value, enum.Enum):
            return value
        is_handle = type(value).__module__.startswith("modal")
        if is_handle or callable(value) or hasattr(value, "__aiter__"):
            return ThroughAio(value, self._runner)
        return value


def _unwrap(value):
    if isinstance(value, ThroughAio):
        return value._target
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if isinstance(value, dict):
        return {key: _unwrap(item) for key, item in value.items()}
    return value
