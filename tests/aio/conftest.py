import pytest

from .support import LOOPS


@pytest.fixture(params=LOOPS)
def loop_name(request):
    return request.param
