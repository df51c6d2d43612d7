"""Finds the files that a user's Python file needs by reading it. Only a service runs it."""

import ast
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from lockstep._base.artifacts import ArtifactFile
from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes


def _parsed(path: Path) -> ast.Module:
    first_bytes(path, "the Python file")
    try:
        return ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid Python: {error}") from error


def _files_of(module: str, root: Path) -> Iterator[Path]:
    """Yields the files in `root` that importing a module runs."""
    parts = module.split(".")
    for stem in (root.joinpath(*parts[: count + 1]) for count in range(len(parts))):
        yield from filter(Path.is_file, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))


def _imports(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    """Yields the imported files that lie in `root`, or whose import is relative."""
    for node in ast.walk(tree):
        start, modules = root, []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[min(node.level, len(path.parents)) - 1] if node.level else root
            modules = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        yield from (file for module in modules for file in _files_of(module, start))


def _custom_imports(tree: ast.Module) -> list[str]:
    """Names the modules that a config lists under `custom_imports`."""
    values = (x.value for x in tree.body if isinstance(x, ast.Assign) and ast.unparse(x.targets[0]) == "custom_imports")
    texts = (node.value for value in values for node in ast.walk(value) if isinstance(node, ast.Constant))
    return [
        text
        for text in texts
        if isinstance(text, str) and all(map(str.isidentifier, text.split("."))) and text != "imports"
    ]


def _bases(tree: ast.Module, path: Path, package: str) -> Iterator[Path]:
    for node in tree.body:
        if isinstance(node, ast.Assign) and any(getattr(target, "id", "") == "_base_" for target in node.targets):
            try:
                names = ast.literal_eval(node.value)
            except (ValueError, TypeError):
                raise UsageError(f"{path}: _base_ must be a path, or a list of paths") from None
            for name in map(str, names if isinstance(names, list | tuple) else [names]):
                if name.startswith(f"{package}::"):
                    continue
                if "::" in name or not (path.parent / name).is_file():
                    advice = "copy it out of that package, and name the copy" if "::" in name else "it does not exist"
                    raise UsageError(f"{path}: its _base_ {name} cannot be read: {advice}")
                yield path.parent / name


def _gather(
    first: Path, needs: Callable[[ast.Module, Path], Iterable[Path]], roots: Sequence[Path] = ()
) -> list[ArtifactFile]:
    """Names the files from a folder that holds all of them, and the `roots` that they are imported from."""
    found = [Path(os.path.normpath(first.absolute()))]
    for path in found:
        others = needs(_parsed(path), path) if path.suffix == ".py" else ()
        found += [one for one in dict.fromkeys(Path(os.path.normpath(other)) for other in others) if one not in found]
    root = Path(os.path.commonpath([*map(os.path.normpath, roots), *(path.parent for path in found)]))
    return [ArtifactFile.of(path, path.relative_to(root).as_posix()) for path in found]


def with_imports(path: Path) -> list[ArtifactFile]:
    return _gather(path, lambda tree, file: _imports(tree, file, path.absolute().parent))


def with_bases(config: Path, package: str) -> list[ArtifactFile]:
    """Returns an mmengine config with the files that it inherits from or imports. Its reader has those in `package`."""
    first_bytes(config, "the config")
    # mmengine's tools are run from a project's root, which is a folder above the config.
    folders = config.absolute().parents
    roots = [folders[0]]

    def needs(tree: ast.Module, file: Path) -> Iterator[Path]:
        yield from _bases(tree, file, package)
        for module in _custom_imports(tree):
            if root := next((one for one in folders if any(_files_of(module, one))), None):
                roots.append(root)
                yield from _files_of(module, root)
        for root in dict.fromkeys(roots):
            yield from _imports(tree, file, root)

    return _gather(config, needs, roots)
