"""Prints everything that a program may rely on, one fact a line. A later release must still print every line.

With the argument `msc` it prints the surface of `lockstep_msc`, which needs PyTorch.
"""

import enum
import inspect
import json
import subprocess
import sys


def _signature(title, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, parameter in enumerate(parameters):
        is_keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        place = "by keyword" if is_keyword else f"at {position}"
        default = "" if parameter.default is parameter.empty else f" with the default {parameter.default!r}"
        yield f"{title} takes {parameter.name} {place}{default}"
    without_default = [one for one in parameters if one.default is one.empty]
    yield f"{title} requires {[one.name for one in without_default]}"
    # A function that gains **options requires no more than it did.
    yield f"{title} requires {[one.name for one in without_default if one.kind is not one.VAR_KEYWORD]}"


def _names(package):
    for name in package.__all__:
        value, title = getattr(package, name), f"{package.__name__}.{name}"
        yield f"{title} is exported"
        if inspect.isfunction(value):
            yield from _signature(title, value)
        elif isinstance(value, enum.EnumType):
            yield from (f"{title}.{member.name} is {member.value!r}" for member in value)
        elif name == "TorchWrapper":
            for member in vars(value):
                if not member.startswith("_") or member in ("__init__", "__call__"):
                    yield f"{title}.{member} exists"
                    if inspect.isfunction(method := getattr(value, member)):
                        yield from _signature(f"{title}.{member}", method)


def _commands():
    import typer

    from lockstep._cli.app import app

    root = typer.main.get_command(app)
    for title, command in {"": root, **root.commands}.items():
        name = f"lockstep {title}".strip()
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        required = ["argument" if one in arguments else one.opts[0] for one in command.params if one.required]
        yield f"{name} requires {required}"
        yield from (f"{name} takes argument {index}, {one.nargs} at a time" for index, one in enumerate(arguments))
        for option in (one for one in command.params if one not in arguments):
            for flag in option.opts:
                yield f"{name} {flag} is a {'switch' if option.is_flag else 'value'}"
                if option.multiple:
                    yield f"{name} {flag} can be repeated"
                for choice in option.type_descriptor.choices or ():
                    yield f"{name} {flag} can be {getattr(choice, 'value', choice)}"


def _printed(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "lockstep", *arguments]))


def _engine_options():
    for engine in _printed("backends", "--json"):
        for name, option in engine["options"].items() if engine["name"] not in ("faulty", "planted") else ():
            yield f"-b {engine['name']}:{name} is a {option['type']}"
            yield from (f"-b {engine['name']}:{name} can be {choice}" for choice in option["choices"])


def _report_fields():
    schema = _printed("report", "--schema")
    for title, record in {"Report": schema, **schema["$defs"]}.items():
        yield from (f"a report's {title} has {name}" for name in record["properties"])
        yield f"a report's {title} requires {record.get('required', [])}"


def _suite_keys():
    from lockstep._config.suite_files import FILE_KEYS, MODEL_KEYS

    yield from (f"a suite file has {name}" for name in FILE_KEYS)
    yield from (f"a suite's model has {name}" for name in MODEL_KEYS)


def _protocol():
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    import lockstep_proto
    from lockstep_proto import benchmark_pb2

    def fields(prefix, messages):
        for message in messages:
            title = f"{prefix}.{message.name}"
            for one in message.field:
                yield f"{title}.{one.name} is field {one.number}, label {one.label}, type {one.type_name or one.type}"
            for values in message.enum_type:
                yield from (f"{title}.{value.name} is {value.number}" for value in values.value)
            yield from fields(title, message.nested_type)

    file = FileDescriptorProto.FromString(benchmark_pb2.DESCRIPTOR.serialized_pb)
    yield f"the protocol's version is {lockstep_proto.PROTOCOL_VERSION}"
    yield from fields(file.package, file.message_type)
    for service in file.service:
        for one in service.method:
            streams = f"streams {one.client_streaming} and {one.server_streaming}"
            yield f"{file.package}.{service.name}/{one.name} maps {one.input_type} to {one.output_type}, {streams}"


def surface():
    import lockstep

    return [*_commands(), *_names(lockstep), *_engine_options(), *_report_fields(), *_suite_keys(), *_protocol()]


if __name__ == "__main__":
    print(*(_names(__import__("lockstep_msc")) if sys.argv[1:] == ["msc"] else surface()), sep="\n")
