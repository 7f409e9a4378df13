"""The steps that actions are made of."""

from __future__ import annotations

import enum


class Step(enum.StrEnum):
    """One thing that `Provider.perform` does to a node. Every step is safe to repeat.

    A step that runs the user's commands is performed once for each, with the command in
    `StepContext.command`, and raises `CommandError` if that fails. A provider gets those listed
    after `REMOVE` only if the config or its own `NodeState` asks for them.

    Attributes:
        EVICT: Stop the `strangers`, and remove someone else's container that has our name.
        INITIALIZE: Run an initialization command: on the host if there is one, without `activate`.
        PULL: Make sure that the engine has the wanted image. Nothing that runs is changed.
        DRAIN: Ask Ray to place no more work on the node, and return without waiting for it.
        PRE_STOP: Run a `pre_stop` hook where Ray runs, if that place is still there.
        STOP: End every process of Ray's latest start here, and no other. Raise if one remains.
        CONTAINER: Discard the node's container, if any, and start the wanted one, if any. Volumes
            stay.
        RESUME: Start the node's stopped container.
        FILES: Make the mounts match the spec. Delete only files that we created and that are as we
            left them.
        SETUP: Run a setup command where Ray will run.
        COPY_FROM_HEAD: Fetch `cluster_synced_files` from the `head`, just before a worker's start.
        START: Run a start command or, given none, the generated `ray start`. Ray must outlive the
            call, and the next `observe` must show it.
        POST_START: Run a `post_start` hook. What it leaves running ends with Ray.
        ON_READY: Run an `on_ready` hook on the head, likewise.
        REMOVE: Delete all that the node has of the cluster, its record last. With `keep_volumes`,
            leave those.
        BUILD: Make sure that the node has the wanted Python environment, beside the one in use.
        SWITCH: Make the built Python environment the one in use.
        RESOLVE: Pin a Python environment's packages. It changes nothing, and is in no plan.
        TRIAL: Send the mounts and run the setup in a throwaway container of the wanted image. Only
            for a container that `offers_trial`.
        HEALTH_CHECK: Run a `health_check` hook on the head. It is part of no node's action.
        REFRESH: Note the times of mounted files that were only `touched`. It is in no plan.
        RELEASE: Give the machine back, or withdraw the request for one. Only for a node whose state
            has a `lease`.
        ACQUIRE: Ask for a machine, likewise. It may come later.
    """

    EVICT = "evict"
    INITIALIZE = "initialize"
    PULL = "pull"
    BUILD = "build"
    DRAIN = "drain"
    PRE_STOP = "pre_stop"
    STOP = "stop"
    CONTAINER = "container"
    RESUME = "resume"
    FILES = "files"
    SWITCH = "switch"
    SETUP = "setup"
    COPY_FROM_HEAD = "copy_from_head"
    START = "start"
    POST_START = "post_start"
    ON_READY = "on_ready"
    REMOVE = "remove"
    TRIAL = "trial"
    HEALTH_CHECK = "health_check"
    REFRESH = "refresh"
    RESOLVE = "resolve"
    RELEASE = "release"
    ACQUIRE = "acquire"


# Steps that run a list of the user's commands, and the setting that holds the list.
COMMAND_SETTINGS = {
    Step.INITIALIZE: "initialization_commands",
    Step.SETUP: "setup_commands",
    Step.POST_START: "post_start",
    Step.ON_READY: "on_ready",
    Step.PRE_STOP: "pre_stop",
}

# Steps that a record lists until they succeed. The need for the others shows in live facts.
RECORDED = frozenset(
    {
        Step.RELEASE,
        Step.INITIALIZE,
        Step.CONTAINER,
        Step.FILES,
        Step.SETUP,
        Step.START,
        Step.POST_START,
        Step.ON_READY,
    }
)
