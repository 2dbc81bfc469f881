"""A throwaway certificate authority."""

import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Certificate:
    ca: Path
    cert: Path
    key: Path
    pem: Path  # The key, then the certificate.

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.pem)
        return context


class Authority:
    """Keeps its files in `folder`. `cert` is the file that clients trust."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.cert, self._key = self._request("authority", "-addext", "keyUsage=keyCertSign")

    def issue(self, name="localhost", *, alt_names="DNS:localhost,IP:127.0.0.1"):
        cert, key = self._request(
            name,
            *("-CA", self.cert, "-CAkey", self._key),
            *("-addext", f"subjectAltName={alt_names}"),
            *("-addext", "basicConstraints=CA:FALSE"),
        )
        pem = self._folder / f"{name}.pem"
        pem.write_bytes(key.read_bytes() + cert.read_bytes())
        return Certificate(self.cert, cert, key, pem)

    def _request(self, name, *options):
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-keyout", key, "-out", cert, *options]
        subprocess.run(command, check=True, capture_output=True)
        return cert, key
