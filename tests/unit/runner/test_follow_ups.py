from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._engines.backends import parse_backends
from lockstep._runner.follow_ups import locate_command
from lockstep._schema.report import Case
from support import result_of


def test_a_switch_is_written_without_a_value(tmp_path):
    results = [result_of("onnxruntime", format="onnx"), result_of("tvm", status="error")]
    spec, backends = CaseSpec.of("m.onnx", seed=1, thorough=True), parse_backends(["onnxruntime", "tvm"], tmp_path)
    command = locate_command(Case(name="m", results=results), spec, backends, RunSettings())
    assert " ".join(command) == "lockstep locate m.onnx -b onnxruntime -b tvm --seed 1 --thorough"
