"""Finds out whether clients would accept the server's certificate."""

import ssl
from contextlib import suppress

from hailwire.settings import Settings

_OUT_OF_DATE = (9, 10)
"""OpenSSL's codes for a certificate that is not yet valid, and for one that has expired."""


def check_certificate(settings: Settings) -> tuple[bool | None, str]:
    """Makes a handshake in memory, with a client that trusts what this folder's commands do."""
    assert settings.tls_cert is not None
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(settings.tls_cert, settings.tls_key)
    try:
        dialling = ssl.create_default_context(cadata=settings.trusted_certificates())
        dialling.check_hostname = False  # Only the clients know which name they use.
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = dialling.wrap_bio(down, up), serving.wrap_bio(up, down, server_side=True)
        for side in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLCertVerificationError as error:
        fault = f"{settings.tls_cert}: {error.verify_message}"
        if error.verify_code in _OUT_OF_DATE:
            return False, f"{fault}; give `tls_cert` a certificate that is valid now"
        return None, f"{fault}; add any missing intermediate certificate, or give clients `tls_ca`"
    except ssl.SSLError as error:
        return False, f"no handshake succeeds: {error.reason or error}; see `tls_cert` and `tls_ca`"
    certificate = client.getpeercert() or {}
    names = ", ".join(str(each[1]) for each in certificate.get("subjectAltName", ()))
    return True, f"valid for {names or 'its common name'} until {certificate['notAfter']}"
