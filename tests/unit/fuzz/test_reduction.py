import numpy as np

from lockstep._fuzz.faults import Fault
from lockstep._fuzz.reduction import Reducer
from lockstep._fuzz.traits import suspects, traits
from lockstep._schema.fuzzing import Cause

from .graphs import sample_of

FAULT = Fault("engine", "wrong", "values", "it differs")
BODY = """
    a = Relu(x)
    b = MaxPool <kernel_shape = [2], strides = [2], pads = [1, 0], dilations = [2]> (a)
    c = Mul(b, w)
    d = Softmax <axis = -2> (c)
    y = Neg(d)
"""


def reduced(is_faulty, dtype=np.float16):
    random = np.random.default_rng(0)
    sample = sample_of(BODY, "y, b", opset=12, x=dtype(random.random((3, 5, 40))), w=dtype(random.random((5, 1))))
    reducer = Reducer(sample, FAULT, lambda candidate: FAULT if is_faulty(candidate) else None)
    reducer.drop_nodes()
    reducer.simplify()
    reducer.shrink()
    return sample, reducer


def test_only_what_the_fault_needs_is_left():
    whole, reducer = reduced(lambda sample: any("dilations" in node.attributes for node in sample.nodes))
    sample = reducer.sample
    assert (sample.operators, traits(sample, sample.nodes)) == (["MaxPool"], {"dilations"})
    assert [array.size < 30 for array in sample.inputs.values()] == [True]
    assert not reducer.is_general
    cause = Cause(backends=["engine"], kind="wrong", operators=["MaxPool"], conditions=["dilations"])
    assert suspects(whole, cause) == [whole.nodes[1]]
    assert suspects(whole, cause.model_copy(update={"conditions": ["ceil_mode"]})) == []


def test_a_fault_of_a_fusion_keeps_both_nodes():
    def is_fused(sample):
        return sample.operators.count("Mul") and "Softmax" in sample.operators and "c" not in sample.outputs

    sample = reduced(is_fused)[1].sample
    assert (sample.operators, sample.outputs) == (["Mul", "Softmax"], ("d",))


def test_a_fault_of_a_type_belongs_to_no_operator():
    reducer = reduced(lambda sample: any(x.dtype == np.float64 for x in sample.inputs.values()), np.float64)[1]
    assert reducer.is_general
    assert traits(reducer.sample, reducer.sample.nodes) == {"float64"}
