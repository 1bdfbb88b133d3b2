"""Short ways to fill a volume and to see what it holds."""

import io
import random
from pathlib import Path

from support.busybox import BUSYBOX
from support.daemon import unique


def new_volume(version: int = 1, name: str | None = None):
    import modal

    return modal.Volume.from_name(
        name or unique(), create_if_missing=True, version=version
    ).hydrate()


def without_background_commits(daemon, volume, image=None):
    """A sandbox that commits /v only when asked, and its task's id. No SDK has this option."""
    import modal

    from support.wire import control

    image = image or modal.Image.from_registry(BUSYBOX).build(daemon.app())
    definition = {
        "entrypoint_args": ["sleep", "3600"],
        "timeout_secs": 3600,
        "image_id": image.object_id,
        "volume_mounts": [{"volume_id": volume.object_id, "mount_path": "/v"}],
    }
    made = control(daemon, "SandboxCreate", app_id=daemon.app().app_id, definition=definition)
    task_id = control(daemon, "SandboxGetTaskId", sandbox_id=made.sandbox_id).task_id
    return modal.Sandbox.from_id(made.sandbox_id), task_id


def upload(volume, files: dict[str, str | bytes], *, force: bool = False) -> None:
    with volume.batch_upload(force=force) as batch:
        for path, data in files.items():
            batch.put_file(io.BytesIO(data.encode() if isinstance(data, str) else data), path)


def write_gibibyte(path: Path) -> None:
    """A local file of noise, in which no two mebibytes are the same."""
    block = random.Random(1).randbytes((1 << 20) - 4)
    with path.open("wb") as file:
        file.writelines(number.to_bytes(4) + block for number in range(1024))


def read(volume, path: str) -> bytes:
    return b"".join(volume.read_file(path))


def paths(volume, path: str = "/") -> list[str]:
    return [entry.path for entry in volume.listdir(path, recursive=True)]


def texts(volume) -> dict[str, str]:
    """Every regular file."""
    files = [entry.path for entry in volume.iterdir("/") if entry.type.name == "FILE"]
    return {path: read(volume, path).decode() for path in files}
