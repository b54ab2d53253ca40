"""The PJRT table against the header that TensorFlow's wheel holds."""

import ctypes
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from millstream import _native

pytestmark = pytest.mark.idle
# The table's own size and extensions, then a version struct of three words.
HEAD_WORDS = 5
Entry = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)


def slots_in_header():
    # Under pytest, the folder of TensorFlow's tests can be found by this name.
    tensorflow = find_spec("tensorflow")
    if not (tensorflow and tensorflow.origin):
        pytest.skip("needs TensorFlow's wheel")
    header = Path(tensorflow.origin).parent / "include/xla/pjrt/c/pjrt_c_api.h"
    return re.findall(r"_PJRT_API_STRUCT_FIELD\(\s*(PJRT_\w+)\)", header.read_text())


def test_each_slot_refuses_a_short_struct_or_names_itself():
    names = slots_in_header()
    get_table = ctypes.CDLL(_native.__file__).GetPjrtApi
    get_table.restype = ctypes.POINTER(ctypes.c_size_t)
    table = get_table()
    entries = dict(zip(names, map(Entry, table[HEAD_WORDS : table[0] // 8]), strict=False))
    assert len(entries) > 100

    for name, entry in entries.items():
        about = (ctypes.c_size_t * 5)(40, 0, entry((ctypes.c_size_t * 1)(8)))
        entries["PJRT_Error_Message"](about)
        message = ctypes.string_at(about[3], about[4]).decode()
        entries["PJRT_Error_Destroy"](about)
        assert message.endswith((name, "a PJRT caller as old as this one"))
        if name.endswith("_Destroy") and not message.endswith(name):
            assert entry((ctypes.c_size_t * 3)(24, 0, 0)) == 0, f"{name} must accept null"
