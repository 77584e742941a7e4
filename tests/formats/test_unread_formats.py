import pickle

import pytest

from stepstats import InputError, load

FILES = {
    "report1.nsys-rep": (b"\x01\x02", "nsys export --type sqlite"),
    "old.qdrep": (b"\x01\x02", "nsys export --type sqlite"),
    "gemm.ncu-rep": (b"NVR\0", "Nsight Compute"),
    "123_kernel_trace.csv": (b'"Kind","Agent_Id","Queue_Id"\n', "rocprof"),
    "123_results.db": (b"SQLite format 3\0", "rocprof"),
    "out.json": (b'{"rocprofiler-sdk-tool": []}', "rocprof"),
    "results.csv": (b'"Index","KernelName","gpu-id"\n', "rocprof"),
    "memory_snapshot.pickle": (b"\x80\x04", "memory_viz"),
    "dump": (pickle.dumps({"segments": [], "device_traces": []}), "memory snapshot"),
    "host.trace.json": (b'{"displayTimeUnit":"ns","metadata":{"highres-ticks":true},"traceEvents":[]}', ".xplane.pb"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_known_format_is_named_with_what_to_do(tmp_path, name):
    contents, advice = FILES[name]
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match="which stepstats does not read") as caught:
        load(tmp_path / name)
    assert advice in str(caught.value)


def test_so_is_a_folder_that_holds_nothing_else(tmp_path):
    (tmp_path / "report1.nsys-rep").write_bytes(b"\x01")
    with pytest.raises(InputError, match=r"report1\.nsys-rep: a report of Nsight Systems"):
        load(tmp_path)
