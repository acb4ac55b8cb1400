"""Which files of a folder hold secrets, and which passwords, tokens and keys are in them."""

import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

# Anything shorter is a placeholder such as "none", and replacing it would garble ordinary text.
MIN_SECRET_CHARS = 8
MAX_VALUES = 1_000
_MAX_FILE_BYTES = 256_000
_MAX_FOLDERS = 50_000

_SECRET_FILE = re.compile(
    r"""(?:^|/)(?:
      \.env(?:rc)?(?:[._~-][^/]*)? | [^/]+\.env | \.dev\.vars(?:\.[^/]+)?
    | id_(?:rsa|dsa|ecdsa|ed25519)[\w-]* | ssh_host_\w+_key | \.ssh/[^/]+ | \.gnupg/.+
    | [^/]+\.(?:pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|keytab)
    | [._]netrc | \.(?:npmrc|pypirc|pgpass|htpasswd|git-credentials|dockercfg|s3cfg|boto|my\.cnf)
    | \.vault[_-](?:token|pass(?:word)?)(?:\.txt)? | \.terraformrc | [^/]+\.tfstate(?:\.backup)?
    | \.aws/credentials | \.docker/config\.json | \.kube/config | kubeconfig | gh/hosts\.yml
    | \.(?:cargo|gem)/credentials(?:\.toml)? | \.m2/settings\.xml | pip\.conf
    | \.?(?:credentials|secrets?)\.(?:json|ya?ml|toml|ini|(?:auto\.)?tfvars) | \.secrets
    | (?:application_default_credentials|credentials\.tfrc|client_secret[^/]*)\.json
    | (?:service[_-]?account(?:[_-]?key)?|[^/]*firebase-adminsdk[^/]*)\.json
    | \.(?:codex|composer)/auth\.json
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_PUBLIC_FILE = re.compile(
    r"(?:^|[._-])(?:examples?|samples?|templates?|tmpl|tpl|dist|defaults?|schema|pub)(?:[._-]|\Z)"
    r"|^go\.env\Z",
    re.IGNORECASE,
)
# What was installed is published, so its keys are test data.
_NOT_THE_USERS = frozenset({".git", "node_modules", "site-packages", "__pycache__"})

_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]{1,100}+)["']?[ \t]*+[=:](?!//)[ \t]*+
        (?:"((?:[^"\\]|\\.)*+)" | '([^']*+)' | ([^\s"'{\[][^\r\n]*+))""",
    re.VERBOSE,
)
_SECRET_NAME = re.compile(r"pass|pwd|secret|token|key|credential|auth(?!or)|salt|private", re.I)
_ABOUT_A_SECRET = re.compile(
    r"[_.-](?:file|path|dir|ur[il]|host|name|user(?:name)?|type|method|provider|backend|mode"
    r"|header|prefix|algorithm|domain|realm|audience|issuer|model)\Z",
    re.IGNORECASE,
)
_PASSWORD = re.compile(
    r"""://[^\s/:@]*+:([^\s/]+)@ | ://([^\s/:@]{20,}+)@ | \bpassword[ \t]++([^\s=:]\S*+)
    | <password>([^<]++)< | [?&;](?:password|pwd|token|key|api_?key|sig|secret)=([^\s&;"']++)""",
    re.VERBOSE | re.IGNORECASE,
)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{20,}")
_PLACE = re.compile(r"\w+://|\.{0,2}/\w+[/.]|~/|\$[{(]|\$[A-Z_]+\Z")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(.*?)(?:-----END|\Z)", re.DOTALL)
_KEY_LINE = re.compile(r"[A-Za-z0-9+/=]{20,}")
_PLACEHOLDER = re.compile(
    r"""(?:sk-)?(?:
      not?[_ -]?(?:api[_ -]?)?(?:key[_ -]?)?(?:needed|required|used|set|key)
    | (?:dummy|placeholder|unused|empty|your)(?:[_ -]?(?:api|secret|key|token|password|here))*
    | (?:change|replace)[_ -]?(?:me|it|this) | x+ | \*+ | <[^<>]*> | lm-?studio | anything
    | password | postgres(?:ql)? | localhost | development | production | disabled | required
    )""",
    re.VERBOSE | re.IGNORECASE,
)


def is_secret(path: str) -> bool:
    """Whether a relative POSIX path is that of a `.env`, a private key or a tool's credentials."""
    return bool(_SECRET_FILE.search(path)) and not _PUBLIC_FILE.search(path.rpartition("/")[2])


def worth_masking(value: str) -> bool:
    """Whether a password or key is a real one, and no stand-in that ordinary text may hold."""
    return len(value) >= MIN_SECRET_CHARS and not _PLACEHOLDER.fullmatch(value)


def secret_values(folder: Path) -> set[str]:
    """Return the passwords, tokens and keys in a folder's secret files and its git settings.

    This blocks, and never raises. The files nearest the top come first, up to `MAX_VALUES`.
    """
    found: dict[str, None] = {}
    for file in (folder / ".git/config", *_secret_files(folder)):
        text = _start_of(file)
        values = _passwords(text) if file.parent.name == ".git" else _values(file.name, text)
        found |= dict.fromkeys(filter(worth_masking, values))
        if len(found) >= MAX_VALUES:
            break
    return set(list(found)[:MAX_VALUES])


def _secret_files(folder: Path) -> Iterator[Path]:
    waiting = deque([""])
    for _ in range(_MAX_FOLDERS):
        if not waiting:
            return
        prefix = waiting.popleft()
        with suppress(OSError), os.scandir(folder / prefix) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in _NOT_THE_USERS:
                        waiting.append(f"{prefix}{entry.name}/")
                elif is_secret(prefix + entry.name):
                    yield Path(entry)


def _start_of(file: Path) -> str:
    # A `.env` may be a pipe that a password manager fills, and reading that would wait.
    with suppress(OSError):
        if stat.S_ISREG(file.stat().st_mode):
            with file.open("rb") as stream:
                content = stream.read(_MAX_FILE_BYTES)
            return "" if b"\0" in content else content.decode("utf-8-sig", errors="replace")
    return ""


def _values(name: str, text: str) -> Iterator[str]:
    for key in _PRIVATE_KEY.findall(text):
        yield from _KEY_LINE.findall(key.replace("\\n", "\n"))
    if "-----BEGIN" in text and name.endswith((".pem", ".key")):
        return
    if name == ".pgpass":
        yield from (line.split(":", 4)[-1] for line in text.splitlines() if line[:1] != "#")
    elif "env" not in name and re.fullmatch(r"[^\s=:]+=*", text.strip()):
        yield text.strip()
    secret, harmless = list(_passwords(text)), set()
    for setting, double, single, bare in _SETTING.findall(text):
        value = double or single or re.split(r"[ \t]#", bare)[0].strip()
        named = _SECRET_NAME.search(setting) and not _ABOUT_A_SECRET.search(setting)
        if _PLACE.match(value):
            secret += _RANDOM.findall(value) if re.search("hook|dsn", setting, re.I) else []
        elif named or (_RANDOM.search(value) and " " not in value):
            secret.append(value)
        else:
            harmless.add(value)
    # A password that is also the user's or the database's name is all over the project.
    yield from (value for value in secret if value not in harmless)


def _passwords(text: str) -> Iterator[str]:
    """Yield the passwords in URLs, connection strings and a `.netrc`."""
    for groups in _PASSWORD.findall(text):
        if not _PLACE.match(password := "".join(groups)):
            yield from (password, unquote(password))
