import os

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname):
        """Python 3.15 would add the platform to the name, and then earlier ones would not find it in the same wheel."""
        return os.path.join(*fullname.split(".")) + ".abi3.so"


# A plain shared library that ctypes loads. It is optional: without a compiler, CUDA events time the nodes.
setup(
    ext_modules=[Extension("stepstats.cuda._native", ["cuda/cupti_bridge.c"], optional=True, py_limited_api=True)],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
