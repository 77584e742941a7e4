"""Timelines and pprof's profile."""

import gzip
import io
from collections.abc import Callable, Iterator

from stepstats.exports.request import Request, by_process
from stepstats.formats.files import write_bytes
from stepstats.formats.timeline.layout import add_trace
from stepstats.formats.timeline.model import Timeline

MAX_DEFAULT_RECORDS = 1_000_000  # That is up to 250 MB of JSON, which a browser still opens.


def write_perfetto(request: Request) -> None:
    from stepstats.formats.timeline.perfetto import to_perfetto

    _write_timeline(request, to_perfetto)


def write_chrome(request: Request) -> None:
    from stepstats.formats.timeline.chrome import to_chrome

    _write_timeline(request, to_chrome)


def write_pprof(request: Request) -> None:
    from stepstats.exports.flame import to_pprof

    contents = to_pprof(by_process(request.batches()), request.remarks).SerializeToString()
    # pprof's files are gzipped whatever their name.
    is_packed_anyway = request.output.suffix.lower() == ".gz"
    write_bytes(request.output, contents if is_packed_anyway else gzip.compress(contents, 6, mtime=0))


def _write_timeline(request: Request, encode: Callable[[Timeline], Iterator[bytes]]) -> None:
    timeline = Timeline()
    for trace in request.to_fit(MAX_DEFAULT_RECORDS):
        add_trace(timeline, trace)
    contents = io.BytesIO()
    contents.writelines(encode(timeline))
    write_bytes(request.output, contents.getvalue())
