"""The agent behind `environment.tools`, which runs the user's functions for as long as the model calls them."""

import asyncio
import inspect
import json
import sys
import typing
from collections import Counter
from typing import Any

import docstring_parser
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from moerl.config.redaction import redact
from moerl.config.task import EnvironmentConfig
from moerl.config.user_code import describe_crash, import_function
from moerl.environments.agent import EpisodeHandle, Outcome
from moerl.environments.client import Chat
from moerl.errors import InputError
from moerl.isolation.coroutines import call

_KEY = "environment.tools"


class _WithoutTitles(GenerateJsonSchema):
    """pydantic's schemas without the titles that repeat each name, and only cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool:
    """A user's function as a tool. Its signature gives the types, and its docstring the descriptions."""

    def __init__(self, label: str) -> None:
        self.name, self.function = label.rpartition(":")[2], import_function(_KEY, label)
        docstring = docstring_parser.parse(inspect.getdoc(self.function) or "")
        described = {parameter.arg_name: parameter.description for parameter in docstring.params}
        if not (inspect.isfunction(inspect.unwrap(self.function)) or inspect.ismethod(self.function)):
            raise InputError(f"{_KEY}: {label} is not a function. Write a `def` that calls it.")
        self._parameters = list(inspect.signature(self.function).parameters.values())
        for parameter in self._parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise InputError(f"{_KEY}: {label}: the model can pass only named arguments, unlike '{parameter}'.")
        try:
            self._arguments = self._arguments_model()
            schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, NameError, TypeError) as error:
            raise InputError(
                f"{_KEY}: {label}: give each parameter a type that JSON can hold. {str(error).splitlines()[0]}"
            ) from None
        for name, hint in typing.get_type_hints(self.function, include_extras=True).items():
            if notes := [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]:
                described[name] = notes[0]
        for name, described_type in schema["properties"].items():
            if described.get(name):
                described_type.setdefault("description", described[name])
        del schema["title"], schema["additionalProperties"]
        function = {"name": self.name, "description": (docstring.description or "").strip()}
        self.schema = {"type": "function", "function": function | {"parameters": {"type": "object"} | schema}}

    def _arguments_model(self) -> type[pydantic.BaseModel]:
        types = typing.get_type_hints(self.function, include_extras=True)
        # Parameters are aliases, since pydantic keeps names such as `schema` and `_id` for itself.
        fields: dict[str, Any] = {
            f"argument_{number}": (
                typing.Annotated[types.get(parameter.name, Any), pydantic.Field(alias=parameter.name)],
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for number, parameter in enumerate(self._parameters)
        }
        config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        return pydantic.create_model(self.name, __config__=config, **fields)

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The model's arguments in the signature's types. Raises pydantic's `ValidationError` if they do not fit."""
        values = vars(self._arguments.model_validate(arguments)).values()
        return {parameter.name: value for parameter, value in zip(self._parameters, values, strict=True)}


class ToolAgent:
    """The loop that answers each of the model's calls, until a reply has none. A reply's calls run at once."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self._config, tools = config, list(map(FunctionTool, config.tools))
        if twice := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise InputError(f"{_KEY} has two functions named '{twice[0]}'. Rename one, or remove it.")
        self._tools, self._have_raised = {tool.name: tool for tool in tools}, set[str]()
        self.description = [tool.schema for tool in tools]

    async def __call__(self, episode: EpisodeHandle) -> Outcome:
        counts = Counter[str]()
        async with Chat(episode, self._config) as chat:
            while choice := await chat.reply():
                calls, malformed = choice["message"].get("tool_calls", []), choice.get("malformed_calls", [])
                if not (calls or malformed):
                    break
                outputs = await asyncio.gather(*(self._output(each["function"], counts) for each in calls))
                for each, output in zip(calls, outputs, strict=True):
                    chat.add_output(output, tool_call_id=each["id"], name=each["function"]["name"])
                for error in malformed:
                    chat.add_output(f"Error: {error}")
        return Outcome(None, counts["invalid"], counts["raised"])

    async def _output(self, asked: dict[str, str], counts: Counter[str]) -> str:
        """What the model reads for one call: the function's result, or else what went wrong."""
        if (tool := self._tools.get(asked["name"])) is None:
            return f"Error: there is no tool named '{asked['name']}'. Use one of: {', '.join(self._tools)}."
        try:
            arguments = tool.checked(json.loads(asked["arguments"]))
        except pydantic.ValidationError as error:
            counts["invalid"] += 1
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return f"Error: wrong arguments for {tool.name}. {'; '.join(faults)}."
        try:
            result = await call(tool.function, **arguments)
            if not isinstance(result, str):
                plain = pydantic_core.to_jsonable_python(result, serialize_unknown=True)
                result = json.dumps(plain, ensure_ascii=False)
        except (Exception, SystemExit) as error:  # as a fault, the model's own bad arguments would escape their penalty
            counts["raised"] += 1
            if tool.name not in self._have_raised:
                self._have_raised.add(tool.name)
                print(f"The tool {tool.name} raised an exception, which the model reads:", file=sys.stderr)
                print(describe_crash(error), file=sys.stderr)
            return redact(f"Error: {type(error).__name__}: {error}")
        return result
