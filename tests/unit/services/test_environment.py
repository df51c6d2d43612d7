import pytest

from lockstep_common.manifest import Variables, read_manifest
from lockstep_services.server.environment import worker_variables
from lockstep_services.worker.allocator import VARIABLES
from support import ROOT

ENGINES = ROOT / "services" / "lockstep_services" / "engines"


@pytest.mark.parametrize(("in_container", "passed"), [(False, {"TVM_NDK_CC"}), (True, {"TVM_NDK_CC", "OTHER"})])
def test_a_manifest_says_which_variables_pass(in_container, passed):
    given = dict.fromkeys(["TVM_NDK_CC", "TVM_NUM_THREADS", "OMP_NUM_THREADS", "OTHER"], "1")
    variables = read_manifest(ENGINES / "tvm", "tvm").variables
    assert worker_variables(variables, in_container=in_container, given=given).keys() == passed | VARIABLES.keys()


def test_a_fixed_variable_overrides_the_users():
    variables = Variables(inherited=("A",), fixed={"A": "fixed"})
    assert worker_variables(variables, in_container=False, given={"A": "given"}) == {**VARIABLES, "A": "fixed"}


@pytest.mark.parametrize(("listed", "expected"), [("", "33554432"), ("MALLOC_MMAP_THRESHOLD_", "1")])
def test_the_allocators_thresholds_are_fixed_unless_the_user_passes_them_on(listed, expected):
    given = {"MALLOC_MMAP_THRESHOLD_": "1", "LOCKSTEP_WORKER_ENV": listed}
    assert worker_variables(Variables(), in_container=False, given=given)["MALLOC_MMAP_THRESHOLD_"] == expected


SECRETS = {
    "HF_TOKEN": "hf_1",
    "HF_S3_SECRET_ACCESS_KEY": "1",
    "https_proxy": "http://me:1@proxy:3128",
    "HTTP_PROXY": "me:1@proxy:3128",
    "HF_ENDPOINT": "https://token@mirror/hub",
}


@pytest.mark.parametrize("in_container", [False, True])
@pytest.mark.parametrize("engine", sorted(path.parent.name for path in ENGINES.glob("*/engine.toml")))
def test_no_worker_gets_a_credential_unless_the_user_names_it(engine, in_container):
    variables = read_manifest(ENGINES / engine, engine).variables
    for listed, passed in (("", set()), ("HF_*", set()), ("HF_TOKEN", {"HF_TOKEN"})):
        found = worker_variables(variables, in_container=in_container, given=SECRETS | {"LOCKSTEP_WORKER_ENV": listed})
        assert found.keys() & SECRETS.keys() == passed


def test_a_factory_can_still_download_public_weights():
    given = {"HF_HOME": "/hub", "https_proxy": "http://proxy:3128"}
    found = worker_variables(read_manifest(ENGINES / "pytorch", "pytorch").variables, in_container=False, given=given)
    assert found.items() >= given.items()
