"""TLS for calls to the controller. The token says who the caller is, so only the controller has a certificate."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rankguard.errors import UsageError
from rankguard.proto.addresses import CHANNEL_OPTIONS

if TYPE_CHECKING:
    import grpc


@dataclass(frozen=True)
class Tls:
    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None

    @classmethod
    def checked(cls, certificate: Path | None, key: Path | None, authority: Path | None) -> "Tls":
        """A certificate that signs itself is its own authority."""
        if key and not certificate:
            raise UsageError("--tls_key needs --tls_cert")
        tls, context = cls(certificate, key, authority or certificate), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        about = f"--tls_{'ca' if authority else 'cert'}={tls.authority} is no readable PEM certificate"
        try:
            if tls.authority:
                context.load_verify_locations(tls.authority)
            about = f"--tls_key={key} is no readable, unencrypted PEM key for --tls_cert={certificate}"
            if certificate and key:
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise UsageError(f"{about}: {error.strerror}") from None
        return tls

    def check_can_serve(self) -> None:
        if self.authority and not self.key:
            raise UsageError("this host runs the controller, so TLS needs --tls_cert and --tls_key here")

    def channel(self, endpoint: str, name: str) -> "grpc.Channel":
        """`name` is what the certificate must be for."""
        import grpc  # slow to load, and must not be loaded before a fork

        if not self.authority:
            return grpc.insecure_channel(endpoint, CHANNEL_OPTIONS)
        credentials = grpc.ssl_channel_credentials(self.authority.read_bytes())
        return grpc.secure_channel(endpoint, credentials, [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", name)])
