"""The keys and certificates that are derived from the token. Each launcher derives them once, and keeps them in memory.

Every host derives the same two authorities, and has them sign a new key of its own. So whoever shows such a
certificate in a TLS handshake has the token, or was started by a launcher that has it.
"""

import functools
import hashlib
import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

KEYS_VARIABLE = "RANKGUARD_CONTROLLER_KEYS"  # how a launcher hands them to the controller that it starts
NAME = "rankguard"  # what every certificate is for: an address may pass to another host
CONTROLLER_AUTHORITY = "rankguard controllers"

# A certificate lets anyone test guesses at the token, so each must cost memory (32 MiB) and time. The salt is fixed,
# since hosts share nothing but the token before they meet.
_SCRYPT = {"n": 1 << 15, "r": 8, "p": 1, "maxmem": 64 << 20}
_SALT = b"rankguard token 1"
_SEED_BYTES = 40  # 64 bits more than a key, so that the remainder is uniform (FIPS 186-5, A.2.1)
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
# Hosts' clocks need not agree. The end is RFC 5280's date for "never".
_VALID_FROM = datetime(1960, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


@dataclass(frozen=True)
class Identity:
    """All in PEM."""

    authority: str
    certificate: str
    key: str = field(repr=False)


@dataclass(frozen=True)
class Keys:
    controller: Identity
    call_key: str = field(repr=False)  # what a caller shows the controller, once that has proved itself
    peer: Identity  # for connections between ranks and between agents. Workers get it, and it opens nothing else.

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Keys":
        fields = json.loads(text)
        return cls(Identity(**fields["controller"]), fields["call_key"], Identity(**fields["peer"]))


@functools.cache
def derive_keys(token: str) -> Keys:
    material = hashlib.scrypt(token.encode(), salt=_SALT, dklen=3 * _SEED_BYTES, **_SCRYPT)
    controller, call, peer = (material[start : start + _SEED_BYTES] for start in range(0, len(material), _SEED_BYTES))
    return Keys(_identity(controller, CONTROLLER_AUTHORITY), call.hex(), _identity(peer, "rankguard peers"))


def _identity(seed: bytes, authority_name: str) -> Identity:
    from cryptography import x509  # slow to load, and neither a worker nor the controller has a use for it
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    signer = ec.derive_private_key(int.from_bytes(seed) % (_P256_ORDER - 1) + 1, ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())

    def sign(name: str, subject: ec.EllipticCurvePrivateKey, purpose: x509.ExtensionType) -> str:
        certificate = (
            x509.CertificateBuilder()
            .issuer_name(x509.Name.from_rfc4514_string(f"CN={authority_name}"))
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .public_key(subject.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(_VALID_FROM)
            .not_valid_after(_VALID_UNTIL)
            .add_extension(x509.BasicConstraints(ca=subject is signer, path_length=None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
            .add_extension(purpose, critical=False)
            .sign(signer, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM).decode()

    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Identity(
        authority=sign(authority_name, signer, signs_certificates),
        certificate=sign(NAME, key, x509.SubjectAlternativeName([x509.DNSName(NAME)])),
        key=private.decode(),
    )
