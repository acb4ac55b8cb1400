"""The environment's proxies, and what a child process inherits.

Names are allowed, not refused: a key can have any name.
"""

import ipaddress
import os
import re
from collections.abc import Mapping

_SETTINGS = re.compile(
    r"""
      PATH | HOME | USER | LOGNAME | SHELL | TERM | TZ | CI | NO_COLOR | TMPDIR | TEMP | TMP
    | LANG | LANGUAGE | LC_(ALL|COLLATE|CTYPE|MESSAGES|MONETARY|NUMERIC|TIME)
    | (HTTPS?|ALL|NO)_PROXY
    | PYTHON(PATH|UTF8|UNBUFFERED|IOENCODING|DONTWRITEBYTECODE|HASHSEED) | VIRTUAL_ENV
    | (PY|RB|NOD)ENV_VERSION | CONDA_DEFAULT_ENV | NODE_(ENV|OPTIONS)
    | RUSTUP_TOOLCHAIN | RUST_BACKTRACE | GO(FLAGS|TOOLCHAIN) | CGO_ENABLED
    | CC | CXX | (C|CXX|CPP|LD|RUST|MAKE)FLAGS | CLASSPATH
    | SYSTEM(ROOT|DRIVE) | WINDIR | COMSPEC | PATHEXT | USER(NAME|PROFILE) | HOME(DRIVE|PATH)
    | (LOCAL)?APPDATA | PROGRAM(DATA|FILES|FILES\(X86\)) | PROCESSOR_ARCHITECTURE
    """,
    re.VERBOSE,
)
# Toolchains are too many to list, but they name their folders alike: JAVA_HOME, GOROOT, NVM_DIR.
_LOCATIONS = re.compile(
    r"\w*(HOME|ROOT|PATH|_DIR|_PREFIX|_CA_BUNDLE|_CA_CERTS|_CAINFO) | SSL_CERT_FILE | PIP_CERT",
    re.VERBOSE,
)
# GIT_DIR and its kin, set while a hook runs, would point a child's git at the wrong repository.
_UNSAFE = re.compile(r"KEY|TOKEN|SECRET|PASS|CRED|AUTH|SOCK|HOOK|^GIT_\w*DIR$")


def child_environment(given: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return this process's locale, paths and toolchain settings, with `given` on top."""
    inherited = {name: value for name, value in os.environ.items() if _harmless(name, value)}
    return inherited | dict(given or {})


def search_paths() -> dict[str, list[str]]:
    """Return the entries of each inherited variable that tells a toolchain where to look."""
    return {
        name: value.split(os.pathsep)
        for name, value in child_environment().items()
        if name.upper() != "HOME" and _LOCATIONS.fullmatch(name.upper())
    }


def _harmless(name: str, value: str) -> bool:
    name = name.upper()
    if name.endswith("_PROXY") and "@" in value:
        return False
    if _SETTINGS.fullmatch(name):
        return True
    return bool(_LOCATIONS.fullmatch(name)) and not _UNSAFE.search(name) and os.path.isabs(value)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def proxy_for(scheme: str, host: str, netloc: str) -> str | None:
    """Return the URL of the proxy that the environment gives a server. Loopback has none."""
    from urllib.request import getproxies, proxy_bypass

    if is_loopback(host):
        return None
    proxies = getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or proxy_bypass(netloc):
        return None
    return address if "://" in address else f"http://{address}"
