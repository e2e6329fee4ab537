import runpy
from pathlib import Path

import pytest

import lpem


def test_the_stub_and_the_package_export_the_same_objects():
    stub = runpy.run_path(str(Path(lpem.__file__).with_suffix(".pyi")))
    assert sorted(stub["__all__"]) == lpem.__all__
    assert all(getattr(lpem, name) is stub[name] for name in lpem.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Weiner'"):
        _ = lpem.Weiner
