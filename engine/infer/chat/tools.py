"""Defines a tool, and reads tools from OpenAI's format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.schemas import Schema
from maxdeck.engine.storage.files import read_text

MAX_TOOLS = 128


class Function(BaseModel):
    """Holds a tool's definition, or only its name."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    """Holds an entry of `tools`, or a `tool_choice` that names one."""

    type: Literal["function"]
    function: Function


FunctionTools = Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)]


class Tool(NamedTuple):
    """Holds a function that the model may call."""

    name: str
    description: str
    parameters: Schema
    is_strict: bool = False

    @classmethod
    def of(cls, function: dict[str, Any]) -> "Tool":
        """Reads OpenAI's definition of a function. One without parameters takes no arguments."""
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        description = function.get("description") or ""
        return cls(function["name"], description, {"type": "object"} | parameters, bool(function.get("strict")))

    def definition(self) -> dict[str, Any]:
        """Returns the definition that chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def checked_tools(definitions: Sequence[FunctionTool]) -> list[Tool]:
    """Returns the tools, which must have distinct names and take objects."""
    tools = [Tool.of(each.function.model_dump()) for each in definitions]
    if len({tool.name for tool in tools}) < len(tools):
        raise InputError("Two tools have the same name. Rename one.")
    if others := [tool.name for tool in tools if tool.parameters["type"] != "object"]:
        raise InputError(f'The parameters of the tool {others[0]} should have the type "object".')
    return tools


def read_tools(path: Path) -> list[Tool]:
    """Reads a JSON file with a list of tools."""
    try:
        return checked_tools(TypeAdapter(FunctionTools).validate_json(read_text(path)))
    except ValidationError as error:
        fault = error.errors()[0]
        place = f" at {'.'.join(map(str, fault['loc']))}" if fault["loc"] else ""
        raise InputError(
            f"{path} is no list of tools{place}: {fault['msg']}. "
            'Write [{"type": "function", "function": {"name": ..., "parameters": ...}}].'
        ) from error
