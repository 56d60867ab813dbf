"""Writes docs/api.md from the docstrings."""

import inspect
import re

import etlmanage
from etlmanage import errors, testing
from etlmanage.api.increment import KINDS


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def prose(thing):
    """Docstring sections become lists."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing) or "")
    text = re.sub(r"^(Args|Raises):$", r"\1:\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}(\w+):", r"- `\1`:", text, flags=re.MULTILINE)


def members(kind, without=object):
    for name, member in inspect.getmembers(kind):
        inherited = inspect.getattr_static(without, name, None) is inspect.getattr_static(
            kind, name
        )
        if not name.startswith("_") and not inherited:
            shown = name if isinstance(member, property) else name + signature(member)
            text = prose(member).replace("\n\n", " ").replace("\n", " ")
            yield f"- **`{shown}`** {text}".rstrip()


def section(kind, level="##", without=object):
    return f"{level} {kind.__name__}\n\n{prose(kind)}\n\n" + "\n".join(members(kind, without))


def function(one):
    return f"## {one.__name__}\n\n`{one.__name__}{signature(one)}`\n\n{prose(one)}"


def render():
    raised = [
        one for one in vars(errors).values() if getattr(one, "__module__", "") == errors.__name__
    ]
    parts = [
        "# API reference\n\n<!-- Generated from the docstrings by `make schema`. -->",
        function(etlmanage.job_instance),
        section(etlmanage.Job),
        section(etlmanage.Plan),
        section(etlmanage.Increment),
        *(section(kind, "###", etlmanage.Increment) for name, kind in KINDS.items() if name),
        function(etlmanage.current_job),
        function(etlmanage.log_filter),
        function(etlmanage.subscribe),
        f"## Event\n\n{prose(etlmanage.Event)}",
        section(etlmanage.ControlDb),
        section(testing.Sandbox, without=etlmanage.ControlDb),
        "## Errors\n\n| Name | Meaning |\n|---|---|\n"
        + "\n".join(f"| `{one.__name__}` | {prose(one)} |" for one in raised),
    ]
    return "\n\n".join(parts) + "\n"
