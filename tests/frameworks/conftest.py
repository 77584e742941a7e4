import sys

import pytest

from stepstats.torch_private import Dynamo


def pytest_collection_modifyitems(items):
    """What the frameworks say about their own future is not our concern. Any other warning still fails a test."""
    for item in items:
        for category in ("DeprecationWarning", "FutureWarning", "ResourceWarning"):
            item.add_marker(pytest.mark.filterwarnings(f"ignore::{category}"))
        item.add_marker(
            pytest.mark.filterwarnings("ignore:The .grad attribute")
        )  # Dynamo hides it unless it is an error.


@pytest.fixture(autouse=True)
def nothing_stays_compiled():
    """Once torch.compile is in use, stepstats finds models in another way, which would change what later tests see."""
    yield
    if (dynamo := sys.modules.get("torch._dynamo")) and Dynamo.is_in_use():
        dynamo.reset()
