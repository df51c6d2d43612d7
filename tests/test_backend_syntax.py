from pathlib import Path

import pytest

from lockstep._base.errors import UsageError
from lockstep._engines.backends import default_backends, parse_backend, parse_backends
from support import ENGINES


def test_every_part():
    backend = parse_backend("old one=tvm@0.26.0:stock,model='a,b=c:d.onnx'")
    assert (backend.label, backend.engine.name, backend.version) == ("old one", "tvm", "0.26.0")
    assert (backend.options, backend.model) == ({"stock": "true"}, Path("a,b=c:d.onnx"))


def test_an_equals_sign_in_an_option_makes_no_label():
    backend = parse_backend("megengine:nchw88=off")
    assert (backend.label, backend.version, backend.options) == ("megengine:nchw88=off", "1.13.0", {"nchw88": "false"})


@pytest.mark.parametrize("address", ["grpc://board.local:50051", "grpcs://[::1]:1"])
def test_addresses(address):
    backend = parse_backend(f"board={address}")
    assert (backend.label, backend.text, backend.engine) == ("board", address, None)


def test_repeated_labels_are_numbered():
    backends = parse_backends(["tvm", "tvm#2=pytorch", "tvm", "tvm"])
    assert [backend.label for backend in backends] == ["tvm", "tvm#2", "tvm#3", "tvm#4"]


def test_the_default_backends_leave_out_engines_without_an_order():
    assert [backend.label for backend in default_backends()] == ENGINES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onnxruntme", "did you mean 'onnxruntime'"),
        ("tvm:stok", "did you mean 'stock'"),
        ("tvm:stock,stock", "given twice"),
        ("tvm:stock=maybe", "true or false"),
        ("tvm:model", "needs a value"),
        ("tvm:model='open", "cannot read"),
        ("tvm:stock,", "cannot read"),
        ("faulty:after=x", "whole number"),
        ("tvm@", "a backend is"),
        ("", "a backend is"),
        ("grpc://host", "HOST:PORT"),
        ("http://host:80", "HOST:PORT"),
        ("grpc://host:99999", "HOST:PORT"),
    ],
)
def test_bad_usage(text, message):
    with pytest.raises(UsageError, match=message):
        parse_backend(text)
