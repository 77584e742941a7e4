from setuptools import Extension, setup

# A plain shared library that ctypes loads. It is optional: without a compiler, CUDA events time the nodes.
setup(
    ext_modules=[Extension("collector.cuda._native", ["cuda/cupti_bridge.c"], optional=True, py_limited_api=True)],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
