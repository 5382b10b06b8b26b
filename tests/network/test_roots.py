"""A company's own certificate authority, and programs with a store of their own."""

import shutil
import ssl

import pytest
from network.clients import curl
from support import missing, write

from kidglove.host import roots

FETCH = """public class Fetch { public static void main(String[] words) throws Exception {
    new java.net.URI(words[0]).toURL().openStream().transferTo(System.out); } }"""


@pytest.mark.parametrize("limits", [{}, {"methods": ["GET"]}], ids=["unread", "inspected"])
@pytest.mark.parametrize("variable", ["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "a setting"])
def test_a_root_that_any_tool_trusts_is_trusted(
    online, secure, authority, home, project, monkeypatch, variable, limits
):
    monkeypatch.delenv("SSL_CERT_FILE")
    rule = {"host": secure.at(), **limits}
    assert curl(online(rule, workspace=project), secure.url()).stdout != "hello"
    file = write(home / "company.pem", authority.cert_pem.bytes())
    write(home / ".npmrc", "cafile=~/company.pem") if variable == "a setting" else monkeypatch.setenv(
        variable, str(file)
    )
    assert curl(online(rule, workspace=project), secure.url()).stdout == "hello"


def test_a_sandbox_cannot_choose_whom_the_proxy_believes(online, secure, authority, project, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(write(project / "ca.pem", authority.cert_pem.bytes())))
    assert (
        "is not trusted"
        in curl(online({"host": secure.at(), "methods": ["GET"]}, workspace=project), secure.url()).stdout
    )


def test_verification_is_not_strict_where_that_is_the_default(monkeypatch):
    strict = ssl.create_default_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda **_: strict)
    context = roots.verifying_context(b"-----BEGIN CERTIFICATE-----\n\xff\n-----END CERTIFICATE-----")
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT and context.verify_mode == ssl.CERT_REQUIRED


@pytest.mark.slow
def test_java_trusts_an_inspected_host(online, secure):
    if not shutil.which("javac"):
        missing("a JDK")
    box = online({"host": secure.at(), "methods": ["GET"]})
    box.write_file("Fetch.java", FETCH)
    result = box.run(f"javac Fetch.java && java Fetch {secure.url()}; JAVA_TOOL_OPTIONS= java Fetch {secure.url()}")
    assert result.stdout == "hello" and "PKIX path building failed" in result.stderr
