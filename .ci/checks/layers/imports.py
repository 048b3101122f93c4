"""Finds which modules of a Rust crate each of its source files refers to."""

import re
from collections.abc import Iterator
from pathlib import Path

ModulePath = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
INLINE_TESTS = re.compile(r"^#\[cfg\((all\()?test\b[^\n]*\nmod \w+ \{.*?^\}", re.S | re.M)
TEST_MODULE = re.compile(r"#\[cfg\((?:all\()?test\b[^\]]*\]\s*(?:pub\S* )?mod (\w+);")
PATH_START = re.compile(r"(?<![\w:])(?<!\(in )(?:\$?crate|super|self)::|(?<=\buse )(?=[\w{])")
TOKEN = re.compile(r"\s*(\$?\w+|::|\S)")


def read_modules(source_directory: Path) -> dict[ModulePath, str]:
    """Returns the code of each library module, without comments, literals and tests."""
    modules = {}
    for file in sorted(source_directory.rglob("*.rs")):
        parts = file.relative_to(source_directory).with_suffix("").parts
        if parts[0] not in ("bin", "main"):
            path = parts[:-1] if parts[-1] == "mod" or parts == ("lib",) else parts
            modules[path] = INLINE_TESTS.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
    tests = [(*path, name) for path, code in modules.items() for name in TEST_MODULE.findall(code)]
    return {
        path: code
        for path, code in modules.items()
        if not any(path[: len(test)] == test for test in tests)
    }


def parse_use_tree(code: str, offset: int, prefix: ModulePath) -> tuple[list[ModulePath], int]:
    """Returns the paths of the path or use tree at `offset`, and the offset after it."""
    while token := TOKEN.match(code, offset):
        offset = token.end()
        if token[1] == "{":
            paths = []
            while not code[offset:].lstrip().startswith("}"):
                branch, offset = parse_use_tree(code, offset, prefix)
                paths += branch
                separator = re.compile(r"(\s+as \w+)?\s*,?").match(code, offset)
                offset = separator.end() if separator else offset
            return paths, code.index("}", offset) + 1
        prefix = (*prefix, token[1].lstrip("$"))
        if not code.startswith("::", offset):
            break
        offset += 2
    return [prefix], offset


def find_paths(module: ModulePath, code: str) -> Iterator[ModulePath]:
    """Yields each path in `code`, relative to the crate's root."""
    end = 0
    for start in PATH_START.finditer(code):
        if start.start() >= end:
            paths, end = parse_use_tree(code, start.start(), ())
            for path in paths:
                resolved = module
                for name in path:
                    special = {"crate": (), "super": resolved[:-1], "self": resolved}
                    resolved = special.get(name, (*resolved, name))
                yield resolved


def find_imports(source_directory: Path) -> dict[ModulePath, set[ModulePath]]:
    """Returns the modules that each module refers to, following the root's re-exports."""
    modules = read_modules(source_directory)
    reexports = {path[-1]: path for path in find_paths((), modules[()]) if path[:1] in modules}

    def find_module(path: ModulePath) -> ModulePath:
        if path and path[:1] not in modules:
            path = reexports.get(path[0], path)
        while path not in modules:
            path = path[:-1]
        return path

    return {
        module: {find_module(path) for path in find_paths(module, code)} - {module}
        for module, code in modules.items()
        if module
    }
