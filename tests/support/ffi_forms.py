"""What the handlers decode, from their sources, and what a program's custom calls give them."""

import ast
import re

import numpy as np

from tests.support.programs import ROOT

# The attributes whose names a decoder computes, by the expression that it computes them with.
_COMPUTED_NAMES = {
    "name": ["window_left", "window_right"],
    'name + "_scale_tokens"': [f"{each}_scale_tokens" for each in ("query", "key", "value")],
}


def source_of(path):
    return re.sub(r"//.*", "", (ROOT / "cc" / path).read_text())


def enumerators(path, enum):
    """By their numbers, and without `kCount`."""
    (body,) = re.findall(rf"enum (?:class )?{enum} {{([^}}=]*)}}", source_of(path))
    return dict(enumerate(name for name in re.findall(r"\w+", body) if name != "kCount"))


def attributes_read():
    """By the stem of each file in cc/ffi that reads any."""
    found = {}
    for path in (ROOT / "cc" / "ffi").iterdir():
        for name in re.findall(r"\.attribute(?:_or)?(?:<[^(]*>)?\(([^,)]*)", source_of(path)):
            names = [name.strip('"')] if re.fullmatch(r'"\w+"', name) else _COMPUTED_NAMES[name]
            found.setdefault(path.stem, set()).update(names)
    return found


def _value(text):
    if text.startswith('"0x'):  # How MLIR prints a long array.
        return tuple(np.frombuffer(bytes.fromhex(text[3:-1]), "<i8").tolist())
    value = ast.literal_eval(text.capitalize())
    return tuple(value) if isinstance(value, list) else value


def calls_in(module):
    """Each call's target and attributes, and the last size and type of its operands and results."""
    for target, line in re.findall(r"custom_call @(jax_fmha_\w+)\((.*)", module):
        (attributes,) = re.findall(r"backend_config = {(.*?)}", line)
        pairs = re.findall(r"(\w+) = (?:dense<(.*?)>|([^ ,]+))", attributes)
        call = {"target": target} | {name: _value(one or other) for name, one, other in pairs}
        operands, results = re.search(r" : \((tensor.*)\) -> (.*)", line).groups()
        for key, types in (("operands", operands), ("results", results)):
            tensors = re.findall(r"tensor<[\dx?]*?(\d+|\?)x([a-z]\w*)>", types)
            call[key] = [(None if size == "?" else int(size), dtype) for size, dtype in tensors]
        yield call
