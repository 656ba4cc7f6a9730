"""A model's config.json with the operator's changes, which are vLLM's `hf_overrides`."""

from collections.abc import Mapping
from typing import Any

_TEXT = "text_config"
# transformers 4's name for the rope's section, and 5's.
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_FIELDS = (*_ROPE_SECTIONS, "rope_theta")
# These have nothing to do with scaling, so a new section must not lose them.
_UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section")


def overridden(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Each of `changes` replaces a field whole. Those in `text_config` are merged at any depth."""
    changed = {**values, **_respelled(values, changes)}
    text, text_changes = values.get(_TEXT), changes.get(_TEXT)
    if isinstance(text, dict) and isinstance(text_changes, dict):
        changed[_TEXT] = _merged(text, _respelled(text, text_changes))
    return changed


def misplaced(values: Mapping[str, Any], changes: Mapping[str, Any]) -> list[str]:
    """The changes that miss the text model, since its fields are in `text_config`."""
    text = values.get(_TEXT)
    if not isinstance(text, dict):
        return []
    return [name for name in changes if name in (*text, *_ROPE_FIELDS) and name not in values]


def _merged(values: Any, changes: Any) -> Any:
    if not (isinstance(values, dict) and isinstance(changes, dict)):
        return changes
    return values | {name: _merged(values.get(name), each) for name, each in changes.items()}


def _respelled(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes`, with those to the rope in the file's own spelling, which would hide any other."""
    changes = dict(changes)
    own = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    old = values.get(own)
    if not (old and isinstance(old, dict) and changes.keys() & _ROPE_FIELDS):
        return changes
    given = [changes[name] or {} for name in _ROPE_SECTIONS if name in changes]
    new = given[0] if given else old
    if not isinstance(new, dict):
        return changes | {own: new}
    if any(isinstance(each, dict) for each in (*old.values(), *new.values())):
        return changes  # Each type of layer has a section, in the one spelling that allows that.
    section = {name: old[name] for name in _UNSCALED_ROPE if name in old} | new
    if "type" in new:
        section["rope_type"] = new.get("rope_type", new["type"])
    if "rope_theta" in changes and "rope_theta" in section:
        section["rope_theta"] = changes["rope_theta"]
    return {name: changes[name] for name in changes if name not in _ROPE_SECTIONS} | {own: section}
