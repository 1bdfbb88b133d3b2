"""Modal's rules for volumes, in memory.

A mount shows the volume as it was when it was mounted, plus its own changes. A commit carries over
the names that have changed since the last one, and there the later commit wins.
"""

import random
from dataclasses import dataclass, replace


@dataclass
class Node:
    kind: str
    mode: int
    owner: int = 0
    data: str = ""
    # Stands for the time of the last write.
    written: int = 0


Tree = dict[str, Node]


def parents(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names))]


def beneath(tree: Tree, path: str) -> list[str]:
    return [other for other in tree if other.startswith(path + "/")]


def remove(tree: Tree, path: str) -> None:
    for gone in [path, *beneath(tree, path)]:
        tree.pop(gone, None)


def kind(tree: Tree, path: str) -> str | None:
    return tree[path].kind if path in tree else None


def copy(tree: Tree) -> Tree:
    """Hard links end here, as a write through one name of a committed file leaves the others."""
    return {path: replace(node) for path, node in tree.items()}


def lines(tree: Tree) -> list[str]:
    return sorted(f"{path} {n.kind} {n.mode} {n.owner} {n.data}" for path, n in tree.items())


def random_path(rng: random.Random) -> str:
    return "/".join(rng.choices("abc", k=rng.randint(1, 3)))


def random_text(rng: random.Random) -> str:
    return f"{rng.getrandbits(32):08x}"


class Mount:
    """What one container sees. `has_owners` is false where chown does nothing."""

    def __init__(self, volume: Tree, has_owners: bool):
        self.volume, self.has_owners = volume, has_owners
        self.reload()

    def reload(self) -> None:
        self.tree, self.committed = copy(self.volume), copy(self.volume)
        self.mapped: Node | None = None

    def commit(self) -> None:
        for path in sorted(self.committed.keys() - self.tree.keys(), reverse=True):
            if not beneath(self.volume, path):
                self.volume.pop(path, None)
        for path, node in sorted(self.tree.items()):
            if self.committed.get(path) == node:
                continue
            for parent in parents(path):
                if kind(self.volume, parent) != "folder":
                    self.volume[parent] = replace(self.tree[parent])
            if node.kind != "folder":
                remove(self.volume, path)
            self.volume[path] = replace(node)
        self.committed = copy(self.tree)

    def step(self, rng: random.Random) -> str:
        """Takes a random step that has to succeed, and returns it as a line for the driver."""
        while True:
            path = rng.choice(list(self.tree)) if self.tree and rng.random() < 0.5 else None
            if line := self._try(rng.choice(VERBS), path or random_path(rng), rng):
                return line

    def _try(self, verb: str, path: str, rng: random.Random) -> str | None:
        tree, node, other = self.tree, self.tree.get(path), random_path(rng)
        word, now = random_text(rng), rng.getrandbits(60)
        if not self._has_parent(path):
            return None
        match verb, kind(tree, path):
            case "write", None:
                tree[path] = Node("file", 0o644, 0, word, now)
            case "mkdir", None:
                tree[path] = Node("folder", 0o755)
            case "symlink", None:
                tree[path] = Node("link", 0o777, 0, word, now)
            case "write", "file":
                node.data, node.written = word, now
            case "append", "file" if len(node.data) < 100:
                node.data, node.written = node.data + word, now
            case "truncate", "file" if len(node.data) > 8:
                word = rng.randrange(8, len(node.data))
                node.data, node.written = node.data[:word], now
            case "open", "file":
                pass
            case "map", "file":
                self.mapped = node
            case "store", _ if self.mapped:
                self.mapped.data = word + self.mapped.data[len(word) :]
            case "unmap", _ if self.mapped:
                self.mapped = None
            case "chmod", "file" | "folder":
                node.mode = word = rng.choice([0o700, 0o751, 0o755])
            case "chown", str():
                word = rng.choice([0, 1000])
                node.owner = word if self.has_owners else 0
            case "link", "file" if other not in tree and self._has_parent(other):
                tree[other], word = node, other
            case "rename", str() if self._can_rename(path, other):
                for old in [path, *beneath(tree, path)]:
                    tree[other + old.removeprefix(path)] = tree.pop(old)
                word = other
            case "remove", str():
                remove(tree, path)
            case _:
                return None
        return f"{verb} {path} {word}"

    def _has_parent(self, path: str) -> bool:
        return all(kind(self.tree, parent) == "folder" for parent in parents(path))

    def _can_rename(self, path: str, to: str) -> bool:
        node, old = self.tree[path], self.tree.get(to)
        if node is old or not self._has_parent(to) or path in parents(to):
            return False
        is_folder = node.kind == "folder"
        return old is None or (is_folder == (old.kind == "folder") and not beneath(self.tree, to))


VERBS = [
    *["write", "mkdir", "store"] * 3,
    *["open", "map", "unmap", "rename"] * 2,
    *["append", "truncate", "chmod", "chown", "link", "symlink", "remove"],
]
