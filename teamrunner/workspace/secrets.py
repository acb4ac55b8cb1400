"""Which files of a folder hold secrets, and which passwords, tokens and keys are in them."""

import codecs
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import anyio.to_thread

from teamrunner.calls.executor import Resources
from teamrunner.workspace.environment import child_environment

# Anything shorter is a placeholder such as "none", and replacing it would garble ordinary text.
MIN_SECRET_CHARS = 8
MAX_VALUES = 1_000
_MAX_FILE_BYTES = 1_000_000
_MAX_FILES = 1_000
_MAX_COMMITS = 50
_GIT_SECONDS = 2
# File systems round their times, so a folder that changed this lately may change again unnoticed.
_SETTLED_NS = 2_000_000_000

_SECRET_FILE = re.compile(
    r"""(?:^|/)(?:
      \.env(?:rc)?(?:[._~-][^/]*)? | [^/]+\.env | \.dev\.vars(?:\.[^/]+)?
    | \.flaskenv | \.Renviron | env\.local | \.secrets/.+ | secrets/[^/.]+(?:\.txt)?
    | id_(?:rsa|dsa|ecdsa|ed25519)[\w-]* | ssh_host_\w+_key | \.ssh/[^/]+ | \.gnupg/.+
    | [^/]+\.(?:pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|keytab)
    | [._]netrc | \.(?:npmrc|pypirc|pgpass|htpasswd|git-credentials|dockercfg|s3cfg|boto|my\.cnf)
    | \.vault[_-](?:token|pass(?:word)?)(?:\.txt)? | \.terraformrc | [^/]+\.tfstate(?:\.backup)?
    | \.aws/credentials | \.docker/config\.json | \.kube/config | kubeconfig | gh/hosts\.yml
    | \.(?:cargo|gem)/credentials(?:\.toml)? | \.m2/settings\.xml | pip\.conf
    | \.?(?:credentials|secrets?)(?:\.\w+)?\.(?:json|ya?ml|toml|ini|properties) | \.secrets
    | [^/]+\.tfvars | \.yarnrc\.yml | \.mcp\.json | local\.settings\.json | token\.json
    | key(?:store)?\.properties
    | (?:application_default_credentials|credentials\.tfrc|client_secret[^/]*)\.json
    | (?:service[_-]?account(?:[_-]?key)?|[^/]*firebase-adminsdk[^/]*)\.json
    | \.(?:codex|composer)/auth\.json | \.git/(?:modules/.+/)?config
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_PUBLIC_FILE = re.compile(
    r"(?:^|[._-])(?:examples?|samples?|templates?|tmpl|tpl|dist|defaults?|schema|pub)(?:[._-]|\Z)"
    r"|^go\.env\Z|\.(?:md|d\.ts)\Z",
    re.IGNORECASE,
)
# Here a `credentials.json` or a `secrets.yml` is about secrets, and holds none.
_ABOUT_SECRETS = re.compile(
    r"(?:^|/)(?:locales?|i18n|translations|templates|workflows|schemas?)/(?:.+/)?"
    r"(?:credentials|secrets?)\.[^/]+\Z"
)
# Most files of these names hold only certificates or settings, which programs need.
_OFTEN_HARMLESS = (
    *(".pem", ".npmrc", ".yarnrc.yml", "pip.conf", "settings.xml", ".flaskenv"),
    *(".tfvars", ".mcp.json", "local.settings.json", "token.json", "key.properties"),
)
_GIT_CONFIG = re.compile(r"(?:^|/)\.git/(?:modules/.+/)?config\Z")
_GIT_LOGIN = re.compile(
    r"(?<=://)(?:[^\s/:@]*+:[^\s/]+|[^\s/:@]{20,}+)@"
    r"|^[ \t]*+(?:extraheader|helper.*password|[\w-]*(?:pass|token|secret)[\w-]*+)[ \t]*+=.*",
    re.IGNORECASE | re.MULTILINE,
)
_GIT_BULK = re.compile(r"(?:^|/)\.git/(?:.+/)?(?:objects|refs|logs|lfs)/\Z")
# What was installed is published, so its keys are test data.
_INSTALLED = ("/node_modules/", "/site-packages/")

_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]{1,100}+)["']?[ \t]*+[=:](?!//)[ \t]*+
        (?:"((?:[^"\\]|\\.)*+)" | '([^']*+)' | ((?![{\[]\W)[^\s"'][^\r\n]*+))""",
    re.VERBOSE,
)
_SECRET_NAME = re.compile(
    r"pass(?!port)|pwd|secret|token(?!s|iz)|key(?!cloak|word|space)|credential|auth(?!or)|salt",
    re.IGNORECASE,
)
# Plain words are all over a project, so they count only under a name that leaves no doubt.
_PLAIN_WORDS = re.compile(r"(?!sk[_-]|.*secret)[a-z]{1,15}(?:[ _./@-][a-z]{1,15})*")
_SURE_NAME = re.compile(
    r"password|passwd|passphrase|(?:^|[_.-])pass\Z|(?:pwd|secret|token|salt)\Z"
    r"|(?:api|secret|access|private|master|signing|encryption|license)[_.-]?key",
    re.IGNORECASE,
)
_ABOUT_A_SECRET = re.compile(
    r"[_.-](?:file|path|dir|ur[il]|host|name|user(?:name)?|type|method|provider|backend|mode"
    r"|header|prefix|algorithm|domain|realm|audience|issuer|model|driver|scopes?|region"
    r"|timeout|ttl|expiry|lifetime|length|encoding|policy)\Z",
    re.IGNORECASE,
)
_PUBLIC_ID = re.compile(r"(?:sha|commit|revision|version|image|model)\Z", re.IGNORECASE)
_NAMES_THE_PROJECT = re.compile(r"(?:user|name|db|database|host|project)\Z", re.IGNORECASE)
_PASSWORD = re.compile(
    r"""://[^\s/:@]*+:([^\s/]+)@ | ://([^\s/:@]{20,}+)@ | \bpassword[ \t]++([^\s=:]\S*+)
    | <password>([^<]++)< | [?&;](?:password|pwd|token|key|api_?key|sig|secret)=([^\s&;"']++)
    | \bauthorization:[ \t]*+\w++[ \t]++([^\s"']++)""",
    re.VERBOSE | re.IGNORECASE,
)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{20,}")
# An address, a path or a variable: where a secret is, and not the secret.
_PLACE = re.compile(
    r"\w+://|(?:\.\.?|~|/Users|/[a-z]+)/|\$[{(]|\{\{|\$[A-Z_]+\Z|[\w./-]+\.(?:json|pem|key|txt|ya?ml)\Z"
)
_PRIVATE_KEY = re.compile(
    r"BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(.*?)(?:-----END|\Z)", re.DOTALL
)
# Longer than a name in code that only handles keys.
_KEY_LINE = re.compile(r"[A-Za-z0-9+/=]{40,}")
_PLACEHOLDER = re.compile(
    r"""(?:sk-)?(?:
      not?[_ -]?(?:api[_ -]?)?(?:key[_ -]?)?(?:needed|required|used|set|key)
    | (?:dummy|fake|placeholder|unused|empty|your)(?:[_ -]?(?:api|secret|key|token|password|here))*
    | (?:change|replace)[_ -]?(?:me|it|this) | x+ | \*+ | <[^<>]*> | lm-?studio | anything
    | none | ollama | database | minioadmin | administrator
    | password | postgres(?:ql)? | localhost | development | production | disabled | required
    )""",
    re.VERBOSE | re.IGNORECASE,
)


