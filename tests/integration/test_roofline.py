from lockstep._runtime.roofline import machine_roofline


def test_the_limits_are_kept_until_asked_for_again_and_then_only_rise(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path))
    first = machine_roofline(1)
    [stored] = tmp_path.glob("models/roofline-*.json")
    for gflops, is_replaced in [(first.gflops / 100, True), (first.gflops * 100, False)]:
        stored.write_text(first.model_copy(update={"gflops": gflops}).model_dump_json())
        assert machine_roofline(1).gflops == gflops
        assert (machine_roofline(1, again=True).gflops > gflops) == is_replaced
        assert machine_roofline(1).gflops >= gflops
