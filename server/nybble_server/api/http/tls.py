"""Reads the certificate files of HTTPS. It needs no web stack, so their faults are found before anything starts."""

import ssl
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_server.config import TlsConfig


def create_tls_context(config: TlsConfig) -> ssl.SSLContext | None:
    """The server's TLS context, for TLS 1.2 and later. None if it is to speak plain HTTP."""
    if config.ssl_certfile is None:
        return None
    certificate = _readable("--ssl-certfile", config.ssl_certfile)
    key = None if config.ssl_keyfile is None else _readable("--ssl-keyfile", config.ssl_keyfile)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password=_refuse_password)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise NybbleError(
                "The TLS key is not that of --ssl-certfile.", "Give the pair that belong together."
            ) from None
        cause = (
            f"No usable certificate and key are in {' and '.join(str(path) for path in (certificate, key) if path)}."
        )
        remedy = "Give --ssl-certfile a PEM certificate chain, and --ssl-keyfile its PEM private key."
        raise NybbleError(cause, remedy) from None

    if config.ssl_ca_certs is not None:
        authorities = _readable("--ssl-ca-certs", config.ssl_ca_certs)
        try:
            context.load_verify_locations(authorities)
        except ssl.SSLError:
            raise NybbleError(f"{authorities} holds no certificate.", "Give --ssl-ca-certs a PEM file.") from None
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    if config.ssl_ciphers is not None:
        try:
            context.set_ciphers(config.ssl_ciphers)
        except ssl.SSLError:
            raise NybbleError("--ssl-ciphers selects no cipher.", "`openssl ciphers` lists their names.") from None
    return context


def _readable(flag: str, path: Path) -> Path:
    """OpenSSL's own error would not say which file it could not open."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise NybbleError(
            f"Cannot read {flag} {path}: {error.strerror}.", "Check the path and its permissions."
        ) from None
    return path


def _refuse_password() -> str:
    """Without this callback, OpenSSL would wait for a passphrase on the terminal."""
    raise NybbleError("The TLS key is encrypted.", "Decrypt it with `openssl pkey -in KEY -out PLAIN_KEY`.")
