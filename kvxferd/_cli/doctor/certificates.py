"""Checks the secret and the certificates, as the daemon would at its start, and their expiry."""

import contextlib
import ssl
import time
from collections.abc import Iterator

from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._daemon.config.keys import AuthConfig, Config
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.runtime.errors import StartError

_DAYS_MIN = 14


def examine(config: Config) -> Iterator[Finding]:
    try:
        credentials = Credentials(config)
    except StartError as error:
        yield failure(error, "Correct that file, or run this as the daemon's user.")
        return
    if not credentials.methods:
        yield fine("none are set, so peers are not authenticated")
    if credentials.secrets:
        yield fine(f"{config.auth.secret_file} is valid")
    if credentials.tls:
        yield from _expiries(config.auth)


def _expiries(auth: AuthConfig) -> Iterator[Finding]:
    try:
        own, authorities = _ends(auth)
    except (OSError, KeyError) as error:
        text = f"the daemon takes {auth.tls_cert_file}, but its dates cannot be read: {error}"
        yield warning(text, "See them with `openssl x509 -noout -enddate -in FILE`.")
        return
    for path, end in ((auth.tls_cert_file, own), (auth.tls_ca_file, max(authorities, default=own))):
        days = int((end - time.time()) // 86400)
        if days < _DAYS_MIN:
            fix = "Replace it. The daemon takes up the new file by itself."
            yield warning(f"{path} expires in {days} days", fix)
        else:
            yield fine(f"{path} is valid for {days} more days")


def _ends(auth: AuthConfig) -> tuple[int, list[int]]:
    """The ssl module shows a certificate's dates only to a peer, so this connects to itself."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server.load_cert_chain(auth.tls_cert_file, auth.tls_key_file)
    client.load_verify_locations(auth.tls_ca_file)
    client.check_hostname = False
    client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    near, far = client.wrap_bio(back, there), server.wrap_bio(there, back, server_side=True)
    for end in (near, far) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    found = [near.getpeercert() or {}, *client.get_ca_certs()]
    own, *authorities = (ssl.cert_time_to_seconds(str(each["notAfter"])) for each in found)
    return own, authorities
