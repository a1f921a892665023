import io
import pickle
import subprocess
import sys

import numpy as np
import pytest

from raygnn import RunError
from raygnn.storage.local_copy import LocalCopy

ARRAYS = {"rows": np.arange(3000, dtype=np.float32).reshape(1000, 3), "none": np.empty(0, int), "ids": np.arange(5)}


def read(name, size):
    file = io.BytesIO()
    np.save(file, ARRAYS[name])
    yield from (file.getvalue()[:100], file.getvalue()[100:])


def test_another_process_maps_a_copy_that_has_no_name(tmp_path):
    copy = LocalCopy(dict.fromkeys(ARRAYS, 0), read, tmp_path)
    code = "import pickle, sys; a = pickle.load(sys.stdin.buffer); print([int(a.map(n).sum()) for n in a.places])"
    sums = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(copy.arrays))
    assert sums.decode().strip() == str([int(array.sum()) for array in ARRAYS.values()])
    assert list(tmp_path.iterdir()) == []
    assert not copy.arrays.map("rows").flags.writeable


def test_a_folder_that_cannot_be_used_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"resources\.local_dir"):
        LocalCopy({"ids": 0}, read, tmp_path / "file")
