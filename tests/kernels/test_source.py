import ast
import gc
import traceback

from tempoact.kernels import source


def test_a_file_is_parsed_though_a_finalizer_would_parse_too():
    def parse_deeper(*_, depth=9):
        return parse_deeper(depth=depth - 1) if depth else ast.parse("a + b")

    gc.callbacks.append(parse_deeper)
    try:
        tree = source.parse_file(traceback.format_exc.__code__)
    finally:
        gc.callbacks.remove(parse_deeper)
    assert "format_exc" in {each.name for each in tree.body if isinstance(each, ast.FunctionDef)}
    assert gc.isenabled()
