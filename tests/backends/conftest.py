import ctypes
import importlib.metadata

import pytest


@pytest.fixture(scope="session")
def nvrtc_library():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("no nvidia-cuda-nvrtc")
    return ctypes.CDLL(str(next(file for file in files if file.name.startswith("libnvrtc.so")).locate()))
