import pytest


def pytest_collection_modifyitems(items):
    """What the frameworks say about their own future is not our concern. Any other warning still fails a test."""
    for item in items:
        for category in ("DeprecationWarning", "FutureWarning", "ResourceWarning"):
            item.add_marker(pytest.mark.filterwarnings(f"ignore::{category}"))
        item.add_marker(
            pytest.mark.filterwarnings("ignore:The .grad attribute")
        )  # Dynamo hides it unless it is an error.
