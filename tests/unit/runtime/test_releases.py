import pytest
from packaging.tags import parse_tag

from lockstep._runtime.environments.releases import wheel_pythons


@pytest.mark.parametrize(
    ("tag", "requires", "pythons"),
    [
        ("cp311-cp311-manylinux_2_28_x86_64", None, [11]),
        ("cp39-cp39-manylinux2014_x86_64", None, []),
        ("cp313-cp313t-manylinux_2_28_x86_64", None, []),
        ("cp312-cp312-manylinux_2_28_aarch64", None, []),
        ("cp312-cp312-musllinux_1_2_x86_64", None, []),
        ("cp38-abi3-linux_x86_64", "<3.12", [10, 11]),
        ("py3-none-any", ">=3.11,<3.13", [11, 12]),
    ],
)
def test_the_pythons_that_a_wheel_serves(tag, requires, pythons):
    assert sorted(wheel_pythons(parse_tag(tag), "linux-64", requires)) == pythons
