"""Hands out the contracts, for generating a client with no clone."""

from importlib import import_module, resources
from pathlib import Path
from typing import Annotated
from zipfile import ZipFile

import typer
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from hailwire.rpc.contracts import commented_files
from hailwire.settings import SetupError

DESCRIPTOR_SET = "hailwire.binpb"


def protos(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is missing.")],
) -> None:
    """Write the .proto files and a descriptor set, to generate a client from.

    The set, hailwire.binpb, also has the standard A2A service, Google's error details and
    everything that they import. Files from an earlier run are replaced.
    """
    packaged = resources.files("hailwire.v1").joinpath("sources.zip")
    try:
        with packaged.open("rb") as file, ZipFile(file) as sources:
            sources.extractall(folder)
        (folder / DESCRIPTOR_SET).write_bytes(_descriptor_set().SerializeToString())
    except OSError as error:
        raise SetupError(f"cannot write to {folder}: {error.strerror}") from error
    print(f"Wrote {len(commented_files())} .proto files and {DESCRIPTOR_SET} to {folder}")


def _descriptor_set() -> FileDescriptorSet:
    from a2a.types import a2a_pb2
    from google.rpc import error_details_pb2, status_pb2

    modules = [import_module(_module_of(name)) for name in commented_files()]
    found: dict[str, FileDescriptorProto] = {}
    for module in (*modules, a2a_pb2, status_pb2, error_details_pb2):
        _add_after_imports(module.DESCRIPTOR, found)
    return FileDescriptorSet(file=found.values())


def _module_of(proto: str) -> str:
    return proto.removesuffix(".proto").replace("/", ".") + "_pb2"


def _add_after_imports(file: FileDescriptor, found: dict[str, FileDescriptorProto]) -> None:
    if file.name not in found:
        for imported in file.dependencies:
            _add_after_imports(imported, found)
        commented = commented_files().get(file.name)
        found[file.name] = commented or FileDescriptorProto.FromString(file.serialized_pb)
