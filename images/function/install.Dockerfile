# The layers that go over a function's image. They are cached for that image alone, because its own
# Python writes their bytecode.
FROM function
COPY --from=dependencies / /
COPY --from=sdk / /
# An import that fails here fails in the container too, where the caller is told why.
RUN --network=none ["python", "-c", "import contextlib, sys\nsys.dont_write_bytecode = False\nsys.path = ['/pkg', *sys.path, '/__modal/deps']\nwith contextlib.suppress(Exception): import runpy, modal._container_entrypoint, modal.sandbox, aiohttp"]
