import pytest

from lockstep._base.errors import UsageError
from lockstep._onnx.model import load_model

TEXT = "add (float[batch, 4] x) => (float[batch, 4] y)\n{\n  # Größe\n  y = Add(x, x)\n}\n"
pytestmark = pytest.mark.usefixtures("this_process_cache")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_text_needs_no_header_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "m.onnxtxt").write_text(TEXT, encoding=encoding, newline=newline)
    model = load_model(tmp_path / "m.onnxtxt")
    assert ([node.op_type for node in model.graph.proto.node], model.graph.opset) == (["Add"], 20)


def test_a_header_sets_the_opset(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(f'<opset_import: ["" : 13]>\n{TEXT}')
    assert load_model(tmp_path / "m.onnxtxt").graph.opset == 13


def test_a_mistake_is_named_with_its_line(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(TEXT.replace("Add(x, x)", "Add x, x)"))
    with pytest.raises(UsageError, match=r"m\.onnxtxt is not in ONNX's text syntax, line 4"):
        load_model(tmp_path / "m.onnxtxt")
