import pytest

from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._config.suite_files import load_suite
from lockstep._workflows.run import Plan


def test_a_suite_sweeps_the_prompt_and_the_batch(tmp_path):
    entry = 'model = "hf:a/b"\nprompt_tokens = [16, 128]\nbatch_size = [1, 4]'
    (tmp_path / "s.toml").write_text(f'scenario = "generate"\nnew_tokens = 8\n[[models]]\n{entry}')
    cases = {case.name: case.generation for case in load_suite(str(tmp_path / "s.toml"))}
    assert (len(cases), cases["a/b batch=4 prompt_tokens=128"].prompt_tokens) == (4, 128)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_latency": 5}, 'needs scenario = "throughput"'),
        ({"scenario": "throughput", "new_tokens": 5}, 'needs scenario = "generate"'),
        ({"scenario": "throughput", "max_latency": 5, "iterations": 9}, "drop --iterations"),
        ({"scenario": "generate", "dims": {"length": 4}}, "generate has no --dim"),
        ({"scenario": "generate", "prompt": "a", "prompt_tokens": 4}, "not both"),
        ({"scenario": "generate", "new_tokens": 1}, "new-tokens"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        Plan([CaseSpec.of("m").with_options(given)], RunSettings())
