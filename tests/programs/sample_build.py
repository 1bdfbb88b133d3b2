"""A function for `Image.run_function`. Its container imports this file."""

import os
import secrets
from pathlib import Path


def write_mark(path):
    Path(path).write_text(f"{os.environ['WORD']} {secrets.token_hex()}\n")
    Path("/v/mark").write_text(os.environ["WORD"])
