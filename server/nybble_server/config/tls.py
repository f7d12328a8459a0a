"""The settings of HTTPS."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.settings import check_settings, number, setting
from nybble_model.spellings import parse_path


@dataclass(frozen=True, slots=True, kw_only=True)
class TlsConfig:
    """The files and rules of HTTPS. Without a certificate, the server speaks plain HTTP."""

    ssl_certfile: Path | None = setting(
        None,
        "Serve HTTPS with this PEM certificate chain.",
        convert=partial(parse_path, "--ssl-certfile"),
        metavar="FILE",
    )
    ssl_keyfile: Path | None = setting(
        None,
        "Its private key, unless the same file holds it.",
        convert=partial(parse_path, "--ssl-keyfile"),
        metavar="FILE",
    )
    ssl_ca_certs: Path | None = setting(
        None,
        "The authorities that sign clients' certificates.",
        convert=partial(parse_path, "--ssl-ca-certs"),
        metavar="FILE",
    )
    ssl_cert_reqs: int = setting(
        0,
        "A client's certificate is 0: not asked for, 1: optional, 2: required.",
        check=number(lambda mode: 0 <= mode <= 2, "Use 0, 1 or 2."),
    )
    ssl_ciphers: str | None = setting(None, "OpenSSL's cipher list, for TLS 1.2.")

    def __post_init__(self) -> None:
        check_settings(self)
        if self.ssl_certfile is None and (
            self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        ):
            raise NybbleError("The other --ssl flags need a certificate.", "Add --ssl-certfile FILE.")
        if self.ssl_cert_reqs and self.ssl_ca_certs is None:
            raise NybbleError("--ssl-cert-reqs needs an authority to check clients by.", "Add --ssl-ca-certs FILE.")
        if self.ssl_ca_certs and not self.ssl_cert_reqs:
            cause = "--ssl-ca-certs alone would check no client's certificate."
            raise NybbleError(cause, "Add --ssl-cert-reqs 2 to require one, or leave it out.")
