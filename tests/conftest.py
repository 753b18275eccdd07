import pytest
from support import make_sample_data

from confint._src.base.strategies import force_strategies

pytest.register_assert_rewrite("streaming_cases")


@pytest.fixture
def sample_data():
    return make_sample_data()


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request):
    """Tiny blocks send small data down the paths that large data takes."""
    strategies = {"block_size": 16} if request.param == "many blocks" else {}
    with force_strategies(**strategies):
        yield
