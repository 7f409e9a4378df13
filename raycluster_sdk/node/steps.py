"""The steps that a driver performs, each with its arguments and the type of its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import attrs

from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.record import Member, Versions
from raycluster_sdk.model.requests import Sink, discard
from raycluster_sdk.model.service import Launcher, Service
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import Tree

if TYPE_CHECKING:
    from raycluster_sdk.files.courier import Peers
    from raycluster_sdk.model.state import ForeignRaylet, Node

Result = TypeVar("Result")
# Filled as the classes below are made.
STEP_TYPES: dict[Step, type[NodeStep[Any]]] = {}


@attrs.frozen(kw_only=True)
class Reporter:
    """Where a step tells how it is going.

    Attributes:
        output: Takes what commands print.
        progress: Takes the bytes done and the total, of a pull or a transfer.
        notice: Takes a warning for the user.
    """

    output: Sink = discard
    progress: Callable[[int, int], None] = lambda done, total: None
    notice: Callable[[str], None] = lambda message: None


@attrs.frozen
class NodeStep(Generic[Result]):
    """One step, with its arguments. It must be safe to repeat.

    Attributes:
        name: The `Step` under which plans, records and events know it.
    """

    name: ClassVar[Step]

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        if "name" in vars(cls):
            STEP_TYPES[cls.name] = cls


@attrs.frozen
class CommandStep(NodeStep[None]):
    """Runs one of the user's commands, and raises `CommandError` if that fails."""

    command: str = attrs.field(default="", repr=False)


@attrs.frozen
class Evict(NodeStep[None]):
    """Stop the `strangers`, and remove someone else's container that has our name."""

    name = Step.EVICT
    strangers: tuple[ForeignRaylet, ...] = ()


@attrs.frozen
class Initialize(CommandStep):
    """It runs on the host if there is one, and without `activate`."""

    name = Step.INITIALIZE


@attrs.frozen
class Pull(NodeStep[None]):
    """Get the wanted image, by way of the `peers` if that is quicker. Nothing that runs changes."""

    name = Step.PULL
    peers: Peers | None = None


@attrs.frozen
class Build(NodeStep[str]):
    """Make the wanted Python environment beside the one in use, and return its Python's version.

    `pythons` are the versions that will do, the best first.
    """

    name = Step.BUILD
    pythons: tuple[str, ...] = ()


@attrs.frozen
class TryOut(NodeStep[Versions | None]):
    """Send the mounts and run the setup in a throwaway container of the wanted image.

    Return the versions that it then has, if they can be told.
    """

    name = Step.TRIAL


@attrs.frozen
class Drain(NodeStep[None]):
    """Ask Ray to place no more work on the node, and return without waiting for it.

    Serve and Train take the node for gone after `seconds`; by default, `drain_timeout_s`.
    """

    name = Step.DRAIN
    seconds: float | None = None


@attrs.frozen
class PreStop(CommandStep):
    """It runs where Ray runs, if that place is still there."""

    name = Step.PRE_STOP


@attrs.frozen
class Stop(NodeStep[tuple[Kept, ...]]):
    """End every process of Ray's latest start here, and no other. Raise if one remains.

    A head that will resume must not be `graceful`, or its workers would leave. With `keeping`,
    set aside and return what jobs wrote in their `working_dir`, which the next Ray may unpack anew.
    """

    name = Step.STOP
    graceful: bool = True
    keeping: bool = False


@attrs.frozen
class NewContainer(NodeStep[tuple[Kept, ...]]):
    """Discard the node's container, if any, and start the wanted one, if any.

    Volumes and `~/ray_results` stay. Return what was kept, and is not in its place in the new one.
    """

    name = Step.CONTAINER


@attrs.frozen
class Resume(NodeStep[None]):
    """Start the node's stopped container."""

    name = Step.RESUME


@attrs.frozen
class SyncFiles(NodeStep[tuple[Kept, ...]]):
    """Make the mounts match the spec. Delete only files that we made, and that are as we left them.

    Set the node's own files aside before they are overwritten, and return those. Large files may
    come by way of the `peers`.
    """

    name = Step.FILES
    peers: Peers | None = None


@attrs.frozen
class Switch(NodeStep[None]):
    """Make the built Python environment the one in use."""

    name = Step.SWITCH


@attrs.frozen
class Setup(CommandStep):
    """It runs where Ray will run."""

    name = Step.SETUP


@attrs.frozen
class CopyFromHead(NodeStep[tuple[Kept, ...]]):
    """Fetch `cluster_synced_files` from the `head`, and return what was set aside for them."""

    name = Step.COPY_FROM_HEAD
    head: Node


@attrs.frozen
class Start(CommandStep):
    """Run a start command or, given none, the generated `ray start`.

    Ray must outlive the call, and the next look must show it. `gcs_epoch` is the id of the GCS
    state to begin or to resume.
    """

    name = Step.START
    gcs_epoch: str = ""


@attrs.frozen
class SyncServices(NodeStep[None]):
    """`remove` the services of these names, and have each of `run` work, under its launcher.

    Raise `CommandError` if one does not come up. Ray is left alone.
    """

    name = Step.SERVICES
    run: tuple[tuple[Service, Launcher], ...] = ()
    remove: tuple[str, ...] = ()


@attrs.frozen
class PostStart(CommandStep):
    """What it leaves running ends with Ray."""

    name = Step.POST_START


@attrs.frozen
class KeepApplications(NodeStep[None]):
    """Leave what Serve runs on the head, for its supervisor to deploy again; None deletes it."""

    name = Step.SERVE
    document: Mapping[str, Any] | None = attrs.field(default=None, repr=False)


@attrs.frozen
class OnReady(CommandStep):
    """It runs on the head. What it leaves running ends with Ray."""

    name = Step.ON_READY


@attrs.frozen
class HealthCheck(CommandStep):
    """It runs on the head, between the batches of a rollout."""

    name = Step.HEALTH_CHECK


@attrs.frozen
class Removed:
    """What a node has left behind, and the other hosts with kept files that it knew of."""

    kept: tuple[Kept, ...] = ()
    hosts: tuple[Member, ...] = ()


@attrs.frozen
class Remove(NodeStep[Removed]):
    """Delete all that the node has of the cluster, with its secret files, and its record last.

    Its `volumes` stay `whole`, are `sorted` so that only what we did not put there stays, or are
    `deleted`.
    """

    name = Step.REMOVE
    volumes: Literal["whole", "sorted", "deleted"] = "sorted"


@attrs.frozen
class Retire(NodeStep[tuple[Kept, ...]]):
    """Delete this side's container, services and record, once its Ray has stopped.

    The mounted files, the volumes and all else that the other side shares stay.
    """

    name = Step.RETIRE


@attrs.frozen
class SaveFiles(NodeStep[None]):
    """Save the mounted files that differ from the `coming` trees, in place of any saved before.

    A target that is about to leave the config has None.
    """

    name = Step.SAVE_FILES
    coming: Mapping[str, Tree | None]


@attrs.frozen
class RestoreFiles(NodeStep[tuple[Kept, ...]]):
    """Put back what this side has saved, if anything. Returns what had to be set aside."""

    name = Step.RESTORE_FILES


@attrs.frozen
class ReserveGpus(NodeStep[None]):
    """Keep Ray from giving this head's GPUs to any work while they are `reserved`."""

    name = Step.RESERVE_GPUS
    reserved: bool


def command_step(step: Step, command: str) -> CommandStep:
    """The step of this name, which runs one of the user's commands."""
    kind = STEP_TYPES[step]
    assert issubclass(kind, CommandStep)
    return kind(command)
