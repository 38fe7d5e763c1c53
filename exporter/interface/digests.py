"""The texts among an example's arguments, stored as digests: a call can be checked, and the text is not there."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Callable

from exporter.interface.metadata import Interface, Tree
from exporter.interface.pytree import PyTree

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_SHORTEST_QUOTED = 8  # characters; a shorter argument is inside a result by chance


def digest_of(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def is_digest(constant: object) -> bool:
    return isinstance(constant, str) and bool(_DIGEST.fullmatch(constant))


def texts_of(value: object) -> list[str]:
    """What may be stored for an argument. An enum of strings is stored as its value."""
    return [*([str.__str__(value)] if isinstance(value, str) else []), str(value), repr(value)]


def without_texts(interface: Interface) -> Interface:
    """A result that quotes an argument gets the digest too."""
    digests: dict[str, str] = {}

    def unquoted(result: str) -> str:
        if result in digests:
            return digests[result]
        for text in sorted(digests, key=len, reverse=True):
            if len(text) >= _SHORTEST_QUOTED:
                result = result.replace(text, digests[text])
        return result

    def digested(text: str) -> str:
        return digests.setdefault(text, digest_of(text))

    return dataclasses.replace(
        interface,
        arguments=interface.arguments and _mapped(interface.arguments, digested),
        other_arguments=tuple(_mapped(form, digested) for form in interface.other_arguments),
        results=interface.results and _mapped(interface.results, unquoted),
        patch=interface.patch and _mapped(interface.patch, unquoted),
    )


def with_texts(result: object, arguments: object) -> object:
    if not isinstance(result, str) or not _DIGEST.search(result):
        return result
    given = (leaf for _, leaf in PyTree.of(arguments).leaves() if not hasattr(leaf, "shape"))
    texts = {digest_of(text): text for leaf in given for text in texts_of(leaf)}
    return _DIGEST.sub(lambda match: texts.get(match[0], match[0]), result)


def _mapped(tree: Tree, replace: Callable[[str], str]) -> Tree:
    match tree:
        case {"constant": str(text)}:
            return {"constant": replace(text)}
        case {"dict": entries}:
            return tree | {"dict": [[key, _mapped(child, replace)] for key, child in entries]}
        case {"sequence": item}:
            return {"sequence": _mapped(item, replace)}
        case {"tuple": children} | {"list": children}:
            return {kind: [_mapped(child, replace) for child in children] for kind in tree}
    return tree
