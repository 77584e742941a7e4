"""Formats that we know and do not read. The user is told what a file is and what to do, not that it is damaged."""

from stepstats.formats.format import unread_format

_RECORD_ON_AMD = "record with torch.profiler or jax.profiler, whose files stepstats reads for AMD's GPUs too"

UNREAD_FORMATS = (
    unread_format(
        "a report of Nsight Systems",
        r"\.(nsys-rep|qdrep|qdstrm)(\.gz)?$",
        "run `nsys export --type sqlite` on it, and give stepstats the .sqlite file",
    ),
    unread_format(
        "a report of Nsight Compute",
        r"\.ncu-rep(\.gz)?$",
        "open it in ncu-ui, or record whole steps with Nsight Systems or torch.profiler",
    ),
    unread_format(
        "the output of rocprof",
        r"(\.rpd|(^|_)results\.(db|stats\.csv)|_(kernel|hip_api|memory_copy)_(trace|stats)\.csv)(\.gz)?$",
        _RECORD_ON_AMD,
        contents=rb'\s*\{\s*"rocprofiler-sdk-tool"|SQLite format 3\x00.*rocpd_|"Index","KernelName"|Index,KernelName'
        rb'|"Kind","Agent_Id"|\s*\{\s*"traceEvents":\s*\[\s*\{\}.{0,400}"CPU (HIP|HSA) API"',
    ),
    unread_format(
        "a memory snapshot of PyTorch's",
        r"(snapshot|memory)[^/]*\.(pickle|pkl)(\.gz)?$",
        "open it at pytorch.org/memory_viz, or record with torch.profiler and profile_memory=True",
        contents=rb"\x80[\x02-\x05].{0,24}(segments|device_traces)",
    ),
    unread_format(
        "a memory profile of JAX's",
        r"memory[^/]*\.prof(\.gz)?$",
        "open it with pprof, or record with jax.profiler.trace()",
    ),
    unread_format(
        "the timeline that is made from an XPlane file",
        r"^perfetto_trace\.json(\.gz)?$",
        "give stepstats the .xplane.pb file beside it",
        contents=rb'\{"displayTimeUnit":\s*"ns",\s*"metadata":\s*\{"highres-ticks"',
    ),
)
