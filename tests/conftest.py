import os
import signal
from pathlib import Path

import pytest

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of benchmark records, which are not part of the repository."""
    folder = os.environ.get("LPEM_DATA")
    if not folder:
        pytest.skip("set LPEM_DATA to the folder of benchmark records")
    return Path(folder)