def is_secret(path: str) -> bool:
    """Whether a relative POSIX path is that of a `.env`, a private key or a tool's credentials."""
    return bool(_SECRET_FILE.search(path)) and not (
        _PUBLIC_FILE.search(path.rpartition("/")[2]) or _ABOUT_SECRETS.search(path)
    )


def is_placeholder(value: str) -> bool:
    """Whether a key is a dummy, such as a server that wants none is given."""
    return bool(_PLACEHOLDER.fullmatch(value))


def worth_masking(value: str) -> bool:
    """Whether a password or key is a real one, and no stand-in that ordinary text may hold."""
    return len(value) >= MIN_SECRET_CHARS and not is_placeholder(value)


def holds_secret(path: str, file: Path) -> bool:
    """Do as `is_secret` does, but look into a `file` of a kind that is often harmless."""
    if not is_secret(path):
        return False
    if _GIT_CONFIG.search(path):
        return bool(_GIT_LOGIN.search(_start_of(file)))
    if path.lower().endswith(".pem"):
        return "PRIVATE KEY" in (text := _start_of(file)) or "-----BEGIN" not in text
    if path.lower().endswith(_OFTEN_HARMLESS) and not file.name.lower().startswith("secret"):
        return holds_password(file)
    return True


def holds_password(file: Path) -> bool:
    return any(_values(file.name, _start_of(file)))


