from Cython.Build import cythonize
from setuptools import setup

import lpem

setup(
    name="monitor",
    version="1",
    py_modules=[],
    ext_modules=cythonize("monitor.pyx", include_path=[lpem.get_include()], language_level=3),
)
