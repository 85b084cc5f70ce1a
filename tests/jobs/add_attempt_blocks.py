"""Puts the body of each step into `with job.attempt():` as a module loads, so that one recipe tests both ways."""

import ast
from importlib.machinery import SourceFileLoader
from pathlib import Path

_get_code = SourceFileLoader.get_code


class _AddBlocks(ast.NodeTransformer):
    def visit_For(self, loop):
        self.generic_visit(loop)
        source = ast.unparse(loop.body)
        takes_steps = any(call in ast.unparse(loop.iter) for call in ("job.steps(", "job.batches("))
        if takes_steps or ("job.update(" in source and "job.attempt(" not in source):
            block = ast.parse("with job.attempt(): pass").body[0]
            for node in ast.walk(block):
                ast.copy_location(node, loop.body[0])
            block.body = loop.body
            loop.body = [block]
        return loop


def with_blocks(source):
    return _AddBlocks().visit(ast.parse(source))


def _get_code_with_blocks(loader, name):
    if Path(loader.path).parent != Path(__file__).parent:
        return _get_code(loader, name)
    return compile(with_blocks(loader.get_source(name)), loader.path, "exec")


def install():
    SourceFileLoader.get_code = _get_code_with_blocks
