"""The types that the author of a runner, a source of machines or a provider needs."""

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.ray_api import JobInfo, JobRequest, Load, RayApi, RayNode, Work
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.record import decode as decode_record
from raycluster_sdk.model.record import encode as encode_record
from raycluster_sdk.model.requests import Command, Sink, StepContext, VersionSource
from raycluster_sdk.model.spec import NodeSpec, Settings
from raycluster_sdk.model.state import Container, Head, Node, NodeState, Raylet
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import FileNames, MountChanges, MountState, Tree
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.providers.source import HostSource, Machine
from raycluster_sdk.providers.sourced import SourceProvider
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import Address, CommandRunner

__all__ = [
    "Address",
    "Command",
    "CommandRunner",
    "Container",
    "FileNames",
    "Forecast",
    "Head",
    "HostSource",
    "JobInfo",
    "JobRequest",
    "Load",
    "Login",
    "Machine",
    "MountChanges",
    "MountState",
    "Node",
    "NodeSpec",
    "NodeState",
    "ProcessRunner",
    "Provider",
    "RayApi",
    "RayNode",
    "Raylet",
    "Record",
    "Settings",
    "Sink",
    "SourceProvider",
    "Step",
    "StepContext",
    "Tree",
    "VersionSource",
    "Versions",
    "Work",
    "decode_record",
    "encode_record",
]
