from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True)
def local_extra(require):
    require(find_spec("xllamacpp"), "the extra `local`")
