"""Op logs that have nothing to say."""

import pytest

from stepstats import InputError
from stepstats.formats.tensorflow.files import read_op_log, write_message
from stepstats.protos import OpLogProto


@pytest.mark.parametrize("name", ["log.pb", "log.pbtxt"])
def test_an_op_log_with_no_entries_is_read(tmp_path, name):
    log = OpLogProto(id_to_string={0: "none"})
    write_message(log, tmp_path / name)
    assert read_op_log(tmp_path / name) == log


def test_one_that_is_cut_short_is_still_refused(tmp_path):
    (tmp_path / "log.pb").write_bytes(OpLogProto(id_to_string={0: "none"}).SerializeToString()[:-1])
    with pytest.raises(InputError, match="cut short"):
        read_op_log(tmp_path / "log.pb")
