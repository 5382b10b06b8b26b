"""How Chromium is started: quietly, through the proxy, and trusting the certificates that other commands trust."""

from __future__ import annotations

import json

from kidglove.integrations.desktop.programs import Program
from kidglove.network import wiring
from kidglove.sandbox.handle import Handle
from kidglove.text import excerpt

_HOME = "/tmp/.kidglove-browser"
_LONGEST_ADDRESS = 1 << 16
_NOWHERE = "http://127.0.0.1:1/"  # Chromium refuses this port itself, so nothing is sent.
_FLAGS = (
    # Its own sandbox needs user namespaces, which no command may make. kidglove's is then the only one.
    "--no-sandbox",
    "--test-type",  # no banner about that
    f"--user-data-dir={_HOME}/profile",
    f"--proxy-server={wiring.PROXY_URL}",
    "--start-maximized",
    "--no-first-run",
    "--no-default-browser-check",
    "--hide-crash-restore-bubble",
    "--password-store=basic",
    "--disable-extensions",
    "--disable-gpu",
    "--disable-smooth-scrolling",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-breakpad",
    "--disable-sync",
    "--no-pings",
    "--disable-features=AutofillServerCommunication,NetworkTimeServiceQuerying,OptimizationHints,MediaRouter,Translate",
    # These services have no switch of their own.
    f"--gaia-url={_NOWHERE}",
    f"--gcm-checkin-url={_NOWHERE}",
    f"--component-updater=url-source={_NOWHERE}",
)
_PREFERENCES = {
    "credentials_enable_service": False,  # so that it never offers to keep a password
    "autofill": {"profile_enabled": False, "credit_card_enabled": False},
    "search": {"suggest_enabled": False},
    "safebrowsing": {"enabled": False},
    "alternate_error_pages": {"enabled": False},
    "net": {"network_prediction_options": 2},
    "browser": {"enable_spellchecking": False},
    "spellcheck": {"dictionaries": [], "dictionary": ""},
}
# Chromium reads authorities only from an NSS database. It is made anew, since a reset brings a new authority.
_START = """set -e
rm -rf "$HOME/.pki" "$HOME"/profile/Singleton*
mkdir -p "$HOME/.pki/nssdb" "$HOME/profile/Default"
[ -e "$HOME/profile/Default/Preferences" ] || printf %s "$1" > "$HOME/profile/Default/Preferences"
shift
count=0
while read -r certificate; do
    count=$((count + 1))
    [ $count -gt 1 ] || certutil -N -d "sql:$HOME/.pki/nssdb" --empty-password </dev/null
    echo "$certificate" | certutil -A -a -d "sql:$HOME/.pki/nssdb" -n "kidglove $count" -t C,,
done
exec chromium "$@"
"""


def check(url: str) -> None:
    if not isinstance(url, str) or len(url) > _LONGEST_ADDRESS or not url.isprintable():
        raise ValueError(f"an address is one line of text, of at most {_LONGEST_ADDRESS} characters")
    if not url.lower().startswith(("http://", "https://", "file://", "about:")):
        raise ValueError(f"cannot open {excerpt(url)}: start the address with https://, http:// or file://")


def start(handle: Handle, url: str) -> Program:
    preferences = json.dumps(_PREFERENCES | {"download": {"default_directory": handle.workspace}})
    argv = ["sh", "-c", _START, "sh", preferences, *_FLAGS, url]
    return Program(handle, "chromium", argv, env={"HOME": _HOME}, stdin=handle.authorities())


def open_tab(handle: Handle, url: str) -> Program:
    """It hands the address to the browser that is running, and ends."""
    return Program(handle, "chromium", ["chromium", *_FLAGS, url], env={"HOME": _HOME})
