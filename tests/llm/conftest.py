import pytest


@pytest.fixture(params=["chat", "responses", "messages"])
def wire(request):
    return request.param
