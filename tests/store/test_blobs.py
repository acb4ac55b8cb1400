import hashlib

import pytest

from teamrunner.store.blobs import BlobError, FolderBlobs, get_blob, put_blob

pytestmark = pytest.mark.anyio


async def test_a_folder_keeps_each_blob_in_a_file_named_by_its_hash(tmp_path):
    blobs = FolderBlobs(tmp_path / "new" / "blobs")
    with pytest.raises(KeyError):
        await blobs.get("0" * 64)
    keys = {await put_blob(blobs, b"data") for _ in range(2)}
    assert keys == {hashlib.sha256(b"data").hexdigest()}
    assert {file.name for file in (tmp_path / "new" / "blobs").iterdir()} == keys
    assert await get_blob(blobs, *keys) == b"data"


async def test_a_key_that_is_no_hash_and_data_that_has_changed_are_refused(tmp_path):
    key = await put_blob(blobs := FolderBlobs(tmp_path), b"data")
    (tmp_path / key).write_bytes(b"dat")
    with pytest.raises(BlobError, match="is damaged"):
        await get_blob(blobs, key)
    with pytest.raises(BlobError, match="is no key"):
        await get_blob(blobs, f"../{tmp_path.name}/{key}")
