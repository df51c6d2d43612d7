import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep._base.errors import UsageError
from lockstep._engines.backends import default_backends, parse_backend, parse_backends
from support import ENGINES, SAMPLES
from unit.strategies import made_of


def test_every_part():
    backend = parse_backend("old one=tvm@0.26.0:stock,model='a,b=c:d.onnx'")
    assert backend.label == "old one"
    assert backend.engine.name == "tvm"
    assert backend.version == "0.26.0"
    assert backend.options == {"stock": "true"}
    assert backend.model == Path("a,b=c:d.onnx")


def test_an_equals_sign_in_an_option_makes_no_label():
    backend = parse_backend("megengine:nchw88=off")
    assert backend.label == "megengine:nchw88=off"
    assert backend.version == "1.13.0"
    assert backend.options == {"nchw88": "false"}


@pytest.mark.parametrize("address", ["grpc://board.local:50051", "grpcs://[::1]:1"])
def test_addresses(address):
    backend = parse_backend(f"board={address}")
    assert backend.label == "board"
    assert backend.text == address
    assert backend.engine is None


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


@given(made_of("tvm", "onnxruntime", "grpc://", "stock", "mcpu", "wheel=", "model=", "~", "0.1", "80", *"=:,@'[]"))
def test_any_backend_text_is_read_or_refused(text):
    with contextlib.suppress(UsageError):
        assert parse_backend(text).text in text


@given(
    st.text(min_size=1).filter(lambda label: not {*label} & {*"=:\0"}),
    st.text(min_size=1).filter(lambda value: not {*value} & {*"'\0"}),
    st.booleans(),
)
def test_a_label_and_a_quoted_value_come_back_as_they_were(label, value, is_stock):
    first, second = parse_backends([f"{label}=tvm:mcpu='{value}',stock={is_stock}"] * 2)
    assert first.label == label
    assert first.options == {"mcpu": value, "stock": str(is_stock).lower()}
    assert second.label == f"{label}#2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"input": ["llvm", "conv2d_NCHWc.x86", [], {}], "config": {}, "result": [[0.1], 0], "version": 0.2}',
            "an AutoTVM log",
        ),
        ('{"i": ["llvm", "topi_nn_conv2d", [], {}], "r": [[0.1], 0], "v": 0.1}', "an AutoTVM log"),
        ('{"i": [], "r": [], "v": "v0.6"}', "an auto-scheduler log"),
        ("[0, [[], [0.1]]]", "a MetaSchedule database"),
        ('{"format": 1, "task": "matmul",}', "line 1 is no tuning record"),
        ('{"format": 2}', "upgrade it"),
        ("latency,3", "line 1 is no tuning record"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, text, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(UsageError, match=message):
        parse_backend("tvm-lockstep:trials=5,records=log", tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("records=absent", "No such file"),
        ("stock,trials=5", "do not go together"),
        ("trials=5,tuner=xgbost", "did you mean 'xgboost'"),
        ("tuner=grid", "needs trials"),
        (f"records={SAMPLES / 'records-1.jsonl'}", "write tvm-lockstep in place of tvm"),
        ("trials=5,records=new", "write tvm-lockstep in place of tvm .* or give database=DIR"),
        ("database=.", "is no MetaSchedule database: it lacks database_workload.json"),
        ("pipeline=mine.py", "name the function too"),
        ("pipeline=absent.py:build", "No such file"),
        ("pipeline=zero,trials=5", "do not go together"),
        ("tracker=host:9190", "needs key"),
        ("server=host", "is HOST:PORT"),
    ],
)
def test_options_that_make_no_sense(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        parse_backend(f"tvm:{options}", tmp_path)
