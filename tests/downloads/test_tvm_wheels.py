"""Wheels of TVM with a fault in them, which `tvm` must show."""

import subprocess
import sys
import zipfile

import pytest

from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._engines.discovery import engine_named
from support import Graph

pytestmark = pytest.mark.full

ANOTHER_CONV = """
from tvm import ir as _ir, te as _te
_conv = _ir.Op.get("relax.nn.conv2d")
_conv.reset_attr("FLegalize")

@register_legalize("relax.nn.conv2d")
def _planted(builder, call):
    return builder.call_te(lambda x, w: {result}, *call.args, primfunc_name_hint="conv2d")
"""
CONV = "topi.nn.conv2d_nchw(x, w, 1, 1, 1)"
WRONG_PASS = """
_FuseTIR = FuseTIR

def FuseTIR():
    from tvm import relax

    @relax.expr_functor.mutator
    class SwapOperands(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            if "subtract" not in str(call.args[0]):
                return call
            return relax.call_tir(call.args[0], [*call.args[1].fields][::-1], call.ty)

    def swap(module, _):
        module["main"] = SwapOperands(module).visit_expr(module["main"])
        return module

    return tvm.transform.Sequential([_FuseTIR(), tvm.transform.module_pass(swap, opt_level=0)])
"""
OPERATORS = "tvm/relax/transform/legalize_ops/nn.py"
FAULTS = {
    "operator": (OPERATORS, ANOTHER_CONV.format(result=f"topi.multiply({CONV}, 1.01)")),
    "pass": ("tvm/relax/transform/transform.py", WRONG_PASS),
    "speed": (OPERATORS, ANOTHER_CONV.format(result=f"topi.maximum({CONV}, topi.maximum({CONV}, {CONV}))")),
}


def wheel_with(fault):
    name, addition = FAULTS[fault]
    release = f"apache-tvm=={engine_named('tvm').version}"

    def build(folder):
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", release]
        subprocess.run([sys.executable, "-m", "pip", *download, "--dest", folder / "sound"], check=True)
        [sound] = (folder / "sound").iterdir()
        with zipfile.ZipFile(sound) as original, zipfile.ZipFile(folder / sound.name, "w") as rebuilt:
            for member in original.namelist():
                rebuilt.writestr(member, original.read(member) + addition.encode() * (member == name))
        sound.unlink()

    [wheel] = build_once(cache_root() / "models" / f"tvm-{fingerprint(release, name, addition)}", build).glob("*.whl")
    return f"mine=tvm:wheel={wheel}"


@pytest.fixture
def model(tmp_path):
    g = Graph()
    x = g.Conv(g.input("x", 1, 32, 28, 28), g.weights(32, 32, 3, 3), pads=[1] * 4)
    g.output(g.Sub(g.Softmax(x), g.Softmax("x")))
    return g.save(tmp_path / "m.onnx")


@pytest.mark.parametrize("fault", ["operator", "pass"])
def test_a_wrong_result_is_a_mismatch(lockstep, model, fault):
    outcome = lockstep("run", model, "-b", "tvm", "-b", wheel_with(fault), "--out", "out")
    assert (outcome.code, outcome.case["verdict"]) == (1, "mismatch"), outcome
    assert outcome.results["mine"]["fallbacks"] == []


def test_an_operator_that_does_three_times_the_work_fails_the_gate(lockstep, model):
    outcome = lockstep("run", model, "-b", "tvm", "-b", wheel_with("speed"), "--max-slowdown", 5, "--out", "out")
    assert (outcome.code, outcome.case["verdict"]) == (1, "agree"), outcome
    assert "beyond --max-slowdown 5" in outcome.text
