"""Which files count as secret, and which of their values. Every secret here is made up."""

import os
from pathlib import Path

import pytest

from teamrunner.workspace.secrets import MAX_VALUES, is_secret, secret_values

SECRET = """.env .ENV .env.local api/.env.production prod.env .envrc .env~ id_rsa keys/id_ed25519
    tls/server.key key.pem store.p12 .netrc .npmrc .pypirc .aws/credentials home/.ssh/work
    .docker/config.json .streamlit/secrets.toml credentials.json terraform.tfstate
    secrets/db_password.txt .secrets/token secrets.prod.yaml terraform.tfvars .Renviron"""
ORDINARY = """.env.example .env.sample .env.local.template example.env .env.dist id_rsa.pub env.py
    .environment .env/lib/os.py secrets.py credentials.py config.json src/key.ts monkey
    .env.d.ts docs/.env.md locales/en/credentials.json chart/templates/secret.yaml secrets/vault.py
    .github/workflows/secrets.yml"""


@pytest.mark.parametrize("path", SECRET.split())
def test_env_files_keys_and_credentials_are_secret(path: str) -> None:
    assert is_secret(path)


@pytest.mark.parametrize("path", ORDINARY.split())
def test_examples_public_keys_and_code_are_not(path: str) -> None:
    assert not is_secret(path)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        (".env", "DB_PASSWORD=plum-tree-41 # ours\r\nMODE=production\r\n", {"plum-tree-41"}),
        ("a/b/.env", "export API_KEY='plum tree 41'\nHOST=localhost\n", {"plum tree 41"}),
        (".env", "DB=postgresql://app:plum%40tree@db/x\n", {"plum%40tree", "plum@tree"}),
        (".env", "MAPS=q7Lm2Xv9Rt4Kp8Zw3Nb6Yc\n", {"q7Lm2Xv9Rt4Kp8Zw3Nb6Yc"}),
        (".env", "API_KEY=not-needed\nPASSWORD=postgres\nKEY_FILE=certs/server.key\n", set()),
        (".env", "DB_USER=bookshop\nDB_PASSWORD=bookshop\nTOKEN=${OTHER_TOKEN}\n", set()),
        (".env", "MAX_TOKENS=10000000\nAUTH_DRIVER=database\nCREDENTIALS=conf/a.json\n", set()),
        (".env", "A_KEY=/Qx/plum+tree41\nPASS={plum-tree}\n", {"/Qx/plum+tree41", "{plum-tree}"}),
        (".env", "SORT_KEY=created_at\nAUTH_STRATEGY=credentials\nBYPASS=example.com\n", set()),
        (".env", "TOKEN_ENCODING=cl100k_base\nGIT_SHA=3f9c2a71be043f9c2a71be04\n", set()),
        (".env", "SMTP_PASS=plum-tree\nSECRET_KEY_BASE=pear-tree\n", {"plum-tree", "pear-tree"}),
        ("secret.yaml", 'token: "{{ .Values.token }}"\nkey: database-url\n', set()),
        (".env.example", "DB_PASSWORD=plum-tree-41\n", set()),
        (".netrc", "machine example.test login someone password plum-tree-41\n", {"plum-tree-41"}),
        (".npmrc", "//example.test/:_authToken=plum-tree-41\n", {"plum-tree-41"}),
        (".pgpass", "localhost:5432:bookshop:app:plum-tree-41\n", {"plum-tree-41"}),
        ("credentials.json", '{"type":"service","secret":"plum-tree-41"}', {"plum-tree-41"}),
        ("config/master.key", "plum-tree-41\n", {"plum-tree-41"}),
        ("id_rsa", f"-----BEGIN PRIVATE KEY-----\n{'Ab' * 20}\n-----END", {"Ab" * 20}),
        ("ca.pem", f"-----BEGIN CERTIFICATE-----\n{'A1' * 20}\n-----END", set()),
        (".git/config", "url = https://me:plum-tree-41@example.test/x\n", {"plum-tree-41"}),
    ],
)
def test_the_values_are_the_passwords_and_not_the_settings(
    tmp_path: Path, name: str, text: str, values: set[str]
) -> None:
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(text.encode())
    assert secret_values(tmp_path) == values


def test_a_pipe_a_broken_link_and_a_huge_file_do_not_hold_it_up(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / ".env")
    (tmp_path / ".env.local").symlink_to("nowhere")
    (tmp_path / "big.env").write_text("".join(f"KEY=plum-tree-{n}\n" for n in range(50_000)))
    assert len(secret_values(tmp_path)) == MAX_VALUES
    assert secret_values(tmp_path / "missing") == set()
