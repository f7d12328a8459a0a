"""HTTPS, on a real server that also has the other flags that only a whole server shows."""

import contextlib
import socket
import ssl
import urllib.request

import openai
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from nybble_model.errors import NybbleError
from nybble_server.api.http.tls import create_tls_context
from nybble_server.config import TlsConfig
from tests.processes import serving


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    ours = authority.issue_cert("127.0.0.1")
    ours.cert_chain_pems[0].write_to_path(folder / "cert")
    ours.private_key_pem.write_to_path(folder / "key")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(folder / "client")
    key = serialization.load_pem_private_key(ours.private_key_pem.bytes(), None)
    locked = serialization.BestAvailableEncryption(b"word")
    (folder / "locked").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    )
    return folder


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        ("cert", "absent", "Cannot read --ssl-keyfile"),
        ("cert", "client", "not that of --ssl-certfile"),
        ("cert", "locked", "is encrypted"),
        ("key", "cert", "No usable certificate"),
    ],
)
def test_a_wrong_file_is_named(files, certificate, key, message):
    with pytest.raises(NybbleError, match=message):
        create_tls_context(TlsConfig(ssl_certfile=files / certificate, ssl_keyfile=files / key))


def test_a_server_with_tls(files, tiny):
    flags = ["--ssl-certfile", files / "cert", "--ssl-keyfile", files / "key", "--ssl-ca-certs", files / "ca"]
    flags += ["--ssl-cert-reqs", 2, "--served-model-name", "first", "second", "--disable-log-requests"]
    flags += ["--trust-remote-code", "--enforce-eager", "--shutdown-timeout", 600, "--keep-alive-timeout", 620]
    anonymous, known = (ssl.create_default_context(cafile=files / "ca") for _ in range(2))
    known.load_cert_chain(files / "client")
    few_files = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh"]
    with contextlib.ExitStack() as still_open, serving(tiny, *flags, prefix=few_files) as server:
        address = ("127.0.0.1", server.port)
        assert server.url.startswith("https://")
        with pytest.raises(OSError):
            urllib.request.urlopen(f"{server.url}/livez", context=anonymous)

        silent = [still_open.enter_context(socket.create_connection(address, timeout=5)) for _ in range(250)]
        client = server.client.with_options(http_client=openai.DefaultHttpxClient(verify=known))
        still_open.enter_context(client)
        long_answer = {"max_tokens": 20, "extra_body": {"ignore_eos": True, "padding": "x" * 500_000}}
        chunks = list(client.completions.create(model="second", prompt="a", stream=True, **long_answer))
        assert (chunks[-1].model, chunks[-1].choices[0].finish_reason) == ("first", "length")
        assert silent[0].recv(1) == b""  # it gave way, though it never began its handshake
        assert client.models.retrieve("first").id == "first"  # its connection stays idle in the client's pool

        server.process.terminate()
        assert server.process.wait(25) == 0
        assert "own code is never run" in server.log and "--enforce-eager changes nothing" in server.log
        assert "request_id=" not in server.log and "Traceback" not in server.log
