"""XML files as dicts, so that their elements and attributes are accounted for as the fields of JSON are."""

import re
from collections.abc import Collection
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from lit_mm.errors import DataError
from lit_mm.sources import storage
from lit_mm.sources.textfiles import read_text

_TEXT = "(text)"
Node = dict[str, Any]
"""An element: its children and attributes by their names in lower case. A child that is only text is that text."""


class _Attribute(str):
    """Tells `<a b="1"/>` from `<a><b>1</b></a>`."""


def read_xml(file: str, repeated: Collection[str]) -> tuple[str, Node]:
    """The root's tag and content. Elements whose tag is among the `repeated` come as lists of nodes."""
    with storage.open_file(file) as raw:
        declared = re.match(rb"""<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", raw.read(200), re.IGNORECASE)
    try:
        text = storage.read_bytes(file).decode(declared[1].decode()) if declared else read_text(file)
        root = fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
        return _plain(root.tag), _node(root, repeated)
    except DefusedXmlException:
        raise DataError("XML entities are not expanded. Remove the DOCTYPE.") from None
    except (ParseError, LookupError, ValueError) as error:
        raise DataError(f"not valid XML: {error}.") from None
    except RecursionError:
        raise DataError("its elements are nested too deeply.") from None


def _plain(name: str) -> str:
    return name.rpartition("}")[2].lower()


def _node(element: Element, repeated: Collection[str]) -> Node:
    node: Node = {}
    for inner in element:
        tag = _plain(inner.tag)
        if tag in repeated:
            node.setdefault(tag, []).append(_node(inner, repeated))
        else:
            value = _node(inner, repeated) if len(inner) or inner.attrib else (inner.text or "").strip()
            node[f"{tag} (repeated)" if tag in node else tag] = value
    for name, text in element.items():
        name = _plain(name)
        node[f"{name} (repeated)" if name in node else name] = _Attribute(text)
    if text := (element.text or "").strip():
        node[_TEXT] = text
    return node


def child(node: Node, tag: str) -> Node | None:
    """The first child element with this tag."""
    found = children(node, tag)
    return found[0] if found else None


def children(node: Node, tag: str) -> list[Node]:
    if isinstance(dict.get(node, tag), _Attribute) or (value := node.get(tag)) is None:
        return []
    return value if isinstance(value, list) else [{_TEXT: value} if isinstance(value, str) else value]


def text_of(node: Node | None, *tags: str) -> str | None:
    """The text of the element, or of the one that these tags lead to; None where there is none."""
    for tag in tags:
        node = child(node, tag) if node else None
    return (node.get(_TEXT) or None) if node else None


def attribute(node: Node, name: str) -> str | None:
    return (node.get(name, "").strip() or None) if isinstance(dict.get(node, name), _Attribute) else None
