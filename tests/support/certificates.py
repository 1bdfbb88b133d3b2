"""TLS for the tests' own servers."""

import ssl
import subprocess
from collections.abc import Iterable
from pathlib import Path


def self_signed(certificate: Path, names: Iterable[str]) -> ssl.SSLContext:
    """A server's context. Clients trust it by `certificate`, which this writes."""
    key = certificate.with_suffix(".key")
    request = "openssl req -x509 -nodes -subj /CN=mock -newkey ec -pkeyopt group:P-256"
    # rustls takes no CA's certificate as a server's own.
    extensions = ["basicConstraints=CA:FALSE", f"subjectAltName={','.join(names)}"]
    options = ["-out", certificate, "-keyout", key, *(f"-addext={text}" for text in extensions)]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context
