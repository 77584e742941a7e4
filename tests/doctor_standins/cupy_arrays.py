"""The arrays that the doctor's checks use, added to the stand-in CuPy."""

from types import SimpleNamespace

from tests.standins.gpu import COPY, MEMSET


def install(cupy, gpu, *, bytes_lost=0):
    pool, elementwise = cupy.get_default_memory_pool(), cupy.RawKernel("", "elementwise")

    class Array:
        def __init__(self, size):
            self.block = pool.malloc(size)

        def __getitem__(self, _):
            return self

        def compute(self, *_):
            elementwise((1,), (1,), (1000,))
            return self

        __add__ = __rmul__ = __setitem__ = compute

        def get(self):
            gpu.transfer(COPY, self.block.size - bytes_lost, direction=2)

    def filled(kind, size):
        gpu.transfer(kind, size)
        return Array(size)

    def alloc_pinned_memory(size):
        return cupy.cuda.pinned_memory.PooledPinnedMemory(SimpleNamespace(ptr=4096, size=size), None)

    cupy.float32, cupy.cuda.alloc_pinned_memory = None, alloc_pinned_memory
    cupy.ones = lambda shape, _: Array(shape[0] * shape[1])
    cupy.zeros = lambda size, _: filled(MEMSET, size)
    cupy.asarray = lambda host: filled(COPY, host.nbytes)
