"""Writes docs/reference/api.md from the docstrings."""

import inspect
import re

import etlmanage
from etlmanage import errors, testing
from etlmanage.api.increment import KINDS


def signature(function):
    """Write a function's parameters without `self` and without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def prose(thing):
    """Write a docstring as Markdown, in which its sections become lists."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing) or "")
    text = re.sub(r"^(Args|Raises):$", r"\1:\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}(\w+):", r"- `\1`:", text, flags=re.MULTILINE)


def members(kind, without=object):
    """Yield a list item for each public member, except those inherited from `without`."""
    for name, member in inspect.getmembers(kind):
        of_base = inspect.getattr_static(without, name, None)
        is_inherited = of_base is inspect.getattr_static(kind, name)
        if not name.startswith("_") and not is_inherited:
            shown = name if isinstance(member, property) else name + signature(member)
            text = prose(member).replace("\n\n", " ").replace("\n", " ")
            yield f"- **`{shown}`** {text}".rstrip()


def section(kind, level="##", without=object):
    return f"{level} {kind.__name__}\n\n{prose(kind)}\n\n" + "\n".join(members(kind, without))


def function_section(function):
    name = function.__name__
    return f"## {name}\n\n`{name}{signature(function)}`\n\n{prose(function)}"


def errors_section():
    lines = ["## Errors", "", "| Name | Meaning |", "|---|---|"]
    for error in vars(errors).values():
        if getattr(error, "__module__", "") == errors.__name__:
            lines.append(f"| `{error.__name__}` | {prose(error)} |")
    return "\n".join(lines)


def render():
    parts = [
        "# API reference\n\n<!-- Generated from the docstrings by `make schema`. -->",
        function_section(etlmanage.job_instance),
        section(etlmanage.Job),
        section(etlmanage.Plan),
        section(etlmanage.Increment),
        *(section(kind, "###", etlmanage.Increment) for name, kind in KINDS.items() if name),
        function_section(etlmanage.current_job),
        function_section(etlmanage.log_filter),
        function_section(etlmanage.subscribe),
        f"## Event\n\n{prose(etlmanage.Event)}",
        section(etlmanage.ControlDb),
        section(testing.Sandbox, without=etlmanage.ControlDb),
        errors_section(),
    ]
    return "\n\n".join(parts) + "\n"