def is_secret_setting(name: str, value: str) -> bool:
    """Whether the name says that the value is a password or a key, and not where one is kept."""
    named = _SECRET_NAME.search(name) and not _ABOUT_A_SECRET.search(name)
    return bool(named) and not _PLACE.match(value)


def private_key_lines(text: str) -> list[str]:
    """Return the lines of each private key in a text, be they quoted, numbered or in JSON."""
    keys = _PRIVATE_KEY.findall(text)
    return [line for key in keys for line in _KEY_LINE.findall(key.replace("\\n", "\n"))]


async def learn_secrets(folder: Path, resources: Resources) -> None:
    """Add a folder's secret values to a run's, unless that has been done."""
    if folder not in resources.searched:
        resources.secrets |= await anyio.to_thread.run_sync(secret_values, folder)
        resources.searched.add(folder)


def secret_values(folder: Path, chosen: Callable[[str], bool] = lambda path: True) -> set[str]:
    """Return the passwords, tokens and keys in a folder's secret files, and in their history.

    This blocks, and never raises. The files nearest the top come first, up to `MAX_VALUES`.
    """
    paths = [p for p in HiddenFiles().named(folder, skip=_INSTALLED) if chosen(p)][:_MAX_FILES]
    found: dict[str, None] = {}
    for path, text in chain(((p, _start_of(folder / p)) for p in paths), _committed(folder, paths)):
        found |= dict.fromkeys(filter(worth_masking, _values(path, text)))
        if len(found) >= MAX_VALUES:
            break
    return set(list(found)[:MAX_VALUES])


def git_config_without_logins(file: Path) -> str | None:
    """Return the settings less their passwords and tokens, or `None` if they have none."""
    text, logins = _GIT_LOGIN.subn("", _start_of(file))
    return text if logins else None


class _Listing(NamedTuple):
    stamp: tuple[int, int] | None
    folders: list[str]
    matches: list[str]


