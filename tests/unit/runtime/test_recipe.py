from lockstep._base.progress import Progress
from lockstep._engines.backends import parse_backend
from lockstep._runtime.environments.recipe import engine_recipe


def test_mkl_is_pinned_only_where_it_exists():
    recipes = [engine_recipe(parse_backend("pytorch"), name, Progress()) for name in ("linux-64", "linux-aarch64")]
    assert [[pin for pin in recipe.conda if "mkl" in pin] for recipe in recipes] == [["mkl=2026.1.0"], []]
