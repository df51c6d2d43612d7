"""Finds how the circumstances of two results differ."""

from lockstep._schema.report import Host, Result

# This maps a name to its old and its new value. A value is None where that side lacks it.
Changes = dict[str, tuple[str | None, str | None]]


def _changes(old: dict[str, str], new: dict[str, str]) -> Changes:
    if old == new:
        return {}
    return {name: (old.get(name), new.get(name)) for name in sorted(old | new) if old.get(name) != new.get(name)}


def changed_packages(old: Result, new: Result) -> Changes:
    return _changes(old.packages, new.packages)


def _settings(result: Result) -> dict[str, str]:
    host = result.host or Host()
    settings = {
        "engine": result.engine,
        "version": result.version,
        "build": result.build,
        # Lockstep's own images change with Lockstep, and their packages are listed.
        "image": result.build and result.image_id,
        "converter": result.converter,
        "model": result.model_sha256 and result.model_sha256[:12],
        "schedules": result.schedules,
        "device": result.device,
        "launcher": result.launcher,
        "threads": result.threads,
        "cpuset": ",".join(map(str, result.cpuset)),
        "cpu": host.cpu,
        "cpu quota": host.cpu_quota,
        "kernel": host.kernel,
        **{f"option {name}": value for name, value in result.options.items()},
    }
    return {name: str(value) for name, value in settings.items() if value}


def changed_environment(old: Result, new: Result) -> Changes:
    return _changes(_settings(old), _settings(new)) | changed_packages(old, new)


def changes_text(changes: Changes) -> str:
    return ", ".join(f"{name} {old or 'none'} → {new or 'none'}" for name, (old, new) in changes.items())


def fallbacks_beyond(result: Result, other: Result) -> list[str]:
    """Names the optimisations that `result` had to give up, and that `other` ran with."""
    if other.options.get("stock") == "true":
        return []
    # One that is no option counts as used, unless the other's report is too old to list its fallbacks.
    by_default = "false" if other.fallbacks is None else "true"
    names = (name for name in result.fallbacks or () if name not in (other.fallbacks or ()))
    return [name for name in names if other.options.get(name, by_default) == "true"]
