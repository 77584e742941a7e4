"""Optimized graphs beside the originals, in real TensorFlow."""

import pytest

from tests.support.helpers import run_python

pytestmark = pytest.mark.extras


@pytest.mark.parametrize(
    "check", ["check_recordings()", "check_kernels()", "check_random_graphs(0, 60)", "check_switched_gradients()"]
)
def test_in_tensorflow(check):
    code = f"import tests.support.optimizer_with_tensorflow as checks; checks.{check}"
    run_python("-c", code, TF_ENABLE_ONEDNN_OPTS="0")