class HiddenFiles:
    """What is kept from a command: secret files that are not `opened`, and all that is `denied`.

    Both tests get a workspace-relative POSIX path. Keep one of these for a run: a later search
    lists only the folders that have changed.
    """

    def __init__(
        self,
        opened: Callable[[str], bool] = lambda path: False,
        denied: Callable[[str], bool] = lambda path: False,
    ) -> None:
        self._opened = opened
        self._denied = denied
        self._listings: dict[tuple[str, str], _Listing] = {}

    def hides(self, path: str, file: Path) -> bool:
        return self._denied(path) or (not self._opened(path) and holds_secret(path, file))

    def under(self, folder: Path, prefix: str = "") -> Iterator[Path]:
        """Yield the hidden files and folders, following no link. `prefix` is the folder's path."""
        for path in self.named(folder, prefix):
            if self.hides(path, file := folder / path.removeprefix(prefix)):
                yield file

    def named(self, folder: Path, prefix: str = "", skip: tuple[str, ...] = ()) -> Iterator[str]:
        """Yield the paths that may be hidden, to go by their names, from the top down."""
        waiting = deque([(os.fspath(folder), prefix)])
        while waiting:
            where, path = waiting.popleft()
            with suppress(OSError):
                listing = self._list(where, path)
                yield from listing.matches
                for name in listing.folders:
                    if f"/{name}/" not in skip:
                        waiting.append((f"{where}/{name}", f"{path}{name}/"))

    def _list(self, folder: str, prefix: str) -> _Listing:
        status = os.stat(folder)
        changed = max(status.st_ctime_ns, status.st_mtime_ns)
        stamp = (status.st_ino, changed)
        if (listing := self._listings.get((folder, prefix))) and listing.stamp == stamp:
            return listing
        listing = _Listing(stamp if time.time_ns() - changed > _SETTLED_NS else None, [], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                path = prefix + entry.name
                if self._denied(path):
                    listing.matches.append(path)
                elif entry.is_dir(follow_symlinks=False):
                    if not _GIT_BULK.search(f"{path}/"):
                        listing.folders.append(entry.name)
                # A venv is often called ".env", and a copy has a link to it.
                elif is_secret(path) and not os.path.isdir(entry):
                    listing.matches.append(path)
        self._listings[folder, prefix] = listing
        return listing


def _committed(folder: Path, paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the files' earlier contents, which `git show` can print though they are hidden."""
    paths = [path for path in paths if not _GIT_CONFIG.search(path)]
    names = {path.rpartition("/")[2] for path in paths}
    if not names or not any(os.path.exists(top / ".git") for top in (folder, *folder.parents)):
        return
    wanted = [f":(literal){path}" for path in paths]
    listed = _git(folder, "rev-list", "--objects", "--all", f"-n{_MAX_COMMITS}", "--", *wanted)
    objects = (line.partition(" ")[::2] for line in os.fsdecode(listed).splitlines())
    blobs = [(id_, path) for id_, path in objects if path.rpartition("/")[2] in names]
    for id_, path in blobs[:_MAX_COMMITS]:
        yield path, _text(_git(folder, "cat-file", "blob", id_)[:_MAX_FILE_BYTES])


def _git(folder: Path, *arguments: str) -> bytes:
    """Return what a command that runs no hook or filter has written within its time."""
    import subprocess

    try:
        return subprocess.run(
            ["git", "-C", folder, "-c", "core.fsmonitor=false", *arguments],
            env=child_environment({"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=False,
        ).stdout
    except subprocess.TimeoutExpired as late:
        return late.stdout or b""
    except OSError:
        return b""


def _start_of(file: Path) -> str:
    # A `.env` may be a pipe that a password manager fills, and reading that would wait.
    with suppress(OSError):
        if stat.S_ISREG(file.stat().st_mode):
            with file.open("rb") as stream:
                return _text(stream.read(_MAX_FILE_BYTES))
    return ""


def _text(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    return "" if b"\0" in content else content.decode("utf-8-sig", errors="replace")


def _values(path: str, text: str) -> Iterator[str]:
    name = path.rpartition("/")[2].lower()
    yield from private_key_lines(text)
    if "-----BEGIN" in text and name.endswith((".pem", ".key")):
        return
    if _GIT_CONFIG.search(path):
        text = "\n".join(_GIT_LOGIN.findall(text) + re.findall(r"://\S+", text))
    elif name == ".pgpass":
        yield from (line.split(":", 4)[-1] for line in text.splitlines() if line[:1] != "#")
    elif "env" not in name and re.fullmatch(r"[^\s=:]+=*", text.strip()):
        yield text.strip()
    secret, harmless = list(_passwords(text)), set()
    for setting, double, single, bare in _SETTING.findall(text):
        value = double or single or re.split(r"[ \t]#", bare)[0].strip()
        if _PLACE.match(value):
            secret += _RANDOM.findall(value) if re.search("hook|dsn", setting, re.I) else []
        elif _stands_out(setting, value):
            # Line by line, so that masking moves no line of a file.
            secret += [line.strip() for line in value.splitlines() if "-----" not in line]
        elif _NAMES_THE_PROJECT.search(setting):
            harmless.add(value)
    # A password that is also the user's or the database's name is all over the project.
    yield from (value for value in secret if value not in harmless)


def _stands_out(name: str, value: str) -> bool:
    """Whether a setting's value is a secret that can be told from a project's own words."""
    if _PLAIN_WORDS.fullmatch(value) and not _SURE_NAME.search(name):
        return False
    is_random = _RANDOM.search(value) and " " not in value and not _PUBLIC_ID.search(name)
    return bool(is_random) or is_secret_setting(name, value)


def _passwords(text: str) -> Iterator[str]:
    """Yield the passwords in URLs, connection strings and a `.netrc`."""
    for groups in _PASSWORD.findall(text):
        if not _PLACE.match(password := "".join(groups)):
            yield from (password, unquote(password))
