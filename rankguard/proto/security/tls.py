"""TLS for calls to the controller, whose certificate is made from the token unless the user gives one.

The certificate proves the controller. The caller then proves itself with the call key, inside TLS. A client certificate
would do as well, but gRPC cannot make that optional, and the health check is open to all.
"""

import enum
import functools
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rankguard.errors import UsageError
from rankguard.proto.addresses import CHANNEL_OPTIONS
from rankguard.proto.security.keys import CONTROLLER_AUTHORITY, NAME, Keys

if TYPE_CHECKING:
    import grpc

_HANDSHAKE_SECONDS = 3.0


class Mismatch(enum.Enum):
    """Why a controller's certificate was refused."""

    ANOTHER_TOKEN = enum.auto()
    OWN_CERTIFICATE = enum.auto()  # one that no token has made


@dataclass(frozen=True)
class Tls:
    """The user's own files, if any."""

    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None

    @classmethod
    def checked(cls, certificate: Path | None, key: Path | None, authority: Path | None) -> "Tls":
        """A certificate that signs itself is its own authority."""
        if key and not certificate:
            raise UsageError("--tls_key needs --tls_cert")
        tls = cls(certificate, key, authority or certificate)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        problem = f"--tls_{'ca' if authority else 'cert'}={tls.authority} is no readable PEM certificate"
        try:
            if tls.authority:
                context.load_verify_locations(tls.authority)
            problem = f"--tls_key={key} is no readable, unencrypted PEM key for --tls_cert={certificate}"
            if certificate and key:
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise UsageError(f"{problem}: {error.strerror}") from None
        return tls

    def check_can_serve(self) -> None:
        if self.authority and not self.key:
            raise UsageError("this host runs the controller, so TLS needs --tls_cert and --tls_key here")

    def server_credentials(self, keys: Keys) -> "grpc.ServerCredentials":
        import grpc  # slow to load, and must not be loaded before a fork

        if self.certificate and self.key:
            return grpc.ssl_server_credentials([(self.key.read_bytes(), self.certificate.read_bytes())])
        return grpc.ssl_server_credentials([(keys.controller.key.encode(), keys.controller.certificate.encode())])

    def accepted_keys(self, keys: Keys, token: str) -> list[str]:
        """A client that trusts the user's own certificate may send the token itself."""
        return [keys.call_key, token] if self.key else [keys.call_key]

    def channel(self, endpoint: str, host: str, keys: Keys) -> "grpc.Channel":
        """`host` is what the user's own certificate must be for."""
        import grpc

        _quieten_grpc()
        authority = self.authority.read_bytes() if self.authority else keys.controller.authority.encode()
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", host if self.authority else NAME)]
        return grpc.secure_channel(endpoint, grpc.ssl_channel_credentials(authority), options)


@functools.cache
def _quieten_grpc() -> None:
    """It would print each failed handshake, five a second. This leaves os.environ, which children get, as it is."""
    os.putenv("GRPC_VERBOSITY", os.environ.get("GRPC_VERBOSITY", "ERROR"))


def find_mismatch(host: str, port: int, keys: Keys) -> Mismatch | None:
    """Why a call has failed, which gRPC tells only in prose. It looks at the certificate there, and sends nothing."""
    from cryptography import x509  # slow to load
    from cryptography.exceptions import InvalidSignature

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((host, port), _HANDSHAKE_SECONDS) as sock, context.wrap_socket(sock) as tls:
            shown = tls.getpeercert(binary_form=True) or b""
    except (OSError, UnicodeError):
        return None
    if CONTROLLER_AUTHORITY.encode() not in shown:
        return Mismatch.OWN_CERTIFICATE
    authority = x509.load_pem_x509_certificate(keys.controller.authority.encode())
    try:
        x509.load_der_x509_certificate(shown).verify_directly_issued_by(authority)
    except (InvalidSignature, ValueError, TypeError, x509.InvalidVersion):
        return Mismatch.ANOTHER_TOKEN
    return None
