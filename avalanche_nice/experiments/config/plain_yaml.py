"""YAML as plain values, without the readings that surprise people."""

import re
from typing import Any

import yaml

MOST_BYTES = 2**18
MOST_VALUES = 100_000
MOST_DEPTH = 20

_TAG = "tag:yaml.org,2002:"
_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9_]*)$",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)$",
}


class _Loader(yaml.SafeLoader):
    """1e-3 is a number; 010, 1:30, dates and [[yes, no]] are text; a repeated key is an error."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MOST_DEPTH:
            raise ValueError(f"it is nested more than {MOST_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_sequence_node(self, anchor: Any) -> Any:
        node = super().compose_sequence_node(anchor)
        # Lists of lists hold class names or layer widths, and never a flag.
        for inner in node.value:
            for item in inner.value if isinstance(inner, yaml.SequenceNode) else ():
                if item.tag in (_TAG + "bool", _TAG + "null"):
                    item.tag = _TAG + "str"
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"key {key.value!r} appears twice" if isinstance(key.value, str) else "bad key"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node


_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))


def parse_yaml(text: str | bytes, name: str) -> Any:
    try:
        if len(text) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES // 1024} KiB")
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_expanded_size(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise ValueError(f"Cannot read {name}: {line}{error.problem}{hint}.") from error
    except yaml.reader.ReaderError as error:
        raise ValueError(f"Cannot read {name}: position {error.position} is not UTF-8 text.") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {name}: {error}.") from error


def _check_expanded_size(root: yaml.Node) -> None:
    """Aliases let a short text stand for a huge or endless value."""
    waiting, count = [(root, 1)], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if count > MOST_VALUES or depth > MOST_DEPTH:
            raise ValueError(f"its aliases expand beyond {MOST_VALUES} values or {MOST_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            waiting += [(child, depth + 1) for _, child in node.value]
